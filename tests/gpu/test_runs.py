"""Whole runs with the learner on a card."""

import json

import pytest

from tests.running import metrics, weights

SHORT = ("preset=none", "eval.episodes=2", "eval.max_steps=20", "hydra.run.dir=run")
SHORT += ("engine.cuda_graphs=true",)
OFF_POLICY = "total_timesteps=48 algo.learning_starts=40 algo.batch_size=16 policy.net_arch=[16]"
ON_POLICY = "total_timesteps=32 algo.n_steps=16"
PPO = f"{ON_POLICY} algo.batch_size=16 algo.n_epochs=2"
RUNS = {
    "ppo": f"env=Pendulum-v1 algo.use_sde=true {PPO}",
    "a2c": f"algo=a2c {ON_POLICY}",
    "dqn": f"algo=dqn {OFF_POLICY}",
    "qrdqn": f"algo=qrdqn {OFF_POLICY}",
    "crossq": f"algo=crossq env=Pendulum-v1 {OFF_POLICY}",
    "td3": f"algo=td3 env=Pendulum-v1 {OFF_POLICY}",
    "ddpg": f"algo=ddpg env=Pendulum-v1 {OFF_POLICY}",
    "her": f"algo=sac env=my_tasks:Reach-v0 algo.replay_buffer_class=HerReplayBuffer {OFF_POLICY}",
    "masks": f"algo=maskable_ppo env=my_tasks:Doors-v0 {PPO}",
    "recurrent": f"algo=ppo_lstm policy.lstm_hidden_size=8 {PPO}",
    "batched": f"env=my_tasks:Walks-v0 env.kwargs.tensors=cuda vecenv=native vecenv.n_envs=2 {PPO}",
    "remote evaluator": f"eval.background=true eval.every=16 {PPO}",
}


@pytest.mark.parametrize("name", RUNS)
def test_it_trains_on_the_card(berth, last, name):
    if name in ("masks", "recurrent", "qrdqn", "crossq"):
        pytest.importorskip("sb3_contrib")
    berth(*RUNS[name].split(), *SHORT, f"device={last.uuid}")
    plan = berth.read("plan.json")
    contexts = {p["name"]: p["observed"]["contexts"] for p in plan["processes"]}
    # Only that env computes on the card.
    assert contexts.pop("eval worker", []) == ([last.uuid] if name == "batched" else [])
    assert list(contexts.values()) == [[last.uuid]] * (2 if name == "remote evaluator" else 1)
    assert plan["engine_changes"] == []
    if name != "crossq":
        assert "as CUDA graphs" in plan["choices"]["backend"]["why"]
    assert any(row.get("train/n_updates") for row in metrics(berth.out))
    assert weights(berth.out)


def test_a_run_moves_between_the_card_and_the_cpu_and_is_evaluated_and_exported(berth, last):
    pytest.importorskip("onnxscript")
    card = f"device={last.uuid}"
    berth("algo=sac", "env=Pendulum-v1", "env.normalize=true", *OFF_POLICY.split(), *SHORT, card)
    berth("resume", "run", "device=cpu", "total_timesteps=56")
    berth("resume", "run", card, "total_timesteps=64")
    assert metrics(berth.out)[-2]["train/n_updates"] == 64 - 40
    assert berth.read("plan.json")["engine_changes"] == []
    for device in (card, "device=cpu"):
        score = json.loads(berth("evaluate", "--json", "run", device, "seed=0").stdout)[
            "mean_return"
        ]
        assert score == pytest.approx(berth.read("run.json")["eval_return"], rel=1e-3)
    assert "onnxruntime's actions are within" in berth("export", "run").stdout
