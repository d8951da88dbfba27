import pytest

from tests.real_simulators.runs import keep_kernels


@pytest.fixture
def berth(berth):
    berth.start_afresh()
    keep_kernels(berth)
    return berth
