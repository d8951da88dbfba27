"""Lay out which run held which GPU, and when."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from app.reports.charts import Ticks, scale
from app.reports.groups import Section
from app.reports.runs import Run

LEFT, RIGHT = 150, 1080


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    run: Run
    section: int
    group: int


@dataclass(frozen=True)
class Timeline:
    began: str
    lanes: list[tuple[str, list[Bar]]]  # a device has several where runs shared it
    ticks: Ticks


def timeline(sections: list[Section]) -> Timeline | None:
    held: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for s, section in enumerate(sections):
        for g, group in enumerate(section.groups):
            for run in group.runs:
                with contextlib.suppress(KeyError, TypeError, ValueError):
                    for stay in run.record["stays"]:
                        times = [
                            datetime.fromisoformat(stay[k]).timestamp() for k in ("from", "until")
                        ]
                        for device in stay["gpus"] or ["CPU"]:
                            held[stay["host"], device].append((*times, run, s, g))
    if not held:
        return None
    first = min(stay[0] for stays in held.values() for stay in stays)
    last = max(stay[1] for stays in held.values() for stay in stays)
    place, ticks = scale(0, last - first, LEFT, RIGHT, clock=True)
    several = len({host for host, _ in held}) > 1
    lanes = []
    for (host, device), stays in sorted(held.items()):
        ends: list[float] = []
        rows: list[list[Bar]] = []
        for start, end, *whose in sorted(stays, key=lambda stay: stay[0]):
            row = next((n for n, free in enumerate(ends) if free <= start), len(ends))
            ends[row : row + 1] = [end]
            rows += [[]] * (row == len(rows))
            x = place(start - first)
            rows[row].append(Bar(round(x, 1), round(max(place(end - first) - x, 0.5), 1), *whose))
        name = f"{host}: {device}" if several else device
        lanes += [(name * (n == 0), bars) for n, bars in enumerate(rows)]
    began = datetime.fromtimestamp(first, timezone.utc)
    return Timeline(f"{began:%Y-%m-%d %H:%M} UTC", lanes, ticks)
