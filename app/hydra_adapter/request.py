"""Check a composed config as far as that can be done without torch or user code."""

import argparse
import logging
import os
import sys
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.types import RunMode
from omegaconf import DictConfig

from ..config.dotted import check_findable
from ..config.rules import checked_config
from ..config.schema import RUN_FOLDER, Config
from ..config.suites import check_env_id
from ..errors import RequestError, check_extra
from ..runs.folder import read_record
from ..tracking.wandb import check_settings
from .compose import as_written, resolved, resolving
from .job_settings import CHOOSING_GPUS, enter_folder, kept_settings
from .origins import naming_files

log = logging.getLogger(__name__)

# What only a sweep reads, each with the value that asks for nothing.
_FOR_SWEEPS: dict[str, dict[str, Any]] = {
    "launcher": {"gpus": None, "jobs_per_gpu": 1, "retries": 0, "fail_fast": False},
    "sweeper": {"max_batch_size": None},
}


def compose_single(hydra: Hydra, args: argparse.Namespace) -> DictConfig | None:
    """The config of a single run; None if -m or hydra.mode asks for a sweep."""
    if args.multirun:
        return None
    try:
        composed = hydra.compose_config(args.config_name, args.overrides, RunMode.RUN)
    except RequestError:
        typed = "hydra.mode=MULTIRUN" in args.overrides
        if typed or hydra.get_mode(args.config_name, args.overrides) == RunMode.MULTIRUN:
            return None
        raise
    if composed.hydra.mode == RunMode.MULTIRUN:
        return None
    composed.hydra.mode = RunMode.RUN
    with naming_files(composed):
        _check_single(composed)
    return composed


def check_request(composed: DictConfig) -> Config:
    """From here on, `plain(composed)` is the config to store, which names no run folder."""
    enter_folder(composed, RUN_FOLDER)
    with naming_files(composed):
        config = check_values(resolved(composed))
        if config.init_from and not Path(config.init_from).expanduser().is_file():
            raise RequestError(
                f"init_from={config.init_from}: there is no such file. Give a model.zip."
            )
        variables = resolved(composed.hydra.job.env_set)
        for name in CHOOSING_GPUS:
            if name in variables and variables[name] != os.environ.get(name):
                raise RequestError(
                    f"hydra.job.env_set.{name} would come too late to choose a GPU. Use device=, "
                    "or hydra.launcher.gpus in a sweep, or set it in the shell."
                )
    return config


def output_folder(composed: DictConfig, kind: str) -> Path:
    """hydra.run.dir or hydra.sweep.dir, by `kind`."""
    other = "sweep" if kind == "run" else "run"
    typed = {o.partition("=")[0].lstrip("+") for o in as_written(composed.hydra.overrides.hydra)}
    if f"hydra.{other}.dir" in typed and f"hydra.{kind}.dir" not in typed:
        log.warning("hydra.%s.dir does not apply to a %s. Set hydra.%s.dir.", other, kind, kind)
    with naming_files(composed), resolving():
        return Path(composed.hydra[kind].dir).absolute()


def _check_single(composed: DictConfig) -> None:
    """Hydra would ignore these without a word, and train on the login node or another GPU."""
    for group, usual in (("hydra/launcher", ("gpu", "basic")), ("hydra/sweeper", ("basic",))):
        if (chosen := composed.hydra.runtime.choices[group]) not in usual:
            raise RequestError(f"{group}={chosen} takes effect only in a sweep. Add -m.")
    for group, defaults in _FOR_SWEEPS.items():
        for key, value in as_written(composed.hydra[group]).items():
            if key[0] != "_" and value not in (defaults.get(key), {}):
                raise RequestError(f"hydra.{group}.{key} takes effect only in a sweep. Add -m.")


def look_where_it_ran(run: Path) -> None:
    """For the user's own modules, if the current folder lacks them."""
    # They differ under hydra.job.chdir, and a job that is still queued has only the second.
    typed_in = kept_settings(run).get("runtime", {}).get("cwd")
    for folder in (read_record(run).get("working_dir"), typed_in):
        if isinstance(folder, str) and folder not in sys.path:
            sys.path.append(folder)


def check_values(values: dict[str, Any]) -> Config:
    config = checked_config(values)
    if config.algo.contrib:
        check_extra(f"algo={config.algo.name}", "contrib", "sb3_contrib")
    if config.vecenv.name == "envpool":
        if sys.version_info < (3, 11):  # where the extra installs nothing
            raise RequestError("vecenv=envpool needs Python 3.11 or later. Use vecenv=subproc.")
        check_extra("vecenv=envpool", "envpool")
    else:
        check_env_id(config.env.id)
    own: dict[str, list[str | None]] = {
        "env.wrappers": [name for name, _ in config.env.wrappers],
        "callbacks": [name for name, _ in config.callbacks],
        "algo.class": [config.algo.class_],
        "policy.class": [config.policy.class_],
    }
    for key, names in own.items():
        for name in filter(None, names):
            check_findable(name.replace(":", "."), key)
    if config.eval.video:
        check_extra("A video", "video", "imageio_ffmpeg")
    if config.tracker.name == "tensorboard":
        check_extra("tracker=tensorboard", "tensorboard")
    elif config.tracker.name == "wandb":
        check_settings(config.tracker)
    return config
