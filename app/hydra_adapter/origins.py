"""Remember which of the user's files set each key, so that a message can name the file."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf, open_dict

from ..config.fields import leaves
from ..config.schema import GROUPS
from ..errors import RequestError

Origins = dict[str, str]  # for each dotted key, where it was set


@dataclass
class UsersFile(ConfigResult):
    """A config that was read from a file of the user's."""

    file: str = ""
    # For the keys that the file has under another name, or that choose a group's option.
    origins: Origins = field(default_factory=dict)


def note_layer(origins: Origins, layer: ConfigResult) -> None:
    """Update `origins` for a config that is merged over the earlier ones."""
    if origins or isinstance(layer, UsersFile):
        values: Any = OmegaConf.to_container(layer.config)
        keys = [key for key, value in leaves(values) if value != {}]
        for key in keys:
            origins.pop(key, None)
        if isinstance(layer, UsersFile):
            origins |= {key: layer.file for key in keys if key != "defaults"} | layer.origins


def store_origins(config: DictConfig, origins: Origins, typed: Iterable[str]) -> None:
    """Keep the origins in the config, without the keys that were `typed` over the files."""
    overruled = {key for name in typed for key in _keys_for(name, origins)}
    kept = {k: file.replace("${", "\\${") for k, file in origins.items() if k not in overruled}
    if kept:
        with open_dict(config.hydra.runtime):
            config.hydra.runtime.origins = kept


@contextlib.contextmanager
def naming_files(config: DictConfig) -> Iterator[None]:
    """Add to a refusal which file set each key that it names."""
    try:
        yield
    except RequestError as error:
        origins = dict(config.hydra.runtime.get("origins") or {})
        message = str(error)
        names = error.keys or re.findall(r"[\w-]+(?:\.[\w-]+)*=?", message)
        lines = {
            f"\n{key if name.endswith('=') and name[:-1] in GROUPS else name.rstrip('=')} "
            f"is set in {origins[key]}.": None
            for name in names
            if name not in GROUPS  # a plain word
            for key in _keys_for(name.rstrip("="), origins)
        }
        error.args = (message + "".join(line for line in lines if line not in message),)
        raise


def _keys_for(name: str, origins: Origins) -> list[str]:
    name = f"{name}.{GROUPS[name]}" if name in GROUPS else name
    return [key for key in origins if f"{key}.".startswith(f"{name}.")]
