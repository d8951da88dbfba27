"""A Hydra config source that makes any device or env id an option of its group."""

import re

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import OmegaConf

from app.config.device import is_device

# A plain lower-case word is left to the other sources: it may be a file of the user's.
_ENV_ID = re.compile(r"(?=.*(:|[A-Z]|-v\d+$))[\w.:/-]+")


def _option(config_path: str) -> dict[str, str] | None:
    group, _, name = config_path.removesuffix(".yaml").partition("/")
    if group == "device" and is_device(name):
        return {"spec": name}
    if group == "env" and _ENV_ID.fullmatch(name):
        return {"id": name}
    return None


class OpenOptions(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "berth"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in ("device", "env")

    def is_config(self, config_path: str) -> bool:
        return _option(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        option = _option(config_path)
        if option is None:
            raise ConfigLoadError(f"Config not found: {config_path}")
        return ConfigResult(
            self.provider, self.full_path(), OmegaConf.create(option), header={"package": None}
        )

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []
