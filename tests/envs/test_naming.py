"""`env=module:Name` for classes and factories, and what a wrong name or result is told."""

import numpy as np
import pytest

from berth.errors import RequestError
from tests.making import build, config, vec_env


@pytest.mark.parametrize(
    ("overrides", "length"),
    [
        ("env=my_levels:Reacher", 10),
        ("env=my_levels:short", 5),
        ("env=my_levels:Reacher env.kwargs.max_episode_steps=3", 3),
        ("env=my_research:three vecenv=native", 10),
        ("env=my_research:vec_env vecenv=native vecenv.n_envs=2", 10),
    ],
)
def test_it_needs_no_registration(overrides, length):
    envs = vec_env(config("vecenv=dummy", *overrides.split()))
    envs.reset()
    for _ in range(length):
        *_, dones, infos = envs.step(np.zeros(envs.num_envs, int))
    assert dones.all()
    assert (infos[0]["episode"]["l"], infos[0]["episode"]["r"]) == (length, length)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env=my_levels:Reachr", r"Did you mean my_levels:Reacher\?"),
        ("env=my_levels:Hopper", r"or function\.$"),
        ("env=my_levels:CartPol-v1", r"or function\.$"),
        ("env=my_envs:Shape-v0", r"Did you mean my_envs:Shapes"),
        ("env=my_levels:nothing", "returned a NoneType, not an env"),
        ("env=my_levels:Reacher env.kwargs.levl=2", "'levl'.*Check env.kwargs"),
        ("env=my_research:three", "Use vecenv=native"),
        ("env=my_levels:short vecenv=native", "leave vecenv=native out"),
        ("env=my_research:three vecenv=native vecenv.n_envs=2", "makes 3 envs"),
        ("env=my_research:three vecenv=native env.wrappers=[my_levels.Fading]", "vecenv.wrappers"),
        ("vecenv.wrappers=[stable_baselines3.common.vec_env.VecNormalize]", "set env.normalize"),
        ("vecenv.wrappers=[{my_research.Bonus:{sise:1}}]", "It takes size"),
        ("algo.learning_rate=my_research.rump", "Did you mean ramp"),
        ("algo.clip_range=my_research.no_argument", "share of the run that remains"),
    ],
)
def test_what_is_wrong_is_named(overrides, message):
    with pytest.raises(RequestError, match=message):
        build("vecenv=dummy", *overrides.split())
