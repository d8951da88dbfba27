"""A Hydra config source for options that are not files in a config folder.

Any device or env id is an option of its group. A preset comes from conf/tuned/ or from an RL Zoo
file, and an experiment from a path or from beside the user.
"""

import re
from pathlib import Path

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.config.algos import ALGOS
from app.config.device import is_device
from app.config.files import load_file
from app.config.origins import UsersFile
from app.config.overrides import ENV_ID, is_path
from app.config.presets import hold_net_arch, note_update_ratio, tuned_preset
from app.config.zoo import read_preset
from app.errors import RequestError

_PRESET = re.compile(rf"(tuned|.+?\.(?i:ya?ml))/({'|'.join(ALGOS)})/(.+)")
_EXPERIMENT_FOLDERS = ("conf/experiment", "experiment")


class OpenOptions(ConfigSource):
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
        if group == "preset" and (match := _PRESET.fullmatch(name)):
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
