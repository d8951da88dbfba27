from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.devices.gpu import GIB, MASK
from berth.devices.leases import Holder
from berth.devices.planner import settle
from berth.devices.rendering import EglDevice, Rendering
from berth.errors import RequestError
from tests.making import cards, config, node, plan_for
from tests.simgpu import card, mig_slice

AT_START = "decided at start"
OWN = "env=my_envs:Simulator-v0"


def learner(plan, setup=None):
    """What plan.json says of it."""
    return SimpleNamespace(**plan.as_json(setup or plan.expected)["processes"][0]["planned"])


def masks(plan):
    return {process.name: process.variables[MASK] for process in plan.processes}


def test_each_role_gets_its_own_card():
    roles = ("device.learner=1", "device.envs=2", "device.eval=3", "vecenv.workers=2")
    assert masks(plan_for(config(*roles), node())) == {
        "learner": card(1),
        "env worker 0": card(2),
        "env worker 1": card(2),
        "evaluator": card(3),
    }


def test_evaluation_stays_in_the_learner_when_its_device_is_the_same():
    assert masks(plan_for(config("device=2", "device.eval=2"), node())) == {"learner": card(2)}


@pytest.mark.parametrize(
    ("overrides", "torch_cuda", "device", "takes_card"),
    [
        ((), True, "cpu", False),
        (("policy.net_arch=[1024]",), True, "cuda:0", True),
        (("algo=sac", "env=Pendulum-v1"), True, "cuda:0", True),
        (("algo=sac", "env=Pendulum-v1"), False, "cpu", False),
        (("env=ALE/Pong-v5",), True, "cuda:0", True),
        ((OWN,), True, AT_START, True),
        ((OWN,), False, "cpu", True),
        ((OWN, "policy=mlp"), True, "cpu", True),
        (("env.wrappers=[my_envs.Anything]", "policy=mlp"), True, "cpu", True),
    ],
)
def test_auto(overrides, torch_cuda, device, takes_card):
    plan = plan_for(config(*overrides), node(torch_cuda=torch_cuda))
    assert (learner(plan).device, bool(plan.allocation.gpus)) == (device, takes_card)
    assert learner(plan).why.startswith("auto: ")


def test_the_spaces_settle_an_auto_learner():
    plan = plan_for(config(OWN), node())
    assert learner(plan, settle(config(OWN), plan, "mlp")).device == "cpu"
    assert learner(plan, settle(config(OWN), plan, "cnn")).device == "cuda:0"


def test_any_gpu_passes_over_a_full_one():
    gpus = [replace(gpu, used_memory=70 * GIB * (gpu.index < 2)) for gpu in cards()]
    assert learner(plan_for(config("device=cuda"), node(gpus))).device == "cuda:2"


def test_a_sliced_card_stands_for_its_first_slice():
    whole = cards(2)
    slices = [replace(whole[1], uuid=mig_slice(i), parent=card(1)) for i in range(2)]
    assert masks(plan_for(config("device=1"), node([*whole, *slices])))["learner"] == mig_slice(0)


@pytest.mark.parametrize(
    ("overrides", "inventory", "message"),
    [
        (("device=cuda:9",), node(), "Choose from:\n  cuda:0"),
        (("device=cuda:259",), node(), "no such GPU"),
        (("device=9", "device.learner=cpu", "device.envs=cpu"), node(), "no such GPU"),
        ((f"device={card(0)}",), node(allowed={0: cards()[3]}), "no such GPU"),
        (("device=cuda",), node([]), "asks for a GPU, but"),
        (("device=0",), node(torch_cuda=False), "built without CUDA"),
        (("device=cpu", "device.eval=0"), node(torch_cuda=False), "device.eval=cpu"),
        (("device=0",), node(cards(mode="prohibited")), "prohibited"),
        (("device=0", "device.envs=1", "vecenv=dummy"), node(), "Use vecenv=subproc"),
    ],
)
def test_refusals(overrides, inventory, message):
    with pytest.raises(RequestError, match=message):
        plan_for(config(*overrides), inventory)


def test_an_exclusive_card_gets_a_warning():
    [warning] = plan_for(config("device=0"), node(cards(mode="exclusive"))).warnings
    assert "exclusive mode" in warning


@pytest.mark.parametrize(
    ("overrides", "cores", "expected"),
    [
        ((), 8, "dummy"),
        (("env=Hopper-v5", "vecenv.n_envs=4"), 8, "subproc"),
        (("env=Hopper-v5", "vecenv.n_envs=4"), 1, "dummy"),
        (("env=Hopper-v5", "vecenv.n_envs=1"), 8, "dummy"),
        (("device=0", "device.envs=cpu"), 1, "subproc"),
    ],
)
def test_auto_vecenv(overrides, cores, expected):
    assert plan_for(config(*overrides), node(cores=cores)).choices["vecenv"].value == expected


def test_extra_variables_have_defaults_and_the_users_values_are_kept():
    settings = config(OWN, "device=1", "device.learner=cpu", "vecenv=subproc")
    egl = {card(1): EglDevice(index=2, cuda_id=None)}
    plan = plan_for(settings, node(), Rendering(egl))
    assert plan.learner.variables["JAX_PLATFORMS"] == "cpu"
    defaults = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "OMP_NUM_THREADS": "1",
        "OMP_WAIT_POLICY": "passive",
        "MUJOCO_GL": "egl",
        "MUJOCO_EGL_DEVICE_ID": "2",
    }
    assert defaults.items() <= plan.workers[0].variables.items()
    users = dict.fromkeys(defaults, "7")
    kept = plan_for(settings, node(environ=users), Rendering(egl)).workers[0].variables
    assert users.items() <= kept.items()


@pytest.mark.parametrize(
    ("env", "counts_cuda", "expected"),
    [(OWN, True, "0"), (OWN, False, "2"), ("env=shimmy:dm_control/cheetah-run-v0", True, "2")],
)
def test_the_egl_number_is_the_one_that_the_library_counts(env, counts_cuda, expected):
    rendering = Rendering({card(1): EglDevice(2, cuda_id=0)}, mujoco_counts_cuda_ids=counts_cuda)
    variables = plan_for(config(env, "device=1"), node(), rendering).learner.variables
    assert variables["MUJOCO_EGL_DEVICE_ID"] == expected


devices = st.sampled_from(["auto", "cpu", "cuda", "cuda:0", "cuda:1", "cuda:5", card(3)])


@given(
    devices,
    st.tuples(*[st.none() | devices] * 3),
    st.lists(st.sampled_from(cards()), unique=True),
    st.sampled_from([(), (OWN,), ("algo=sac", "env=Hopper-v5")]),
    st.integers(1, 20),
    st.integers(1, 12),
    st.booleans(),
)
def test_any_plan_keeps_the_promises(spec, roles, allowed, task, n_envs, cores, torch_cuda):
    base = config(*task)
    inventory = node(allowed=dict(enumerate(allowed)), cores=cores, torch_cuda=torch_cuda)
    asked = replace(base.device, spec=spec, learner=roles[0], envs=roles[1], eval=roles[2])
    threads = set()
    for name in ("auto", "dummy", "subproc"):
        settings = replace(
            base, device=asked, vecenv=replace(base.vecenv, name=name, n_envs=n_envs)
        )
        try:
            plan = plan_for(settings, inventory)
        except RequestError:
            assert {spec, *roles} - {"auto", "cpu", None}
            continue
        settled = learner(plan, settle(settings, plan, "mlp"))
        assert set(masks(plan).values()) - {""} == {gpu.uuid for gpu in plan.allocation.gpus}
        assert set(masks(plan).values()) <= {"", *(gpu.uuid for gpu in allowed)}
        holders = plan.workers or [plan.learner]
        assert [index for holder in holders for index in holder.envs] == list(range(n_envs))
        assert all(holder.envs for holder in holders)
        if (roles[0] or spec) != "auto":
            assert (settled.device == "cpu") == ((roles[0] or spec) == "cpu")
        if (roles[1] or spec).startswith("cuda:"):
            assert holders[0].gpu == allowed[int((roles[1] or spec)[5:])]
        if (roles[1] or spec) == "cpu":
            assert not any(worker.gpu for worker in plan.workers)
        threads.add(settled.threads)
    assert len(threads) <= 1


def held(*indices):
    return {card(index): [Holder("ada", 1, "node", "/runs/a")] for index in indices}


def test_auto_takes_a_free_card_then_shares_the_emptiest_if_it_may_then_takes_the_cpu():
    settings = config("algo=sac", "env=Pendulum-v1", "device.share=true")
    assert learner(plan_for(settings, node(holders=held(0, 1, 3)))).device == "cuda:2"
    gpus = [replace(gpu, used_memory=(30, 70, 10, 20)[gpu.index] * GIB) for gpu in cards()]
    sharing = plan_for(settings, node(gpus, holders=held(0, 2, 3)))
    assert (learner(sharing).device, sharing.allocation.waiting) == ("cuda:2", False)
    full = plan_for(settings, node(cards(used_memory=70 * GIB)))
    assert (learner(full).device, learner(full).why) == ("cpu", "auto: every GPU is largely full")


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:1"])
def test_every_request_waits_for_a_leased_card_unless_it_shares(device):
    taken, asked = node(holders=held(0, 1, 2, 3)), (OWN, f"device={device}")
    assert plan_for(config(*asked), taken).allocation.waiting
    assert not plan_for(config(*asked, "device.share=true"), taken).allocation.waiting


@pytest.mark.parametrize(
    ("overrides", "training", "evaluation"),
    [
        (("vecenv=subproc", "vecenv.n_envs=20"), 8, 1),
        (("vecenv=subproc", "vecenv.n_envs=20", OWN), 20, 10),
        (("vecenv.n_envs=20", "env.wrappers=[my_envs.Mine]"), 20, 10),
        (("vecenv.n_envs=20", "vecenv.workers=2", OWN), 2, 2),
        (("vecenv.n_envs=3", "eval.background=true", OWN), 3, 3),
        (("vecenv.n_envs=1", OWN), 0, 1),
        (("vecenv=dummy", "vecenv.n_envs=3", OWN), 0, 0),
    ],
)
def test_only_the_standard_suites_share_a_process_unasked(overrides, training, evaluation):
    plan = plan_for(config("device=cpu", *overrides), node())
    assert (len(plan.workers), len(plan.eval_workers)) == (training, evaluation)
