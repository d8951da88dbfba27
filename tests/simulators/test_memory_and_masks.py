"""Recurrent policies and action masks on a batch of envs, and rsl_rl's recurrent settings."""

import io

import gymnasium as gym
import my_simulators
import my_tasks
import numpy as np
import pytest
import sb3_contrib
import torch
from stable_baselines3.common.callbacks import BaseCallback

import berth
from berth.config.rsl_rl import USUAL, preset_from
from berth.errors import RequestError
from berth.hydra_adapter import task_presets
from berth.jit.program import Backend
from berth.sb3.observation_groups import unseen_by_actor
from berth.training.reset_steps import ReplaceResetSteps
from berth.trees import tree_map
from tests.algorithms.parity import close, trained
from tests.algorithms.test_recurrent import assert_remembers_alike
from tests.making import config, exported, saved_run
from tests.simulators.learning import GRU, LSTM, RNNS, Learner
from tests.simulators.test_recipe import WHOLE

pytestmark = pytest.mark.slow

ACTOR_ONLY = RNNS + "{actor_rnn:{kind:gru,units:5,layers:1},critic_rnn:null}"


@pytest.mark.parametrize(
    "case",
    [
        f"ppo Gymnasium {LSTM} env.normalize=true policy.n_lstm_layers=2",
        f"ppo Lasting {GRU} {WHOLE}",
        "maskable_ppo Gridded algo.batch_size=128",
        f"maskable_ppo Gridded {LSTM}",
    ],
    ids=lambda case: case[:25],
)
def test_the_device_learns_what_the_host_does(case):
    rollouts = 2 if "lstm" in case else 1  # an MLP's minibatches are shuffled by torch's generator
    host = Learner(f"{case} engine=sb3", on_host=True).learn(rollouts)
    learner = Learner(case)
    device = learner.learn(rollouts)
    assert (learner.data.value, learner.engine.changes) == ("tensors", [])
    close(device.policy.parameters_to_vector(), host.policy.parameters_to_vector(), "weights")
    assert device.logger.name_to_value == pytest.approx(host.logger.name_to_value, abs=1e-4)
    if "Gridded" in case:
        assert [model.env.get_attr("trespasses", 0) for model in (host, device)] == [[0], [0]]


@pytest.mark.parametrize("memory", ["", LSTM])
def test_a_callback_finds_masks_and_minibatches_as_on_the_host(memory):
    class Reader(BaseCallback):
        def _on_step(self):
            self.masks = self.locals["action_masks"]
            return True

    readers = Reader(), Reader()
    batches = []
    for reader, on_host in zip(readers, (False, True), strict=True):
        learner = Learner(f"maskable_ppo Gridded {memory}", callbacks=[reader], on_host=on_host)
        [batch] = learner.collect().rollout_buffer.get()
        batches.append(batch)
    np.testing.assert_array_equal(*(reader.masks for reader in readers), strict=True)
    assert type(batches[0]) is type(batches[1])
    for name in ("action_masks", "returns"):
        close(*(getattr(batch, name).sum(0) for batch in batches), name)


def doors(num_envs):
    """Each env has its own masks, and spends a step on each reset."""
    make = lambda: gym.wrappers.TimeLimit(my_tasks.Doors(), 3)  # noqa: E731
    return my_tasks.DeafToMasks(gym.vector.SyncVectorEnv([make] * num_envs))


def test_a_step_that_replaces_a_reset_brings_its_masks():
    case = f"maskable_ppo Gridded env={__name__}:doors"
    buffer = Learner(case, callbacks=[ReplaceResetSteps()]).collect().rollout_buffer
    assert (buffer.action_masks.sum(2) == 2).all()
    assert np.take_along_axis(buffer.action_masks, buffer.actions.astype(int), 2).all()


def test_masks_of_another_shape_or_none_are_refused():
    with pytest.raises(RequestError, match=r"shape \(8, 3\). Make it return \(8, 4\)"):
        Learner("maskable_ppo Gridded env.kwargs.fault=masks").collect()
    with pytest.raises(RequestError, match=r"needs an env with an action_masks\(\)"):
        Learner("maskable_ppo isaac_lab")


@pytest.mark.parametrize("memory", [LSTM, f"{LSTM} policy.enable_critic_lstm=false", ACTOR_ONLY])
def test_no_privileged_observation_reaches_the_actor_or_its_memory(memory):
    model = Learner(f"ppo isaac_lab {memory} {WHOLE}").learn(3)
    model.save(archive := io.BytesIO())
    policy = sb3_contrib.RecurrentPPO.load(archive, device="cpu").policy
    assert unseen_by_actor(policy) == ["critic"]
    results = []
    for privileged in (1, -5):
        seen = {"policy": np.float32([0.3, -0.2]), "critic": np.full(3, privileged, np.float32)}
        actions, _ = policy.predict(seen, policy.predict(seen)[1], deterministic=True)
        blank = torch.zeros(2, *policy.lstm_hidden_state_shape)
        value = policy.predict_values(policy.obs_to_tensor(seen)[0], blank, torch.ones(1))
        results.append((actions.tolist(), value.item()))
    assert (results[0][0] == results[1][0], results[0][1] == results[1][1]) == (True, False)


def test_one_lstm_cannot_keep_observations_apart():
    with pytest.raises(RequestError, match="an LSTM of its own"):
        Learner(f"ppo isaac_lab {LSTM} policy.shared_lstm=true policy.enable_critic_lstm=false")


@pytest.mark.parametrize("more", ["", f"algo.shuffle_once=true env.kwargs.observe=dict {GRU}"])
def test_the_recipe_gives_what_sb3_contribs_sampling_and_loop_do(more, monkeypatch):
    monkeypatch.setattr(np.random, "randint", lambda *_: 0)  # where sb3-contrib's epochs begin
    case = f"ppo box64 {WHOLE} {more or LSTM}"
    fast = trained(case, Backend("native"))
    assert_remembers_alike(fast, trained(case, None))
    assert fast.fast_engine.changes == []
    assert fast.policy.optimizer.param_groups[0]["lr"] != 1e-3


def task_with(actor, critic):
    networks = {"actor": USUAL["actor"] | actor, "critic": USUAL["critic"] | critic}
    return USUAL | networks


def rnn(kind, units=9, layers=2):
    sizes = {"rnn_hidden_dim": units, "rnn_num_layers": layers}
    return {"class_name": "RNNModel", "rnn_type": kind, **sizes}


@pytest.mark.parametrize(
    ("actor", "critic", "expected"),
    [
        (rnn("lstm"), rnn("LSTM"), [("LSTM", 9, 2)] * 2),
        (rnn("gru"), rnn("lstm", 4, 1), [("GRU", 9, 2), ("LSTM", 4, 1)]),
        (rnn(None), {}, [("LSTM", 256, 1)]),
    ],
)
def test_a_tasks_rnns_are_the_ones_that_are_built(actor, critic, expected, monkeypatch):
    monkeypatch.setattr(task_presets, "USUAL", task_with(actor, critic))
    config.cache_clear()
    try:
        model = Learner("ppo RslRl preset=rsl_rl").learn(1)
    finally:
        config.cache_clear()
    rnns = [each for each in model.policy.modules() if isinstance(each, torch.nn.RNNBase)]
    assert [(each.mode, each.hidden_size, each.num_layers) for each in rnns] == expected
    assert unseen_by_actor(model.policy) == ["critic"]


def test_another_kind_of_rnn_is_refused():
    with pytest.raises(ValueError, match="its network is a mamba"):
        preset_from(task_with(rnn("mamba"), {}))


@pytest.mark.parametrize(
    "overrides",
    [
        f"env=Pendulum-v1 vecenv=dummy env.frame_stack=2 {LSTM} policy.n_lstm_layers=2",
        f"env=my_simulators:Gridded vecenv=native algo=maskable_ppo {GRU}",
    ],
    ids=["frames", "masks"],
)
def test_an_export_carries_the_memory(tmp_path, overrides):
    small = "vecenv.n_envs=2", "algo.n_steps=32", "algo.n_epochs=1"
    policy = saved_run(tmp_path, *overrides.split(), *small).policy
    graph, description = exported(tmp_path, vecenv="native" if "native" in overrides else "dummy")
    session = pytest.importorskip("onnxruntime").InferenceSession(graph)
    assert ("action_masks" in description) == ("Gridded" in overrides)
    inputs = {
        port.name: np.ones((3, *port.shape[1:]), bool if "bool" in port.type else np.float32)
        for port in session.get_inputs()
    }
    states = np.random.default_rng(0).random((2, *inputs["past_lstm_cell"].shape), np.float32)
    inputs["past_lstm_hidden"], inputs["past_lstm_cell"] = states
    found = session.run(["next_past_lstm_hidden", "next_past_lstm_cell"], inputs)
    space = policy.observation_space
    ones = tree_map(lambda part: np.ones((3, *part.shape)), getattr(space, "spaces", space))
    _, expected = policy.predict(ones, tuple(states.swapaxes(1, 2)))
    close(np.array(found), np.array(expected).swapaxes(1, 2), "the next states")


class Foreseeing(berth.MaskableRecurrentPPO):
    needs_next_observations = True

    def extra_loss(self, batch):
        is_real = batch.mask > 0
        ages = (
            batch.observations["critic"][is_real, 2],
            batch.next_observations["critic"][is_real, 2],
        )
        torch.testing.assert_close(ages[0] + 1 / my_simulators.LIMIT, ages[1])
        return batch.action_masks[is_real].sum(1).mean()


@pytest.mark.parametrize(("engine", "on_host"), [("fast", False), ("fast", True), ("sb3", True)])
def test_an_extra_loss_gets_each_rows_masks_and_next_observation(engine, on_host):
    case = f"maskable_ppo Gridded {LSTM} engine={engine} algo.class={__name__}.Foreseeing"
    learner = Learner(case, on_host=on_host)
    assert learner.learn(2).logger.name_to_value["train/extra_loss"] == 2
    assert (bool(learner.engine.device_envs), learner.engine.changes) == (not on_host, [])
