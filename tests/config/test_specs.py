"""An algorithm is described once, and so is what each key means for resumes and reports."""

import inspect

import pytest
import yaml

from berth.config.algorithms import ALGOS, Recipe
from berth.config.dotted import locate
from berth.config.fields import Mark, field_names, is_under
from berth.config.presets import CONF
from berth.config.schema import Config


def test_each_algorithm_has_a_spec_and_a_file():
    assert {path.stem for path in CONF.glob("algo/*.yaml")} == {*ALGOS, "custom"}


@pytest.mark.parametrize("name", ALGOS)
def test_a_spec_has_its_files_keys_and_its_class_takes_them(name):
    spec = ALGOS[name]
    keys = set(field_names(spec)) - {"class", "kwargs"}
    assert keys == set(yaml.safe_load((CONF / f"algo/{name}.yaml").read_bytes())) - {"defaults"}
    stock = locate(spec.target, "algo")
    assert keys - {"name", *field_names(Recipe)} <= set(inspect.signature(stock).parameters)
    if spec.fast_class:
        assert issubclass(locate(f"berth.sb3.{spec.fast_class}", "algo"), stock)


@pytest.mark.parametrize(
    ("key", "resumable", "pooled"),
    [
        ("algo.gamma", False, False),
        ("env.kwargs.level", False, False),
        ("vecenv.n_envs", False, False),
        ("eval.episodes", False, False),
        ("seed", False, True),
        ("total_timesteps", True, False),
        ("vecenv.workers", True, True),
        ("device.learner", True, True),
        ("tracker.project", True, True),
    ],
)
def test_which_keys_define_the_experiment(key, resumable, pooled):
    assert is_under(key, Config.keys_with(Mark.RESUMABLE)) == resumable
    assert is_under(key, Config.keys_with(Mark.INCIDENTAL)) == pooled
