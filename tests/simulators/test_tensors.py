"""Collecting on the device gives what the host's path gives, which is SB3's."""

import copy
import pickle
from unittest import mock

import my_simulators
import numpy as np
import pytest
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.sac.policies import SACPolicy
from torch.utils._pytree import tree_leaves

from berth.errors import BerthError, RequestError
from berth.jit.program import Backend
from berth.models.normalizers import read_normalizer
from tests.algorithms.parity import close
from tests.simulators.learning import Learner

SHAPES = (
    "isaac_lab",
    "ManiSkill",
    "Gymnasium",
    "RslRl",
    "OlderRslRl",
)
ROLLOUT = ("observations", "actions", "rewards", "episode_starts", "advantages", "returns")
REPLAY = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def alike(ours, theirs, what):
    for mine, other in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        close(mine, other, what)


def both(case, rollouts, callback=None):
    models = []
    for on_host in (False, True):
        more = " engine=sb3" if on_host else ""
        callbacks = [callback()] if callback else []
        learner = Learner(case + more, on_host=on_host, callbacks=callbacks)
        assert on_host or learner.data.value == "tensors"
        models.append(learner.collect(rollouts))
    return models


def assert_same_state(ours, theirs):
    alike(ours._last_obs, theirs._last_obs, "the last observations")
    episodes = [[(e["r"], e["l"]) for e in model.ep_info_buffer] for model in (ours, theirs)]
    assert len(episodes[0]) >= 16
    close(*episodes, "episodes")
    assert list(ours.ep_success_buffer) == list(theirs.ep_success_buffer)
    if normalizer := theirs.get_vec_normalize_env():
        mine, probe = ours.get_vec_normalize_env(), normalizer.old_obs
        alike(mine.normalize_obs(probe), normalizer.normalize_obs(probe), "the statistics")
        close(mine.ret_rms.var, normalizer.ret_rms.var, "the returns' variance")


@pytest.mark.parametrize("more", ["", "env.normalize=true"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_a_rollout_is_sb3s(shape, more):
    if more and not shape.startswith(("ManiSkill", "Gymnasium")):
        # A step's own observation stands in for the last. The host normalises it one step later.
        more = "env.normalize.norm_obs=false"
    ours, theirs = both(f"ppo {shape} {more}", 2)
    for name in ROLLOUT:
        alike(getattr(ours.rollout_buffer, name), getattr(theirs.rollout_buffer, name), name)
    assert_same_state(ours, theirs)


@pytest.mark.parametrize(
    "case", ["sac isaac_lab env.normalize=true", "td3 ManiSkill", "sac Gymnasium algo.train_freq=2"]
)
def test_the_replay_buffer_is_sb3s(case):
    ours, theirs = both(case, 60)
    for name in REPLAY:
        alike(getattr(ours.replay_buffer, name), getattr(theirs.replay_buffer, name), name)
    assert_same_state(ours, theirs)
    saved = pickle.loads(pickle.dumps(ours.replay_buffer))
    assert (isinstance(saved, ReplayBuffer), type(saved)) == (True, type(theirs.replay_buffer))
    assert (saved.pos, saved.full) == (theirs.replay_buffer.pos, True)


def test_a_batch_is_drawn_and_normalised_as_sb3_does():
    model = Learner("sac ManiSkill env.normalize=true").collect(20)
    torch.manual_seed(0)
    steps, envs = torch.randint(20, (200,)), torch.randint(8, (200,))
    torch.manual_seed(0)
    ours = model.replay_buffer.sample(200, model.env)
    stock = copy.copy(model.replay_buffer)
    with mock.patch.object(np.random, "randint", return_value=envs.numpy()):
        theirs = stock._get_samples(steps.numpy(), model.env)
    alike(ours[:5], theirs[:5], "the batch")


@pytest.mark.parametrize("case", ["ppo ManiSkill env.normalize=true", "ppo isaac_lab", "sac RslRl"])
def test_a_callback_sees_and_edits_what_it_would_under_sb3(case):
    ours, theirs = both(case, 1 if "ppo" in case else 16, my_simulators.Meddler)
    for mine, other in zip(ours.seen, theirs.seen, strict=True):
        for name, value in other.items():
            alike(mine[name], value, name)
    if "ppo" in case:
        advantages = next(ours.rollout_buffer.get(None)).advantages.sort().values
        close(advantages, np.sort(theirs.rollout_buffer.advantages, None), "advantages")
    else:
        for name in REPLAY:
            alike(getattr(ours.replay_buffer, name), getattr(theirs.replay_buffer, name), name)
    assert_same_state(ours, theirs)


@pytest.mark.parametrize(("algo", "rollouts"), [("ppo", 2), ("sac", 20)])
def test_a_callback_finds_the_model_and_the_normaliser_up_to_date(algo, rollouts):
    ours, theirs = both(f"{algo} ManiSkill env.normalize=true", rollouts, my_simulators.Peeker)
    alike(ours.seen, theirs.seen, "what it saw")
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("backend", ["native", "eager"])
@pytest.mark.parametrize("algo", ["ppo", "a2c", "sac", "td3"])
@pytest.mark.slow
def test_it_learns_there_and_after_falling_back(algo, backend):
    learner = Learner(f"{algo} ManiSkill env.normalize=true", Backend(backend))
    first = learner.model.policy.parameters_to_vector()
    second = learner.learn(3).policy.parameters_to_vector()
    assert (learner.engine.changes, (first != second).any()) == ([], True)
    with mock.patch.object(torch.Tensor, "backward", lambda loss: torch.autograd.backward(loss)):
        third = learner.learn(3).policy.parameters_to_vector()
    assert (learner.engine.backend, np.isfinite(third).all()) == (None, True)
    assert (second != third).any()


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("ppo ManiSkill env.frame_stack=2", "VecFrameStack works on the host"),
        ("ppo ManiSkill algo.use_sde=true", "gSDE"),
        ("ppo ManiSkill engine=sb3", "SB3's own code collects"),
        ("sac ManiSkill algo.n_steps=2", "NStepReplayBuffer"),
        ("td3 ManiSkill algo.action_noise.type=ornstein_uhlenbeck", "Ornstein"),
    ],
)
def test_what_works_on_the_host_still_trains_and_says_why(case, why):
    learner = Learner(case)
    assert (learner.data.value, why in learner.data.why) == ("host", True)
    assert learner.learn(4)._n_updates


@pytest.mark.parametrize("algo", ["ppo", "td3 algo.learning_starts=999"])
def test_a_nan_is_named_before_anything_is_saved(algo):
    name, *more = algo.split()
    learner = Learner(" ".join([name, "RslRl", "env.kwargs.fault=5", *more]))
    with pytest.raises(BerthError, match=r"Env 3 returned an observation with NaN.* at step \d"):
        learner.collect(9)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("sac isaac_lab env.action_limit=null", "env.action_limit=1"),
        ("ppo isaac_lab policy.actor_obs=[polcy]", "Did you mean policy"),
        ("ppo ManiSkill policy.critic_obs=[x]", "not a dict"),
        ("ppo Gymnasium algo.random_episode_ages=true", "cannot age"),
        ("ppo Nested env.kwargs.fault=more", r"policy.actor_obs=\[height_scan,policy_at\]"),
        ("ppo isaac_lab vecenv=dummy", "Use vecenv=native"),
        ("ppo isaac_lab vecenv=dummy vecenv.n_envs=5000", "Only a batched env"),
    ],
)
def test_what_cannot_work_is_refused(case, message):
    with pytest.raises(RequestError, match=message):
        Learner(case)


@pytest.mark.parametrize(
    ("case", "message"),
    [("Averaged", "returned 1 rewards"), ("ManiSkill env.kwargs.fault=last", "Env 3 .* NaN")],
)
def test_a_wrong_result_is_blamed_on_the_env(case, message):
    with pytest.raises(BerthError, match=message):
        Learner(f"ppo {case}").collect()


def test_episodes_start_at_random_ages_and_the_limit_on_envs_is_65536():
    model = Learner("ppo RslRl vecenv.n_envs=65536 algo.random_episode_ages=true").model
    [ages] = model.env.get_attr("episode_length_buf", 0)
    assert ages.bincount().tolist() == pytest.approx([65536 / 7] * 7, rel=0.05)


class Keeping(BaseCallback):
    """It holds the normaliser and the buffer from the start, and may change the model once."""

    def __init__(self, change=None):
        super().__init__()
        self.change = change

    def _on_training_start(self):
        self.model.seen = []
        self.envs = self.training_env
        self.buffer = getattr(self.model, "rollout_buffer", None) or self.model.replay_buffer

    def _on_step(self):
        if self.n_calls == 5 and self.change:
            self.change(self)
        if self.n_calls % 7 == 0:
            self.model.seen.append([self.envs.obs_rms.mean, self.buffer.rewards[:5].copy()])
        return True


def halve_rewards_in_add(callback):
    add, place = callback.buffer.add, 3 if hasattr(callback.model, "replay_buffer") else 2
    callback.buffer.add = lambda *a: add(*a[:place], a[place] / 2, *a[place + 1 :])


def halve_stored_actions(callback):
    store = callback.model._store_transition
    callback.model._store_transition = lambda b, a, *rest: store(b, a / 2, *rest)


@pytest.mark.parametrize(
    ("algo", "change"),
    [
        *(("ppo", change) for change in (None, halve_rewards_in_add)),
        *(("td3", change) for change in (None, halve_rewards_in_add, halve_stored_actions)),
    ],
)
def test_what_a_callback_keeps_stays_true_and_what_it_replaces_is_called(algo, change):
    case = f"{algo} ManiSkill env.normalize=true"
    ours, theirs = both(case, 2 if algo == "ppo" else 30, lambda: Keeping(change))
    alike(ours.seen, theirs.seen, "what it saw")
    name = "rollout_buffer" if algo == "ppo" else "replay_buffer"
    for column in ("actions", "rewards"):
        alike(*(getattr(getattr(model, name), column) for model in (ours, theirs)), column)
    assert_same_state(ours, theirs)
    assert (ours.fast_engine.device_envs is None) == bool(change)


def test_the_normaliser_is_saved_as_sb3s_own(tmp_path):
    learner = Learner("ppo ManiSkill env.normalize=true")
    envs = learner.learn(1).env
    envs.save(tmp_path / "saved.pkl")
    loaded = pickle.loads((tmp_path / "saved.pkl").read_bytes())
    assert (type(loaded), loaded.obs_rms.count > 100) == (VecNormalize, True)
    assert b"berth" not in (tmp_path / "saved.pkl").read_bytes()
    [moments] = read_normalizer(tmp_path / "saved.pkl").observations.values()
    assert (moments["mean"] == envs.obs_rms.mean).all()


class Doing(BaseCallback):
    """Calls a function at the tenth step, or as a rollout ends, and keeps what that returns."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        if self.n_calls == 10 and self.function is not edit_the_last_observations:
            self.model.seen = self.function(self)
        return True

    def _on_rollout_end(self):
        if self.function is edit_the_last_observations:
            self.function(self)


class Forwarding(BaseCallback):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def _init_callback(self):
        self.child.init_callback(self.model)

    def update_child_locals(self, names):
        self.child.update_locals(names)

    def _on_step(self):
        return self.child.on_step()


def reset(c):
    c.model._last_obs = c.training_env.reset()


def evaluate_on_them(c):
    return evaluate_policy(c.model, c.training_env, 8)


def stop_normalising(c):
    c.training_env.norm_obs = False


def edit_the_raw_step(c):
    c.training_env.old_reward[:] = 7
    c.training_env.old_obs[2] = 3


def end_an_episode(c):
    c.locals["dones"][:4] = True, False, True, False


def count_episodes(c):
    return c.model._episode_num, c.locals.get("num_collected_episodes", 0)


def edit_the_last_observations(c):
    c.locals["new_obs"][0] = 0.5


def shift_one_envs_noise(c):
    c.model.action_noise.noises[3]._mu = np.full(2, 0.5)


@pytest.mark.parametrize("algo", ["ppo", "td3 algo.train_freq=16 algo.action_noise.std=1e-9"])
@pytest.mark.parametrize(
    "function",
    [
        *(reset, evaluate_on_them, stop_normalising, edit_the_raw_step, end_an_episode),
        *(count_episodes, edit_the_last_observations, shift_one_envs_noise),
    ],
)
@pytest.mark.slow
def test_a_callback_may_use_the_envs_and_the_model_as_under_sb3(algo, function):
    name, *more = algo.split()
    function = count_episodes if (name, function) == ("ppo", shift_one_envs_noise) else function
    case = " ".join([name, "ManiSkill", "env.normalize=true", *more])
    forwards = function is count_episodes and name == "ppo"
    ours, theirs = both(
        case, 2, lambda: Forwarding(Doing(function)) if forwards else Doing(function)
    )
    alike(*(getattr(model, "seen", None) or [] for model in (ours, theirs)), "what it saw")
    buffer, columns = ("rollout_buffer", ROLLOUT) if name == "ppo" else ("replay_buffer", REPLAY)
    for column in columns:
        alike(*(getattr(getattr(model, buffer), column) for model in (ours, theirs)), column)
    assert_same_state(ours, theirs)
    assert ours._episode_num == theirs._episode_num


@pytest.mark.parametrize("method", ["predict", "obs_to_tensor", "scale_action", "unscale_action"])
def test_a_policy_that_predicts_in_its_own_way_collects_on_the_host(method, monkeypatch):
    stock = getattr(SACPolicy, method)
    own = type("Own", (SACPolicy,), {method: lambda *given, **named: stock(*given, **named)})
    monkeypatch.setattr(my_simulators, "Own", own, raising=False)
    assert (
        "your policy predicts" in Learner("sac ManiSkill policy.class=my_simulators.Own").data.why
    )
