"""Keep what `hydra.job` and `hydra.callbacks` ask of a job, so that each resume honours it too."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from hydra.errors import InstantiationException
from omegaconf import DictConfig, OmegaConf, flag_override

from ..config.schema import RUN_FOLDER, Values, with_folder
from ..devices.gpu import MASK
from ..devices.inventory import Inventory
from ..errors import RequestError, describe
from ..snapshots.choice import Code, StoredCode
from ..stored.atomic import atomic_files
from ..stored.folder import RECORD, read_record
from .compose import as_written, resolved

HydraSettings = dict[str, Any]  # a part of the `hydra` node, unresolved

CHOOSING_GPUS = (MASK, "CUDA_DEVICE_ORDER")
# Hydra's own record will not do: a queued job has none yet, and hydra.output_subdir can drop it.
_KEPT = ".hydra-job.yaml"
_WHICH_CODE = re.compile(r"\+*snapshot=(original|current)", re.IGNORECASE)
_HYDRAS_OWN = ".hydra/hydra.yaml"
_LASTING_WHOLE = ("callbacks", "job_logging", "verbose", "output_subdir")
_LASTING = {
    "job": ("name", "chdir", "env_set", "env_copy", "id", "num", "override_dirname"),
    "runtime": ("cwd",),
}


def settings_of(composed: DictConfig) -> HydraSettings | None:
    """Return the settings that a resume needs, or None if the job has Hydra's defaults."""
    job = composed.hydra.job
    if not (job.env_set or job.chdir or composed.hydra.get("callbacks")):
        return None
    return _lasting(as_written(composed.hydra))


def keep_settings(settings: HydraSettings | None, folder: Path) -> None:
    """Write a job's settings into its folder."""
    if settings is None:
        (folder / _KEPT).unlink(missing_ok=True)
        return
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_files(folder / _KEPT) as [file]:
        file.write(OmegaConf.to_yaml({"hydra": settings}).encode())


def kept_settings(folder: Path) -> HydraSettings:
    """Read the settings that the job in `folder` was started with."""
    records = [folder / _KEPT, folder / _HYDRAS_OWN]
    if not (folder / RECORD).exists():  # a job that is still queued
        records.append(folder.parent / "multirun.yaml")
    for path in filter(os.path.isfile, records):
        try:
            return _lasting(as_written(OmegaConf.load(path))["hydra"])
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
            if path.name == _KEPT:
                raise RequestError(
                    f"{path} is damaged ({describe(error)}). Restore it from a copy, or remove it "
                    f"to go by {_HYDRAS_OWN}."
                ) from None
    return {}


def restore_settings(composed: DictConfig, folder: Path) -> None:
    """Give a resume the settings that its job was started with, under any that it has itself."""
    kept, given = kept_settings(folder), as_written(composed.hydra)
    if not kept:
        return
    job = kept["job"]
    copied = {name: os.environ[name] for name in job.get("env_copy", ()) if name in os.environ}
    job["env_set"] = job.get("env_set", {}) | copied | given["job"]["env_set"]
    if given["job"]["chdir"] is not None:
        job["chdir"] = given["job"]["chdir"]
    kept["callbacks"] = (kept.get("callbacks") or {}) | (given.get("callbacks") or {})
    if not os.path.isdir(kept["runtime"].get("cwd", ".")):
        del kept["runtime"]
    with flag_override(composed.hydra, ["struct", "readonly"], [False, False]):
        composed.hydra.merge_with(kept)


def kept_variables(folder: Path, values: Values) -> dict[str, str]:
    """Return what hydra.job.env_set gave a run, which its envs need when it is evaluated too."""
    kept = kept_settings(folder)
    job = kept.get("job", {})
    wanted = {
        # No job of Hydra's is running.
        name: text.replace("${run_dir:}", RUN_FOLDER).replace("${hydra:", "${hydra.")
        for name, text in job.get("env_set", {}).items()
        if name not in (*CHOOSING_GPUS, *job.get("env_copy", ()))
    }
    if not wanted:
        return {}
    setup_globals()
    job["env_set"], kept["runtime"]["output_dir"] = wanted, str(folder)
    config = OmegaConf.create({**with_folder(values, folder), "hydra": kept})
    return {name: str(value) for name, value in resolved(config.hydra.job.env_set).items()}


def enter_folder(composed: DictConfig, folder: Path | str) -> None:
    """Make `${hydra:...}` resolve for this job, with `folder` as its own."""
    written = str(folder).replace("${", "\\${")
    if composed.hydra.runtime._get_node("output_dir")._value() != written:
        with flag_override(composed.hydra, "readonly", False):
            composed.hydra.runtime.output_dir = written
    make_current(composed)


def make_current(composed: DictConfig) -> None:
    """Make `${hydra:...}` refer to this config. Hydra's own way takes milliseconds to copy it."""
    HydraConfig.instance().cfg = composed  # type: ignore[assignment]


def with_env_set(inventory: Inventory) -> Inventory:
    """Count hydra.job.env_set as the user's own variables, which the plan's defaults yield to."""
    job: Any = HydraConfig.get().job
    return replace(inventory, environ={**inventory.environ, **resolved(job.env_set)})


def make_callbacks(composed: DictConfig) -> Callbacks:
    """Make the callbacks that `hydra.callbacks` names."""
    with explaining_callbacks():
        return Callbacks(composed)


@contextlib.contextmanager
def explaining_callbacks() -> Iterator[None]:
    """Turn a Hydra callback that cannot be made into a refusal."""
    try:
        yield
    except InstantiationException as error:
        raise RequestError(f"Cannot make what hydra.callbacks names. {error}") from None


def _lasting(hydra: HydraSettings) -> HydraSettings:
    kept: HydraSettings = {k: hydra[k] for k in _LASTING_WHOLE if k in hydra}
    for group, keys in _LASTING.items():
        kept[group] = {key: hydra[group][key] for key in keys if key in hydra[group]}
    return kept


def look_where_it_ran(run: Path) -> list[str]:
    """Look for the user's modules where a run was started, if the current folder lacks them.

    Returns those folders, first the one where the command was typed.
    """
    # They differ under hydra.job.chdir, and a job that is still queued has only the second.
    typed_in = kept_settings(run).get("runtime", {}).get("cwd")
    folders = [f for f in (read_record(run).get("working_dir"), typed_in) if isinstance(f, str)]
    sys.path += [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    return folders[::-1]


def stored_code(folder: Path, run: Path, values: object) -> StoredCode:
    """Find the user's code for the run or sweep in `folder`. `run` is it, or one of its jobs."""
    code = StoredCode(folder, [values, kept_settings(run)], look_where_it_ran(run))
    code.enter()
    return code


def without_code_choice(overrides: list[str]) -> tuple[list[str], str | None]:
    """Take `snapshot=original` or `snapshot=current` out of the overrides, and return its value."""
    others = [override for override in overrides if not _WHICH_CODE.fullmatch(override)]
    asked = [override.partition("=")[2].lower() for override in overrides if override not in others]
    return others, asked[-1] if asked else None


@dataclass(frozen=True)
class CodeChoice:
    """What a resume says about code. It holds for that resume alone, so it is not stored."""

    snapshot: str | None  # "original" or "current"
    typed: bool  # False under `resume=true`, which a scheduler may have given

    def code(self, folder: Path, run: Path, values: object, copies: bool) -> Code:
        """Choose the code, as `stored_code` finds it. `copies` is the stored `snapshot`."""
        stored = stored_code(folder, run, values)
        if self.snapshot == "current" and not copies:
            return stored.unfrozen()
        return stored.to_resume(self.snapshot or copies, typed=self.typed)
