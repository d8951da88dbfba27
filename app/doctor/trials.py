"""Train a few steps on each GPU with a real learner and worker, and see where they ran."""

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..devices.gpu import Gpu
from ..devices.inventory import Inventory
from ..errors import describe
from ..process.child import ChildError
from ..process.parent import Child, ChildLost
from .checks import Finding

Train = Callable[[list[str]], None]  # trains one run, given its command-line overrides

_SECONDS = 300
_GRAPHS = "engine.cuda_graphs=true"
_NO_GRAPHS = "engine.cuda_graphs=false"
_SHORT = ("total_timesteps=96", "algo.batch_size=16", "eval.every=0", "checkpoint.every=0")
_PPO = ("env=berth.doctor.probe:Probe-v0", "vecenv=subproc", "algo.n_steps=32", "algo.n_epochs=2")
_SAC = ("algo=sac", "env=Pendulum-v1", "preset=none", "algo.learning_starts=90")
_TWO_RANKS = ("preset=none", "vecenv=dummy", "vecenv.n_envs=2", "algo.n_steps=16", _NO_GRAPHS)


def try_devices(inventory: Inventory, train: Train) -> Iterator[Finding]:
    """Run short trainings on each allowed GPU, or else on the CPU, and yield a finding for each."""
    if not inventory.usable:
        yield _trial(train, "the CPU", None, [*_PPO, "device=cpu", "env.kwargs.context=false"], [])
    for gpu in inventory.usable:
        name, on_it = inventory.label(gpu), f"device={gpu.uuid}"
        if inventory.holders_of(gpu):
            found = f"it was not tried, as it is leased ({inventory.who_has([gpu]).strip()})"
            yield Finding(
                f"training on {name}", found, "warning", "Run this again when it is free."
            )
            continue
        if not inventory.torch_cuda:
            overrides = [*_PPO, on_it, "device.learner=cpu", "env.kwargs.context=true"]
            yield _trial(train, f"{name}, envs only", gpu, overrides, ["env"])
            continue
        roles = ["learner"] if inventory.is_exclusive(gpu) else ["learner", "env"]
        overrides = [*_PPO, on_it, f"env.kwargs.context={'env' in roles}"]
        yield _trial(train, name, gpu, [*overrides, _NO_GRAPHS], roles)
        yield _trial(train, f"{name}, CUDA graphs", gpu, [*overrides, _GRAPHS], roles)
        # SAC's update uses kernels that PPO's does not.
        yield _trial(train, f"{name}, SAC", gpu, [*_SAC, on_it], ["learner"])
    yield from _try_ranks(inventory, train)


def _try_ranks(inventory: Inventory, train: Train) -> Iterator[Finding]:
    """Train on two ranks: on two free cards, or else on one, or else on the CPU."""
    free = [gpu for gpu in inventory.usable if inventory.torch_cuda and inventory.is_free(gpu)]
    gpus = [*free, *(gpu for gpu in free if not inventory.is_exclusive(gpu))][:2]
    overrides = [*_TWO_RANKS, "device=cpu", "device.count=2"]
    where, kinds = "the CPU", ["gloo"]
    if len(gpus) == 2:
        overrides = [*_TWO_RANKS, f"device=[{gpus[0].uuid},{gpus[1].uuid}]", "device.share=true"]
        where = " and ".join(dict.fromkeys(map(inventory.label, gpus)))
        kinds += ["nccl"] * (gpus[0] != gpus[1])
    wanted = [[gpu.uuid] for gpu in gpus] if len(gpus) == 2 else [[], []]
    for kind in kinds:
        subject = f"training on {where}, two ranks by {kind}"
        command = [*overrides, f"device.collectives={kind.replace('nccl', 'auto')}", *_SHORT]
        plan = _plan_after(train, command)
        if isinstance(plan, str):
            yield Finding(subject, plan, "problem", _rerun(command))
            continue
        seen = [process["observed"]["contexts"] for process in plan["processes"]]
        chosen = plan["choices"]["collectives"]
        if seen != wanted:
            found = f"their contexts were {seen}, not {wanted}"
            yield Finding(subject, found, "problem", _rerun(command))
        elif chosen["value"] != kind:
            remedy = "Runs on several GPUs will be right, but exchange gradients through the host."
            yield Finding(subject, chosen["why"].removeprefix("auto: "), "warning", remedy)
        else:
            yield Finding(subject, "they ended with the same weights")


def _trial(
    train: Train, name: str, gpu: Gpu | None, overrides: list[str], roles: list[str]
) -> Finding:
    """Train briefly in a child process, and judge the plan.json that it leaves."""
    subject, command = f"training on {name}", [*overrides, *_SHORT]
    plan = _plan_after(train, command)
    if isinstance(plan, str):
        return Finding(subject, plan, "problem", _rerun(command))
    return judge(subject, plan, gpu, roles, command)


def _plan_after(train: Train, command: list[str]) -> dict[str, Any] | str:
    """Return the plan.json of a run in a child process, or why it failed."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        child = Child("trial", {}, train, [*command, f"hydra.run.dir={folder}/run"], output=log)
        try:
            child.result(_SECONDS)
            return dict(json.loads(Path(folder, "run/plan.json").read_bytes()))
        except (ChildError, ChildLost) as error:
            return describe(error.original() if isinstance(error, ChildError) else error)
        finally:
            child.kill()


def judge(
    subject: str, plan: dict[str, Any], gpu: Gpu | None, roles: list[str], command: list[str]
) -> Finding:
    """Turn a trial's plan.json into a finding.

    The processes with those `roles` must have had a context on `gpu` alone, and the others none.
    A fast engine that fell back is a warning.
    """
    seen = {process["role"]: process["observed"]["contexts"] for process in plan["processes"]}
    wanted = {role: [gpu.uuid] if gpu and role in roles else [] for role in seen}
    if seen != wanted:
        return Finding(
            subject, f"its contexts were {seen}, not {wanted}", "problem", _rerun(command)
        )
    if causes := [change["cause"] for change in plan["engine_changes"]]:
        remedy = "Runs will be right, but slower."
        found = f"it ran there, but the fast engine fell back ({causes[0]})"
        return Finding(subject, found, "warning", f"{remedy} {_rerun(command)}")
    who = " and ".join("worker" if role == "env" else role for role in roles)
    where = f"the {who} had a context there, and on no other card" if roles else "it trained"
    return Finding(subject, where)


def _rerun(command: list[str]) -> str:
    return f"For the whole story, run: berth {' '.join(command)}"
