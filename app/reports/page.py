"""The report as one HTML file that needs nothing else."""

import itertools
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path

import jinja2

from ..stored.metrics import CUT_NOTE
from ..terminal import printable
from . import charts
from .aggregate import STATISTICS, Aggregate
from .groups import Section
from .labels import noted
from .report import Report
from .run import tally
from .scoring import AXES, SECONDS
from .tables import estimate, number, percent, span

Figure = tuple[str, str, charts.Chart]  # its title, its x axis, and its lines


def as_html(title: str, report: Report, reloads_after: int | None = None) -> str:
    """Render the report's page, which may load itself again after some seconds."""
    engine = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    engine.filters |= {"number": number, "span": span, "percent": percent, "estimate": estimate}
    engine.filters["noted"] = noted
    sections, aggregate = report.sections, report.aggregate
    page = engine.get_template("page.html").render(
        title=title,
        reloads_after=reloads_after,
        report=report,
        tally=tally(run for s in sections for group in s.groups for run in group.runs),
        written=f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC",
        aggregate=aggregate,
        statistics=STATISTICS,
        overall=_overall(aggregate, report.scoring.axis) if report.shows_aggregate else [],
        sections=[(section, _charts(section, report), _whiskers(section)) for section in sections],
        colours=_colours(report),
        timeline=charts.timeline(sections),
        frame=charts,
        cut_note=CUT_NOTE,
    )
    return printable(page)


def _colours(report: Report) -> dict[tuple[int, int], int]:
    """Give a method one colour on the whole page, if there are enough. Else they go by rank."""
    methods = [result.method for result in report.aggregate.results]
    if not report.shows_aggregate or len(methods) > charts.COLOURED:
        return {}
    own = {group: n for n, method in enumerate(methods) for group in method.groups.values()}
    return {
        (s, g): own[group] if group in own else next(spare)
        for s, section in enumerate(report.sections)
        for spare in [itertools.count(len(methods))]
        for g, group in enumerate(section.groups)
    }


def _overall(aggregate: Aggregate, axis: int) -> list[Figure]:
    kinds = [
        ("Share of runs above a score", "normalised score", aggregate.profiles, False),
        ("Normalised IQM", AXES[axis], aggregate.efficiency, axis == SECONDS),
    ]
    place = aggregate.results.index
    return [
        (name, x, chart)
        for name, x, curves, clock in kinds
        if (chart := charts.lay_out({place(r): curve for r, curve in curves.items()}, clock=clock))
    ]


def _charts(section: Section, report: Report) -> list[Figure]:
    return [
        (report.name_of(metric), axis_name, chart)
        for metric in report.scoring.drawn
        for axis, axis_name in AXES.items()
        if (chart := charts.chart(section.groups, metric, axis))
    ]


def _whiskers(section: Section) -> Callable[[float], float]:
    """Return the function that maps a return to its x in the small plot beside each group."""
    scores = [float(score) for group in section.groups for score in group.scores] or [0]
    place, _ = charts.scale(min(scores), max(scores), 6, 154)
    return lambda score: min(max(float(place(score)), 0), 160)  # an interval may reach further
