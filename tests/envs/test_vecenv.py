"""Both of our vec-envs, held against SB3's own `DummyVecEnv`."""

import contextlib

import gymnasium as gym
import my_envs
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from berth.errors import BerthError, RequestError
from tests.making import config, vec_env

KINDS = {"dummy": ("vecenv=dummy",), "subproc": ("vecenv=subproc", "vecenv.workers=2")}


@pytest.fixture(params=KINDS)
def make(request):
    with contextlib.ExitStack() as stack:
        usual = ("env=my_envs:Shapes-v0", "vecenv.n_envs=3", *KINDS[request.param])
        yield lambda *more: stack.enter_context(contextlib.closing(vec_env(config(*usual, *more))))


def unordered(observations):
    return dict(observations) if isinstance(observations, dict) else observations


def comparable(step):
    observations, rewards, dones, infos = step
    for info in infos:
        info.get("episode", {}).pop("t", None)
        if "is_success" in info.get("episode", {}):  # as SB3's has it with `info_keywords`
            assert info["episode"].pop("is_success") == info["is_success"]
        info["TimeLimit.truncated"] = bool(info["TimeLimit.truncated"])
    return (unordered(observations), rewards, dones, tuple(infos))


@pytest.mark.parametrize("space", [name for name in my_envs.SPACES if name != "text"])
@pytest.mark.slow
def test_steps_match_sb3(make, space):
    ours = make(f"env.kwargs={{observe: {space}, act: {space}}}")
    stock = DummyVecEnv([lambda: Monitor(gym.make("Shapes-v0", observe=space, act=space))] * 3)
    stock._seeds = list(ours.seed(5))
    assert data_equivalence(ours.reset(), unordered(stock.reset()), exact=True)
    ours.action_space.seed(0)
    pairs = []
    for _ in range(30):
        actions = [ours.action_space.sample() for _ in range(3)]
        if space not in ("dict", "tuple"):
            actions = np.array(actions)
        pairs.append((comparable(ours.step(actions)), comparable(stock.step(actions))))
        assert ours.reset_infos == stock.reset_infos
    # Compared afterwards, so that a later step that overwrites an earlier result is caught.
    assert all(data_equivalence(mine, theirs, exact=True) for mine, theirs in pairs)
    endings = [info for mine, _ in pairs for info in mine[3] if "terminal_observation" in info]
    assert {info["TimeLimit.truncated"] for info in endings} == {True, False}


def test_actions_keep_the_type_that_they_were_given_in(make):
    envs = make("env.kwargs.act=box64")
    envs.reset()
    for dtype in (np.float32, np.float64, np.float16):
        assert envs.step(np.ones((3, 2), dtype))[3][2]["action"].dtype == dtype


def test_attributes_and_methods(make):
    envs = make()
    envs.set_attr("gain", 2.0, indices=[2])
    assert envs.get_attr("gain") == [1.0, 1.0, 2.0]
    assert envs.get_attr("gain", [2, 0]) == [2.0, 1.0]
    assert envs.env_method("scale", 3, by=10, indices=-1) == [60.0]
    envs.set_attr("hook", lambda: 4)
    assert envs.env_method("hook") == [4, 4, 4]
    assert (envs.has_attr("gain"), envs.has_attr("nothing")) == (True, False)
    with pytest.raises(AttributeError):
        envs.get_attr("nothing")
    assert envs.get_attr("gain") == [1.0, 1.0, 2.0]
    assert envs.env_is_wrapped(gym.wrappers.TimeLimit) == [True] * 3
    assert envs.env_is_wrapped(gym.wrappers.ClipAction, 1) == [False]


def test_large_messages_arrive_whole(make):
    envs, large = make(), np.arange(1_000_000)
    envs.set_attr("large", large)
    assert all(np.array_equal(copy, large) for copy in envs.get_attr("large"))


def test_options_are_used_once(make):
    envs = make()
    envs.set_options({"level": 2})
    for expected in ({"level": 2}, None):
        envs.reset()
        assert [info["options"] for info in envs.reset_infos] == [expected] * 3


def test_render_tiles_every_env(make):
    envs = make("env.kwargs.render_mode=rgb_array")
    envs.reset()
    envs.set_attr("gain", 9, 1)
    assert envs.render()[::4, ::4, 0].tolist() == [[1, 9], [1, 0]]


def test_episode_returns_are_the_envs_own_even_when_a_wrapper_ends_them(make):
    limit = "{gymnasium.wrappers.TimeLimit: {max_episode_steps: 3}}"
    envs = make("env=CartPole-v1", f"env.wrappers=[{{my_envs.ScaleReward: {{by: 5}}}}, {limit}]")
    envs.reset()
    *_, (_, rewards, _, infos) = [envs.step(np.zeros(3, int)) for _ in range(3)]
    assert (rewards[0], infos[0]["episode"]["r"], infos[0]["episode"]["l"]) == (5, 3, 3)


def test_neighbouring_seeds_share_no_stream(make):
    envs = make()
    seeds = [seed for run in range(50) for seed in envs.seed(run)]
    assert len(set(seeds)) == len(seeds)


def test_an_exception_arrives_with_its_env_and_traceback(make):
    envs = make("env=CartPole-v1")
    envs.reset()
    with pytest.raises(BerthError, match=r"(?s)Env 2 failed in step.*cartpole.py.*AssertionError"):
        envs.step(np.array([0, 0, 7]))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env=my_env:Shapes-v0", "there is no module my_env"),
        ("env=my_envs:Shape-v0", "Did you mean my_envs:Shapes-v0"),
        ("env.kwargs.colour=red", "'colour'.*env.kwargs"),
        ("env.kwargs.observe=text", "no fixed size"),
        ("env.wrappers=[my_envs.ScaleRewards]", "Did you mean ScaleReward"),
        ("env.wrappers=[my_envs.ScaleReward]", "It takes by"),
    ],
)
@pytest.mark.slow
def test_bad_requests(make, override, message):
    with pytest.raises(RequestError, match=message):
        make(override)


def test_a_replaced_workers_episodes_end_as_truncated():
    settings = config("env=CartPole-v1", "vecenv.n_envs=4", "vecenv.workers=2", "vecenv.restarts=1")
    with contextlib.closing(vec_env(settings)) as envs:
        before = envs.reset()
        after, rewards, dones, infos = envs.step(np.array([0, 0, 0, 7]))
        assert (dones.tolist(), rewards.tolist()) == ([False, False, True, True], [1, 1, 0, 0])
        assert infos[2]["TimeLimit.truncated"]
        assert np.array_equal(infos[2]["terminal_observation"], before[2])
        assert not np.array_equal(after[2], before[2])
        assert not envs.step(np.zeros(4, int))[2].any()
