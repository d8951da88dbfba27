"""The two interfaces to envs: a group in one process, and a pool of one or more groups."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ..devices.cuda import ProcessReport
from ..errors import RequestError
from ..state.keeper import Neighbours
from ..stored.checkpoints import State
from ..trees import Tree
from .api import Env, ResetArguments
from .arrays import Space, StepArrays
from .infos import Info, StepInfos

if TYPE_CHECKING:
    from .batched import BatchedEnvs

T = TypeVar("T")


class EnvGroup(Protocol):
    """The envs that one process holds for a run: `SingleEnvs`, `BatchedEnvs` or `Sb3VecEnvAdapter`.

    An env is always named by its index in the whole pool. Observations, rewards and dones are
    written into the attached arrays, and only infos are returned.
    """

    def spaces(self) -> list[tuple[Space, Space]]:
        """Return each env's observation space and action space."""

    def attach(self, arrays: StepArrays) -> None:
        """Set the arrays that results are written into. Call it before the first reset."""

    def reset(self, arguments: Mapping[int, ResetArguments]) -> dict[int, Info]:
        """Reset the envs with their keyword arguments, and return their infos."""

    def step(self, actions: Tree) -> StepInfos:
        """Step every env, and start a new episode in those that end one, as SB3 expects."""

    def apply(
        self, indices: Iterable[int], function: Callable[..., T], *rest: object
    ) -> dict[int, T]:
        """Return `function(env, *rest)` by index, to read the envs' attributes."""

    def change(
        self, indices: Iterable[int], function: Callable[..., T], *rest: object
    ) -> dict[int, T]:
        """Do as `apply` does, with a function that may change the envs."""

    def save(self, indices: Iterable[int]) -> dict[int, State]:
        """Return each env's part of a checkpoint. A batch has it all under index 0."""

    def resume(self, saved: Mapping[int, State]) -> dict[int, str | None]:
        """Restore the envs, and say for each why it is not back in its episode, if it is not."""

    def restore(self, saved: Mapping[int, State]) -> dict[int, None]:
        """Put back the envs' attributes once more, and replay nothing."""

    def close(self) -> None:
        """Close the envs. A failure is logged, so that it does not spoil a finished run."""


class Pool(AbstractContextManager["Pool"], Protocol):
    """All the envs of one vec-env, in this process (`LocalPool`) or in workers (`WorkerPool`)."""

    n_envs: int
    first_env: int = 0  # its number among those of all the ranks
    arrays: StepArrays

    def open(self) -> tuple[Space, Space]:
        """Wait for the envs, set up `arrays`, and return the observation and action spaces."""

    def begin_step(self, actions: Tree) -> None:
        """Start a step of every env. Workers take it while the caller goes on."""

    def finish_step(self) -> StepInfos:
        """Wait for the step and return its infos. The rest of its results are in `arrays`."""

    def each(self, method: str, by_env: Mapping[int, object], *shared: object) -> dict[int, Any]:
        """Call the groups' `method` with their share of `by_env`, and merge the results by env."""

    def observe(self) -> dict[str, ProcessReport]:
        """Report which GPUs each worker process sees and uses, by its name in the plan."""

    def close(self) -> None:
        """Close the envs and end any workers. A second call does nothing."""

    def live_envs(self) -> list[Env] | None:
        """Return the env objects, or None if they are in workers or in one batch."""
        return None

    def neighbours(self) -> Neighbours | None:
        """Return what the envs' keepers share with the learner's, if they are in its process."""
        return None

    def batch(self) -> "BatchedEnvs | None":
        """Return the `BatchedEnvs`, if the envs are one in this process."""
        return None

    def __exit__(self, *_: object) -> None:
        self.close()

    def name_env(self, group: range) -> str:
        """Name, for a message, the env that a group ran last, or all if it has not started."""
        if (
            hasattr(self, "arrays")
            and (index := int(self.arrays.current_env[group.start])) in group
        ):
            group = range(index, index + 1)
        first, last = self.first_env + group[0], self.first_env + group[-1]
        return f"env {first}" if first == last else f"envs {first} to {last}"


def common_spaces(spaces: Sequence[tuple[Space, Space]]) -> tuple[Space, Space]:
    """Return the envs' observation and action spaces, or raise if the envs differ."""
    for index, pair in enumerate(spaces):
        if [(type(s), s.shape) for s in pair] != [(type(s), s.shape) for s in spaces[0]]:
            raise RequestError(
                f"Env {index} has the spaces {pair}, but env 0 has {spaces[0]}. "
                "Make every copy of the env alike."
            )
    return spaces[0]
