"""Every space that Gymnasium has trains, or is refused with a remedy after which it trains."""

import functools
import re
from dataclasses import replace

import my_odd
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch import nn

from berth.envs.adapt import AdaptSpaces, adapt_actions, adapt_observations
from berth.envs.interface import Interface
from berth.envs.pool import start_pool
from berth.envs.vecenv import vec_env_over
from berth.errors import RequestError
from berth.evaluation.episodes import EvaluationEnvs
from berth.jit.program import Backend
from berth.sb3.build import build_model
from berth.sb3.compatibility import choose_policy
from tests.making import config, wrap

pytestmark = pytest.mark.filterwarnings("ignore")

VECTOR, CHOICE = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
OFF_POLICY = "algo.learning_starts=4 algo.buffer_size=16 algo.batch_size=4 algo.train_freq=2"
ALGOS = {
    "ppo": "algo.n_steps=4 algo.batch_size=8 algo.n_epochs=1",
    "dqn": OFF_POLICY,
    "sac": OFF_POLICY,
    "crossq": OFF_POLICY,
    "ppo_lstm": "algo.n_steps=4 algo.batch_size=8 algo.n_epochs=1 policy.lstm_hidden_size=4",
}


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def box(shape, bounds, dtype):
    low, high = bounds if np.dtype(dtype).kind == "f" else (0, 1 if np.dtype(dtype) == bool else 3)
    return spaces.Box(low, high, shape, dtype)


def multi_discrete(shape, count, start, dtype):
    return spaces.MultiDiscrete(np.full(shape, count), dtype, start=np.full(shape, start))


SHAPES = st.sampled_from([(2,), (1,), (), (2, 3), (2, 1, 2)])
STARTS = st.sampled_from([0, 1, -2])
ARRAYS = st.one_of(
    st.builds(
        box,
        SHAPES | st.just((0,)),
        st.sampled_from([(-1, 1), (-2, 0), (1, 1), (-np.inf, np.inf)]),
        st.sampled_from([np.float32, np.float64, np.float16, np.int64, np.uint8, bool]),
    ),
    st.builds(spaces.Discrete, st.integers(1, 4), start=STARTS),
    st.builds(
        multi_discrete, SHAPES, st.sampled_from([2, 70]), STARTS, st.sampled_from([int, np.int8])
    ),
    st.builds(spaces.MultiBinary, st.sampled_from([3, (3,), (2, 2)])),
)
IMAGES = st.sampled_from([(9, 9, 3), (1, 35, 40), (36, 36, 1), (1, 36, 36)]).map(
    lambda s: image(*s)
)
OTHERS = st.sampled_from(
    [
        spaces.Text(3),
        spaces.OneOf([CHOICE, VECTOR]),
        spaces.Sequence(CHOICE),
        spaces.Sequence(VECTOR, stack=True),
        spaces.Graph(VECTOR, CHOICE),
    ]
)
KEYS = st.sampled_from(["a", "b", "a.b", "a_b", "a/b", "", "keys", "type", "_modules", "é ", 0])


def nested(leaves):
    def containers(inner):
        dicts = st.dictionaries(KEYS, inner, min_size=1, max_size=3).map(spaces.Dict)
        return dicts | st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)

    return st.recursive(leaves, containers, max_leaves=4)


def mostly(usual, *rare):
    return st.sampled_from([usual] * 4 + list(rare)).flatmap(lambda strategy: strategy)


def bounded(space):
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: bounded(part) for key, part in space.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(bounded, space))
    return box(space.shape, (-1, 1), space.dtype) if isinstance(space, spaces.Box) else space


@functools.cache
def base(algo, *more):
    usual = "env=my_odd:AnySpaces-v0 vecenv.n_envs=2 policy.net_arch=[4] eval.episodes=2"
    return config(f"algo={algo}", *usual.split(), *ALGOS[algo].split(), "vecenv=dummy", *more)


def train(settings):
    """A few updates, on the fast engine where it applies, and an evaluation."""
    with start_pool(settings, 2) as pool, start_pool(settings, 2, training=False) as eval_pool:
        envs = wrap(vec_env_over(pool, settings), settings)
        policy = choose_policy(settings, envs.observation_space)
        backend = Backend("native") if settings.algo.name in ("ppo", "dqn", "sac") else None
        model = build_model(settings, envs, policy, "cpu", backend).learn(8)
        interface = Interface.asked_by(settings).with_spaces(
            model.observation_space, model.action_space
        )
        episodes = EvaluationEnvs(settings, eval_pool).play(model.policy, interface)
    assert model._n_updates
    assert all(weight.isfinite().all() for weight in model.policy.parameters())
    assert [episode.reward for episode in episodes] == [3, 3]
    return policy


def follow(message, settings):
    """The settings, after doing what a refusal says."""

    def env(**changes):
        return replace(settings, env=replace(settings.env, **changes))

    def wrapper(name):
        return env(wrappers=(*settings.env.wrappers, (name, {})))

    if "Set env.adapt_spaces=true" in message:
        return env(adapt_spaces=True)
    if found := re.search(r"gymnasium\.wrappers\.[\w.]+", message):
        return wrapper(found[0])
    if found := re.search(r"gymnasium\.(\w+)Wrapper of yours", message):
        return wrapper(f"my_odd.Own{found[1]}s")
    if found := re.search(r"Use algo=([\w ]+)", message):
        other = next(name for name in found[1].split() if name in ALGOS)
        return replace(settings, algo=base(other).algo, policy=base(other).policy)
    assert "Give the space finite bounds" in message
    my_odd.SPACES["act"] = bounded(my_odd.SPACES["act"])
    return settings


def refusals_before_it_trains(observe, act, settings):
    my_odd.SPACES.update(observe=observe, act=act)
    refusals = []
    while True:
        try:
            train(settings)
        except RequestError as error:
            assert str(error) not in refusals, "its remedy did not work"
            refusals.append(str(error))
            settings = follow(str(error), settings)
        else:
            return refusals


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(
    nested(mostly(ARRAYS, IMAGES, OTHERS)),
    nested(mostly(ARRAYS, OTHERS)),
    st.sampled_from(list(ALGOS)),
)
@example(spaces.Dict(a=image(36, 36, 1), b=image(1, 36, 36)), CHOICE, "ppo")
@example(VECTOR, spaces.Box(-3e38, 3e38, (1,)), "sac")
@example(spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), "ppo_lstm")
@pytest.mark.slow
def test_any_space_trains_or_is_refused_with_a_remedy_that_works(observe, act, algo):
    refusals_before_it_trains(observe, act, base(algo))


@pytest.mark.parametrize(
    ("observe", "act", "words"),
    [
        (spaces.Discrete(7, start=1), CHOICE, "observation is Discrete(7, start=1)"),
        (spaces.Dict(a=VECTOR, charge=box((), (0, 1), float)), CHOICE, "observation['charge'] is"),
        (spaces.Dict({"a.b": VECTOR}), CHOICE, "observation['a.b'] is"),
        (spaces.Dict(eye=image(9, 9, 3)), CHOICE, "too small for SB3's CNN"),
        (spaces.Dict(a=spaces.Tuple([spaces.Sequence(CHOICE)])), CHOICE, "observation['a'][0] is"),
        (VECTOR, spaces.MultiDiscrete([[2, 3], [4, 2]]), "nvec to be one-dimensional"),
        (VECTOR, spaces.Dict(go=CHOICE, say=spaces.Text(2)), "action['say'] is Text"),
    ],
)
def test_a_refusal_names_the_part_at_fault(observe, act, words):
    [refusal] = refusals_before_it_trains(observe, act, base("ppo"))
    assert words in refusal


@pytest.mark.parametrize("override", ["env.normalize=true", "env.frame_stack=2"])
def test_spaces_are_checked_before_sb3s_wrappers_see_them(override):
    observe = spaces.Dict(arm=spaces.Dict(charge=spaces.Box(0, 1, ())))
    [refusal] = refusals_before_it_trains(observe, CHOICE, base("dqn", override))
    assert "observation['arm'] is" in refusal


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_batched_env_is_adapted_too(mode):
    observe = spaces.Tuple([spaces.Discrete(3, start=5), spaces.Dict(word=spaces.Text(2))])
    act = spaces.Dict(go=VECTOR, gear=spaces.Discrete(3, start=-1))
    batched = base("ppo", "vecenv=native", f"env.kwargs.mode={mode}")
    assert len(refusals_before_it_trains(observe, act, batched)) == 1


def test_an_image_too_small_for_the_cnn_gets_an_mlp():
    my_odd.SPACES.update(observe=image(35, 40, 3), act=CHOICE)
    assert train(base("ppo")) == "mlp"
    assert choose_policy(base("ppo"), image(36, 36, 3)) == "cnn"
    with pytest.raises(RequestError, match=r"36 pixels a side. Use policy=mlp"):
        train(base("ppo", "policy=cnn"))


def test_adapting_keeps_the_meaning_of_each_value():
    level, charge = spaces.Discrete(7, start=1), spaces.Box(0, 1, ())
    my_odd.SPACES["observe"] = spaces.Dict(level=level, arm=spaces.Tuple([charge]))
    space, convert = adapt_observations(my_odd.SPACES["observe"])
    assert space == spaces.Dict(arm_0=spaces.Box(0, 1, (1,)), level=spaces.Discrete(7))
    assert convert({"level": 7, "arm": (0.5,)}, ()) == {"arm_0": [0.5], "level": 6}

    space, convert = adapt_actions(spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 0], [5, 0]]))
    assert space == spaces.MultiDiscrete([2, 3, 4, 2])
    assert convert([1, 2, 3, 0], ()).tolist() == [[1, 2], [8, 0]]

    my_odd.SPACES["act"] = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 9, (1,), int)])
    env = AdaptSpaces(my_odd.AnySpaces())
    assert (env.action_space.low.tolist(), env.action_space.high[-1]) == ([-1, -1, -1, 0], 9)
    env.reset()
    env.step(np.float32([0.9, 0.2, -1, 4.6]))
    assert env.unwrapped.action == (-1, [5])


def test_every_key_that_torch_reserves_is_renamed():
    space, _ = adapt_observations(spaces.Dict(dict.fromkeys(dir(nn.ModuleDict()), CHOICE)))
    assert len(nn.ModuleDict(dict.fromkeys(space.keys()))) == len(dir(nn.ModuleDict()))
