"""The launcher tests that ship with Hydra."""

import pytest
from hydra import version
from hydra.test_utils import launcher_common_tests as suites

from tests.running import ROOT

pytestmark = pytest.mark.slow  # each starts a sweep


@pytest.fixture(autouse=True)
def off_the_real_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture(autouse=True)
def hydras_own_version_base():
    """The suite counts on it, and any test that has composed Berth's config has changed it."""
    version.setbase("1.1")


@pytest.mark.parametrize(("launcher_name", "overrides"), [("gpu", [])])
class TestLauncher(suites.LauncherTestSuite):
    pass


@pytest.mark.parametrize(
    ("launcher_name", "overrides"),
    [("gpu", ["hydra/sweeper=basic", "hydra.sweeper.max_batch_size=2"])],
)
class TestBatches(suites.BatchedSweeperTestSuite):
    pass


@pytest.mark.parametrize(("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=gpu"])])
class TestIntegration(suites.IntegrationTestSuite):
    pass
