"""Say whether a rerun repeats its original: what may differ, and at its end if it did."""

import contextlib
import io
import logging
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import BerthError
from ..stored.folder import RunFolder
from ..stored.run_status import model_timesteps
from ..stored.sb3_file import MODEL

log = logging.getLogger(__name__)


def differing_conditions(before: Mapping[str, object], now: Mapping[str, object]) -> Iterator[str]:
    """Describe each difference in what the last bits of a result depend on."""
    for name, value in before.items():
        if now.get(name) != value:
            yield f"{name} was {value}, and is now {now.get(name)}"


def warn_of_differences(folder: RunFolder) -> None:
    """Name what keeps a rerun from the bits of its original, if it was asked for no changes."""
    original, now = folder.record.rerun_of, folder.record.conditions or {}
    if not original or original["changes"]:
        return
    doubts = _doubts(original, now)
    if doubts:
        log.warning("This rerun may differ from %s: %s.", original["path"], "; ".join(doubts))


def _doubts(original: Mapping[str, Any], now: Mapping[str, object]) -> list[str]:
    doubts = [*original["doubts"], *differing_conditions(original["conditions"] or {}, now)]
    if now["the learner's device"] != "the CPU":
        doubts.append("a GPU's arithmetic need not repeat")
    return doubts


def compare_with_original(folder: RunFolder) -> None:
    """Compare a finished rerun's weights with its original's, if that has them at this step."""
    original = folder.record.rerun_of
    if not original or original["changes"]:
        return
    path = Path(original["path"])
    with contextlib.suppress(OSError, BerthError, KeyError, zipfile.BadZipFile):
        if model_timesteps(path) != folder.record.timesteps:
            return
        if _weights(path) == _weights(folder.path):
            log.info("Its weights are those of %s, bit for bit.", path)
            return
        causes = "; ".join(_doubts(original, folder.record.conditions or {})) or (
            "`berth diff` may show why, or else look for an unseeded generator or a changed file"
        )
        log.warning("Its weights differ from those of %s: %s.", path, causes)


def _weights(run: Path) -> dict[str, bytes]:
    import torch  # training has loaded it

    with zipfile.ZipFile(run / MODEL) as archive:
        state = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
    tensors = {name: each for name, each in state.items() if isinstance(each, torch.Tensor)}
    return {name: each.double().numpy().tobytes() for name, each in tensors.items()}
