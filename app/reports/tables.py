"""The rankings and the aggregate as tables for the terminal, and the scores and curves as CSV."""

import csv
import io
from collections.abc import Iterator, Mapping

from ..stored.metrics import CUT_NOTE
from ..terminal import columns, printable
from .aggregate import STATISTICS, Estimate
from .groups import Group, Section
from .labels import noted
from .report import Report
from .run import ReportedRun

_SHOWN = 20
_NO_INTERVAL = (None, None)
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


def percent(rate: float | None) -> str:
    """Format a success rate, or return "" if it is missing."""
    return "" if rate is None else f"{rate:.0%}"


def estimate(found: Estimate) -> str:
    """Format a normalised score or a probability, with its interval."""
    ends = " ({:.2f} to {:.2f})".format(*found.interval) if found.interval else ""
    return f"{found.value:.2f}{ends}"


def for_terminal(report: Report) -> str:
    """Format each env's ranking, and the aggregate."""
    parts = [_ranking(section, report.scoring.sign) for section in report.sections]
    if report.scoring.asked or report.scoring.which != "last":
        parts.insert(0, f"Ranked by: {report.scored_by}")
    if report.shows_aggregate:
        aggregate = report.aggregate
        rows = [["method", *(name for name, _ in STATISTICS.values()), "seeds"]]
        for result in aggregate.results[:_SHOWN]:
            cells = list(map(estimate, result.estimates.values()))
            lacks = [f"lacks {', '.join(result.missing)}", "", "", ""]
            seeds = noted(result.seeds, result.method.note)
            rows.append([" ".join(result.method.label.split()), *(cells or lacks), seeds])
        title = f"Over {len(aggregate.ranges)} env(s), normalised by {aggregate.normalised_by}"
        parts.append(f"{title}, with 95% intervals\n{columns(rows)}")
    return "\n\n".join(parts)


def _ranking(section: Section, sign: int) -> str:
    success = ["success"] if section.has_success else []
    rows = [["rank", "settings", "IQM", "95% interval", "mean", "95% interval", *success, "runs"]]
    for group in section.groups[:_SHOWN]:
        row = [str(group.rank or "-"), " ".join(group.label.split())]
        row += [number(group.iqm), span(group.iqm_interval)]
        row += [number(group.mean), span(group.mean_interval)]
        row += [percent(group.success_rate)] if success else []
        cut = any(run.capped_episodes for run in group.finished)
        rows.append([*row, noted(group.tally, CUT_NOTE if cut else "")])
    lines = [section.title, columns(rows)]
    if (more := len(section.groups) - _SHOWN) > 0:
        lines.append(f"... and {more:,} more")
    if leaders := section.groups[0].finished:
        best = max(leaders, key=lambda run: sign * (run.score or 0))
        score = noted(number(best.score), CUT_NOTE if best.capped_episodes else "")
        lines.append(f"The best run is {best.folder}, with {score}, of those ranked 1.")
    return "\n".join(lines)


def as_csv(sections: list[Section]) -> str:
    """Return CSV text with a row for each group, followed by one for each of its runs."""
    keys = sorted({key for section in sections for key in section.differing})
    text = io.StringIO()
    names = ["row", "env", "rank", "settings", "finished", *_GROUP_COLUMNS, *_RUN_COLUMNS, *keys]
    names += ["success_rate"] if any(section.has_success for section in sections) else []
    names += ["failed", "capped_episodes", "note"]
    writer = csv.writer(text)
    writer.writerow(map(_cell, names))

    def write(row: Mapping[str, object]) -> None:
        writer.writerow(_cell(row.get(name)) for name in names)

    for section in sections:
        for group in section.groups:
            shared = dict(group.settings, env=section.env, rank=group.rank, settings=group.label)
            statistics = [group.mean, *(group.mean_interval or _NO_INTERVAL)]
            statistics += [group.iqm, *(group.iqm_interval or _NO_INTERVAL)]
            summary = {**shared, "finished": len(group.finished), "status": group.tally}
            summary["failed"] = len(group.failed)
            summary["capped_episodes"] = sum(run.capped_episodes for run in group.finished)
            summary["note"] = group.note
            figures = dict(zip(_GROUP_COLUMNS, statistics, strict=True))
            write({**summary, "row": "group", **figures, "success_rate": group.success_rate})
            for run in group.runs:
                own = [run.name, run.settings.get("seed"), run.status, run.score]
                own += [*map(run.record.get, ("best_return", "timesteps")), run.seconds, run.error]
                cells = dict(zip(_RUN_COLUMNS, own, strict=True), success_rate=run.success_rate)
                cells["failed"] = int(run.failed)
                cells["capped_episodes"] = run.capped_episodes
                cells["note"] = _run_note(run)
                write({**shared, "row": "run", **cells})
    return text.getvalue()


def _run_note(run: ReportedRun) -> str:
    notes = []
    if run.outcome != run.status:
        notes.append(run.outcome)
    if run.capped_episodes:
        notes.append(CUT_NOTE)
    elif run.best_is_capped:
        notes.append(f"{CUT_NOTE} in best_return")
    return ", ".join(notes)


def curves_as_csv(report: Report) -> str:
    """Return the curves of the runs that count as tidy CSV text, a row for each point.

    If there is anything to beware of, three more columns say so.
    """
    groups = [group for section in report.sections for group in section.groups]
    cut = any(run.capped_at for group in groups for run in group.counted)
    names = ["env", "label", "run", "seed", "metric", "timesteps", "seconds", "value"]
    if cut or any(group.note for group in groups):
        names += ["outcome", "capped_episodes", "note"]

    def rows() -> Iterator[list[object]]:
        yield [*names]
        for group in groups:
            for run in group.counted:
                yield from (row[: len(names)] for row in _points(group, run))

    text = io.StringIO()
    csv.writer(text).writerows(rows())
    return text.getvalue()


def _points(group: Group, run: ReportedRun) -> Iterator[list[object]]:
    whose = group.env, group.label, run.name, run.settings.get("seed")
    for metric, curve in run.curves.items():
        names = list(map(_cell, (*whose, metric)))
        capped_at = run.capped_at if metric.startswith("eval/") else {}
        for at, seconds, value in curve.T.tolist():
            point = int(at), round(seconds, 3), value
            yield [*names, *point, run.outcome, capped_at.get(int(at), 0), group.note]


def _cell(value: object) -> object:
    """Quote text that starts like a formula, which a spreadsheet would otherwise run."""
    if not isinstance(value, str):
        return value
    try:
        float(value)
    except ValueError:
        value = f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return printable(value)
