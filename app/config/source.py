"""A Hydra config source for options that are not files in a config folder.

Any device or env id is an option of its group. A preset comes from conf/tuned/ or from an RL Zoo
file, and an experiment from a path or from beside the user.
"""

import re
from pathlib import Path

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.config.algos import ALGOS
from app.config.device import is_device
from app.config.files import load_file
from app.config.overrides import ENV_ID, is_path
from app.config.presets import hold_net_arch, tuned_preset
from app.config.zoo import read_preset
from app.errors import RequestError

_PRESET = re.compile(rf"(tuned|.+?\.(?i:ya?ml))/({'|'.join(ALGOS)})/(.+)")
_EXPERIMENT_FOLDERS = ("conf/experiment", "experiment")


class OpenOptions(ConfigSource):
    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._found: dict[str, tuple[DictConfig, str | None] | None] = {}

    @staticmethod
    def scheme() -> str:
        return "berth"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in ("device", "env", "experiment")

    def is_config(self, config_path: str) -> bool:
        if config_path not in self._found:
            self._found[config_path] = _option(config_path)
        return self._found[config_path] is not None

    def load_config(self, config_path: str) -> ConfigResult:
        option = self._found.pop(config_path, None) or _option(config_path)
        if option is None:
            raise ConfigLoadError(f"Config not found: {config_path}")
        return ConfigResult(self.provider, self.full_path(), option[0], {"package": option[1]})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        folders = _EXPERIMENT_FOLDERS if config_path == "experiment" else ()
        return sorted(path.stem for folder in folders for path in Path(folder).glob("*.yaml"))


def _option(config_path: str) -> tuple[DictConfig, str | None] | None:
    """Its values, and the package that they go in if that is not the group's."""
    group, _, name = config_path.partition("/")
    if group == "device" and is_device(name):
        return OmegaConf.create({"spec": name}), None
    if group == "env" and ENV_ID.fullmatch(name):
        return OmegaConf.create({"id": name}), None
    if group == "preset" and (match := _PRESET.fullmatch(name)):
        preset = _preset(*match.groups())
        return None if preset is None else (hold_net_arch(preset), "_global_")
    if group == "preset" and is_path(name):
        return OmegaConf.create({"name": name}), None
    if group == "experiment":
        nearby = [Path(folder, f"{name}.yaml") for folder in _EXPERIMENT_FOLDERS]
        for path in [Path(name).expanduser()] if is_path(name) else filter(Path.is_file, nearby):
            return load_file(path, experiment=True)[0], "_global_"
    return None


def _preset(origin: str, algo: str, env_id: str) -> DictConfig | None:
    if origin == "tuned":
        return tuned_preset(algo, env_id)
    try:
        return OmegaConf.create(read_preset(Path(origin).expanduser(), algo, env_id))
    except OmegaConfBaseException as error:
        raise RequestError(f"{origin}: {error}") from None
