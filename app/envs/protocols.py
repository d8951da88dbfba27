"""What the learner may ask of a set of envs, wherever they live."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..devices.cuda import ProcessReport
from ..errors import RequestError
from .arrays import Space, StepArrays
from .infos import Info, StepInfos
from .make import Env


class EnvGroup(Protocol):
    """The envs that one process holds: `SingleEnvs` or `BatchedEnvs`.

    An env is always named by its index in the whole pool. Observations, rewards and dones are
    written into the attached arrays, and only infos are returned.
    """

    def spaces(self) -> list[tuple[Space, Space]]:
        """Return each env's observation space and action space."""

    def attach(self, arrays: StepArrays) -> None:
        """Set the arrays that results are written into. Call it before the first reset."""

    def reset(self, arguments: Mapping[int, dict[str, Any]]) -> dict[int, Info]:
        """Reset the envs with their keyword arguments, and return their infos."""

    def step(self, actions: Any) -> StepInfos:
        """Step every env, and start a new episode in those that end one, as SB3 expects."""

    def apply(self, indices: Iterable[int], function: Callable[..., Any], *rest: Any) -> Any:
        """Return `function(env, *rest)` by index, to reach the envs' attributes and methods."""

    def save(self, indices: Iterable[int]) -> dict[int, Any]:
        """Return each env's current episode for a checkpoint, or None if it cannot be replayed.

        A group that returns episodes also has `replay` and `fingerprints`, as `SingleEnvs` does.
        """

    def live_envs(self) -> list[Env] | None:
        """Return the env objects, or None if the envs are not separate objects."""

    def close(self) -> None:
        """Close the envs. A failure is logged, so that it does not spoil a finished run."""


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
