"""Call a recorded program: on one batch, or on a whole epoch's minibatches at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..trees import Array, Tree
from .native.executable import Executable
from .native.minibatches import MinibatchLoop
from .transfer import Call

Runner = Callable[[], Tree]  # replays the operations, and returns a copy of their result

# A recording takes as long as some thousands of replays, so this is under 1% of the time.
REPLAYS_BETWEEN_AUDITS = 200_000


class TapeRunner:
    """Replays a compiled tape, and now and then has it audited."""

    def __init__(
        self,
        executable: Executable,
        inputs: Sequence[Tensor],
        result: Tensor,
        audit: Callable[[], None],
    ) -> None:
        self._executable = executable
        self._inputs = inputs
        self._result = result.numpy()
        self._audit = audit
        self._replays = 0  # since the last audit
        self._loop: MinibatchLoop | None = None

    def __call__(self) -> Array:
        self._replays += 1
        if self._replays >= REPLAYS_BETWEEN_AUDITS:
            self._audit_now()
        self._executable()
        return self._result.copy()

    def on_minibatches(
        self, columns: Sequence[Array], order: Array, count: Callable[[int], None]
    ) -> Sequence[Array]:
        """Do as `MinibatchLoop.run` does. It does nothing if torch has a part in the tape."""
        if self._executable.calls is None or not self._result.flags.c_contiguous:
            return ()
        if self._replays >= REPLAYS_BETWEEN_AUDITS:
            self._audit_now()
        if self._loop is None:
            inputs = [tensor.numpy() for tensor in self._inputs]
            self._loop = MinibatchLoop(self._executable, inputs, self._result)
        results = list(self._loop.run(columns, order, count))
        self._replays += len(results)
        return results

    def _audit_now(self) -> None:
        self._replays = 0
        self._audit()


@dataclass(frozen=True)
class Replay:
    """The call of a recorded program."""

    fill: Call  # puts the inputs where the recording reads them
    run: Runner
    check: Callable[[], None] | None  # raises `Stale` if the user's code would read other values
    finish: Callable[[int], None]  # does on the host what so many calls would have

    def __call__(self, inputs: Sequence[Tree]) -> Tree:
        if self.check:
            self.check()
        self.fill(inputs)
        result = self.run()
        self.finish(1)
        return result

    def on_minibatches(self, columns: Sequence[Array], order: Array) -> Sequence[Array]:
        """Return the results for the first minibatches of `order`: as many as one call can do."""
        if not isinstance(self.run, TapeRunner):
            return ()
        if self.check:
            self.check()
        return self.run.on_minibatches(columns, order, self.finish)
