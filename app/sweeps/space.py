"""The keys that a search or a population varies, and the values that each may take."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from ..config.algorithms import CUSTOM
from ..config.presets import CONF
from ..errors import RequestError

Chosen = dict[str, Any]  # a value for each searched key

# As Ray Tune's population-based training has them.
_FACTORS = (0.8, 1.2)
# What matters of these is how far they are from 1, which Sample Factory perturbs too.
_NEAR_ONE = ("gamma", "gae_lambda")


@dataclass(frozen=True)
class Space:
    """The keys that a search varies, and the overrides that every trial shares."""

    fixed: list[str]
    searched: dict[str, BaseDistribution]  # a choice is the text that would be typed for it
    written: Sequence[str] = field(default=(), compare=False)  # those keys' own overrides

    def overrides(self, chosen: Mapping[str, object]) -> list[str]:
        """Return a trial's overrides, given its value for each searched key."""
        return [*self.fixed, *(f"{key}={chosen[key]}" for key in self.searched)]

    def drawn(self, generator: random.Random) -> Chosen:
        """Draw each key's value at random."""
        return {key: _drawn(each, generator) for key, each in self.searched.items()}

    def perturbed(self, chosen: Chosen, resample: float, generator: random.Random) -> Chosen:
        """Move each value a step up or down, or with the chance `resample` draw it anew."""
        values = {}
        for key, distribution in self.searched.items():
            if generator.random() < resample:
                values[key] = _drawn(distribution, generator)
            else:
                values[key] = _moved(key, chosen[key], distribution, generator.choice(_FACTORS))
        return values

    def corners(self) -> Iterator[tuple[list[str], bool]]:
        """Yield overrides with each key at each choice or end, and the others at their first.

        An interval also gets a fraction between its ends, which a key for whole numbers refuses.
        The flag says that these overrides have one.
        """
        ends = {key: _ends(distribution) for key, distribution in self.searched.items()}
        first = {key: values[0] for key, values in ends.items()}
        yield self.overrides(first), False
        for key, values in ends.items():
            yield from ((self.overrides(first | {key: value}), False) for value in values[1:])
            if isinstance(between := self.searched[key], FloatDistribution):
                fraction = between.low + (between.high - between.low) / math.pi
                yield self.overrides(first | {key: fraction}), True


def described(chosen: Mapping[str, object]) -> str:
    """Word some searched keys' values briefly."""
    values = (f"{v:.4g}" if isinstance(v, float) else v for v in chosen.values())
    return " ".join(f"{k.lstrip('+')}={v}" for k, v in zip(chosen, values, strict=True))


def _ends(distribution: Any) -> Sequence[object]:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices
    return distribution.low, distribution.high


def _drawn(distribution: Any, generator: random.Random) -> object:
    if isinstance(distribution, CategoricalDistribution):
        return generator.choice(distribution.choices)
    low, high = distribution.low, distribution.high
    if distribution.log:
        return _within(math.exp(generator.uniform(math.log(low), math.log(high))), distribution)
    if isinstance(distribution, IntDistribution):
        return generator.randrange(low, high + 1, distribution.step)
    return _within(generator.uniform(low, high), distribution)


def _moved(key: str, value: Any, distribution: Any, factor: float) -> object:
    direction = 1 if factor > 1 else -1
    if isinstance(distribution, CategoricalDistribution):
        place = distribution.choices.index(value) + direction
        return distribution.choices[min(max(place, 0), len(distribution.choices) - 1)]
    low, high = distribution.low, distribution.high
    if key.endswith(_NEAR_ONE) and high < 1:
        moved = 1 - (1 - value) * factor
    elif low <= 0 <= high or key.endswith(_NEAR_ONE):  # no factor would move it off that end
        moved = value + (factor - 1) * (high - low) / 2
    else:
        moved = value * factor
    if isinstance(distribution, IntDistribution) and _within(moved, distribution) == value:
        moved = value + direction * distribution.step
    return _within(moved, distribution)


def _within(value: float, distribution: Any) -> float:
    """Return the nearest value that a range holds. A fraction keeps four digits, for people."""
    low, high = distribution.low, distribution.high
    if isinstance(distribution, IntDistribution):
        value = low + round((value - low) / distribution.step) * distribution.step
    elif abs(float(f"{value:.4g}") - value) < (high - low) / 1e4:
        value = float(f"{value:.4g}")
    return min(max(value, low), high)


def default_space(algo: str) -> list[str]:
    """Return the overrides that an algorithm is searched over when the user gives none."""
    spaces = yaml.safe_load((CONF / "search.yaml").read_text())
    for names, space in spaces.items():
        if algo in names.split():
            return [f"{key}={value}" for key, value in space.items()]
    group = "algo.kwargs" if algo == CUSTOM else "algo"
    raise RequestError(
        f"There is no default search space for {algo}. Give one, such as "
        f"'{group}.learning_rate=tag(log,interval(1e-5,1e-2))'."
    )
