"""Tell the callbacks that neither read a step's locals nor change the model, which cost less."""

from typing import Any

from stable_baselines3.common import callbacks as sb3

from .guards import own_methods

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
