"""Tell the files that Berth has written from others' of the same name, which it never replaces."""

import os
import re
from pathlib import Path

from ..errors import RequestError

MARK = "written by Berth"  # in the metadata of a file whose format has nothing else to tell it by
_LOOKED_AT = 2**24
# What Berth's own file of each name holds.
_SIGNS = {
    "report.csv": rb"\A(\xef\xbb\xbf)?row,env,rank,settings,finished,",
    "curves.csv": rb"\A(\xef\xbb\xbf)?env,label,run,seed,metric,timesteps,seconds,value",
    "report.html": rb"/\* Okabe and Ito's colours, which colour-blind readers can tell apart",
    "table.tex": rb"\A% .*: the IQM over seeds, its 95",
    "aggregate.tex": rb"\A% Normalised by .*, with 95",
    "best.yaml": rb"\A# (Trial|Member) \d+, with .* of ",
    "multirun.yaml": rb"hydra_plugins\.berth_launcher",
    ".pdf": rb"(?s)\A(?!.*/CreationDate).*/Creator \(Matplotlib",
}


def is_foreign(path: Path) -> bool:
    """Say whether something is at this path that Berth did not write."""
    if not os.path.lexists(path):
        return False
    sign = _SIGNS.get(path.name) or _SIGNS.get(path.suffix) or MARK.encode()
    try:
        with path.open("rb") as file:
            start = file.read(_LOOKED_AT)
            file.seek(max(len(start), os.fstat(file.fileno()).st_size - _LOOKED_AT))
            return not re.search(sign, start + file.read())
    except OSError:
        return True


def check_replaceable(path: Path, remedy: str = "Move it away") -> None:
    """Refuse to write over a file that Berth did not write."""
    if is_foreign(path):
        raise RequestError(f"Berth did not write {path}, and will not replace it. {remedy}.")


def free_name(path: Path) -> Path:
    """Return the path, or a numbered one beside it if another's file is there."""
    number, free = 1, path
    while is_foreign(free):
        number += 1
        free = path.with_stem(f"{path.stem}-{number}")
    return free
