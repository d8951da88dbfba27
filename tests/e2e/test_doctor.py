import json

import pytest

from berth.devices.device_plan import EngineChange
from berth.doctor.checks import has_kernels
from berth.doctor.trials import judge
from tests.making import cards, config, node, plan_for
from tests.simgpu import card


def examine(berth, code=0):
    report = json.loads(berth("doctor", "--json", code=code).stdout)
    assert all(f["remedy"] for f in report["findings"] if f["verdict"] != "ok")
    return report["gpus"], {f["subject"]: (f["verdict"], f["found"]) for f in report["findings"]}


def test_with_no_gpu_it_trains_on_the_cpu_and_keeps_the_key_to_itself(berth):
    key = berth.env["WANDB_API_KEY"] = "5" * 40
    said = berth("doctor", "--json")
    assert key not in said.stdout + said.stderr
    report = json.loads(said.stdout)
    found = {f["subject"]: (f["verdict"], f["found"]) for f in report["findings"]}
    assert all(f["remedy"] for f in report["findings"] if f["verdict"] != "ok")
    assert (report["gpus"], found["driver"][0]) == ([], "warning")
    assert found["training on the CPU"] == ("ok", "it trained")
    assert found["training on the CPU, two ranks by gloo"][0] == "ok"
    assert found["W&B"] == ("ok", "has an API key")


def test_it_numbers_each_card_and_proves_each_allowed_one(berth):
    torch = pytest.importorskip("torch")
    if torch.version.cuda:
        pytest.skip("a CUDA torch cannot compute on the simulated node")
    node = berth.on_node(mixed=True)
    berth.env["CUDA_VISIBLE_DEVICES"] = "3,1,7"
    gpus, found = examine(berth, code=1)
    numbers = [(gpu["nvidia_smi"], gpu["cuda"], gpu["device"]) for gpu in gpus]
    assert numbers == [(0, 3, "cuda:0"), (1, 0, None), (2, 1, "cuda:1"), (3, 2, None)]
    assert len({gpus[0]["egl"], gpus[2]["egl"], None}) == 3
    assert found["mask"][0] == "warning"
    assert "cuda:0 is GPU 0, cuda:1 is GPU 2" in found["mask"][1]
    assert found["torch"] == ("problem", "built without CUDA")
    assert [found[f"training on cuda:{n}, envs only"][0] for n in (0, 1)] == ["ok", "ok"]
    assert set(node.contexts()) == {card(0), card(2)}


def test_a_torch_that_is_too_new_for_the_driver(berth):
    berth.on_node(gpus=1)
    berth._fake_torch("cuda = '14.1'")
    _, found = examine(berth, code=1)
    assert "too old" in found["torch"][1]
    assert (
        found["training on cuda:0"][0] == found["training on cuda:0, CUDA graphs"][0] == "problem"
    )


def test_a_card_that_torchs_wheel_has_dropped_is_a_problem(berth):
    berth.on_node(gpus=1, old=[0], compute=True)
    verdict, found = examine(berth, code=1)[1]["torch"]
    assert verdict == "problem"
    assert found.endswith("with no kernels for cuda:0 (Simulated V100, sm_70)")


@pytest.mark.parametrize(
    ("built", "capability", "runs"),
    [
        ("sm_75 sm_80 sm_90", (7, 0), False),
        ("sm_75 sm_80 sm_90", (8, 9), True),
        ("sm_75 sm_80 sm_90", (12, 0), False),
        ("sm_90 compute_90", (12, 0), True),
        ("sm_100a sm_120", (10, 3), False),
        ("sm_86 compute_86", (8, 0), False),
    ],
)
def test_which_cards_a_wheel_has_kernels_for(built, capability, runs):
    assert has_kernels(built.split(), capability) == runs


@pytest.mark.parametrize(
    ("learner", "worker", "steps_down", "verdict"),
    [
        ([0], [], False, "ok"),
        ([], [], False, "problem"),
        ([1], [], False, "problem"),
        ([0, 1], [], False, "problem"),
        ([0], [0], False, "problem"),
        ([0], [], True, "warning"),
        ([1], [], True, "problem"),
    ],
)
def test_a_trial_is_judged_by_its_contexts_and_its_engine(learner, worker, steps_down, verdict):
    """The plan is a real one, so that `judge` cannot drift from what a run writes."""
    plan = plan_for(config("device=cuda:0", "vecenv=subproc", "eval.every=0"), node())
    changes = [EngineChange(0, "it failed its check", "sb3")] if steps_down else []
    opened = {"learner": learner, "env": worker}
    observed = {p.name: {"contexts": list(map(card, opened[p.role.value]))} for p in plan.processes}
    written = plan.as_json(plan.expected, changes, observed)
    finding = judge("", written, cards()[0], ["learner"], ["seed=7"])
    assert finding.verdict == verdict
    assert ("it failed its check" in finding.found) == (verdict == "warning")
    assert verdict == "ok" or finding.remedy.endswith("berth seed=7")
