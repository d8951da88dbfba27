import pytest

from berth.devices.cuda import ProcessReport
from berth.devices.gpu import bare
from berth.devices.nvml import Context
from berth.devices.verification import Verdict, judge
from tests.making import cards, config, node, plan_for

GPUS = cards()
OTHER, OURS = GPUS[0], GPUS[3]
COMPUTE, GRAPHICS = Context(7, OTHER, graphics=False), Context(7, OTHER, graphics=True)


@pytest.mark.parametrize(
    ("own_word", "listed", "trusted", "outcome"),
    [
        (None, [], True, "fine"),
        ({OURS: True}, [Context(7, OURS, False)], True, "fine"),
        (None, [COMPUTE], True, "stop"),
        ({OTHER: True}, [], False, "stop"),
        ({OTHER: False}, [COMPUTE], False, "stop"),
        (None, [COMPUTE], False, "warn"),  # a host PID that happens to be ours in a container
        (None, [GRAPHICS], True, "warn"),
        (None, [COMPUTE, GRAPHICS], True, "warn"),
        ({OTHER: False}, [], True, "warn"),
    ],
)
def test_only_a_confirmed_compute_context_stops_a_run(own_word, listed, trusted, outcome):
    learner = plan_for(config("device=3"), node()).learner
    cuda = own_word and {bare(gpu.uuid): active for gpu, active in own_word.items()}
    verdict = Verdict()
    judge(learner, ProcessReport(7, OURS.uuid, cuda, True, 1), listed, trusted, GPUS, verdict)
    assert (len(verdict.violations), len(verdict.doubts)) == (outcome == "stop", outcome == "warn")
    assert all(OTHER.uuid in message for message in verdict.violations + verdict.doubts)
