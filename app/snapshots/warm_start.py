"""Copy the model that `init_from` names at submission, so that replacing it changes no job."""

import os
from pathlib import Path

from ..errors import RequestError
from ..runs.code_version import digest_of
from ..runs.private import write_copy
from ..runs.sb3_file import WARM_START_COPY, WARM_START_NORMALIZER, normalizer_of
from .source import FOLDER


def copy_warm_start(model: Path, env_id: str, folder: Path) -> None:
    """Copy a model, and any statistics that belong to it, into a run's folder."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if normalizer := normalizer_of(model, env_id):
            write_copy(normalizer, normalizer.read_bytes(), folder / WARM_START_NORMALIZER)
        elif not model.is_relative_to(folder):
            (folder / WARM_START_NORMALIZER).unlink(missing_ok=True)
        write_copy(model, model.read_bytes(), folder / WARM_START_COPY)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise RequestError(
            f"init_from: cannot read {error.filename} ({error.strerror}). Give a model.zip."
        ) from None


def keep_for_sweep(typed: str, env_id: str, sweep: Path) -> Path:
    """Copy a model once for a whole sweep, and return the folder of the copy."""
    kept = sweep / FOLDER / "init_from" / digest_of(os.fsencode(f"{typed} {env_id}"))
    if not (kept / WARM_START_COPY).exists():
        copy_warm_start(Path(typed).expanduser(), env_id, kept)
    return kept


def give_to_job(kept: Path, folder: Path) -> None:
    """Give a job's folder the sweep's copy: the same file, where the file system allows that."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (WARM_START_NORMALIZER, WARM_START_COPY):
        (folder / name).unlink(missing_ok=True)
        if (kept / name).exists():
            try:
                os.link(kept / name, folder / name)
            except OSError:
                write_copy(kept / name, (kept / name).read_bytes(), folder / name)
