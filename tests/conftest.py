import os

import pytest
from hypothesis import settings
from torch.distributions import Distribution

from tests import making, simgpu
from tests.running import Berth

# Nothing may leave this machine, and nothing of the developer's set-up may reach a test.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ.pop("WANDB_API_KEY", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail tests/gpu, not skip it")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        slow = "berth" in item.fixturenames or item.get_closest_marker("slow")
        if not slow and item.path.parent.name != "gpu":
            item.add_marker("quick")


@pytest.fixture(scope="session")
def driver_libraries(tmp_path_factory):
    return simgpu.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def berth(tmp_path, driver_libraries):
    """The command line, in a user's folder, on a node with no GPU until `berth.on_node()`."""
    with Berth(tmp_path, driver_libraries) as runner:
        yield runner


@pytest.fixture(autouse=True, scope="session")
def one_torch_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def closed_pools():
    yield
    while making.OPEN_POOLS:
        making.OPEN_POOLS.pop().close()


@pytest.fixture(autouse=True)
def validating_distributions():
    """torch's compiler turns their checks off for the whole process."""
    yield
    Distribution.set_default_validate_args(True)
