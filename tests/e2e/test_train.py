import os
import pty
import signal

import gymnasium as gym
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from berth.envs.seeds import SeedFor, derive_seed
from tests.running import SHORT, assert_all_end, finish, metrics, wait_until, weights

LOAD_WITHOUT_BERTH = """
import sys, warnings
sys.modules.update({name: None for name in sys.modules if name.split(".")[0] == "berth"})
warnings.simplefilter("error", UserWarning)
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
folder, algo, env_id = sys.argv[1:4]
envs = make_vec_env(env_id, seed=0)
if sys.argv[4:]:
    envs = VecNormalize.load(folder + "/vecnormalize.pkl", envs)
model = getattr(sb3, algo.upper()).load(folder + "/model.zip", envs, device="cpu")
print(evaluate_policy(model, envs, 3)[0])
model.learn(1)
"""


def stock_score(berth, *arguments):
    return float(berth.python(LOAD_WITHOUT_BERTH, *arguments))


def test_the_bare_command_solves_cartpole_and_stock_sb3_loads_it(berth):
    stdout = berth().stdout
    [berth.out] = (berth.cwd / "outputs").iterdir()
    record = berth.read("run.json")
    assert (record["format"], record["status"], record["error"]) == (2, "finished", None)
    assert record["timesteps"] >= 100_000
    assert record["eval_return"] >= 475
    assert stock_score(berth, berth.out, "ppo", "CartPole-v1") >= 475
    rows = metrics(berth.out)
    assert [row["timesteps"] for row in rows] == sorted(row["timesteps"] for row in rows)
    assert {"rollout/ep_rew_mean", "train/approx_kl", "eval/mean_reward"} <= set().union(*rows)
    assert "steps/s" in (berth.out / "train.log").read_text()
    assert "\x1b" not in stdout
    assert (berth.out / ".hydra/config.yaml").exists()


@pytest.mark.parametrize(
    ("algo", "env", "more"),
    [
        ("a2c", "LunarLander-v3", "algo.learning_rate=lin_1e-3"),
        ("dqn", "CartPole-v1", "algo.train_freq=[1,episode]"),
        ("sac", "Pendulum-v1", "algo.use_sde=true"),
        ("td3", "Pendulum-v1", "algo.action_noise={type:normal,std:0.1}"),
        ("ddpg", "Pendulum-v1", "algo.action_noise.type=ornstein_uhlenbeck"),
    ],
)
def test_every_algorithm_trains_and_saves_for_stock_sb3(berth, algo, env, more):
    short = ("total_timesteps=150", "policy.net_arch=[16]", "eval.episodes=1", "env.normalize=true")
    berth(f"algo={algo}", f"env={env}", more, *short, "preset=none", "hydra.run.dir=run")
    assert any(row.get("train/n_updates") for row in metrics(berth.out))
    best = berth.out / "best"
    stock_score(berth, best, algo, env, "normalised")  # it trains further without Berth
    # From evaluation's seed, the two files must earn the return that the run recorded for them.
    envs = make_vec_env(env, seed=derive_seed(0, SeedFor.EVALUATION, 0))
    envs = VecNormalize.load(best / "vecnormalize.pkl", envs)
    envs.training = False
    model = getattr(sb3, algo.upper()).load(best / "model.zip", device="cpu")
    score, _ = evaluate_policy(model, envs, n_eval_episodes=1)
    assert score == pytest.approx(berth.read("run.json")["best_return"], abs=1e-3)


@pytest.mark.parametrize(("observe", "policy"), [("image", "cnn"), ("dict", "multi_input")])
def test_cnn_and_multi_input_policies_train_through_workers(berth, observe, policy):
    stacked = ["env.frame_stack=2"] if observe == "image" else []
    shapes = ("env=my_envs:Shapes-v0", f"env.kwargs.observe={observe}", "eval.episodes=8")
    berth.train(*shapes, "vecenv=subproc", *stacked)
    assert berth.read("plan.json")["choices"]["policy"]["value"] == policy
    # SB3 starts these biases at zero, so each layer's has moved only if it was trained.
    biases = [value for name, value in weights(berth.out).items() if name.endswith(".bias")]
    assert biases
    assert all(map(any, biases))
    # The env ignores its actions, so evaluation's episodes can be played again here.
    env, successes = gym.make("my_envs:Shapes-v0", observe=observe), []
    for episode in range(8):
        env.reset(seed=derive_seed(0, SeedFor.EVALUATION, episode))
        while not any((step := env.step(0))[2:4]):
            pass
        successes.append(step[4]["is_success"])
    assert 0 < metrics(berth.out)[-1]["eval/success_rate"] == sum(successes) / 8 < 1


def test_the_same_seed_gives_the_same_weights_on_any_vecenv(berth):
    task = (*SHORT, "env=Pendulum-v1", "vecenv.n_envs=4", "total_timesteps=1000")
    task += ("policy.net_arch=[256]", "env.normalize=true", "device=cpu")
    variants = ["vecenv=dummy", "vecenv.workers=1", "vecenv.workers=3", "seed=1"]
    for number, variant in enumerate(variants):
        berth(*task, variant, f"hydra.run.dir={number}")
    dummy, one, three, other_seed = (weights(berth.cwd / str(n)) for n in range(4))
    assert dummy == one == three != other_seed


def test_evaluation_is_capped_and_leaves_trainings_random_streams_alone(berth):
    task = (*SHORT, "env=my_envs:Endless-v0", "vecenv=dummy", "total_timesteps=128")
    berth(*task, "eval.every=0", "hydra.run.dir=without")
    berth(*task, "eval.every=32", "eval.deterministic=false", "hydra.run.dir=run")
    assert weights(berth.cwd / "without") == weights(berth.out)
    assert not (berth.cwd / "without/best").exists()
    scores = [row for row in metrics(berth.out) if "eval/mean_reward" in row]
    assert [(s["timesteps"], s["eval/mean_reward"], s["eval/capped_episodes"]) for s in scores] == [
        (steps, 20, 2) for steps in (32, 64, 96, 128)
    ]


def test_best_holds_the_best_evaluation_not_the_last(berth):
    berth.train("total_timesteps=640", "eval.every=32", "eval.max_steps=500", "algo.ent_coef=50")
    scores = {
        r["timesteps"]: r["eval/mean_reward"] for r in metrics(berth.out) if "eval/std_reward" in r
    }
    best = max(scores, key=lambda steps: (scores[steps], steps))
    assert best < 640

    from stable_baselines3 import PPO

    assert PPO.load(berth.out / "best/model.zip").num_timesteps == best


def test_runs_started_together_get_folders_of_their_own(berth):
    for process in [berth.start(*SHORT) for _ in range(3)]:
        finish(process)
    assert len(list(berth.cwd.glob("outputs/*/model.zip"))) == 3


def test_a_folder_that_holds_a_run_is_never_overwritten(berth):
    assert "does not fit" in berth("policy=cnn", "hydra.run.dir=run", code=2).stderr
    berth.train()
    before = {file: file.read_bytes() for file in berth.out.rglob("*") if file.is_file()}
    assert "holds a run" in berth.train("seed=1", code=2).stderr
    assert before == {file: file.read_bytes() for file in before}


def test_a_terminal_gets_a_progress_bar(berth):
    ours, theirs = pty.openpty()
    berth.env["TERM"] = "xterm"
    process = berth.start(*SHORT, stdout=theirs)
    finish(process)
    shown = os.read(ours, 65536).decode()
    assert all(part in shown for part in ("━", "100%", "steps/s", "left"))


FAULTY = ("env=my_envs:Faulty-v0", "vecenv=subproc", "vecenv.workers=2", "env.kwargs.helper=true")


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("raise", ["Env 0 failed in step", "in strike", "the pole fell through the floor"]),
        ("segfault", ["env worker 0", "SIGSEGV", "While running env 0"]),
    ],
)
def test_a_failing_worker_is_named_and_nothing_is_left(berth, fault, messages):
    shared_memory = set(os.listdir("/dev/shm"))
    stderr = berth.train(*FAULTY, f"env.kwargs.fault={fault}", code=1).stderr
    record = berth.read("run.json")
    assert record["status"] == "failed"
    assert all(message in stderr and message in record["error"] for message in messages)
    assert_all_end(berth.seen())
    assert set(os.listdir("/dev/shm")) <= shared_memory


def test_killing_the_learner_ends_a_stuck_worker_and_what_it_started(berth):
    process = berth.start(*SHORT, *FAULTY, "env.kwargs.fault=hang")
    wait_until((berth.cwd / "hanging").exists)
    process.kill()
    assert_all_end(berth.seen())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_model(berth, number):
    long = ("total_timesteps=1e9", "env=my_envs:Telltale-v0", "vecenv=subproc", "hydra.run.dir=run")
    process = berth.start(*SHORT, *long)
    wait_until(lambda: (berth.out / "metrics.jsonl").exists() and metrics(berth.out))
    os.killpg(process.pid, number)
    finish(process, 128 + number)
    assert berth.read("run.json")["status"] == "stopped"
    assert weights(berth.out)
    assert_all_end(berth.seen())
