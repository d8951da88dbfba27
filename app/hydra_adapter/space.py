"""A search space, from Hydra's sweep syntax."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from ..config.presets import CONF
from ..errors import RequestError
from .overrides import normalise


@dataclass(frozen=True)
class Space:
    fixed: list[str]
    searched: dict[str, BaseDistribution]  # a choice is the text that would be typed for it

    @classmethod
    def parse(cls, overrides: Sequence[str], loader: ConfigLoader) -> "Space":
        """Of two overrides for one key, the later wins."""
        try:
            parsed = OverridesParser.create(loader).parse_overrides(list(map(normalise, overrides)))
        except HydraException as error:
            raise RequestError(str(error)) from None
        last = {override.key_or_group: override for override in parsed}.values()
        return cls(
            [str(o.input_line) for o in last if not o.is_sweep_override()],
            {o.get_key_element(): _distribution(o) for o in last if o.is_sweep_override()},
        )

    def overrides(self, chosen: Mapping[str, Any]) -> list[str]:
        return [*self.fixed, *(f"{key}={chosen[key]}" for key in self.searched)]

    def corners(self) -> Iterator[list[str]]:
        """Each key at each of its choices or ends, with the others at their first."""
        ends = {key: _ends(distribution) for key, distribution in self.searched.items()}
        first = {key: values[0] for key, values in ends.items()}
        yield self.overrides(first)
        for key, values in ends.items():
            yield from (self.overrides(first | {key: value}) for value in values[1:])


def default_space(algo: str) -> list[str]:
    spaces = yaml.safe_load((CONF / "search.yaml").read_text())
    for names, space in spaces.items():
        if algo in names.split():
            return [f"{key}={value}" for key, value in space.items()]
    raise RequestError(
        f"There is no default search space for {algo}. Give one, such as "
        "'algo.learning_rate=tag(log,interval(1e-5,1e-2))'."
    )


def _distribution(override: Override) -> BaseDistribution:
    value: Any = override.value()
    log = "log" in value.tags if hasattr(value, "tags") else False
    try:
        if isinstance(value, IntervalSweep):
            ends: Any = (value.start, value.end)
            whole = all(isinstance(end, int) for end in ends)
            return (IntDistribution if whole else FloatDistribution)(ends[0], ends[1], log=log)
        if isinstance(value, RangeSweep) and isinstance(steps := value.range(), range) and steps:
            low, high = sorted((steps[0], steps[-1]))
            return IntDistribution(low, high, log, abs(steps.step))
        return CategoricalDistribution(list(override.sweep_string_iterator()))
    except ValueError as error:
        raise RequestError(f"{override.input_line} cannot be searched: {error}") from None


def _ends(distribution: Any) -> Sequence[Any]:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices
    low, high = distribution.low, distribution.high
    # A value in between shows up a key that takes only whole numbers.
    return (
        low,
        high,
        *[low + (high - low) / math.pi] * isinstance(distribution, FloatDistribution),
    )
