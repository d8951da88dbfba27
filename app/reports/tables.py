"""The ranking as a table for the terminal, and as CSV."""

import csv
import io
from typing import Any

from ..terminal import columns, printable
from .groups import Section

_SHOWN = 20
_FIGURES = ("mean", "mean_low", "mean_high", "iqm", "iqm_low", "iqm_high")
_OF_A_RUN = ("run", "seed", "status", "return", "best_return", "timesteps", "seconds", "error")


def figure(value: float | None) -> str:
    if not isinstance(value, int | float):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def span(ends: list[float] | None) -> str:
    return " to ".join(map(figure, ends or ()))


def for_terminal(section: Section) -> str:
    rows = [["rank", "settings", "IQM", "95% interval", "mean", "95% interval", "runs"]]
    for group in section.groups[:_SHOWN]:
        row = [str(group.rank or "-"), " ".join(group.label.split())]
        row += [figure(group.iqm), span(group.iqm_interval)]
        rows.append([*row, figure(group.mean), span(group.mean_interval), group.tally])
    lines = [section.env, columns(rows)]
    if (more := len(section.groups) - _SHOWN) > 0:
        lines.append(f"... and {more:,} more")
    if leaders := section.groups[0].finished:
        best = max(leaders, key=lambda run: run.score or 0)
        lines.append(
            f"The best run is {best.folder}, with {figure(best.score)}, of those ranked 1."
        )
    return "\n".join(lines)


def as_csv(sections: list[Section]) -> str:
    """A row for each group, followed by one for each of its runs."""
    keys = sorted({key for section in sections for key in section.differing})
    text = io.StringIO()
    names = ["row", "env", "rank", "settings", "finished", *_FIGURES, *_OF_A_RUN, *keys]
    writer = csv.writer(text)
    writer.writerow(map(_cell, names))

    def write(row: dict[str, Any]) -> None:
        writer.writerow(_cell(row.get(name)) for name in names)

    for section in sections:
        for group in section.groups:
            both = {
                **group.settings,
                "env": section.env,
                "rank": group.rank,
                "settings": group.label,
            }
            figures = [group.mean, *(group.mean_interval or [None] * 2)]
            figures += [group.iqm, *(group.iqm_interval or [None] * 2)]
            both_and = {**both, "finished": len(group.finished), "status": group.tally}
            write({**both_and, "row": "group", **dict(zip(_FIGURES, figures, strict=True))})
            for run in group.runs:
                own = [run.name, run.settings.get("seed"), run.status, run.score]
                own += [*map(run.record.get, ("best_return", "timesteps")), run.seconds, run.error]
                write({**both, "row": "run", **dict(zip(_OF_A_RUN, own, strict=True))})
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless a quote comes first."""
    if not isinstance(value, str):
        return value
    try:
        float(value)
    except ValueError:
        value = f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return printable(value)
