import importlib.util

import gymnasium as gym
import pytest

from berth.config.algorithms import ALGOS, OffPolicy, OnPolicy
from berth.config.presets import ATARI, catalogue
from berth.config.suites import suite_of
from berth.devices.learner_setup import choose_engine
from berth.jit.program import Backend
from berth.sb3.algorithm import engine_of
from berth.sb3.audit import audit
from berth.sb3.build import build_model
from berth.sb3.compatibility import choose_policy
from tests.making import config, vec_env, wrap

MODULES = {"atari": "ale_py", "box2d": "Box2D", "mujoco": "mujoco"}


def shortened(algo):
    """Less data before the first update, and smaller batches; the networks are the preset's."""
    kind = ALGOS[algo]
    if issubclass(kind, OffPolicy):
        keys = "buffer_size=64 learning_starts=2 train_freq=2 gradient_steps=2 batch_size=4"
    elif issubclass(kind, OnPolicy):
        keys = "n_steps=2 batch_size=4 n_epochs=1 n_critic_updates=1 cg_max_steps=2"
    else:
        keys = "n_delta=1 n_top=1"
    own = [f"algo.{key}" for key in keys.split() if key.split("=")[0] in kind.__dataclass_fields__]
    own += ["algo.learning_rate=1e-4", f"vecenv.n_envs={1 if algo == 'ars' else 2}"]
    return [*own, "vecenv=dummy", "env.kwargs.max_episode_steps=20"]


@pytest.mark.parametrize(("algo", "name"), catalogue())
def test_every_preset_gets_through_its_first_update(algo, name):
    ids = [spec.id for spec in gym.registry.values() if (spec.namespace, spec.name) == (None, name)]
    env = "ALE/Pong-v5" if name == ATARI else max(ids)
    needed = [
        MODULES.get(suite_of(env).extra),
        *["sb3_contrib"] * ("contrib" in ALGOS[algo].target),
    ]
    if not all(map(importlib.util.find_spec, filter(None, needed))):
        pytest.skip(f"needs {needed}")
    settings = config(f"algo={algo}", f"env={env}", *shortened(algo))
    envs = wrap(vec_env(settings), settings)
    policy = choose_policy(settings, envs.observation_space)
    chosen = choose_engine(settings, policy, on_gpu=True)
    backend = chosen.backend and Backend(chosen.backend, chosen.graphs)
    model = build_model(settings, envs, policy, "cuda:0", backend)
    assert audit(model) == []
    before = model.policy.parameters_to_vector()
    model.learn(4)
    assert model._n_updates > 0
    assert getattr(engine_of(model), "backend", None) == backend
    assert algo in ("trpo", "ars") or (model.policy.parameters_to_vector() != before).any()
