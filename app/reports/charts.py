"""Lay out the learning curves and the timeline of devices, as coordinates for the page's SVG."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import numpy as np

from .groups import Group, Section
from .intervals import Floats
from .run import ReportedRun
from .scoring import SECONDS

COLOURED = 8  # groups; the next ones are drawn faintly, and the rest not at all
_DRAWN = 100
LEFT, RIGHT, TOP, BOTTOM = 52, 520, 10, 270
LANES_LEFT, LANES_RIGHT = 150, 1080

Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Line:
    """One group's mean curve and its confidence band, as SVG points."""

    group: int  # its place in the section
    points: str
    band: str
    unfinished: bool


@dataclass(frozen=True)
class Chart:
    """The learning curves of one metric, with the ticks of both axes."""

    lines: list[Line]
    x_ticks: Ticks
    y_ticks: Ticks


def chart(groups: Sequence[Group], metric: str, axis: int) -> Chart | None:
    """Lay out the groups' curves of `metric` against `axis`, or return None if there are none."""
    curves = {n: g.curve(metric, axis, n < COLOURED) for n, g in enumerate(groups[:_DRAWN])}
    drawn = {number: curve for number, curve in curves.items() if curve is not None}
    unfinished = [number for number in drawn if not groups[number].finished]
    return lay_out(drawn, unfinished, clock=axis == SECONDS)


def lay_out(
    drawn: Mapping[int, Floats], unfinished: Collection[int] = (), *, clock: bool = False
) -> Chart | None:
    """Lay out numbered curves, each as rows of x, y and perhaps a band's ends."""
    if not drawn:
        return None
    # Where there is no interval, the band has no width.
    drawn = {n: np.where(np.isnan(curve), curve[1], curve) for n, curve in drawn.items()}
    # A group that has diverged must not flatten the leading ones.
    low, high = shown_range(list(drawn.values())[:COLOURED])
    longest = max(curve[0, -1] for curve in drawn.values())
    to_x, x_ticks = scale(
        min(0, *(c[0, 0] for c in drawn.values())), longest, LEFT, RIGHT, clock=clock
    )
    to_y, y_ticks = scale(low, high, BOTTOM, TOP)

    def points(xs: Floats, ys: Floats) -> str:
        ys = np.clip(to_y(ys), TOP, BOTTOM)
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(to_x(xs), ys, strict=True))

    lines = []
    for number, (xs, ys, *band) in reversed(list(drawn.items())):  # the best on top
        outline = f"{points(xs, band[0])} {points(xs[::-1], band[1][::-1])}" if band else ""
        lines.append(Line(number, points(xs, ys), outline, number in unfinished))
    return Chart(lines, x_ticks, y_ticks)


def shown_range(curves: Sequence[Floats]) -> tuple[float, float]:
    """Return the ends of the y axis. A wide band runs off it, or the lines would be flat."""
    lines = np.concatenate([curve[1] for curve in curves])
    everything = np.concatenate([curve[1:].ravel() for curve in curves])
    reach = np.ptp(lines) / 2 or np.inf
    low = max(np.nanmin(everything), lines.min() - reach)
    high = min(np.nanmax(everything), lines.max() + reach)
    room = 0.04 * (high - low)
    return float(low - room), float(high + room)


def scale(
    low: float, high: float, start: float, end: float, *, clock: bool = False
) -> tuple[Callable[[Any], Any], Ticks]:
    """Return a function that maps values to coordinates, and ticks at round values."""
    if high - low <= 1e-9 * max(1, abs(high)):
        low, high = (low if clock or low == 0 else low - 1), high + 1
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
    """The time for which one run held a device."""

    x: float
    width: float
    run: ReportedRun
    section: int
    group: int


@dataclass(frozen=True)
class Timeline:
    """Which run held which device, and when."""

    began: str
    lanes: list[tuple[str, list[Bar]]]  # a device has several where runs shared it
    ticks: Ticks


def timeline(sections: list[Section]) -> Timeline | None:
    """Lay out a lane of bars for each device, or return None if no run has recorded one."""
    held: dict[tuple[str, str], list[tuple[float, float, ReportedRun, int, int]]] = defaultdict(
        list
    )
    for s, section in enumerate(sections):
        for g, group in enumerate(section.groups):
            for run in group.runs:
                with contextlib.suppress(KeyError, TypeError, ValueError):
                    for stay in run.record["stays"]:
                        start = datetime.fromisoformat(stay["from"]).timestamp()
                        end = datetime.fromisoformat(stay["until"]).timestamp()
                        for device in stay["gpus"] or ["CPU"]:
                            held[stay["host"], device].append((start, end, run, s, g))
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
        for start, end, run, s, g in sorted(stays, key=lambda stay: stay[0]):
            row = next((n for n, free in enumerate(ends) if free <= start), len(ends))
            ends[row : row + 1] = [end]
            rows += [[]] if row == len(rows) else []
            x = place(start - first)
            width = max(place(end - first) - x, 0.5)
            rows[row].append(Bar(round(x, 1), round(width, 1), run, s, g))
        name = f"{host}: {device}" if several else device
        lanes += [(name if n == 0 else "", bars) for n, bars in enumerate(rows)]
    began = datetime.fromtimestamp(first, timezone.utc)
    return Timeline(f"{began:%Y-%m-%d %H:%M} UTC", lanes, ticks)
