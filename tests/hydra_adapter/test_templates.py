"""A sweep's jobs are composed from templates. Each must be what Hydra itself would compose."""

import itertools

import pytest
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from berth.hydra_adapter.compose import resolved, start_hydra
from berth.hydra_adapter.templates import Templates

AXES = {
    "seed": ["0", "1", "007", "1_000", "'3'"],
    "algo.gamma": ["0.9", "1", "9e-1", "null"],
    "algo.learning_rate": ["3e-4", "lin_1e-3", "${algo.gamma}"],
    "total_timesteps": ["1e3", "64", "${seed}"],
    "env.kwargs.name": ["a", "'b c'", "café au lait", "true", r"'\${x}'", "[1]", "{k:1}"],
    "+env.kwargs.g": ["1", "-2.5", "inf", "''"],
    "++env.kwargs.h": ["1", "x/y", "'a,b'"],
    "env.normalize.clip_obs": ["5", "10"],
    "vecenv.n_envs": ["1", "3"],
    "policy.net_arch": ["[8]", "[8,8]", "null"],
    "env.id": ["CartPole-v1", "Pendulum-v1"],
    "device": ["cpu", "0", "cuda:1"],
    "algo": ["ppo", "a2c"],
    "vecenv": ["dummy", "subproc"],
    "preset": ["none", "tuned"],
}
FIXED = [
    "+env.kwargs.copy=${seed}",
    "env=Acrobot-v1",
    "hydra.job.config.override_dirname.exclude_keys=[seed]",
    "hydra.job.config.override_dirname.item_sep=+",
    "eval.every=${total_timesteps}",
    "seed=9",
    "algo=a2c",
    "algo={gamma:0.5}",
    "env.kwargs={name:z}",
]


@st.composite
def grids(draw):
    keys = draw(st.lists(st.sampled_from(sorted(AXES)), min_size=1, max_size=2, unique=True))
    pairs = [[f"{key}={value}" for value in draw(st.permutations(AXES[key]))[:2]] for key in keys]
    fixed = draw(st.lists(st.sampled_from(FIXED), max_size=2, unique=True))
    axes = draw(st.permutations(pairs + [[line] for line in fixed]))
    return fixed, [list(job) for job in itertools.product(*axes)]


def compositions(loader, name, fixed, grid):
    """Check each job against Hydra's own, and return how many Hydra had to compose."""
    setup_globals()
    master = loader.load_configuration(name, fixed, RunMode.MULTIRUN)
    expected = [loader.load_sweep_config(master, job) for job in grid]
    asked, load = [], loader.load_sweep_config
    loader.load_sweep_config = lambda *arguments: asked.append(1) or load(*arguments)
    templates, frozen = Templates(loader, master, grid), []
    for job, hydras in zip(grid, expected, strict=True):
        template, config = templates.compose(job)
        frozen.append(config)
        assert repr(template.values()) == repr(resolved(hydras))
    for config, hydras in zip(frozen, expected, strict=True):
        assert OmegaConf.to_yaml(config.thaw()) == OmegaConf.to_yaml(hydras)
    return len(asked)


@pytest.fixture(autouse=True)
def no_global_hydra():
    yield
    GlobalHydra.instance().clear()


@pytest.mark.slow
@settings(max_examples=8)
@given(grids())
def test_each_jobs_config_is_what_hydra_composes(sweep):
    compositions(start_hydra().config_loader, "config", *sweep)


def test_hydra_composes_once_for_each_choice_of_groups():
    axes = [["algo=ppo", "algo=a2c"], ["algo.gamma=0.9", "algo.gamma=1"]]
    grid = [list(job) for job in itertools.product(*axes)]
    assert compositions(start_hydra().config_loader, "config", [], grid) == 2


def test_a_value_that_a_later_override_replaces_stays_replaced():
    grid = [[f"algo.gamma={gamma}", "algo={gamma:0.5}"] for gamma in (0.9, 1)]
    assert compositions(start_hydra().config_loader, "config", [], grid) == 2


def test_another_applications_jobs_are_what_hydra_composes(tmp_path):
    (tmp_path / "db").mkdir()
    (tmp_path / "db/a.yaml").write_text("port: 1\nurl: host:${db.port}")
    (tmp_path / "db/b.yaml").write_text("port: 2\nurl: ${size}")
    (tmp_path / "app.yaml").write_text(
        "defaults: [{db: a}, _self_]\nsize: 1\ntwice: ${size}${size}"
    )
    start_hydra()
    hydra = Hydra.create_main_hydra2("app", create_config_search_path(f"file://{tmp_path}"))
    axes = [["db=a", "db=b"], ["size=3", "size=x"], ["db.port=5", "db.port=6"]]
    grid = [list(job) for job in itertools.product(*axes)]
    assert compositions(hydra.config_loader, "app", [], grid) == 2
