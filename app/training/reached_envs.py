"""What a callback has as `evaluation_env`: the envs that Berth evaluates on."""

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from ..errors import RequestError
from ..stored.checkpoints import State


class ReachedEnvs:
    """Has those of a `VecEnv`'s methods that reach into its envs. Checkpoints hold the changes."""

    def __init__(self, reach: Callable[..., Any] | None, wait: Callable[[], None]) -> None:
        """`reach` is an evaluator's. `wait` returns once no evaluation is under way."""
        self._reach, self._wait = reach, wait
        self._saved: State = {}
        self._has_changed = False  # since `_saved`

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of each env."""
        return list(self._call("get_attr", attr_name, indices))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute of each env to a copy of `value`."""
        self._call("set_attr", attr_name, value, indices)
        self._has_changed = True

    def env_method(self, method_name: str, *arguments: Any, **named: Any) -> list[Any]:
        """Call a method of each env, or of those in `indices`, with copies of the arguments."""
        results = list(self._call("env_method", method_name, *arguments, **named))
        self._has_changed = True
        return results

    def state_dict(self) -> State:
        """Return the envs' part of a checkpoint, which is empty until a callback changes them."""
        if self._has_changed:
            self._saved, self._has_changed = self._call("save"), False
        return {"evaluation_envs": self._saved}

    def load_state_dict(self, state: State) -> None:
        """Put the changes back."""
        if self._reach and state.get("evaluation_envs"):
            self._call("restore", state["evaluation_envs"])
            self._has_changed = True

    def _call(self, method: str, *arguments: Any, **named: Any) -> Any:
        if self._reach is None:
            raise RequestError("A callback uses evaluation_env, and eval.every=0 leaves it none.")
        self._wait()
        return self._reach(method, *arguments, **named)


class ElsewhereEnvs(ReachedEnvs):
    """What the callbacks of any rank but 0 have. Rank 0's make the same changes, to real envs."""

    def __init__(self) -> None:
        super().__init__(None, lambda: None)

    def state_dict(self) -> State:
        return {}

    def _call(self, method: str, *arguments: Any, **named: Any) -> Any:
        if method == "get_attr":
            raise RequestError(
                "Only rank 0 has envs to evaluate on. Read evaluation_env where "
                "torch.distributed.get_rank() is 0."
            )
        return []
