"""What the learner may ask of a set of envs, wherever they live."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..devices.cuda import ProcessReport
from ..errors import RequestError
from .arrays import Space, StepArrays
from .make import Env
from .single import StepInfos


class Pool(AbstractContextManager["Pool"]):
    n_envs: int
    arrays: StepArrays

    @abstractmethod
    def open(self) -> tuple[Space, Space]:
        """Wait for the envs, set up `arrays`, and return the observation and action spaces."""

    @abstractmethod
    def begin_step(self, actions: Any) -> None: ...

    @abstractmethod
    def finish_step(self) -> StepInfos: ...

    @abstractmethod
    def each(self, method: str, by_env: Mapping[int, Any], *shared: Any) -> dict[int, Any]:
        """Call a method of `EnvGroup` that takes, and returns, one entry for each env."""

    @abstractmethod
    def observe(self) -> dict[str, ProcessReport]:
        """What the pool's own processes see, by their names in the plan."""

    @abstractmethod
    def close(self) -> None: ...

    def live_envs(self) -> list[Env] | None:
        """The envs themselves, if each is an object in this process."""
        return None

    def __exit__(self, *_: object) -> None:
        self.close()

    def name_env(self, group: range) -> str:
        """The env that a group was last at work on, or all of them if it has not begun."""
        if hasattr(self, "arrays") and (index := int(self.arrays.at_work[group.start])) in group:
            return f"env {index}"
        return f"env {group[0]}" if len(group) == 1 else f"envs {group[0]} to {group[-1]}"


def common_spaces(spaces: Sequence[tuple[Space, Space]]) -> tuple[Space, Space]:
    for index, pair in enumerate(spaces):
        if [(type(s), s.shape) for s in pair] != [(type(s), s.shape) for s in spaces[0]]:
            raise RequestError(
                f"Env {index} has the spaces {pair}, but env 0 has {spaces[0]}. "
                "Make every copy of the env alike."
            )
    return spaces[0]
