"""Read a baselines file: for each env, the scores that count as 0 and as 1."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ..errors import RequestError, suggest

Range = tuple[float, float]

_COLUMNS = ("env", "low", "high")
_THOUSANDS_OR_NOT = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    ".": re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d*)(\.\d*)?(e[-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d{1,3}(\.\d{3})+|\d*)(,\d*)?(e[-+]?\d+)?"),
}


def read_baselines(path: Path, envs: Collection[str], lower_is_better: bool) -> dict[str, Range]:
    """Return the range of each of `envs`, from a CSV with the columns env, low and high."""
    delimiter, rows = _table(path)
    cells = [_tidy(cell) for _, row in rows for cell in row[1:]]
    marks = {_decimal_mark(cell) for cell in cells} - {None}
    ranges: dict[str, Range] = {}
    for env in envs:
        names = (env.casefold(), env.rpartition(":")[2].casefold())
        own = next(filter(None, ([r for r in rows if r[1][0].casefold() == n] for n in names)), [])
        if not own:
            hint = suggest(env, [row[0] for _, row in rows]).replace("Did you mean", "Is it")
            raise RequestError(f"{path} has no row for {env}.{hint} Add one: {env},LOW,HIGH.")
        for line, row in own:
            where = f"{path}, line {line}"
            low, high = (_number(cell, marks, delimiter, where) for cell in row[1:])
            if ranges.setdefault(env, (low, high)) != (low, high):
                raise RequestError(f"{where}: {env} is there twice, with other values. Keep one.")
            if low == high or (low > high and not lower_is_better):
                raise RequestError(f"{where}: for {env}, low must be less than high. Correct it.")
    if lower_is_better:
        return {env: (max(ends), min(ends)) for env, ends in ranges.items()}
    return ranges


def _table(path: Path) -> tuple[str, list[tuple[int, list[str]]]]:
    """The delimiter, and each row's line with its env, low and high."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in ",;\t":
            if (rows := list(_rows(text, delimiter, path))) and rows[0][0] == 0:
                return delimiter, rows[1:]
    except UnicodeDecodeError:
        raise RequestError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (OSError, csv.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise RequestError(
            f"Cannot read the baselines in {path}: {cause}. Check the file."
        ) from None
    raise RequestError(f"{path} has no header with the columns env, low and high. Add that line.")


def _rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the header as line 0, and then the rows. A title above the header is passed over."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    header: list[str] = []
    for row in ([cell.strip() for cell in row] for row in reader):
        # A number with a comma in it moves the later ones along, perhaps into an empty column.
        spilt = (cell for name, cell in zip(header[1:], row[1:], strict=False) if not name)
        numbers = delimiter == "," and any(re.fullmatch(r"[-+]?[\d.]+", cell) for cell in spilt)
        if header and (numbers or any(row[len(header) :])):
            raise RequestError(
                f"{path}, line {reader.line_num}: there are more cells than the header names. "
                "Write numbers as 1234.5, with no comma."
            )
        if header and any(row):
            cells = dict(zip(header, row, strict=False))
            yield reader.line_num, [cells.get(name, "") for name in _COLUMNS]
        elif not header and set(_COLUMNS) <= set(names := [cell.casefold() for cell in row]):
            if twice := [name for name in _COLUMNS if names.count(name) > 1]:
                raise RequestError(f"{path} has two columns named {twice[0]}. Keep one.")
            header = names
            yield 0, []


def _tidy(cell: str) -> str:
    return re.sub(r"[\s_'\u2019]", "", cell).replace("\N{MINUS SIGN}", "-").lower()


def _decimal_mark(cell: str) -> str | None:
    """The decimal mark that a number must be written with, if it shows that."""
    fitting = [mark for mark, form in _GROUPED.items() if form.fullmatch(cell)]
    if len(fitting) == 2 and re.search("[.,]", cell) and not _THOUSANDS_OR_NOT.fullmatch(cell):
        return "," if "," in cell else "."  # such as 0.125
    return fitting[0] if len(fitting) == 1 else None


def _number(cell: str, marks: Collection[str | None], delimiter: str, where: str) -> float:
    text = _tidy(cell)
    mark = _decimal_mark(text) or (next(iter(marks)) if len(marks) == 1 else None)
    if mark is None and _THOUSANDS_OR_NOT.fullmatch(text) and ("," in text or delimiter != ","):
        raise RequestError(
            f"{where}: {cell} could be a whole number or a fraction. Write it as "
            f"{re.sub('[.,]', '', text)} or as {text.replace(',', '.')}0."
        )
    try:
        value = float(text.replace("." if mark == "," else ",", "").replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or not _GROUPED[mark or "."].fullmatch(text):
        raise RequestError(f"{where}: expected a number, such as -1234.5, not '{cell}'.")
    return value
