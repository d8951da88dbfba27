"""Copy the model that `init_from` names at submission, so that replacing it changes no job."""

import os
from pathlib import Path

from ..config.schema import Config
from ..errors import RequestError
from ..models.model_file import ModelFile
from ..stored.code_version import digest_of
from ..stored.private import link_or_copy, write_copy
from ..stored.sb3_file import MODEL, WARM_START_COPY, WARM_START_NORMALIZER
from .source import FOLDER


def model_named(init_from: str) -> Path:
    """Return the file that `init_from` means. A folder stands for its model.zip."""
    path = Path(init_from).expanduser()
    return path / MODEL if path.is_dir() else path


def copy_warm_start(config: Config, folder: Path) -> None:
    """Copy the model, and any statistics that belong to it, into a run's folder."""
    assert config.init_from is not None
    model = model_named(config.init_from)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        content = model.read_bytes()
        if normalizer := ModelFile.read(model).normalizer(config.vecnormalize):
            write_copy(normalizer, normalizer.read_bytes(), folder / WARM_START_NORMALIZER)
        else:
            (folder / WARM_START_NORMALIZER).unlink(missing_ok=True)
        write_copy(model, content, folder / WARM_START_COPY)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise RequestError(
            f"init_from: cannot read {error.filename} ({error.strerror}). Give a model.zip."
        ) from None


def keep_for_sweep(config: Config, sweep: Path) -> Path:
    """Copy the model once for a whole sweep, and return the folder of the copy."""
    name = " ".join(filter(None, [config.init_from, config.env.id, config.vecnormalize]))
    kept = sweep / FOLDER / "init_from" / digest_of(os.fsencode(name))
    if not (kept / WARM_START_COPY).exists():
        copy_warm_start(config, kept)
    return kept


def give_to_job(kept: Path, folder: Path) -> None:
    """Give a job's folder the sweep's copy: the same file, where the file system allows that."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (WARM_START_NORMALIZER, WARM_START_COPY):
        (folder / name).unlink(missing_ok=True)
        if (kept / name).exists():
            link_or_copy(kept / name, folder / name)
