"""`${hydra:runtime.output_dir}`, which a stored config keeps as it was written.

It is filled in only as a job starts. So a run can be moved, and seeds have equal configs.
"""

from pathlib import Path
from typing import Any

RUN_FOLDER = "${hydra:runtime.output_dir}"


def with_folder(values: Any, folder: Path) -> Any:
    """A copy of a plain config, with the run's folder filled in."""
    if isinstance(values, dict):
        return {key: with_folder(value, folder) for key, value in values.items()}
    if isinstance(values, list):
        return [with_folder(value, folder) for value in values]
    return values.replace(RUN_FOLDER, str(folder)) if isinstance(values, str) else values


def escaped(text: str) -> str:
    """Resolved text as OmegaConf must be given it, so that only the run's folder is resolved."""
    return RUN_FOLDER.join(part.replace("${", "\\${") for part in text.split(RUN_FOLDER))
