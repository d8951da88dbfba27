"""These run on real cards, and in CI on the simulated ones: `make test-device`."""

import os

import pytest

from berth.devices.inventory import take_inventory


@pytest.fixture(scope="session", autouse=True)
def inventory(request):
    found = take_inventory()
    if not found.usable or not found.torch_cuda:
        give_up = pytest.fail if request.config.getoption("--require-gpu") else pytest.skip
        give_up("needs an NVIDIA GPU and a CUDA build of torch")
    return found


@pytest.fixture
def berth(berth, inventory):
    """The command line on this node's driver, under the mask that the tests were given."""
    del berth.env["LD_LIBRARY_PATH"]
    kept = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "SLURM_JOB_ID")
    kept += ("SIMGPU_DIR",)
    berth.env |= {name: os.environ[name] for name in kept if name in os.environ}
    if "SIMGPU_DIR" not in os.environ:  # a real card is tried as a user would
        berth.start_afresh()
    return berth


@pytest.fixture
def simulated():
    """The simulated device's module, or None on a real card."""
    import torch

    return getattr(torch.cuda, "simulated", None)


@pytest.fixture
def last(inventory):
    """The last allowed GPU: the one that a process with no mask is least likely to land on."""
    return inventory.usable[-1]
