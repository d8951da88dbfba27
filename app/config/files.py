"""Read YAML files in the encodings that editors save, and refuse those too large to expand."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import RequestError, describe
from .fields import ambiguous_count
from .schema import RUN_FOLDER, Values, is_count

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000  # with every alias expanded
MAX_DEPTH = 32

Key = tuple[str, ...]

# What `${...}` refers to, directly or through one of the resolvers that take a key.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+):\s*['\"]?)?([\w.\[\]-]+)")
_HYDRAS_KEYS = {"runtime.output_dir": RUN_FOLDER}
_held: list[dict[Path, str]] = []


@contextlib.contextmanager
def holding_files() -> Iterator[None]:
    """Read each file only once within the block, so that an edit cannot change a sweep midway."""
    _held.append({})
    try:
        yield
    finally:
        _held.pop()


def held_files() -> dict[str, str]:
    """Return the text of each file of the user's that `holding_files` holds, by its path."""
    berths = Path(__file__).resolve().parents[2] / "conf", Path(__file__).resolve().parents[1]
    held = _held[-1].items() if _held else ()
    return {str(p): text for p, text in held if not any(map(p.resolve().is_relative_to, berths))}


def hold_files(texts: dict[str, str]) -> None:
    """Within `holding_files`, take what `held_files` returned in place of those files."""
    _held[-1].update({Path(path): text for path, text in texts.items()})


@contextlib.contextmanager
def reading_yaml(path: Path) -> Iterator[str]:
    """Yield a YAML file's text, and report any error in the block with its path and line."""
    try:
        texts = _held[-1] if _held else {}
        if path not in texts:
            _check_size(text := _decode(path), path)
            _check_counts(text, path)
            texts[path] = text
        yield texts[path]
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
    """Refuse a file that is too large or deep, from the parser's events, so nothing is built."""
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


def _check_counts(text: str, path: Path) -> None:
    """Refuse a count that YAML would read as another number: 100.000 as 100, or 010 as 8."""
    if not re.search(r"\d[.,]\d{3}|\s0\d", text):
        return
    pending = [("", yaml.compose(text, yaml.SafeLoader))]
    for key, node in pending:
        if isinstance(node, yaml.MappingNode):
            pending += [(f"{key}.{name.value}", value) for name, value in node.value]
        elif isinstance(node, yaml.SequenceNode) and key == ".schedule":
            pending += [(key, entry) for entry in node.value]
        elif isinstance(node, yaml.ScalarNode) and is_count(key):
            expected = ambiguous_count(node.value)
            if not node.style and re.fullmatch(r"0[0-7]+", node.value) and int(node.value) > 7:
                expected = "a whole number with no 0 in front, which YAML reads as octal"
            if expected:
                where = f"{path}, line {node.start_mark.line + 1}"
                name = key.rpartition(".")[2]
                raise RequestError(f"{where}: {name}: {node.value}: expected {expected}.")


class _Size(NamedTuple):
    values: int = 0
    characters: int = 0
    depth: int = 0  # of references to references


def check_expansion(values: Values) -> None:
    """Refuse an unresolved config whose interpolations would expand beyond the limits."""
    measure = _Measure(values)
    total = _Size()
    for key in measure.interpolations:
        try:
            total = _sum([total, measure.size(key)])
        except RecursionError:
            total = _Size(depth=MAX_DEPTH + 1)
        if total.values > MAX_VALUES or total.characters > MAX_BYTES or total.depth > MAX_DEPTH:
            raise RequestError(
                f"{'.'.join(key)}: interpolations may stand for {MAX_VALUES:,} values and "
                f"{MAX_BYTES // 1024} KiB in all, {MAX_DEPTH} deep. Write fewer of them."
            )


class _Measure:
    """The size of each key with its interpolations expanded.

    OmegaConf resolves a reference anew each time, so forty lines that each double the one before
    would take for ever. Here each key is measured once.
    """

    def __init__(self, values: Values) -> None:
        self._leaves: dict[Key, str] = {}
        self._children: dict[Key, list[Key]] = {}
        self._sizes: dict[Key, _Size] = {}
        self._index((), values)
        self.interpolations = [key for key, text in self._leaves.items() if "${" in text]

    def size(self, key: Key) -> _Size:
        if key not in self._sizes:
            self._sizes[key] = _Size()  # a loop is OmegaConf's to report
            if key in self._children:
                self._sizes[key] = _sum([_Size(1), *map(self.size, self._children[key])])
            else:
                text = self._leaves[key]
                targets = [self._target(key, name) for name in _REFERENCE.findall(text)]
                inner = _sum([self.size(target) for target in targets if target])
                self._sizes[key] = _Size(
                    inner.values + 1, inner.characters + len(text), inner.depth + bool(targets)
                )
        return self._sizes[key]

    def _index(self, key: Key, value: object) -> None:
        if isinstance(value, dict | list):
            self._children[key] = []
            for name, part in value.items() if isinstance(value, dict) else enumerate(value):
                self._children[key].append((*key, str(name)))
                self._index((*key, str(name)), part)
        else:
            self._leaves[key] = str(value)

    def _target(self, source: Key, name: str) -> Key | None:
        """Find the key that `name` refers to, or the interpolation that its path leads through."""
        dots = len(name) - len(name.lstrip("."))
        key = source[:-dots] if dots else ()
        for part in re.findall(r"[\w-]+", name):
            if (key := (*key, part)) in self._leaves:
                return key
        return key if key in self._children and key != source[: len(key)] else None


def _sum(sizes: list[_Size]) -> _Size:
    return _Size(
        sum(size.values for size in sizes),
        sum(size.characters for size in sizes),
        max((size.depth for size in sizes), default=0),
    )


def read_hydras_copy(run: Path) -> Values | None:
    """Read the config that Hydra saved in a run's folder, or return None if there is none.

    Its callbacks are left out: they often refer to Hydra's own keys, and only serve training.
    """
    path = run / ".hydra/config.yaml"
    if not path.is_file():
        return None
    try:
        config = OmegaConf.load(path)
        if not isinstance(config, DictConfig):
            raise ValueError("it is not a mapping")
        config.callbacks = []
        OmegaConf.register_new_resolver("hydra", _HYDRAS_KEYS.__getitem__, replace=True)
        values: Any = OmegaConf.to_container(config, resolve=True)
    except (OmegaConfBaseException, ValueError, yaml.YAMLError) as error:
        raise RequestError(
            f"{run} has no config.json, and {path} cannot stand in for it "
            f"({describe(error).splitlines()[0]}). Write plain values into that file."
        ) from None
    return dict(values)
