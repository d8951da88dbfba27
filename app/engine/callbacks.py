"""Let users' code cost only what it uses: know what is passive, and make locals when read."""

from collections.abc import Callable, Collection
from typing import Any

from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule

from ..state.users_code import find_users_code
from .support import own_methods

_SCHEDULES = ("lr_schedule", "clip_range", "clip_range_vf")  # those that an update asks
_STOCK_SCHEDULES = (ConstantSchedule, LinearSchedule, type(None))
_UPDATE_RATE = BaseAlgorithm._update_learning_rate
_PASSIVE = (
    sb3.CallbackList,
    sb3.CheckpointCallback,
    sb3.EvalCallback,
    sb3.EveryNTimesteps,
    sb3.ProgressBarCallback,
    sb3.StopTrainingOnNoModelImprovement,
    sb3.StopTrainingOnRewardThreshold,
)


def children(callback: Any) -> list[sb3.BaseCallback]:
    """List the callbacks that a callback holds, as SB3's lists and events do."""
    held = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    held += callback.callbacks if isinstance(callback, sb3.CallbackList) else ()
    return [each for each in held if isinstance(each, sb3.BaseCallback)]


def is_passive(callback: Any) -> bool:
    """Say whether a callback is known not to read a step's locals, nor to change the model."""
    if not getattr(callback, "reads_locals", True):
        return True
    if type(callback) is sb3.ConvertCallback:
        return callback.callback is None  # what SB3 makes of no callback at all
    if type(callback) not in _PASSIVE or own_methods(callback):
        return False
    has_own_code = find_users_code([type(callback), getattr(callback, "eval_env", None)])
    return not has_own_code and all(map(is_passive, children(callback)))


def has_own_schedule(model: Any) -> bool:
    """Say whether setting an update's rate or its clip ranges may run code of the user's."""
    if type(model)._update_learning_rate is not _UPDATE_RATE:
        return True
    for name in _SCHEDULES:
        schedule = getattr(model, name, None)
        if type(getattr(schedule, "value_schedule", schedule)) not in _STOCK_SCHEDULES:
            return True
    return False


class LazyLocals(dict[str, Any]):
    """Callbacks' `locals`, in which some values are made only if one of them is read."""

    _pending: Callable[[], dict[str, Any]] | None = None
    _keys: Collection[str] = ()

    def offer(self, keys: Collection[str], make: Callable[[], dict[str, Any]]) -> None:
        """Have `make` supply the values of these keys, should anyone ask."""
        self._keys, self._pending = keys, make

    def fill(self, key: object = None) -> None:
        """Make the values that were offered, unless `key` is none of them."""
        if (make := self._pending) and (key is None or key in self._keys):
            self._pending = None
            self.update(make())


def _filling_first(name: str, *, by_key: bool) -> Callable[..., Any]:
    def method(self: LazyLocals, *arguments: Any) -> Any:
        self.fill(arguments[0] if by_key else None)
        return getattr(dict, name)(self, *arguments)

    return method


for _name in ("__getitem__", "__setitem__", "__contains__", "get", "pop", "setdefault"):
    setattr(LazyLocals, _name, _filling_first(_name, by_key=True))
for _name in ("__iter__", "__len__", "__repr__", "__or__", "keys", "values", "items", "copy"):
    setattr(LazyLocals, _name, _filling_first(_name, by_key=False))
