"""Read YAML files as people save them, and refuse those that would take for ever."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.config.device import parse_device
from app.config.overrides import ENV_ID, GROUPS, is_path
from app.errors import RequestError

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000  # with every alias expanded
MAX_DEPTH = 32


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
        config, header = load_file(path, experiment=config_path.startswith("experiment/"))
        return ConfigResult(self.provider, self.full_path(), config, header)


def load_file(path: Path, *, experiment: bool) -> tuple[DictConfig, dict[str, str | None]]:
    """Its values and its header."""
    with reading_yaml(path) as text:
        config = OmegaConf.load(io.StringIO(text))
        header = FileConfigSource._get_header_dict(text.removeprefix("---"))
        if not isinstance(config, DictConfig):
            raise RequestError(f"{path}, line 1: expected `key: value` lines, not a list.")
        if experiment:
            _lift_options(config)
            header["package"] = header["package"] or "_global_"
    return config, header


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
    except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError) as error:
        raise RequestError(f"{path}: {error}") from None


def _lift_options(experiment: DictConfig) -> None:
    """Turn `algo: sac` or `env: {id: ...}` into a choice, which the command line can overrule."""
    for group, key in GROUPS.items():
        node = experiment.get(group)
        owner, key = (node, key) if isinstance(node, DictConfig) else (experiment, group)
        if not isinstance(option := owner.get(key), str | int):
            continue
        if group == "device":
            option = parse_device(option)
        if group != "env" or owner is experiment or ENV_ID.fullmatch(str(option)):
            del owner[key]
            chosen = {f"override /{group}": str(option)}
            experiment.defaults = [*experiment.get("defaults", ()), chosen]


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
