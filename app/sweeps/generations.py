"""population.json: each member's values, each generation's scores, and who may copy whom.

Members are compared only at the same generation, with those that have got there so far.
"""

import math
import random
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from ..config.fields import Count, CountOrZero, Fraction, MaybeArguments, number, whole
from ..config.schema import Values
from ..errors import RequestError, describe
from ..stored.atomic import atomic_files
from ..stored.journal import POPULATION
from ..stored.origin import Fork
from ..stored.typed_json import from_json, to_json
from .space import Chosen

FORMAT = 1


@dataclass(frozen=True)
class PopulationSettings:
    """The keys of `hydra.sweeper`. Their defaults are in conf/hydra/sweeper/pbt.yaml."""

    population: Annotated[int, whole(2, 1000)]
    every: Count
    quantile: Annotated[float, number(0, 0.5, above=True)]
    resample: Fraction
    seed: CountOrZero
    params: MaybeArguments

    def share_of(self, count: int) -> int:
        """Return how many of so many members are the best, and as many the worst."""
        return max(1, math.floor(count * self.quantile))


@dataclass
class Member:
    """One run of the population."""

    number: int
    chosen: Chosen
    generation: int = 1  # the one that it is training, or has just ended
    has_ended: bool = False  # whether it has ended that generation, and is yet to be judged
    copies: int | None = None  # the member whose state it is being given


@dataclass
class Result:
    """How a member ended a generation."""

    member: int
    generation: int
    score: float | None  # None if it failed, or its score is not finite
    timesteps: int = 0
    chosen: Chosen = field(default_factory=dict)
    forks: list[Fork] = field(default_factory=list)  # its descent, while it may be copied
    is_kept: bool = False  # whether its checkpoint is, so that it may be copied


@dataclass
class Generations:
    """All that a population's launcher knows."""

    settings: PopulationSettings
    space: list[str]  # as it was typed
    values: Values  # a member's whole config, but for what it has chosen
    references: Values
    sign: int  # -1 if lower scores are better
    members: list[Member]
    results: list[Result] = field(default_factory=list)

    @classmethod
    def read(cls, sweep: Path) -> "Generations":
        """Read them from a population's folder."""
        path = sweep / POPULATION
        try:
            stored = from_json(path.read_bytes())
            if (version := stored.pop("format")) != FORMAT:
                raise RequestError(f"{path} has format {version}, from a later Berth. Upgrade.")
            stored["settings"] = PopulationSettings(**stored["settings"])
            stored["members"] = [Member(**member) for member in stored["members"]]
            stored["results"] = list(map(_result, stored["results"]))
            return cls(**stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise RequestError(
                f"{path} is damaged ({describe(error)}). Restore it from a copy, or resume the "
                "members one by one."
            ) from None

    def write(self, sweep: Path) -> None:
        """Store them in a population's folder."""
        with atomic_files(sweep / POPULATION) as [file]:
            file.write(to_json({"format": FORMAT, **asdict(self)}).encode())

    def note(self, result: Result) -> None:
        """Add a result, in the place of any earlier one of that member and generation."""
        key = result.member, result.generation
        self.results = [each for each in self.results if (each.member, each.generation) != key]
        self.results.append(result)

    def ranked(self, generation: int) -> list[Result]:
        """List a generation's results so far, the best first."""
        results = (each for each in self.results if each.generation == generation)
        return sorted(results, key=lambda each: (-self._merit(each), each.member))

    def place_of(self, member: Member) -> int:
        """Return how many results of its generation are ahead of a member's."""
        return [each.member for each in self.ranked(member.generation)].index(member.number)

    def donor_for(self, member: Member, generator: random.Random) -> Result | None:
        """Choose whom a member that has ended a generation copies, if it is among the worst."""
        ranked, place = self.ranked(member.generation), self.place_of(member)
        count, own = self.settings.share_of(len(ranked)), ranked[place]
        if own.score is not None and place < len(ranked) - count:
            return None
        kept = [each for each in ranked if each.is_kept][:count]
        better = [each for each in kept if self._merit(each) > self._merit(own)]
        return generator.choice(better) if better else None

    def unneeded(self, earliest: float) -> list[Result]:
        """List the kept results that no member can copy any more.

        `earliest` is the first generation in which one is still to be judged.
        """
        found = []
        for generation in {each.generation for each in self.results if each.is_kept}:
            kept = [each for each in self.ranked(generation) if each.is_kept]
            most = self.settings.share_of(len(self.members)) if generation >= earliest else 0
            found += kept[most:]
        return found

    def _merit(self, result: Result) -> float:
        return -math.inf if result.score is None else self.sign * result.score


def _result(stored: dict[str, Any]) -> Result:
    stored["forks"] = [Fork(**fork) for fork in stored["forks"]]
    return Result(**stored)
