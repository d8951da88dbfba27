"""Read YAML files as people save them, and refuse those that would take for ever."""

import codecs
import contextlib
import functools
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.config.expansion import MAX_BYTES, MAX_DEPTH, MAX_VALUES, check_expansion
from app.config.experiment import arrange
from app.config.origins import UsersFile
from app.config.overrides import GROUPS, is_path
from app.config.presets import CONF
from app.errors import RequestError

log = logging.getLogger(__name__)


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra lets a source stand in for its own only under the same name."""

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


@contextlib.contextmanager
def reading_yaml(path: Path) -> Iterator[str]:
    """The file's text. What goes wrong inside is reported with its path and line."""
    try:
        text = _decode(path)
        _check_size(text, path)
        yield text
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise RequestError(f"{path}, line {line}: {error.problem}.") from None
    except (FileNotFoundError, IsADirectoryError):
        raise RequestError(f"There is no file {path}. Check the path.") from None
    except OmegaConfBaseException as error:
        key = f", {error.full_key}" if error.full_key else ""
        raise RequestError(f"{path}{key}: {str(error).splitlines()[0]}") from None
    except (yaml.YAMLError, OSError, ValueError) as error:
        raise RequestError(f"{path}: {error}") from None


@functools.cache  # a file is read many times for one command
def _warn_of_empty(path: Path) -> None:
    log.warning("The experiment file %s sets nothing, so the defaults apply.", path)


def _decode(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise RequestError(
            f"{path} is over the limit of {MAX_BYTES // 1024} KiB. Keep data in a file of its own."
        )
    # Hydra would miss a `# @package` line behind a byte-order mark, and say nothing.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None


def _check_size(text: str, path: Path) -> None:
    """From the parser's events, so that nothing is built."""
    count = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.AliasEvent):
            inside_itself = any(anchor == event.anchor for anchor, _ in opened)
            count += MAX_VALUES + 1 if inside_itself else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, count))
            count += 1
        if count > MAX_VALUES or len(opened) > MAX_DEPTH:
            raise RequestError(
                f"{path}, line {event.start_mark.line + 1}: a config file may hold "  # type: ignore[union-attr]
                f"{MAX_VALUES:,} values, counting what its aliases stand for, {MAX_DEPTH} deep."
            )
