"""Set Hydra up to compose Berth's configs, taking overrides as people type them."""

import contextlib
import functools
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydra_plugins.berth_launcher import GpuLauncher

from ..config.algorithms import ALGOS, CUSTOM
from ..config.fields import leaves, parse_devices, unknown_key
from ..config.files import check_expansion
from ..config.presets import CONF
from ..config.schema import GROUPS, Values, policy_kind
from ..errors import RequestError, suggest
from ..terminal import program_name
from .origins import Origins, UsersFile, naming_files, note_layer, store_origins
from .overrides import normalise, quoted
from .presets import release_net_arch
from .sources import FileConfigSource, OpenOptions
from .task_presets import rollouts

Composed = DictConfig  # for the commands, which only pass it on
_PRESET = "preset@_global_"
# Keys whose values `_Loader` or Hydra's own loader acts on.
READ_WHILE_COMPOSING = (
    *("algo.name", "env.id", "policy.net_arch", "preset.net_arch", "tracker.name"),
    *("hydra.job.config", "hydra.job.env_copy", "hydra.searchpath"),
)


def start_hydra(config_path: str | None = None, config_dir: str | None = None) -> Hydra:
    """Return a Hydra that searches Berth's conf/ and the user's own config folders."""
    version.setbase("1.3")
    OmegaConf.register_new_resolver(
        "unique", lambda: secrets.token_hex(3), use_cache=True, replace=True
    )
    OmegaConf.register_new_resolver("algorithms", lambda: ", ".join([*ALGOS, CUSTOM]), replace=True)
    OmegaConf.register_new_resolver(
        "run_dir", lambda: HydraConfig.get().runtime.output_dir, replace=True
    )
    OmegaConf.register_new_resolver("program", program_name, replace=True)
    OmegaConf.register_new_resolver("rollouts", rollouts, replace=True)
    Plugins.instance().register(OpenOptions)
    SourcesRegistry.instance().types["file"] = FileConfigSource
    Plugins.instance().register(GpuLauncher)  # Hydra's scan can miss it in an editable install
    # Hydra's own Optuna and Ray plugins store schemas under the names of our options.
    for ours in CONF.glob("hydra/*/*.yaml"):
        ConfigStore.instance().repo["hydra"].get(ours.parent.name, {}).pop(ours.name, None)
    search_path = create_config_search_path(f"file://{CONF}")
    last = SearchPathQuery(provider="schema")
    if config_path is not None:
        search_path.prepend("command-line", _folder(config_path), SearchPathQuery("main"))
    if config_dir is not None:
        search_path.prepend("command-line", _folder(config_dir), last)
    search_path.prepend("berth", "berth://", last)
    return Hydra(task_name="train", config_loader=_Loader(search_path))


def as_loaded(loader: ConfigLoader, override: str) -> str:
    """Return an override as a loader reads it. Another application's takes it as it is."""
    return normalise(override) if isinstance(loader, _Loader) else override


def preset_override(config: DictConfig) -> str | None:
    """Return the override that would choose the config's preset outright."""
    preset = config.hydra.runtime.choices.get(_PRESET)
    return f"{_PRESET}={quoted(preset)}" if preset else None


def resolved(node: DictConfig, keys: Iterable[str] | None = None) -> Values:
    """Return the job's keys, or those given, as plain values with every interpolation resolved."""
    values: Values = {}
    with resolving():
        for key in cast(list[str], list(node if keys is None else keys)):
            if key != "hydra":
                value = node[key]
                if OmegaConf.is_config(value):
                    value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
                values[key] = value
    return values


@contextlib.contextmanager
def resolving() -> Iterator[None]:
    """Turn an interpolation that fails into a refusal that names its key."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise RequestError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise RequestError("An interpolation refers to a group that holds it. Remove it.") from None


def as_written(node: Any) -> Any:
    """Return plain values with their interpolations left in, for each job to resolve itself."""
    return OmegaConf.to_container(node) if OmegaConf.is_config(node) else node


def _folder(path: str) -> str:
    if not Path(path).is_dir():
        raise RequestError(f"The config folder {path} does not exist. Check the path.")
    return f"file://{Path(path).resolve()}"


class _Loader(ConfigLoaderImpl):
    """Hydra's loader, taking overrides as people type them and explaining what it refuses."""

    _layers: list[ConfigResult]  # of the config being composed
    _trackers: list[str | None]  # the names in those that are options of `tracker`

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        overrides = list(map(normalise, overrides))
        compose = functools.partial(
            super().load_configuration,
            config_name,
            run_mode=run_mode,
            from_shell=from_shell,
            validate_sweep_overrides=validate_sweep_overrides,
        )

        def load(overrides: list[str]) -> DictConfig:
            try:
                config = compose(overrides)
            except KeyError as error:  # Hydra looks these up in os.environ
                raise RequestError(
                    f"hydra.job.env_copy names {error}, which is not set. Set it, or leave it out."
                ) from None
            origins: Origins = {}
            for layer in self._layers:
                note_layer(origins, layer)
            # Hydra merges the files of `tracker=[a,b]`, which leaves only the last one's name.
            if len(self._trackers) > 1 and config.tracker.name == self._trackers[-1]:
                config.tracker.name = list(dict.fromkeys(filter(None, self._trackers)))
            store_origins(config, origins, map(_key, overrides))
            with naming_files(config):
                check_expansion(as_written(config))
            return config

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
            if (respelt := _respelt(error, overrides)) is None:
                raise self._explain(error, config_name, overrides) from None
        return self.load_configuration(
            config_name, respelt, run_mode, from_shell, validate_sweep_overrides
        )

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        self._layers, self._trackers = [], []
        try:
            return super()._compose_config_from_defaults_list(defaults, repo)
        except (HydraException, TypeError) as error:
            if self._layers and isinstance(last := self._layers[-1], UsersFile):
                cause = _clash(self._layers) or str(error)
                raise RequestError(f"{last.file}: {cause}") from None
            raise

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        self._layers.append(super()._load_single_config(default, repo))
        if default.package == "tracker" and not str(default.parent).startswith("tracker/"):
            self._trackers.append(OmegaConf.select(self._layers[-1].config, "tracker.name"))
        return self._layers[-1]

    def _explain(self, error: Exception, name: str | None, overrides: list[str]) -> RequestError:
        if isinstance(error, MissingConfigException) and error.options is not None:
            group, option = _missing(error)
            refusal = _unknown_option(group, option, list(error.options))
            typed = {_key(o): o.partition("=")[2].strip("'") for o in overrides}
            if group not in typed and "experiment" in typed:
                return RequestError(f"In the experiment {typed['experiment']}: {refusal}")
            return refusal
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
        for o in as_written(config.hydra.overrides.task)
        if not o.startswith(_PRESET)
    ]
    release_net_arch(config)
    return config


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _clash(layers: list[ConfigResult]) -> str | None:
    """The key at which the last layer has a list in a mapping's place, or the reverse."""
    *below, top = (as_written(layer.config) for layer in layers)
    earlier = {key: value for layer in below for key, value in leaves(layer)}
    for key, value in leaves(top):
        for other, before in earlier.items():
            if isinstance(value, list) and f"{other}.".startswith(f"{key}."):
                if other != key or before == {}:
                    return f"{key} takes `key: value` lines, not a list."
            elif isinstance(before, list) and f"{key}.".startswith(f"{other}."):
                return f"{other} takes a list: start each of its entries with a dash."
    return None


def _missing(error: MissingConfigException) -> tuple[str, str]:
    """The group and the option."""
    path = str(error.missing_cfg_file)
    group, _, name = path.rpartition("/") if path.startswith("hydra/") else path.partition("/")
    return group, name


def _respelt(error: Exception, overrides: list[str]) -> list[str] | None:
    """The overrides again, if an option was missed only for its letter case or SB3's name."""
    if not isinstance(error, MissingConfigException):
        return None
    group, name = _missing(error)
    meant = {option.lower(): option for option in error.options or ()}.get(name.lower())
    if group == "policy" and "lstm" not in name.lower():
        meant = meant or policy_kind(name)
    if group == "device":
        with contextlib.suppress(ValueError):
            meant = parse_devices(name)
    choice = f"{group}={meant}"
    if meant is None or choice in overrides or not (group in GROUPS or "hydra/" in group):
        return None
    if f"{group}={name}" in overrides:
        return [choice if override == f"{group}={name}" else override for override in overrides]
    return [choice, *overrides]  # a file chose it; first, so that a sweep of the group still wins


def _unknown_option(group: str, name: str, options: list[str]) -> RequestError:
    if group in ("preset", "experiment") and name.lower().endswith(".py"):
        return RequestError(
            f"{group}={name}: Python files are not read, since they would have to be run. "
            "Put its values into a YAML file, and give that."
        )
    if group == "device":
        try:
            parse_devices(name)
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
