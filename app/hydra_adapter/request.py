"""From a command line to a config, checked as far as it can be without torch or user code."""

import functools
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.types import RunMode
from omegaconf import DictConfig

from ..config.algorithms import Named
from ..config.changes import check_schedule
from ..config.dotted import check_findable
from ..config.registry import check_env_id
from ..config.rules import checked_config
from ..config.schema import RUN_FOLDER, Config, Values
from ..config.variables import filled
from ..envs.time_limits import LIMIT, check_not_cut_short
from ..errors import RequestError, check_extra
from ..models.model_file import WRAPPER_KEYS, ModelFile, class_name
from ..snapshots.warm_start import model_named
from ..stored.latest import resolve_run
from ..tracking.wandb import check_settings
from .compose import as_written, resolved, resolving, start_hydra
from .job_settings import CHOOSING_GPUS, enter_folder
from .origins import naming_files
from .storing import to_store

log = logging.getLogger(__name__)

# What only a sweep reads, each with the value that asks for nothing.
_FOR_SWEEPS: dict[str, dict[str, Any]] = {
    "launcher": {
        "gpus": None,
        "jobs_per_gpu": 1,
        "preemptible": False,
        "retries": 0,
        "fail_fast": False,
    },
    "sweeper": {"max_batch_size": None},
}


class CommandLine:
    """Hydra's flags and overrides, as the user typed them, and the config that they compose."""

    def __init__(self, arguments: Sequence[str] = (), *flags: str) -> None:
        """`flags` are those that the command has beyond Hydra's, such as --json."""
        self._parser = get_args_parser()
        self._parser.prog = "berth"
        self._parser.usage = "berth [command] [overrides]   (see --help)"
        self._parser.set_defaults(config_name="config")
        for flag in flags:
            self._parser.add_argument(flag, action="store_true")
        self.args = self._parser.parse_intermixed_args(arguments)
        self.hydra = start_hydra(self.args.config_path, self.args.config_dir)

    def answer_flags(self) -> bool:
        """Answer --help, --cfg and Hydra's other such flags, and say whether there was one."""
        hydra, args = self.hydra, self.args
        name, overrides = args.config_name, args.overrides
        if args.help:
            hydra.app_help(name, self._parser, args)
        elif args.hydra_help:
            hydra.hydra_help(name, self._parser, args)
        elif args.cfg:
            hydra.show_cfg(name, overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            hydra.show_info(args.info, name, overrides)
        elif args.shell_completion:
            hydra.shell_completion(name, overrides)
        elif args.experimental_rerun:
            raise RequestError("--experimental-rerun is not supported. Use `berth resume`.")
        else:
            return False
        return True

    def compose(self) -> DictConfig:
        """Compose the config as for a single run, and check nothing."""
        return self.hydra.compose_config(self.args.config_name, self.args.overrides, RunMode.RUN)

    def compose_single(self) -> DictConfig | None:
        """Compose a single run's config; None if -m or hydra.mode asks for a sweep."""
        if self.args.multirun:
            return None
        try:
            composed = self.compose()
        except RequestError:
            name, overrides = self.args.config_name, self.args.overrides
            typed = "hydra.mode=MULTIRUN" in overrides
            if typed or self.hydra.get_mode(name, overrides) == RunMode.MULTIRUN:
                return None
            raise
        if composed.hydra.mode == RunMode.MULTIRUN:
            return None
        composed.hydra.mode = RunMode.RUN
        with naming_files(composed):
            _check_single(composed)
        return composed

    def compose_sweep(self) -> DictConfig:
        """Compose the config of a whole sweep, from which each job's is composed in turn."""
        master = self.hydra.compose_config(
            self.args.config_name, self.args.overrides, RunMode.MULTIRUN
        )
        if not master.hydra.launcher._target_.startswith("hydra_plugins.berth_launcher."):
            raise RequestError(
                f"hydra/launcher={master.hydra.runtime.choices['hydra/launcher']} does not give "
                "each job a fresh process, so jobs would share the first one's GPU. "
                "Use hydra/launcher=gpu."
            )
        if master.hydra.mode == RunMode.RUN:
            log.warning("hydra.mode=RUN is overruled by -m.")
        output_folder(master, "sweep")
        with naming_files(master):
            _check_params(master)
        return master


def check_request(composed: DictConfig, values: Callable[[], Values] | None = None) -> Config:
    """Turn a composed config into a `Config`, or refuse it. It names no run folder yet.

    `values` is a quicker way to resolve it.
    """
    enter_folder(composed, RUN_FOLDER)
    with naming_files(composed):
        config = check_values(with_latest_model(values() if values else to_store(composed)))
        if config.init_from and not config.resume:  # a resume has its own copy
            _check_warm_start(config, as_written(composed.hydra.overrides.task))
        if LIMIT in config.eval.kwargs and not config.resume:
            check_not_cut_short(config.eval_env)
        if config.vecnormalize and not config.init_from:
            raise RequestError(
                "vecnormalize names the statistics of a model, for init_from or `berth evaluate`. "
                "To normalise in a new run, set env.normalize=true."
            ).about("vecnormalize")
        if isinstance(config.snapshot, str) and not config.resume:
            raise RequestError(
                f"snapshot={config.snapshot} is for `resume`, `evaluate` and `export`. A new run "
                "copies your code as it is now, so leave it out."
            ).about("snapshot")
        check_env_set(composed)
    return config


def check_env_set(composed: DictConfig) -> None:
    """Refuse a variable that would have to be set before the plan is made."""
    variables = resolved(composed.hydra.job.env_set)
    for name in CHOOSING_GPUS:
        if name in variables and variables[name] != os.environ.get(name):
            raise RequestError(
                f"hydra.job.env_set.{name} would come too late to choose a GPU. Use device=, "
                "or hydra.launcher.gpus in a sweep, or set it in the shell."
            )


def with_latest_model(values: Values) -> Values:
    """Put a run's folder in the place of `init_from=latest`, which will soon mean another."""
    named = values.get("init_from")
    if not isinstance(named, str) or (found := _resolved_once(named)) == Path(named):
        return values
    return values | {"init_from": str(found)}


@functools.cache
def _resolved_once(named: str) -> Path:
    """A sweep's later jobs must not take its earlier ones for the latest."""
    return resolve_run(named)


def _check_warm_start(config: Config, overrides: Sequence[str]) -> None:
    """Refuse a model that cannot be used, or whose wrappers the user may have forgotten."""
    path = model_named(str(config.init_from))
    if not path.is_file():
        raise RequestError(
            f"init_from={config.init_from}: there is no such file as {path}. Give a model.zip, "
            "or the folder of a run that has saved one."
        )
    model = ModelFile.read(path)
    typed = {override.partition("=")[0].lstrip("+") for override in overrides}
    for key, calls in zip(WRAPPER_KEYS, (config.env.wrappers, config.vecenv.wrappers), strict=True):
        present = [class_name(name) for name, _ in calls]
        missing = [name for name in model.needed_wrappers(key) if name not in present]
        if missing and key not in typed:
            raise RequestError(
                f"init_from={config.init_from} was trained under {', '.join(missing)}, and this "
                f"run's {key} has {', '.join(present) or 'none'}. The model's were "
                f"{json.dumps(model.settings[key], default=str)}. Give those as {key}, or else "
                "type the list that you want, even []."
            )


def output_folder(composed: DictConfig, kind: str) -> Path:
    """Return hydra.run.dir or hydra.sweep.dir, by `kind`."""
    other = "sweep" if kind == "run" else "run"
    typed = {o.partition("=")[0].lstrip("+") for o in as_written(composed.hydra.overrides.hydra)}
    if f"hydra.{other}.dir" in typed and f"hydra.{kind}.dir" not in typed:
        log.warning("hydra.%s.dir does not apply to a %s. Set hydra.%s.dir.", other, kind, kind)
    with naming_files(composed), resolving():
        return Path(composed.hydra[kind].dir).absolute()


def check_values(values: Values, folder: Path | None = None) -> Config:
    """Turn plain values into a `Config`, and check that what it names is installed."""
    config = checked_config(values, folder)
    check_schedule(config)
    with_variables = checked_config(filled(values)) if "${oc." in repr(values) else config
    if config.algo.contrib:
        check_extra(f"algo={config.algo.name}", "contrib", "sb3_contrib")
    if config.vecenv.name == "envpool":
        if sys.version_info < (3, 11):  # where the extra installs nothing
            raise RequestError("vecenv=envpool needs Python 3.11 or later. Use vecenv=subproc.")
        check_extra("vecenv=envpool", "envpool")
    else:
        check_env_id(config.env.id)
        check_env_id(config.eval_env.id)
    own: dict[str, list[str | None]] = {
        "env.wrappers": [name for name, _ in config.env.wrappers],
        "vecenv.wrappers": [name for name, _ in config.vecenv.wrappers],
        "callbacks": [name for name, _ in config.callbacks],
        "algo.class": [config.algo.class_],
        "policy.class": [config.policy.class_],
    }
    own |= {f"algo.{k}": [v.name] for k, v in vars(config.algo).items() if isinstance(v, Named)}
    for key, names in own.items():
        for name in filter(None, names):
            check_findable(name.replace(":", "."), key)
    if config.eval.video:
        check_extra("A video", "video", "imageio_ffmpeg")
    if "tensorboard" in config.tracker.name:
        check_extra("tracker=tensorboard", "tensorboard")
    if "wandb" in config.tracker.name:
        check_settings(with_variables.tracker, config.tags)
    return config


def _check_single(composed: DictConfig) -> None:
    """Hydra would ignore these without a word, and train on the login node or another GPU."""
    for group, usual in (("hydra/launcher", ("gpu", "basic")), ("hydra/sweeper", ("basic",))):
        if (chosen := composed.hydra.runtime.choices[group]) not in usual:
            raise RequestError(f"{group}={chosen} takes effect only in a sweep. Add -m.")
    for group, defaults in _FOR_SWEEPS.items():
        for key, value in as_written(composed.hydra[group]).items():
            if key[0] != "_" and value not in (defaults.get(key), {}):
                raise RequestError(f"hydra.{group}.{key} takes effect only in a sweep. Add -m.")


def _check_params(master: DictConfig) -> None:
    """Hydra resolves hydra.sweeper.params once, so every job would get a swept key's default."""
    params = as_written(master.hydra.sweeper).get("params")
    if not isinstance(params, dict):
        return
    typed = [override.partition("=") for override in as_written(master.hydra.overrides.task)]
    swept = [*params, *(key for key, _, value in typed if re.search("^[^[{'\"]*[,(]", value))]
    for name, value in params.items():
        for key in (str(key).lstrip("+") for key in swept):
            if f"${{{key}}}" in str(value) or f"${{{key}." in str(value):
                raise RequestError(
                    f"hydra.sweeper.params refers to {key}, which has no value until a job is "
                    f"composed. Set {str(name).lstrip('+')} outside params, as an ordinary key."
                )
