"""A device plan: plain data that says what each process of a job gets, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..terminal import columns
from .gpu import GIB, MASK, Gpu

FORMAT = 1
AT_START = "decided at start"
ADOPTED = "adopted"


@dataclass(frozen=True)
class ProcessPlan:
    name: str
    role: str  # "learner", "env" or "eval"
    device: str  # where it computes: "cpu", a GPU as the user would type it, or AT_START
    gpu: Gpu | None  # the one GPU that it is shown
    threads: int | None  # None: AT_START
    variables: Mapping[str, str]
    envs: range = range(0)
    why: str = ""
    core: int | None = None  # the one core that it is held to, if any

    @property
    def torch_device(self) -> str:
        """Under a one-card mask, the card is always number 0."""
        return "cpu" if self.device == "cpu" else "cuda:0"


@dataclass(frozen=True)
class Choice:
    value: str
    why: str


@dataclass(frozen=True)
class EngineChange:
    """Something that the fast engine had assumed stopped being true."""

    timesteps: int
    cause: str
    outcome: str  # ADOPTED, or what it stepped down to: a back end, or "sb3"

    def __str__(self) -> str:
        outcome = {
            ADOPTED: "The fast engine has adopted the change",
            "sb3": "From here on, stock SB3 trains",
        }.get(self.outcome, f"The fast engine steps down to plain {self.outcome}")
        return f"At {self.timesteps:,} steps, {self.cause}. {outcome}."


@dataclass(frozen=True)
class Plan:
    learner: ProcessPlan
    workers: tuple[ProcessPlan, ...]  # none: the learner holds the envs
    eval_worker: ProcessPlan | None  # holds evaluation's envs when the learner holds none
    evaluator: ProcessPlan | None  # holds evaluation's policy and envs, on a device of their own
    eval_envs: int
    choices: Mapping[str, Choice]
    warnings: tuple[str, ...]
    waits: bool  # for a free GPU
    cores: int
    memory: int
    engine_changes: tuple[EngineChange, ...] = ()

    @property
    def processes(self) -> list[ProcessPlan]:
        everyone = (self.learner, *self.workers, self.eval_worker, self.evaluator)
        return [process for process in everyone if process is not None]

    @property
    def gpus(self) -> list[Gpu]:
        return list(dict.fromkeys(p.gpu for p in self.processes if p.gpu is not None))

    def after(self, change: EngineChange) -> "Plan":
        """The plan with the engine and back end that train from that change on."""
        choices = dict(self.choices)
        why = f"from {change.timesteps:,} steps on: {change.cause}"
        if change.outcome == "sb3":
            choices["engine"] = Choice("sb3", why)
            del choices["backend"]
        elif change.outcome != ADOPTED:
            choices["backend"] = Choice(change.outcome, why)
        return replace(self, choices=choices, engine_changes=(*self.engine_changes, change))

    def as_json(self, observed: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "processes": [
                {
                    "name": process.name,
                    "role": process.role,
                    "planned": _planned(process),
                    "observed": (observed or {}).get(process.name),
                }
                for process in self.processes
            ],
            "choices": {key: vars(choice) for key, choice in self.choices.items()},
            "engine_changes": list(map(vars, self.engine_changes)),
            "warnings": list(self.warnings),
            "node": {"cores": self.cores, "memory": self.memory},
        }

    def table(self) -> str:
        rows = [("process", "device", "sees", "threads", "envs", "why")]
        rows.append(_row(self.learner, self.learner.name, len(self.learner.envs)))
        if self.workers:
            count = len(self.workers)
            name = f"env workers 0-{count - 1}" if count > 1 else self.workers[0].name
            rows.append(_row(self.workers[0], name, self.workers[-1].envs.stop))
        rows += [_row(p, p.name, len(p.envs)) for p in (self.eval_worker, self.evaluator) if p]
        choices = [(key, choice.value, choice.why) for key, choice in self.choices.items()]
        if not choices:
            return columns(rows)
        choices.append(("limits", f"{self.cores} cores", f"{self.memory / GIB:.1f} GiB of memory"))
        return f"{columns(rows)}\n\n{columns(choices)}"


def _planned(process: ProcessPlan) -> dict[str, Any]:
    gpu = process.gpu
    return {
        "device": process.device,
        "gpu": gpu and {"uuid": gpu.uuid, "index": gpu.index, "name": gpu.name},
        "mask": process.variables[MASK],
        "threads": process.threads,
        "core": process.core,
        "envs": list(process.envs),
        "variables": dict(process.variables),
        "why": process.why,
    }


def _row(process: ProcessPlan, name: str, envs: int) -> tuple[str, str, str, str, str, str]:
    gpu = process.gpu
    sees = f"GPU {gpu.index}, {gpu.name}, {gpu.uuid[:12]}" if gpu else "no GPU"
    device = process.device[:12] if process.device.startswith("MIG-") else process.device
    return name, device, sees, str(process.threads or "at start"), str(envs or "-"), process.why
