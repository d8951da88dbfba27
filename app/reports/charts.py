"""Lay out the learning curves, as coordinates for the page's SVG."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .groups import Group, Section
from .reading import Run
from .statistics import interval, mean

COLOURED = 8  # groups; the next ones are drawn faintly, and the rest not at all
_DRAWN = 100
_POINTS = 80
LEFT, RIGHT, TOP, BOTTOM = 52, 520, 10, 270
STEPS, SECONDS = 0, 1

Ticks = list[tuple[float, str]]
LANES_LEFT, LANES_RIGHT = 150, 1080


@dataclass(frozen=True)
class Line:
    group: int  # its place in the section
    points: str
    band: str
    unfinished: bool


@dataclass(frozen=True)
class Chart:
    lines: list[Line]
    x_ticks: Ticks
    y_ticks: Ticks


def chart(groups: Sequence[Group], metric: str, axis: int) -> Chart | None:
    curves = {n: _curve(g, metric, axis, n < COLOURED) for n, g in enumerate(groups[:_DRAWN])}
    drawn = {number: curve for number, curve in curves.items() if curve is not None}
    if not drawn:
        return None
    # A group that has diverged must not flatten the leading ones.
    leading = np.concatenate([curve[1:].ravel() for curve in list(drawn.values())[:COLOURED]])
    longest = max(curve[0, -1] for curve in drawn.values())
    to_x, x_ticks = scale(0, longest, LEFT, RIGHT, clock=axis == SECONDS)
    room = 0.04 * np.ptp(leading)
    to_y, y_ticks = scale(leading.min() - room, leading.max() + room, BOTTOM, TOP)

    def points(xs: NDArray[Any], ys: NDArray[Any]) -> str:
        ys = np.clip(to_y(ys), TOP, BOTTOM)
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(to_x(xs), ys, strict=True))

    lines = []
    for number, (xs, ys, *band) in reversed(drawn.items()):  # the best on top
        outline = f"{points(xs, band[0])} {points(xs[::-1], band[1][::-1])}" if band else ""
        lines.append(Line(number, points(xs, ys), outline, not groups[number].finished))
    return Chart(lines, x_ticks, y_ticks)


def _curve(group: Group, metric: str, axis: int, banded: bool) -> NDArray[Any] | None:
    """Rows of x, the mean and the band's ends, as far as every run in it has got."""
    curves = [run.curves[metric] for run in group.finished or group.runs if metric in run.curves]
    if not curves:
        return None
    end = min(curve[axis, -1] for curve in curves)
    xs = np.linspace(min(end, max(curve[axis, 0] for curve in curves)), end, _POINTS)
    values = np.array([np.interp(xs, curve[axis], curve[2]) for curve in curves]).T
    band = interval(values, mean, resamples=500) if banded else None
    return np.array([xs, mean(values), *(band or ())])


def scale(
    low: float, high: float, start: float, end: float, *, clock: bool = False
) -> tuple[Callable[[Any], Any], Ticks]:
    """From values to coordinates, and round values to mark."""
    if high - low <= 1e-9 * max(1, abs(high)):
        low, high = low - (not clock and low != 0), high + 1
    units = [(86_400, " d"), (3600, " h"), (60, " min"), (1, " s")] if clock else []
    units = units or [(10**9, "G"), (10**6, "M"), (1000, "k"), (1, "")]
    unit, suffix = next((u for u in units if max(-low, high) >= 3 * u[0]), units[-1])
    rough = (high - low) / unit / 6
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * times for times in (1, 2, 5, 10) if power * times >= rough) * unit

    def place(value: Any) -> Any:
        return start + (value - low) / (high - low) * (end - start)

    marks = (step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1))
    return place, [(round(place(m), 1), f"{m / unit:g}{suffix}" if m else "0") for m in marks]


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
    place, ticks = scale(0, last - first, LANES_LEFT, LANES_RIGHT, clock=True)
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
