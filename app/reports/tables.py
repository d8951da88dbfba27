"""The ranking as a table for the terminal, and as CSV."""

import csv
import io
from collections.abc import Mapping

from ..terminal import columns, printable
from .groups import Section

_SHOWN = 20
_GROUP_COLUMNS = ("mean", "mean_low", "mean_high", "iqm", "iqm_low", "iqm_high")
_RUN_COLUMNS = ("run", "seed", "status", "return", "best_return", "timesteps", "seconds", "error")


def number(value: float | None) -> str:
    """Format a number for a table, or return "" if it is missing."""
    if not isinstance(value, int | float):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def span(ends: list[float] | None) -> str:
    """Format an interval as "low to high", or return "" if it is missing."""
    return " to ".join(map(number, ends or ()))


def for_terminal(section: Section) -> str:
    """Format a section's leading groups as a table, and name its best run."""
    rows = [["rank", "settings", "IQM", "95% interval", "mean", "95% interval", "runs"]]
    for group in section.groups[:_SHOWN]:
        row = [str(group.rank or "-"), " ".join(group.label.split())]
        row += [number(group.iqm), span(group.iqm_interval)]
        rows.append([*row, number(group.mean), span(group.mean_interval), group.tally])
    lines = [section.env, columns(rows)]
    if (more := len(section.groups) - _SHOWN) > 0:
        lines.append(f"... and {more:,} more")
    if leaders := section.groups[0].finished:
        best = max(leaders, key=lambda run: run.score or 0)
        lines.append(
            f"The best run is {best.folder}, with {number(best.score)}, of those ranked 1."
        )
    return "\n".join(lines)


def as_csv(sections: list[Section]) -> str:
    """Return CSV text with a row for each group, followed by one for each of its runs."""
    keys = sorted({key for section in sections for key in section.differing})
    text = io.StringIO()
    names = ["row", "env", "rank", "settings", "finished", *_GROUP_COLUMNS, *_RUN_COLUMNS, *keys]
    writer = csv.writer(text)
    writer.writerow(map(_cell, names))

    def write(row: Mapping[str, object]) -> None:
        writer.writerow(_cell(row.get(name)) for name in names)

    for section in sections:
        for group in section.groups:
            shared = dict(group.settings, env=section.env, rank=group.rank, settings=group.label)
            statistics = [group.mean, *(group.mean_interval or [None] * 2)]
            statistics += [group.iqm, *(group.iqm_interval or [None] * 2)]
            summary = {**shared, "finished": len(group.finished), "status": group.tally}
            write({**summary, "row": "group", **dict(zip(_GROUP_COLUMNS, statistics, strict=True))})
            for run in group.runs:
                own = [run.name, run.settings.get("seed"), run.status, run.score]
                own += [*map(run.record.get, ("best_return", "timesteps")), run.seconds, run.error]
                write({**shared, "row": "run", **dict(zip(_RUN_COLUMNS, own, strict=True))})
    return text.getvalue()


def _cell(value: object) -> object:
    """Quote text that starts like a formula, which a spreadsheet would otherwise run."""
    if not isinstance(value, str):
        return value
    try:
        float(value)
    except ValueError:
        value = f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return printable(value)
