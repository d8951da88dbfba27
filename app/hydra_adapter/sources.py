"""Hydra config sources for files as people write them, and for options that are not files.

Any device or env id is an option of its group. A preset comes from conf/tuned/ or from an RL Zoo
file, and an experiment from a path or from beside the user.
"""

import functools
import io
import logging
import re
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins import file_config_source
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..config.algorithms import ALGOS
from ..config.fields import is_device, parse_devices
from ..config.files import check_expansion, reading_yaml
from ..config.presets import CONF
from ..config.schema import GROUPS
from ..config.zoo import read_preset
from ..errors import RequestError
from .origins import UsersFile
from .overrides import ENV_ID, is_path
from .presets import hold_net_arch, note_update_ratio, tuned_preset
from .task_presets import task_preset

_PRESET_PATH = re.compile(rf"(tuned|rsl_rl|.+?\.(?i:ya?ml))/({'|'.join(ALGOS)})/(.+)")
_EXPERIMENT_FOLDERS = ("conf/experiment", "experiment")
Values = dict[Any, Any]
log = logging.getLogger(__name__)

# Under these a dot separates keys. Anywhere else it is part of a name, as in `env.kwargs`.
_NESTING = {
    "",
    *GROUPS,
    *("eval", "checkpoint", "hydra"),
    *(f"hydra.{name}" for name in ("job", "launcher", "run", "sweep", "sweeper")),
}
_SEARCH_SPACE = ("hydra", "sweeper", "params")


class FileConfigSource(file_config_source.FileConfigSource):
    """Reads config files through `load_file`. Hydra lets it replace its own only by this name."""

    def is_config(self, config_path: str) -> bool:
        group, _, option = config_path.partition("/")
        # `OpenOptions` reads those, from the current folder.
        by_path = group in ("preset", "experiment") and "/" in option and is_path(option)
        return not by_path and super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.exists():
            raise ConfigLoadError(f"Config not found: {path}")
        return load_file(path, self, experiment=config_path.startswith("experiment/"))


def load_file(path: Path, source: ConfigSource, *, experiment: bool) -> ConfigResult:
    """Read a YAML file as a Hydra config, remembering it if it is the user's."""
    chosen: dict[str, str] = {}
    with reading_yaml(path) as text:
        config = OmegaConf.load(io.StringIO(text))
        header = FileConfigSource._get_header_dict(text.removeprefix("---"))
        if not isinstance(config, DictConfig):
            raise RequestError(f"{path}, line 1: expected `key: value` lines, not a list.")
        if experiment:
            if not config:
                _warn_of_empty(path)
            written: Any = OmegaConf.to_container(config)
            try:
                check_expansion(written)  # now, since the options that it chooses are resolved
            except RequestError as error:
                raise RequestError(f"{path}, {error}") from None
            values, chosen = arrange(written)
            config = OmegaConf.create(values)
            header["package"] = header["package"] or "_global_"
    found = (source.provider, source.full_path(), config, header)
    if path.is_relative_to(CONF) and not experiment:
        return ConfigResult(*found)
    origins = {f"{group}.{GROUPS[group]}": str(path) for group in chosen}
    return UsersFile(*found, file=str(path), origins=origins)


@functools.cache  # a file is read many times for one command
def _warn_of_empty(path: Path) -> None:
    log.warning("The experiment file %s sets nothing, so the defaults apply.", path)


class OpenOptions(ConfigSource):
    """Answers for the options that no config folder lists: devices, envs, presets and paths."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._found: dict[str, ConfigResult | None] = {}

    @staticmethod
    def scheme() -> str:
        return "berth"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in ("device", "env", "experiment")

    def is_config(self, config_path: str) -> bool:
        if config_path not in self._found:
            self._found[config_path] = self._option(config_path)
        return self._found[config_path] is not None

    def load_config(self, config_path: str) -> ConfigResult:
        option = self._found.pop(config_path, None) or self._option(config_path)
        if option is None:
            raise ConfigLoadError(f"Config not found: {config_path}")
        return option

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        folders = _EXPERIMENT_FOLDERS if config_path == "experiment" else ()
        return sorted(path.stem for folder in folders for path in Path(folder).glob("*.yaml"))

    def _option(self, config_path: str) -> ConfigResult | None:
        group, _, name = config_path.partition("/")
        if group == "device" and is_device(name):
            return self._named("spec", name)
        if group == "env" and ENV_ID.fullmatch(name):
            return self._named("id", name)
        if group == "preset" and (match := _PRESET_PATH.fullmatch(name)):
            return self._preset(*match.groups())
        if group == "preset" and is_path(name):
            return self._named("name", name)
        if group == "experiment":
            nearby = filter(Path.is_file, (Path(f, f"{name}.yaml") for f in _EXPERIMENT_FOLDERS))
            for path in [Path(name).expanduser()] if is_path(name) else nearby:
                return load_file(path, self, experiment=True)
        return None

    def _named(self, key: str, name: str) -> ConfigResult:
        config = OmegaConf.create({key: name})
        return ConfigResult(self.provider, self.full_path(), config, {"package": None})

    def _preset(self, origin: str, algo: str, env_id: str) -> ConfigResult | None:
        source = (self.provider, self.full_path())
        header: dict[str, str | None] = {"package": "_global_"}
        if origin in ("tuned", "rsl_rl") and (values := task_preset(origin, algo, env_id)):
            return ConfigResult(*source, hold_net_arch(OmegaConf.create(values)), header)
        if origin == "tuned":
            if (preset := tuned_preset(algo, env_id)) is None:
                return None
            return ConfigResult(*source, hold_net_arch(note_update_ratio(preset, algo)), header)
        values, origins = read_preset(Path(origin).expanduser(), algo, env_id)
        try:
            preset = hold_net_arch(note_update_ratio(OmegaConf.create(values), algo))
        except OmegaConfBaseException as error:
            where = origins.get(str(error.full_key), f"{origin}, {error.full_key}")
            raise RequestError(f"{where}: {str(error).splitlines()[0]}") from None
        return UsersFile(*source, preset, header, file=origin, origins=origins)


def arrange(experiment: Values) -> tuple[Values, dict[str, Any]]:
    """Nest an experiment file's dotted keys, and find the option that it chooses for each group.

    `algo: sac` or `env: {id: ...}` becomes a choice, which the command line can overrule.
    Raises `ValueError`, naming the key at fault.
    """
    chosen: dict[str, Any] = {
        group: _option(group, option)
        for group in GROUPS
        if isinstance(option := _resolved(experiment.get(group), experiment), str | int)
    }
    if isinstance(trackers := experiment.get("tracker"), list):
        chosen["tracker"] = [str(name).lower() for name in trackers] or "local"
    if isinstance(experiment.get("device"), list):
        chosen["device"] = _option("device", experiment["device"])
    values: Values = {}
    _nest({key: value for key, value in experiment.items() if key not in chosen}, (), values)
    for group, key in GROUPS.items():
        if not isinstance(node := values.get(group), dict) or group in chosen:
            continue
        option = _resolved(node.get(key), values)
        if isinstance(option, str | int) and (group != "env" or ENV_ID.fullmatch(str(option))):
            chosen[group] = _option(group, option)
            del node[key]
    if chosen:
        overrides = [{f"override /{group}": option} for group, option in chosen.items()]
        values["defaults"] = [*(values.get("defaults") or ()), *overrides]
    return values, chosen


def _resolved(value: object, file: Values) -> object:
    """An option is chosen before composing, so it can refer only to its own file."""
    if isinstance(value, str) and "${" in value:
        return OmegaConf.create({**file, "option": value})["option"]
    return value


def _option(group: str, value: object) -> str:
    try:
        return parse_devices(value) if group == "device" else str(value)
    except ValueError as expected:
        raise ValueError(f"device={value}: expected {expected}.") from None


def _nest(node: Values, parents: tuple[Any, ...], into: Values) -> None:
    for key, value in node.items():
        splits = isinstance(key, str) and ".".join(map(str, parents)) in _NESTING
        path = (*parents, *(key.split(".") if splits else [key]))
        if path[:3] == _SEARCH_SPACE and len(path) > 4 and splits:
            path = (*_SEARCH_SPACE, ".".join(path[3:]))
        owner = into
        for part in path[:-1]:
            if not isinstance(owner := owner.setdefault(part, {}), dict):
                raise _twice(path)
        if isinstance(value, dict) and isinstance(owner.setdefault(path[-1], {}), dict):
            _nest(value, path, into)
        elif path[-1] in owner:
            raise _twice(path)
        else:
            owner[path[-1]] = value


def _twice(path: tuple[Any, ...]) -> ValueError:
    return ValueError(f"{'.'.join(map(str, path))} is set twice. Keep one.")
