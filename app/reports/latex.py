"""The report's tables for LaTeX. They need no package."""

import re
import unicodedata
from collections.abc import Sequence

from .aggregate import STATISTICS, Estimate
from .groups import Group
from .report import Report
from .tables import number

_COMMANDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "\N{MINUS SIGN}": "$-$",
    "\N{LESS-THAN OR EQUAL TO}": r"$\leq$",
    "\N{GREATER-THAN OR EQUAL TO}": r"$\geq$",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After `\\`, these would be read as its options.
    **{character: f"{{{character}}}" for character in "[]*"},
}
_GREEK = re.compile(r"GREEK (SMALL|CAPITAL) LETTER (\w+)")
_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"


def escaped(text: str) -> str:
    """Write any text so that LaTeX sets it as it is, and runs none of it."""
    text = "".join(map(_character, unicodedata.normalize("NFC", " ".join(text.split()))))
    return re.sub(r"-(?=-)", "-{}", text)  # or two would be set as a dash


def scores_table(report: Report) -> str:
    """Return a table of each method's IQM on each env, and its overall IQM."""
    results = report.aggregate.results
    tried = {env for result in results for env in result.method.groups}
    titles = {section.env: section.title for section in report.sections if section.env in tried}
    rows = [["", *map(escaped, titles.values())]]
    rows[0] += ["Normalised IQM"] if report.shows_aggregate else []
    for result in results:
        row = [escaped(result.method.label)]
        row += [_score(result.method.groups.get(env)) for env in titles]
        if report.shows_aggregate:
            row.append(_noted(_normalised(result.estimates.get("iqm")), result.method.note))
        rows.append(row)
    if len(rows[0]) > len(rows):  # the longer side goes down the page
        rows = list(map(list, zip(*rows, strict=True)))
    success = ", and the success rate" if any(s.has_success for s in report.sections) else ""
    return _table(
        rows, f"{report.scored_by}: the IQM over seeds, its 95% interval{success}.{_key(report)}"
    )


def aggregate_table(report: Report) -> str:
    """Return a table of each method's statistics over all envs."""
    rows = [["", *(name for name, _ in STATISTICS.values())]]
    for result in report.aggregate.results:
        cells = (_normalised(result.estimates.get(key)) for key in STATISTICS)
        rows.append([_noted(escaped(result.method.label), result.method.note), *cells])
    by = report.aggregate.normalised_by
    comment = f"Normalised by {by}, with 95% intervals. A dash: the method lacks an env."
    return _table(rows, comment + _key(report))


def _score(group: Group | None) -> str:
    if group is None:
        return "--"
    if group.iqm is None:
        return _noted("--", group.note)
    cell = _cell(list(map(number, [group.iqm, *(group.iqm_interval or ())])))
    if group.success_rate is not None:
        cell += rf" {100 * group.success_rate:.0f}\%"
    return _noted(cell, group.note)


def _noted(cell: str, note: str) -> str:
    if note:
        return rf"{cell} {{\scriptsize ({note})}}"
    return cell


def _key(report: Report) -> str:
    """What a caption should add."""
    if any(run.failed for result in report.aggregate.results for run in result.method.runs):
        return " A failed seed counts as the worst score on its env."
    return ""


def _character(character: str) -> str:
    if greek := _GREEK.fullmatch(unicodedata.name(character, "")):
        name = greek[2].lower().replace("lamda", "lambda")
        if greek[1] == "SMALL":
            return "$o$" if name == "omicron" else f"$\\{name}$"
        if name.title() in _CAPITALS.split():
            return f"$\\{name.title()}$"
    return _COMMANDS.get(character, character if character.isprintable() else "?")


def _normalised(found: Estimate | None) -> str:
    return _cell([f"{v:.2f}" for v in (found.value, *(found.interval or ()))]) if found else "--"


def _cell(numbers: Sequence[str]) -> str:
    value, *ends = (f"${text.replace(',', '{,}')}$" for text in numbers)
    return rf"{value} {{\scriptsize [{', '.join(ends)}]}}" if ends else value


def _table(rows: Sequence[Sequence[str]], comment: str) -> str:
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    lines = [begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join([f"% {escaped(comment)}", *lines, ""])
