"""Real runs on the simulated node. The evidence is the contexts that were really opened."""

import pytest

from berth.devices.verification import pids_are_the_hosts
from tests.simgpu import card, mig_slice

SIMULATOR = ("env=my_envs:Simulator-v0", "device.learner=cpu", "vecenv=subproc", "vecenv.workers=2")
MASK = "CUDA_VISIBLE_DEVICES"


def test_sb3_2116_workers_open_their_contexts_on_the_card_that_was_asked_for(berth):
    berth.start_afresh()
    node = berth.on_node(mixed=True)
    berth.train(*SIMULATOR, "device=cuda:3")
    learner, *others = [process["observed"] for process in berth.read("plan.json")["processes"]]
    assert node.contexts() == {card(3): {seen["pid"] for seen in others}}
    assert len(others) == 4
    assert (learner["mask"], learner["cuda_started"]) == ("", False)
    for seen in others:
        assert (seen["contexts"], seen["torch_imported"]) == ([card(3)], False)


@pytest.mark.parametrize(
    ("device", "inherited", "expected"),
    [
        ("0", {}, card(0)),
        (card(2), {}, card(2)),
        (card(1)[:12], {}, card(1)),
        (mig_slice(1), {}, mig_slice(1)),
        ("cuda", {MASK: card(2)}, card(2)),
        ("auto", {MASK: card(1)}, card(1)),
        ("cuda:1", {MASK: f"{card(2)[:10]},{card(0)}"}, card(0)),
        ("cuda:0", {MASK: mig_slice(1)}, mig_slice(1)),
        # CUDA's own order is 1, 2, 3, 0 here.
        ("cuda:1", {MASK: "0,3"}, card(0)),
        ("cuda:1", {MASK: "0,2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, card(2)),
        ("cuda:0", {MASK: "0,2", "SLURM_JOB_ID": "7"}, card(0)),
    ],
)
def test_every_form_of_device_and_mask_reaches_its_card(berth, device, inherited, expected):
    node = berth.on_node(mixed=True, mig=2)
    berth.env |= inherited
    berth.train(*SIMULATOR, f"device={device}", "vecenv.workers=1")
    assert set(node.contexts()) == {expected}


def test_dummy_envs_use_the_card_beside_a_learner_on_the_cpu(berth):
    berth.start_afresh()
    node = berth.on_node(mixed=True)
    berth.train(*SIMULATOR[:2], "vecenv=dummy", "device=cuda:3")
    [learner] = berth.read("plan.json")["processes"]
    assert node.contexts() == {card(3): {learner["observed"]["pid"]}}


def test_each_process_has_its_own_variables_before_user_code_is_imported(berth):
    berth.start_afresh()
    berth.on_node()
    berth.env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    berth.train(*SIMULATOR, "env=my_envs:Telltale-v0", "device=2", "device.eval=cpu")
    pids = {p["name"]: p["observed"]["pid"] for p in berth.read("plan.json")["processes"]}
    seen = berth.seen()
    assert set(seen) == set(pids.values()) - {pids["learner"], pids["evaluator"]}
    worker, evaluator = seen[pids["env worker 0"]], seen[pids["eval worker 0"]]
    assert (worker["mask"], evaluator["mask"]) == (card(2), "")
    assert "JAX_PLATFORMS" not in worker["environ"]  # the learner's setting
    assert worker["environ"]["XLA_PYTHON_CLIENT_PREALLOCATE"] == "true"
    assert berth.read("run.json")["eval_return"] > 0


def test_an_env_that_escapes_its_mask_stops_the_run(berth):
    berth.on_node()
    stderr = berth.train(*SIMULATOR, "device=3", f"env.kwargs.mask={card(0)}", code=1).stderr
    assert "env worker 0" in stderr
    assert f"opened a CUDA context on GPU 0 (Simulated A100, {card(0)})" in stderr
    assert berth.read("run.json")["status"] == "failed"
    assert berth.read("plan.json")["processes"][1]["observed"]["contexts"] == [card(0)]


def test_a_process_that_an_env_starts_is_held_to_the_plan_too(berth):
    berth.on_node()
    trusted = pids_are_the_hosts()
    stray = f"env.kwargs.helper_mask={card(1)}"
    assert "context on GPU 1" in berth.train(*SIMULATOR, "device=3", stray, code=trusted).stderr


@pytest.mark.parametrize("command", [(), ("plan",)])
@pytest.mark.parametrize("mask", [None, "", "NoDevFiles"])
def test_ray_50053_a_gpu_that_cannot_be_had_is_never_replaced_by_the_cpu(berth, command, mask):
    if mask is not None:
        berth.on_node()
        berth.env[MASK] = mask
    assert "asks for a GPU" in berth(*command, "device=cuda:0", code=2).stderr
    assert not (berth.cwd / "outputs").exists()


def test_a_learner_on_a_card_that_torch_cannot_use_is_refused(berth):
    berth.on_node()
    assert "device.learner=cpu" in berth.train("device=cuda:3", code=2).stderr
    assert not (berth.out / "model.zip").exists()


def test_a_second_context_on_an_exclusive_card_is_explained(berth):
    berth.on_node(exclusive=[1])
    fails = ("env=my_envs:Faulty-v0", "env.kwargs={fault: busy, at: 0}")
    stderr = berth.train(*SIMULATOR, *fails, "device=1", code=1).stderr
    assert "a second process cannot open a context on it" in stderr
