"""Hydra, set up for Berth. This is the one file that touches Hydra's internals for composing."""

import argparse
import functools
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.config.device import parse_device
from app.config.fields import unknown_key
from app.config.files import FileConfigSource
from app.config.overrides import GROUPS, normalise, quoted
from app.config.presets import CONF, release_net_arch
from app.config.source import OpenOptions
from app.errors import RequestError, suggest
from hydra_plugins.berth_launcher import GpuLauncher

_PRESET = "preset@_global_"


def argument_parser() -> argparse.ArgumentParser:
    parser = get_args_parser()
    parser.prog = "berth"
    parser.usage = "berth [command] [overrides]   (see --help)"
    parser.set_defaults(config_name="config")
    return parser


def start_hydra(args: argparse.Namespace) -> Hydra:
    version.setbase("1.3")
    OmegaConf.register_new_resolver(
        "unique", lambda: secrets.token_hex(3), use_cache=True, replace=True
    )
    Plugins.instance().register(OpenOptions)
    SourcesRegistry.instance().types["file"] = FileConfigSource
    Plugins.instance().register(GpuLauncher)  # Hydra's scan can miss it in an editable install
    search_path = create_config_search_path(f"file://{CONF}")
    last = SearchPathQuery(provider="schema")
    if args.config_path is not None:
        search_path.prepend("command-line", _folder(args.config_path), SearchPathQuery("main"))
    if args.config_dir is not None:
        search_path.prepend("command-line", _folder(args.config_dir), last)
    search_path.prepend("berth", "berth://", last)
    return Hydra(task_name="train", config_loader=_Loader(search_path))


def plain(node: DictConfig) -> dict[str, Any]:
    """The job's keys as plain values, with every interpolation resolved."""
    values: dict[str, Any] = {}
    try:
        for key in cast(list[str], list(node)):
            if key != "hydra":
                value = node[key]
                if OmegaConf.is_config(value):
                    value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
                values[key] = value
    except OmegaConfBaseException as error:
        raise RequestError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return values


def _folder(path: str) -> str:
    if not Path(path).is_dir():
        raise RequestError(f"The config folder {path} does not exist. Check the path.")
    return f"file://{Path(path).resolve()}"


class _Loader(ConfigLoaderImpl):
    """Hydra's loader, taking overrides as people type them and explaining what it refuses."""

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        overrides = list(map(normalise, overrides))
        load = functools.partial(
            super().load_configuration,
            config_name,
            run_mode=run_mode,
            from_shell=from_shell,
            validate_sweep_overrides=validate_sweep_overrides,
        )
        try:
            if run_mode == RunMode.MULTIRUN:
                return _sweep_config(load, overrides)
            config = load(overrides)
            # A preset is found by the env's option, but a file or `env.id=` may name another env.
            choices, env_id = config.hydra.runtime.choices, OmegaConf.select(config, "env.id")
            if _PRESET in choices and env_id and choices.get("env") not in (None, env_id):
                preset = f"{choices.preset}/{config.algo.name}/{env_id}"
                config = load([*overrides, f"{_PRESET}={quoted(preset)}"])
                config.hydra.overrides.task.pop()
            release_net_arch(config)
            return config
        except (HydraException, yaml.YAMLError, ValueError, TypeError, OSError) as error:
            raise self._explain(error, config_name, overrides) from None

    def _explain(self, error: Exception, name: str | None, overrides: list[str]) -> RequestError:
        if isinstance(error, MissingConfigException) and error.options is not None:
            return _unknown_option(str(error.missing_cfg_file), list(error.options))
        if isinstance(error, OverrideParseException):
            return RequestError(
                f"Cannot read the override {error.override}: {str(error).splitlines()[0]}. "
                "Write key=value, and quote a value with unusual characters: \"key='a (b)'\"."
            )
        if several := re.match(r"Ambiguous value for argument '(.*)'", str(error)):
            return RequestError(
                f"{several[1]} has several values. To run each, sweep with --multirun (-m); if "
                "they are one value, write it as a [list] or in quotes."
            )
        if refused := re.match(r"Could not override '([\w.]+)'\.\nTo append", str(error)):
            # Compose what came before it, to see which keys there are.
            at = [override.partition("=")[0] for override in overrides].index(refused[1])
            groups = [o for o in overrides[at + 1 :] if self.repository.group_exists(_key(o))]
            node: Any = self.load_configuration(name, overrides[:at] + groups, RunMode.MULTIRUN)
            path = refused[1].split(".")
            for depth, part in enumerate(path):
                if not OmegaConf.is_dict(node):
                    break
                if part not in node.keys():  # noqa: SIM118 (`in` hides keys that have no value)
                    return unknown_key(".".join(path[: depth + 1]), list(node))
                node = node[part]
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        return RequestError(f"{error}{cause}".strip())


def _sweep_config(load: Callable[[list[str]], DictConfig], overrides: list[str]) -> DictConfig:
    """A swept group is at its default here, so its keys are only checked job by job."""
    groups = {_key(o) for o in overrides if re.search("[,(]", o)} & {*GROUPS, "experiment"}
    swept = tuple(f"{group}." for group in (GROUPS if "experiment" in groups else groups))
    if groups and {"preset", "experiment"} & set(map(_key, overrides)):
        # An RL Zoo file need not fit the default algorithm and env.
        overrides = [*overrides, f"{_PRESET}=unchosen"]
    config = load([f"++{o}" if o.startswith(swept) else o for o in overrides])
    config.hydra.overrides.task = [
        o[2:] if o.startswith("++") and o not in overrides else o
        for o in config.hydra.overrides.task
        if not o.startswith(_PRESET)
    ]
    release_net_arch(config)
    return config


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _unknown_option(path: str, options: list[str]) -> RequestError:
    group, _, name = path.rpartition("/") if path.startswith("hydra/") else path.partition("/")
    if group == "device":
        try:
            parse_device(name)
        except ValueError as expected:
            return RequestError(f"device={name}: expected {expected}.")
    choices = ", ".join(options)
    if group == "env":
        import gymnasium  # slow, and needed only for the suggestion

        options = [*options, *gymnasium.registry]
        choices = "the Gymnasium ids, such as CartPole-v1 or my_module:MyEnv-v0"
    if group == "experiment" and not options:
        choices = "the files in conf/experiment/ (there are none here), or give a file's path"
    if group == "preset":
        choices += ", or an RL Zoo file that ends in .yml or .yaml"
    if (group, name) == ("algo", "her"):
        choices = "the off-policy algorithms, with algo.replay_buffer_class=HerReplayBuffer"
    hint = suggest(name.removesuffix("Policy"), options)
    return RequestError(
        f"{group}={name}: there is no such option.{hint} Choose from {choices}. "
        "For a file of your own, add its config folder with -cd."
    )
