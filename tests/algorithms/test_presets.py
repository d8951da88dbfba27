import inspect

import gymnasium as gym
import pytest
import yaml

from berth.config.algorithms import ALGOS, OffPolicy, Recipe
from berth.config.fields import field_names
from berth.config.presets import ATARI, CONF, catalogue
from berth.sb3.audit import audit
from berth.sb3.build import algorithm_class
from tests.making import build, config

NOT_OURS = {"policy", "env", "policy_kwargs", "tensorboard_log", "verbose", "seed", "device"}


@pytest.mark.parametrize(("algo", "name"), catalogue())
@pytest.mark.slow
def test_every_preset_composes_and_builds_its_model(algo, name):
    ids = [spec.id for spec in gym.registry.values() if (spec.namespace, spec.name) == (None, name)]
    chosen = [f"algo={algo}", f"env={'ALE/Pong-v5' if name == ATARI else max(ids)}"]
    chosen += ["vecenv=dummy", *["algo.buffer_size=100"] * issubclass(ALGOS[algo], OffPolicy)]
    model = build(*chosen)
    settings = config(*chosen)
    assert settings.preset.source.endswith(name)
    assert (type(model), model.n_envs) == (algorithm_class(settings), settings.vecenv.n_envs)
    assert audit(model) == []


@pytest.mark.parametrize("algo", ALGOS)
def test_an_algorithms_keys_and_defaults_are_those_of_its_class(algo):
    env = "Pendulum-v1" if "Box" in ALGOS[algo].actions else "CartPole-v1"
    signature = inspect.signature(algorithm_class(config(f"algo={algo}", f"env={env}")))
    theirs = {name: parameter.default for name, parameter in signature.parameters.items()}
    ours = yaml.safe_load((CONF / f"algo/{algo}.yaml").read_text())
    ours = {k: v for k, v in ours.items() if k not in ("defaults", "name", *field_names(Recipe))}
    if "Box" not in ALGOS[algo].actions:  # gSDE is for continuous actions
        theirs = {k: v for k, v in theirs.items() if "sde" not in k}
    assert ours == {k: v for k, v in theirs.items() if k not in NOT_OURS and k[0] != "_"}
