"""Verify placement: compare what each process sees, and what NVML lists, with the plan."""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from ..errors import BerthError
from ..stored.folder import RunFolder
from . import nvml
from .cuda import ProcessReport, observe
from .device_plan import Choice, EngineChange, Plan, ProcessPlan
from .gpu import MASK, Gpu, bare
from .learner_setup import LearnerSetup
from .nvml import Context

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the Linux kernel
log = logging.getLogger(__name__)


class PlacementMonitor:
    """Checks that each process is where its plan put it, and keeps plan.json up to date."""

    def __init__(
        self,
        plan: Plan,
        setup: LearnerSetup,
        gpus: Sequence[Gpu],
        sources: Sequence[Callable[[], dict[str, ProcessReport]]],
        folder: RunFolder | None = None,
    ) -> None:
        """`sources` ask the other processes what they see."""
        self._plan, self._setup, self._gpus = plan, setup, gpus
        self._sources, self._folder = sources, folder
        self._changes: list[EngineChange] = []
        self._observed: dict[str, dict[str, Any]] = {}
        self._choices: dict[str, object] = {}
        self._warned: set[str] = set()
        self._reported: dict[int, list[dict[str, Any]]] = {}  # by the other ranks
        self.apart: Collection[int] = ()  # the ranks that this one has started, by their PIDs

    def as_json(self) -> dict[str, Any]:
        """Return the plan, with what has been observed so far."""
        described = self._plan.as_json(self._setup, self._changes, self._observed, self._reported)
        return described | {"choices": described["choices"] | self._choices}

    def own_json(self) -> list[dict[str, Any]]:
        """Return what plan.json is to say of this rank's processes."""
        return self._plan.own_json(self._setup, self._observed)

    def take_reports(self, reports: Mapping[int, list[dict[str, Any]]]) -> None:
        """Record what the `own_json` of other ranks has given. Each verifies its own processes."""
        self._reported.update(reports)
        self._write()

    def record(self, name: str, choice: Choice) -> None:
        """Record a choice that could only be made once the envs had been reset."""
        self._choices[name] = vars(choice)
        self._write()

    def note(self, change: EngineChange) -> None:
        """Record a change of the engine."""
        self._changes.append(change)
        self._write()

    def check(self) -> None:
        """Ask every process what it sees, and raise if one has opened another GPU."""
        reports = {self._plan.learner.name: observe()}
        for source in self._sources:
            reports |= source()
        verdict = verify(self._plan.processes, reports, self._gpus, self.apart)
        if (observed := self._observed | verdict.observed) != self._observed:
            self._observed = observed
            self._write()
        for doubt in verdict.doubts:
            if doubt not in self._warned:
                self._warned.add(doubt)
                log.warning("%s", doubt)
        if verdict.violations:
            raise BerthError("\n".join(verdict.violations))

    def _write(self) -> None:
        if self._folder:
            self._folder.write_json("plan.json", self.as_json())


@dataclass
class Verdict:
    """What one check of the processes found."""

    observed: dict[str, dict[str, Any]] = field(default_factory=dict)  # by process name
    violations: list[str] = field(default_factory=list)  # confirmed: these stop the run
    doubts: list[str] = field(default_factory=list)


def verify(
    processes: Sequence[ProcessPlan],
    reports: Mapping[str, ProcessReport],
    gpus: Sequence[Gpu],
    apart: Collection[int] = (),
) -> Verdict:
    """Compare each process's own report, and NVML's list of contexts, with the plan."""
    contexts = nvml.read_contexts() if gpus else []
    ours = {report.pid for report in reports.values()}.union(apart)
    trusted = pids_are_the_hosts()
    verdict = Verdict()
    for process in processes:
        if report := reports.get(process.name):
            family = _family(report.pid, ours) if contexts else set()
            listed = [context for context in contexts if context.pid in family]
            judge(process, report, listed, trusted, gpus, verdict)
    return verdict


def judge(
    process: ProcessPlan,
    report: ProcessReport,
    listed: Sequence[Context],
    trusted: bool,
    gpus: Sequence[Gpu],
    verdict: Verdict,
) -> None:
    """Add one process to `verdict`. `listed` is what NVML has under its PID and its children's."""
    own_word = report.cuda or {}
    sees = [gpu for gpu in gpus if bare(gpu.uuid) in own_word]
    graphics = {context.gpu.uuid for context in listed if context.graphics}
    compute = {context.gpu.uuid for context in listed if not context.graphics}
    confirmed = {gpu.uuid for gpu in sees if own_word[bare(gpu.uuid)] or gpu.uuid in compute}
    if trusted:
        confirmed |= compute - graphics  # drivers list some renderers as both

    who = f"The {process.name} (pid {report.pid})"
    planned = str(process.gpu or "no GPU")
    for gpu in gpus:
        if process.gpu and gpu.uuid in (process.gpu.uuid, process.gpu.parent):
            continue
        if gpu.uuid in confirmed:
            verdict.violations.append(
                f"{who} opened a CUDA context on {gpu}, but its plan gives it {planned}. Look for "
                f'code that sets {MASK}; an env should use plain "cuda".'
            )
        elif gpu.uuid in graphics:
            verdict.doubts.append(
                f"{who} seems to render on {gpu}, but its plan gives it {planned}. Check "
                "MUJOCO_EGL_DEVICE_ID, or render in software with MUJOCO_GL=osmesa."
            )
        elif gpu.uuid in compute:
            verdict.doubts.append(
                f"{who} may have a context on {gpu}: NVML lists its PID there, but inside a "
                "container that may be another process. Docker's --pid=host would settle it."
            )
        elif gpu in sees:
            verdict.doubts.append(f"{who} can see {gpu}, but its plan gives it {planned}.")
    if report.mask != process.variables[MASK]:
        verdict.doubts.append(
            f"{who} changed its {MASK} from {process.variables[MASK]!r} to {report.mask!r}."
        )
    verdict.observed[process.name] = {
        "pid": report.pid,
        "mask": report.mask,
        "cuda_started": report.cuda is not None,
        "cuda_sees": [gpu.uuid for gpu in sees],
        "contexts": sorted(confirmed),
        "graphics": sorted(graphics),
        "nvml_pids_trusted": trusted,
        "torch_imported": report.torch_imported,
        "threads": report.threads,
    }


def opened_no_context(folder: Path) -> bool:
    """Say whether a run's plan.json has seen every process, and none computing or rendering."""
    try:
        seen = [p["observed"] for p in json.loads((folder / "plan.json").read_bytes())["processes"]]
    except (OSError, ValueError):
        return False
    return all(each and not each["contexts"] and not each["graphics"] for each in seen)


def pids_are_the_hosts() -> bool:
    """Say whether NVML's PIDs can be compared with ours. In a container or WSL2 they may not."""
    try:
        wsl = "microsoft" in Path("/proc/version").read_text().lower()
        return os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE and not wsl
    except OSError:
        return False


def _family(pid: int, planned: Collection[int]) -> set[int]:
    """`pid` and its descendants, without the branches that have a plan of their own."""
    family = {pid}
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children():
            if child.pid not in planned:
                family |= _family(child.pid, planned)
    return family
