"""Compose the jobs of a grid that differ only in plain values from one that Hydra has composed.

Hydra applies such an override after the defaults list, so it changes one node and the record of
the overrides. Where that is in any doubt, Hydra composes the job itself.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, ValueNode
from omegaconf.errors import OmegaConfBaseException

from ..config.fields import is_under
from ..config.schema import Values
from .compose import READ_WHILE_COMPOSING, as_loaded, as_written, preset_override
from .jobs import FrozenConfig, freeze, node_at
from .storing import to_store

T = TypeVar("T")

_PLAIN_KEY = re.compile(r"\+{0,2}(?!hydra\b)[A-Za-z_][\w-]*(\.[A-Za-z_][\w-]*)*")
_NOT_PLAIN = re.compile(r"\$\{|\?\?\?|^[\[{]|.{200}")
_LIVE = 32  # templates that are kept unpacked


class Template:
    """A composed config, which is edited in place to stand for one job after another."""

    def __init__(self, config: DictConfig, varying: Sequence[str] = ()) -> None:
        self.config = config
        self._varying = {key.partition(".")[0] for key in varying}
        self._kept: dict[str, Any] = {}
        self._is_steady = functools.cache(self._has_no_interpolation)

    def read(self, key: str, function: Callable[[], T]) -> T:
        """Call a function that reads under `key`; only once, if that is the same for every job."""
        if key not in self._kept or key in self._varying or not self._is_steady(key):
            self._kept[key] = function()
        return cast(T, self._kept[key])

    def values(self) -> Values:
        """Return what `to_store` does. Jobs share the parts that cannot differ between them."""
        values: Values = {}
        for key in cast(list[str], [key for key in self.config if key != "hydra"]):
            values |= self.read(key, functools.partial(to_store, self.config, [key]))
        return values

    def _has_no_interpolation(self, key: str) -> bool:
        return "${" not in str(node_at(self.config, key))


class Templates:
    """Composes a sweep's jobs."""

    def __init__(
        self, loader: ConfigLoader, master: DictConfig, grid: Sequence[Sequence[str]]
    ) -> None:
        self._loader, self._master = loader, master
        lines = {line for overrides in grid for line in overrides}
        keys = {line.partition("=")[0] for line in lines - set(grid[0] if grid else ())}
        self._swept = {key for key in keys if _PLAIN_KEY.fullmatch(key)}
        self._swept -= {key for key in keys if loader.get_group_options(key.lstrip("+"))}
        self._swept -= {key for key in keys if key.lstrip("+") in master.hydra.runtime.choices}
        self._bases: dict[tuple[str, ...], _Base | None] = {}
        self._parse = functools.cache(OverridesParser.create().parse_override)
        self._live = functools.lru_cache(_LIVE)(_Base.unpacked)

    def compose(self, overrides: Sequence[str]) -> tuple[Template, FrozenConfig]:
        """Return one job's config: as it stands until the next call, and frozen."""
        plain = {
            place: self._parse(as_loaded(self._loader, line))
            for place, line in enumerate(overrides)
            for key, _, value in [line.partition("=")]
            if key in self._swept and not _NOT_PLAIN.search(value)
        }
        shape = tuple(
            plain[place].get_key_element() if place in plain else line
            for place, line in enumerate(overrides)
        )
        if base := self._bases.get(shape):
            try:
                frozen = base.frozen.changed(base.changes(list(plain.values())))
                template = self._live(base)
                frozen.apply_to(template.config)
                OmegaConf.copy_cache(self._master, template.config)
                return template, frozen
            except (HydraException, OmegaConfBaseException):
                pass  # Hydra says best what is wrong
        config = self._loader.load_sweep_config(self._master, list(overrides))
        frozen = freeze(config)
        if plain and shape not in self._bases:
            made = _Base(config, frozen, list(plain.values()), self._parse)
            self._bases[shape] = made if made.is_sound(config) else None
        return Template(config), frozen


class _Base:
    """The first job of its kind, and where its plain overrides went."""

    def __init__(
        self, config: DictConfig, frozen: FrozenConfig, plain: Sequence[Override], parse: Any
    ) -> None:
        self.frozen, self._plain = frozen, plain
        self._keys = [override.key_or_group for override in plain]
        self._task = list(map(parse, as_written(config.hydra.overrides.task)))
        self._naming = as_written(config.hydra.job.config.override_dirname)
        self._unlisted: list[Override] = []
        if (extra := preset_override(config)) and not self._names(config):
            self._unlisted = [parse(extra)]

    def is_sound(self, config: DictConfig) -> bool:
        """Say whether nothing but the plain overrides' own nodes can depend on their values."""
        groups = config.hydra.runtime.choices  # whose options are merged before any value is set
        values = (o for o in self._task if o.key_or_group not in groups or type(o.value()) is dict)
        others = [*(override.key_or_group for override in values), *READ_WHILE_COMPOSING]
        for key in self._keys:
            overlapping = [o for o in others if is_under(o, [key]) or is_under(key, [o])]
            if overlapping != [key] or not isinstance(node_at(config, key), ValueNode):
                return False
        read = (as_written(node_at(config, key)) for key in READ_WHILE_COMPOSING)
        listed = {override.input_line for override in self._task}
        whole = all(override.input_line in listed for override in self._plain)
        return whole and not any("${" in str(each) for each in read) and self._names(config)

    def changes(self, plain: Sequence[Override]) -> Mapping[str, object]:
        """Return the nodes that differ in the job that has these overrides in place of its own."""
        changes = {override.key_or_group: override.value() for override in plain}
        new, task = dict(zip(self._keys, plain, strict=True)), list(self._task)
        for place, old in enumerate(task):
            if override := new.get(old.key_or_group):
                task[place] = override
                changes[f"hydra.overrides.task.{place}"] = override.input_line
        return changes | {"hydra.job.override_dirname": self._dirname(task)}

    def unpacked(self) -> Template:
        return Template(self.frozen.thaw(), self._keys)

    def _dirname(self, task: Sequence[Override]) -> str:
        return str(get_overrides_dirname([*task, *self._unlisted], **self._naming))

    def _names(self, config: DictConfig) -> bool:
        written = node_at(config, "hydra.job.override_dirname")._value()
        return bool(written == self._dirname(self._task))
