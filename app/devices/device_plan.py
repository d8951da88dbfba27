"""A device plan: plain data that says what each process of a job gets, and why."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..terminal import columns
from .allocation import Allocation
from .gpu import GIB, MASK, Gpu
from .learner_setup import LearnerSetup

FORMAT = 1
ADOPTED = "adopted"
LOSS_IN_PYTHON = "python"
_AT_START = "decided at start"


class Role(enum.Enum):
    """What a process is for. The values are those in plan.json."""

    LEARNER = "learner"
    ENV = "env"
    EVAL = "eval"


@dataclass(frozen=True)
class Rank:
    """One of a run's learners, with its share of the envs."""

    number: int = 0
    count: int = 1
    first_env: int = 0  # the index, among all the run's, of its env 0

    def name_for(self, process: str) -> str:
        """Name one of its processes."""
        if self.count == 1:
            return process
        return f"rank {self.number}" if process == "learner" else f"rank {self.number} {process}"


@dataclass(frozen=True)
class ProcessPlan:
    """What one process is born with."""

    name: str
    role: Role
    gpu: Gpu | None  # the one GPU that it is shown
    gpu_label: str  # that GPU, as the user would type it
    threads: int | None  # None: the learner's setup says
    variables: Mapping[str, str]
    envs: range = range(0)
    why: str = ""
    core: int | None = None  # the one core that it is held to, if any
    follows_learner: bool = False  # whether it computes where the learner's setup says

    def on_gpu(self, setup: LearnerSetup) -> bool | None:
        """Say whether it computes on its GPU; None if that is not settled yet."""
        return setup.on_gpu if self.follows_learner else self.gpu is not None

    def held(self, setup: LearnerSetup, planned: int) -> range:
        """Return its envs. A factory may have made another number than the `planned` one."""
        holds_all = self.role is not Role.EVAL and len(self.envs) == planned
        return range(setup.n_envs) if holds_all and setup.n_envs else self.envs

    def device(self, setup: LearnerSetup) -> str:
        """Say where it computes, for people."""
        return {True: self.gpu_label, False: "cpu", None: _AT_START}[self.on_gpu(setup)]


@dataclass(frozen=True)
class Choice:
    """Something that was chosen for the run, and the reason."""

    value: str
    why: str


@dataclass(frozen=True)
class EngineChange:
    """A moment at which one of the fast engine's assumptions stopped holding, and what it did."""

    timesteps: int
    cause: str
    outcome: str  # ADOPTED, LOSS_IN_PYTHON, or what it fell back to: a back end, or "sb3"

    def __str__(self) -> str:
        outcome = {
            ADOPTED: "The fast engine has adopted the change",
            LOSS_IN_PYTHON: "Your extra loss runs as Python",
            "sb3": "From here on, stock SB3 trains",
        }.get(self.outcome, f"The fast engine falls back to plain {self.outcome}")
        return f"At {self.timesteps:,} steps, {self.cause}. {outcome}."


@dataclass(frozen=True)
class Plan:
    """The processes of a job. It is made once, before any of them starts.

    What depends on the env's spaces is settled later, as a `LearnerSetup`, which changes no mask.
    """

    allocation: Allocation
    learner: ProcessPlan
    workers: tuple[ProcessPlan, ...]  # none: the learner holds the envs
    eval_workers: tuple[ProcessPlan, ...]  # none: evaluation's envs are with its policy
    evaluator: ProcessPlan | None  # runs evaluation's policy, on a device of its own
    eval_envs: int
    learner_has_gpu: bool  # for itself, rather than only for the envs that it holds
    threads_asked: int | None  # for the learner, by the config or by OMP_NUM_THREADS
    expected: LearnerSetup  # as far as it is known without the env's spaces
    choices: Mapping[str, Choice]
    held_envs: str  # where the envs that the learner holds are, should it stay on the CPU
    warnings: tuple[str, ...]
    rank: Rank = Rank()
    others: tuple["Plan", ...] = ()  # of the ranks that this one starts

    @property
    def processes(self) -> list[ProcessPlan]:
        """Every process of its own rank, the learner first."""
        everyone = (self.learner, *self.workers, *self.eval_workers, self.evaluator)
        return [process for process in everyone if process is not None]

    @property
    def n_envs(self) -> int:
        """How many training envs its own rank has."""
        return (self.workers[-1] if self.workers else self.learner).envs.stop

    def as_json(
        self,
        setup: LearnerSetup,
        changes: Sequence[EngineChange] = (),
        observed: Mapping[str, object] | None = None,
        reported: Mapping[int, list[dict[str, Any]]] | None = None,
    ) -> dict[str, Any]:
        """Return what plan.json holds. `observed` is what each process was really seen on.

        `reported` is what the other ranks' `own_json` has given, by their numbers.
        """
        ranks = {plan.rank.number: plan.own_json(setup, observed) for plan in (self, *self.others)}
        by_rank = sorted((ranks | dict(reported or {})).items())
        processes = [process for _, own in by_rank for process in own]
        return {
            "format": FORMAT,
            "processes": sorted(processes, key=lambda each: each["role"] != Role.LEARNER.value),
            "choices": {key: vars(each) for key, each in self._choices(setup, changes).items()},
            "engine_changes": list(map(vars, changes)),
            "warnings": list(self.warnings),
            "node": {"cores": self.allocation.cores, "memory": self.allocation.memory},
        }

    def own_json(
        self, setup: LearnerSetup, observed: Mapping[str, object] | None
    ) -> list[dict[str, Any]]:
        """Return plan.json's entries for the processes of its own rank."""
        return [
            {
                "name": process.name,
                "role": process.role.value,
                "rank": self.rank.number,
                "planned": self._planned(process, setup),
                "observed": (observed or {}).get(process.name),
            }
            for process in self.processes
        ]

    def table(self, setup: LearnerSetup) -> str:
        """Lay the plan out for the terminal."""
        rows: list[tuple[str, ...]] = [("process", "device", "sees", "threads", "envs", "why")]
        rows += [row for plan in (self, *self.others) for row in plan._rows(setup)]
        if not (choices := [(key, c.value, c.why) for key, c in self._choices(setup).items()]):
            return columns(rows)
        cores, memory = self.allocation.cores, self.allocation.memory / GIB
        each = " a rank" if self.rank.count > 1 else ""
        choices.append(("limits", f"{cores} cores{each}", f"{memory:.1f} GiB of memory"))
        return f"{columns(rows)}\n\n{columns(choices)}"

    def _rows(self, setup: LearnerSetup) -> list[tuple[str, ...]]:
        def row(process: ProcessPlan, name: str, envs: int) -> tuple[str, ...]:
            gpu, device = process.gpu, process.device(setup)
            sees = f"GPU {gpu.index}, {gpu.name}, {gpu.uuid[:12]}" if gpu else "no GPU"
            device = device[:12] if device.startswith("MIG-") else device
            threads = str(process.threads or setup.threads or "at start")
            return name, device, sees, threads, str(envs or "-"), self._why(process, setup)

        rows = [row(self.learner, self.learner.name, len(self.learner.held(setup, self.n_envs)))]
        if self.workers:
            rows.append(row(self.workers[0], _named(self.workers), setup.n_envs or self.n_envs))
        if self.eval_workers:
            rows.append(row(self.eval_workers[0], _named(self.eval_workers), self.eval_envs))
        if self.evaluator:
            rows.append(row(self.evaluator, self.evaluator.name, len(self.evaluator.envs)))
        return rows

    def _choices(
        self, setup: LearnerSetup, changes: Sequence[EngineChange] = ()
    ) -> dict[str, Choice]:
        if not (choices := dict(self.choices)):
            return choices
        policy, engine = choices["policy"], setup.engine
        choices["policy"] = Choice(policy.value or setup.policy or _AT_START, policy.why)
        choices["engine"] = Choice("fast" if engine.fast else "sb3", engine.why)
        if engine.fast:
            choices["backend"] = Choice(engine.backend or _AT_START, engine.backend_why)
        for change in changes:
            choice = Choice(change.outcome, f"from {change.timesteps:,} steps on: {change.cause}")
            if change.outcome == "sb3":
                choices["engine"] = choice
                del choices["backend"]
            elif change.outcome not in (ADOPTED, LOSS_IN_PYTHON):
                choices["backend"] = choice
        return choices

    def _why(self, process: ProcessPlan, setup: LearnerSetup) -> str:
        if process is not self.learner:
            return process.why
        return (setup.why or process.why) + (self.held_envs if setup.on_gpu is False else "")

    def _planned(self, process: ProcessPlan, setup: LearnerSetup) -> dict[str, object]:
        gpu = process.gpu
        return {
            "device": process.device(setup),
            "gpu": gpu and {"uuid": gpu.uuid, "index": gpu.index, "name": gpu.name},
            "mask": process.variables[MASK],
            "threads": process.threads or setup.threads,
            "core": process.core,
            "envs": [self.rank.first_env + index for index in process.held(setup, self.n_envs)],
            "variables": dict(process.variables),
            "why": self._why(process, setup),
        }


def _named(workers: Sequence[ProcessPlan]) -> str:
    """Name workers as one row of a table does: `env workers 0-3`."""
    first = workers[0].name
    return first if len(workers) == 1 else f"{first.removesuffix(' 0')}s 0-{len(workers) - 1}"
