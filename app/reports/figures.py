"""A paper's figures, as PDFs of a column's width. Dashes and markers tell lines apart in grey."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from .aggregate import LEADING, STATISTICS, Estimate, Result
from .charts import shown_range
from .fonts import Fonts
from .intervals import Floats
from .lettering import Lettering, width_of
from .report import Report
from .scoring import SECONDS, SUCCESS_RATES

_WIDTH = 3.25  # inches
_STYLE = {
    **dict.fromkeys(("font.size", "axes.titlesize", "axes.labelsize"), 8),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), 7),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon"), False),
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a label's dollar signs are text
}
# Okabe and Ito's colours, as on the page.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a4c93", "#333333")
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)))
_MARKERS = "os^DvPX*"
_LETTERS = 52  # in a line of the legend
_PAIR = 30  # letters in a line that names two methods

Look = dict[str, Any]

FIGURE_NAME = re.compile(r"(aggregate|profiles|efficiency|improvement|(curves|success)-.*)\.pdf")


def figures(report: Report, notices: list[str] | None = None) -> dict[str, bytes]:
    """Draw every figure that the report has data for, and return each PDF by its file's name.

    Text that cannot be drawn is named in `notices`.
    """
    files = {}
    with matplotlib.style.context(["default", _STYLE]):
        fonts = Fonts(_texts(report))
        matplotlib.rcParams["font.family"] = fonts.families
        if notices is not None:
            notices += fonts.notices()
        for name, figure in _draw(report, Lettering(fonts)):
            stem = re.sub(r"[^A-Za-z0-9-]+", "-", name)[:100]
            while f"{stem}.pdf" in files:
                stem += "-"
            figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
            files[f"{stem}.pdf"] = pdf.getvalue()
    return files


def _texts(report: Report) -> Iterator[str]:
    """The users' text that the figures may show."""
    yield from (result.method.label for result in report.aggregate.results)
    yield from (section.title for section in report.sections)
    yield from map(report.name_of, report.scoring.drawn)


def _draw(report: Report, lettering: Lettering) -> Iterator[tuple[str, Figure]]:
    aggregate, axis = report.aggregate, report.scoring.axis
    looks = {result: _look(number) for number, result in enumerate(aggregate.results)}
    x_name = "Wall time (s)" if axis == SECONDS else "Timesteps"

    def labelled(results: Iterable[Result], width: int) -> list[str]:
        methods = [result.method for result in results]
        return lettering.fitted([(method.label, method.note) for method in methods], width)

    if aggregate.leading:
        yield "aggregate", _intervals(aggregate.leading, labelled(aggregate.leading, 20), looks)
        labels = labelled(aggregate.profiles, _LETTERS)
        names = "Normalised score", "Share of runs above it"
        yield "profiles", _lines(aggregate.profiles, labels, looks, *names, steps=False)
    if aggregate.efficiency:
        labels = labelled(aggregate.efficiency, _LETTERS)
        yield "efficiency", _lines(aggregate.efficiency, labels, looks, x_name, "Normalised IQM")
    if aggregate.improvements:
        named = dict(zip(aggregate.leading, labelled(aggregate.leading, _PAIR), strict=True))
        yield "improvement", _improvements(aggregate.improvements, named, looks)
    titles = lettering.fitted([(section.title, "") for section in report.sections], _LETTERS - 12)
    for section, title in zip(report.sections, titles, strict=True):
        groups = {r: g for r in aggregate.results if (g := r.method.groups.get(section.env))}
        shown = list(groups.items())[:LEADING]
        finished = [run for _, group in shown for run in group.finished]
        logged = {key for run in finished for key in run.curves}
        scored = [run.metric for run in finished][:1]
        success = [key for key in SUCCESS_RATES if key in logged][:1]
        labels = lettering.fitted([(r.method.label, group.note) for r, group in shown], _LETTERS)
        for kind, metric in [*(("curves", m) for m in scored), *(("success", m) for m in success)]:
            # A group with no curve stays in the legend, which may be all that tells of its failure.
            curves = {result: group.curve(metric, axis) for result, group in shown}
            if any(curve is not None for curve in curves.values()):
                [y_name] = lettering.fitted([(report.name_of(metric), "")], 32)
                figure = _lines(curves, labels, looks, x_name, y_name)
                figure.axes[0].set_title(title)
                yield f"{kind}-{section.env}", figure


def _look(number: int) -> Look:
    dashes = _DASHES[(number + number // LEADING) % len(_DASHES)]
    return {
        "color": _COLOURS[number % LEADING],
        "marker": _MARKERS[number % LEADING],
        "linestyle": dashes,
    }


def _lines(
    curves: Mapping[Result, Floats | None],
    labels: Sequence[str],
    looks: Mapping[Result, Look],
    x: str,
    y: str,
    steps: bool = True,
) -> Figure:
    across = max(1, min(len(labels), (_LETTERS + 6) // (max(map(width_of, labels)) + 9)))
    rows = -(-sum(label.count("\n") + 1 for label in labels) // across)
    figure = Figure((_WIDTH, 2.2 + 0.15 * rows), layout="constrained")
    axes, handles = figure.subplots(), []
    for number, (result, curve) in enumerate(curves.items()):
        if curve is None:
            handles += axes.plot([], [], **looks[result])
            continue
        xs, ys, *band = curve
        every = len(xs) // 6
        marked = (number * every // len(curves), every)  # so that they do not hide each other
        handles += axes.plot(xs, ys, markevery=marked, zorder=20 - number, **looks[result])
        if band:
            axes.fill_between(
                xs, band[0], band[1], color=looks[result]["color"], alpha=0.15, linewidth=0
            )
    low, high = shown_range([curve for curve in curves.values() if curve is not None])
    if low < high:
        axes.set_ylim(low, high)
    axes.set(xlabel=x, ylabel=y)
    if steps:
        axes.set_xlim(left=0)
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(5))
    blank = ["x"] * len(labels)  # it would drop a label that starts with an underscore
    legend = figure.legend(handles, blank, loc="outside lower center", ncols=across, handlelength=3)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    return figure


def _intervals(
    results: Sequence[Result], labels: Sequence[str], looks: Mapping[Result, Look]
) -> Figure:
    height = 0.06 + 0.12 * max(label.count("\n") + 1 for label in labels)
    figure = Figure((_WIDTH, 1.2 + 2 * height * len(labels)), layout="constrained")
    panels = figure.subplots(2, 2, sharey=True).flat
    for axes, (key, (name, _)) in zip(panels, STATISTICS.items(), strict=True):
        _bars(axes, labels, [(result.estimates[key], looks[result]) for result in results])
        axes.set_title(name)
    figure.supxlabel("Normalised score", fontsize=8)
    return figure


def _improvements(
    pairs: Sequence[tuple[Result, Result, Estimate]],
    names: Mapping[Result, str],
    looks: Mapping[Result, Look],
) -> Figure:
    pairs = pairs if len(pairs) <= 10 else [pair for pair in pairs if pair[0] is pairs[0][0]]
    labels = []
    for x, y, _ in pairs:
        label = f"{names[x]} > {names[y]}"
        if width_of(label) > _PAIR or "\n" in label:
            label = f"{names[x]}\nbeats {names[y]}"
        labels.append(label)
    height = 0.08 + 0.12 * max(label.count("\n") + 1 for label in labels)
    figure = Figure((_WIDTH, 0.6 + height * len(labels)), layout="constrained")
    _bars(axes := figure.subplots(), labels, [(chance, looks[x]) for x, _, chance in pairs])
    axes.axvline(0.5, color="0.4", linewidth=0.8, linestyle=":")
    axes.set(xlim=(-0.04, 1.04), xticks=[0, 0.5, 1])
    figure.supxlabel("Probability of improvement", fontsize=8)
    return figure


def _bars(axes: Axes, labels: Sequence[str], rows: Sequence[tuple[Estimate, Look]]) -> None:
    for y, (found, look) in enumerate(rows):
        if found.interval:
            low, high = found.interval
            axes.barh(y, high - low, 0.6, left=low, color=look["color"], alpha=0.55, zorder=2)
        axes.plot([found.value] * 2, [y - 0.3, y + 0.3], color="black", zorder=3)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(False, axis="y")
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_locator(MaxNLocator(3))
