"""The report as one HTML file that needs nothing else."""

from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path

import jinja2

from ..runs.metrics import EVAL_RETURN, TRAIN_RETURN
from ..terminal import printable
from . import charts
from .groups import Section, tally
from .tables import number, span

_METRICS = {EVAL_RETURN: "Evaluation return", TRAIN_RETURN: "Training return"}
_AXES = {charts.STEPS: "timesteps", charts.SECONDS: "wall time"}


def as_html(title: str, sections: list[Section]) -> str:
    """Render the report's page."""
    engine = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    engine.filters |= {"number": number, "span": span}
    page = engine.get_template("page.html").render(
        title=title,
        tally=tally(run for s in sections for group in s.groups for run in group.runs),
        written=f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC",
        sections=[(section, _charts(section), _whiskers(section)) for section in sections],
        timeline=charts.timeline(sections),
        frame=charts,
    )
    return printable(page)


def _charts(section: Section) -> list[tuple[str, str, charts.Chart]]:
    return [
        (metric_name, axis_name, chart)
        for metric, metric_name in _METRICS.items()
        for axis, axis_name in _AXES.items()
        if (chart := charts.chart(section.groups, metric, axis))
    ]


def _whiskers(section: Section) -> Callable[[float], float]:
    """Return the function that maps a return to its x in the small plot beside each group."""
    scores = [run.score or 0 for group in section.groups for run in group.finished] or [0]
    return charts.scale(min(scores), max(scores), 6, 154)[0]
