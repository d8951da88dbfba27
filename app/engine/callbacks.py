"""Let users' code cost only what it uses: know what is passive, and make locals when read."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from stable_baselines3.common import callbacks as sb3

from .obstacles import own_methods

SCHEDULES = ("lr_schedule", "clip_range", "clip_range_vf", "exploration_schedule")
_PASSIVE_PACKAGES = ("ale_py", "berth", "gymnasium", "stable_baselines3")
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
    known = type(callback) in _PASSIVE and not own_methods(callback)
    return known and all(map(is_passive, children(callback)))


def calls_users_code(model: Any) -> bool:
    """Say whether an env, a wrapper, a schedule or the noise is the user's, and in this process."""
    schedules = [getattr(model, name, None) for name in SCHEDULES]
    found = [getattr(each, "value_schedule", each) for each in schedules]
    found += getattr(model.action_noise, "noises", [model.action_noise])
    layers = [model.env]
    for layer in layers:
        held = getattr(layer, "__dict__", {})
        layers += [*held.get("envs", ()), *(held[k] for k in ("venv", "env") if k in held)]
        found += [layer, *(value for value in held.values() if inspect.isroutine(value))]
    homes = (getattr(each, "__module__", None) or "" for each in found if each is not None)
    return any(home.partition(".")[0] not in _PASSIVE_PACKAGES for home in homes)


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
