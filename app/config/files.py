"""Read YAML files as people save them, and refuse those that would take for ever."""

import codecs
import io
from pathlib import Path

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.errors import RequestError

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000  # with every alias expanded
MAX_DEPTH = 32


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra lets a source stand in for its own only under the same name."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.exists():
            raise ConfigLoadError(f"Config not found: {path}")
        text = _decode(path)
        try:
            _check_size(text, path)
            config = OmegaConf.load(io.StringIO(text))
            header = self._get_header_dict(text.removeprefix("---"))
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise RequestError(f"{path}, line {line}: {error.problem}.") from None
        except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError) as error:
            raise RequestError(f"{path}: {error}") from None
        if not OmegaConf.is_dict(config):
            raise RequestError(f"{path}, line 1: expected `key: value` lines, not a list.")
        return ConfigResult(self.provider, self.full_path(), config, header)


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
