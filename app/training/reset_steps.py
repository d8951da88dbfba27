"""Keep out of training the steps in which a vector env only reset itself.

An env that resets on the step after an episode's end, and cannot be reset alone, spends a step
ignoring its action. That step arrives as an episode of its own, so no return runs through it.
Here its row in the buffer becomes a copy of a real transition, drawn at random.
"""

from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ..envs.batched import RESET_STEP
from ..envs.wrappers import MASKS
from ..errors import RequestError
from ..sb3.algorithm import engine_of
from ..sb3.lazy import stock_class_of

_ROLLOUT = ("observations", "actions", "values", "log_probs", "advantages", "returns")
_REPLAY = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


class ReplaceResetSteps(BaseCallback):
    """A callback that, after each rollout, overwrites the buffer's reset steps with real ones."""

    def __init__(self) -> None:
        super().__init__()
        self._found: list[tuple[int, int]] = []

    @classmethod
    def of(cls, model: BaseAlgorithm) -> "ReplaceResetSteps":
        """Make the callback, or raise if the model keeps its steps in a way of its own."""
        if not isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm):
            raise _cannot_leave_out(type(model).__name__)
        return cls()

    def _on_step(self) -> bool:
        row, infos = self._buffer().pos, self.locals["infos"]
        self._found += [(row, env) for env, info in enumerate(infos) if RESET_STEP in info]
        return True

    def _on_rollout_end(self) -> None:
        if not self._found:
            return
        buffer, found, self._found = self._buffer(), np.array(self._found).T, []
        replay = isinstance(buffer, ReplayBuffer)
        _check_supported(buffer, replay)
        reset_steps = found[0] * buffer.n_envs + found[1]
        drawn = reset_steps.copy()
        while (again := np.isin(drawn, reset_steps)).any():
            if len(reset_steps) == buffer.size() * buffer.n_envs:
                return  # there is nothing else
            drawn[again] = np.random.randint(buffer.size() * buffer.n_envs, size=again.sum())
        rows, real = tuple(found), np.divmod(drawn, buffer.n_envs)
        masks = [MASKS] if hasattr(buffer, MASKS) else []
        for name in _REPLAY if replay else (*_ROLLOUT, *masks):
            column = getattr(buffer, name)
            for array in column.values() if isinstance(column, dict) else [column]:
                array[rows] = array[real]
        if following := getattr(engine_of(self.model), "next_observations", None):
            following.copy_rows(rows, real)
        if replay:  # as if cut short there, so that an n-step return does not run on from it
            buffer.timeouts[rows] = np.maximum(buffer.timeouts[rows], 1 - buffer.dones[rows])
            buffer.dones[rows] = 1

    def _buffer(self) -> Any:
        return getattr(self.model, "replay_buffer", None) or self.model.rollout_buffer  # type: ignore[attr-defined]


def _check_supported(buffer: Any, replay: bool) -> None:
    if replay:
        plain = stock_class_of(buffer) in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
        supported = plain and buffer.handle_timeout_termination
    else:
        supported = not hasattr(buffer, "hidden_state_shape")
    if not supported:
        raise _cannot_leave_out(f"a {type(buffer).__name__} with these settings")


def _cannot_leave_out(who: str) -> RequestError:
    return RequestError(
        f"This vector env spends a step on each reset, which {who} cannot leave out. Have the env "
        "reset in the same step or honour options['reset_mask'], or use vecenv=subproc."
    )
