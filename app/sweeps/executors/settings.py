"""The keys of `hydra.launcher` for each executor. Their defaults are in conf/hydra/launcher/."""

import math
import operator
import re
from dataclasses import dataclass
from typing import Annotated, Any

from ...config.fields import (
    Count,
    CountOrZero,
    Flag,
    Fraction,
    MaybeText,
    arguments,
    list_of,
    names_a_gpu,
    number,
    optional,
    parse_device,
    whole,
)


def _card(value: object) -> str:
    if not names_a_gpu(device := parse_device(value)):
        raise ValueError("GPUs by number or UUID, such as [1,3]")
    return device


def _word(value: object) -> str:
    """It goes into an #SBATCH comment, which a line break would end."""
    if isinstance(value, list | dict) or not str(value).isprintable():
        raise ValueError("text on one line")
    return str(value)


def _flags(value: object) -> dict[str, Any]:
    if not all(re.fullmatch(r"[a-z][a-z_-]*", name) for name in arguments(value)):
        raise ValueError("sbatch's long options, such as {mail-type: END}")
    return {name: part if part is True else _word(part) for name, part in arguments(value).items()}


def _seconds(limit: str) -> float:
    """Read sbatch's M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Anything else means no limit."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        return math.inf
    days, parts = match[1], [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86_400 * int(days or 0) + sum(map(operator.mul, parts, units)) or math.inf


Word = Annotated[str | None, optional(_word)]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keys that every executor has."""

    retries: Annotated[int, whole(0, 1000)] = 0
    fail_fast: Flag = False


@dataclass(frozen=True)
class LocalSettings(Settings):
    """The keys of `hydra/launcher=gpu`."""

    gpus: Annotated[tuple[str, ...] | None, optional(list_of(_card))] = None
    jobs_per_gpu: Annotated[int, whole(1, 1024)] = 1
    preemptible: Flag = False


@dataclass(frozen=True)
class SlurmSettings(Settings):
    """The keys of `hydra/launcher=slurm`."""

    partition: Word
    account: Word
    qos: Word
    constraint: Word
    gres: Word
    timeout_min: Count
    cpus_per_task: Count
    mem_gb: Annotated[float | None, optional(number(0, above=True))]
    array_parallelism: Count
    signal_delay_s: Count
    max_requeues: CountOrZero
    additional_parameters: Annotated[dict[str, Any], _flags]
    nodes: Count = 1

    def time_limit(self) -> tuple[str, float]:
        """Return the key that sets a job's time limit, and that limit in seconds."""
        if "time" not in self.additional_parameters:
            return "timeout_min", 60 * self.timeout_min
        return "additional_parameters.time", _seconds(str(self.additional_parameters["time"]))


@dataclass(frozen=True)
class RaySettings(Settings):
    """The keys of `hydra/launcher=ray`."""

    address: MaybeText
    num_gpus: Fraction
    num_cpus: Count
    max_restarts: CountOrZero
    init: Annotated[dict[str, Any], arguments]
    max_pending: CountOrZero = 1
