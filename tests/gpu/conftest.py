import os

import pytest

from app.devices.inventory import take_inventory


@pytest.fixture(scope="session")
def inventory():
    found = take_inventory()
    if not found.usable or not found.torch_cuda:
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")
    return found


@pytest.fixture
def berth(berth, inventory):
    """The command line on this node's real driver, under the mask that the tests were given."""
    del berth.env["LD_LIBRARY_PATH"]
    kept = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "SLURM_JOB_ID")
    berth.env |= {name: os.environ[name] for name in kept if name in os.environ}
    return berth


@pytest.fixture
def last(inventory):
    """The last allowed GPU: the one that a process with no mask is least likely to land on."""
    return inventory.usable[-1]
