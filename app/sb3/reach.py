"""Where code of the user's can run while a model learns.

The engine shows it what SB3 would, and checks for its changes, only there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule

from ..state.users_code import find_users_code, home_of, is_known, own_methods
from .data_readers import locals_read_by
from .sealed import are_sealed, envs_in

_SCHEDULES = ("lr_schedule", "clip_range", "clip_range_vf")  # those that an update asks
_STOCK_SCHEDULES = (ConstantSchedule, LinearSchedule, type(None))
_UPDATE_RATE = BaseAlgorithm._update_learning_rate
_NOT_IN_STEPS = {"__init__", "_setup_model", "_excluded_save_params", "learn", "train"}
_OF_POLICY_IN_STEPS = (
    *("__getattr__", "__getattribute__", "device", "is_vectorized_observation", "obs_to_tensor"),
    *("squash_output", "unscale_action"),
)
_PASSIVE = (
    sb3.CallbackList,
    sb3.CheckpointCallback,
    sb3.EvalCallback,
    sb3.EveryNTimesteps,
    sb3.ProgressBarCallback,
    sb3.StopTrainingOnNoModelImprovement,
    sb3.StopTrainingOnRewardThreshold,
)


@dataclass(frozen=True)
class Reach:
    """The default is that of a model outside `learn`, whose caller may do anything at any time."""

    anywhere: bool = True
    beyond_callbacks: bool = True  # as in an env, a buffer, a schedule or a subclass
    in_steps: bool = True  # beyond callbacks, and between the steps of an on-policy rollout
    passive_callback: sb3.BaseCallback | None = None  # `learn`'s callback, if it is passive
    # The locals that callbacks read, if that is all that any code of the user's can do.
    reads: frozenset[str] | None = None

    @classmethod
    def of(cls, model: BaseAlgorithm, callback: sb3.BaseCallback) -> "Reach":
        """Inspect a model that is about to learn under a callback."""
        parts = [*envs_in(model.env), *_evaluation_envs(callback), *_schedules(model)]
        sealed = [each for each in parts if find_users_code([each]) is not None]
        if sealed:
            # Only if all else is harmless, or that might give them the model later.
            reach = cls._apart_from(sealed, model, callback)
            if not reach.anywhere and are_sealed(sealed):
                return reach
        return cls._apart_from([], model, callback)

    @classmethod
    def _apart_from(
        cls, sealed: Sequence[object], model: BaseAlgorithm, callback: sb3.BaseCallback
    ) -> "Reach":
        """Inspect it as if these objects held no code."""
        held = [type(model), *vars(model).values()]
        beyond_callbacks = find_users_code(held, sealed) is not None
        in_steps = beyond_callbacks and _steps_run_users_code(model)
        if _is_passive(callback, sealed):
            return cls(beyond_callbacks, beyond_callbacks, in_steps, callback)
        reads = None if beyond_callbacks else _locals_read(callback, sealed)
        if reads is not None:
            return cls(False, False, False, reads=reads)
        return cls(True, beyond_callbacks, in_steps)


def children(callback: sb3.BaseCallback) -> list[sb3.BaseCallback]:
    """List the callbacks that a callback holds, as SB3's lists and events do."""
    held = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    held += callback.callbacks if isinstance(callback, sb3.CallbackList) else ()
    return [each for each in held if isinstance(each, sb3.BaseCallback)]


def shares_locals(callback: sb3.BaseCallback, names: object) -> bool:
    """Say whether a callback and those that it passes locals on to need only that one dict."""
    methods = callback.update_locals, callback.update_child_locals
    if callback.locals is not names or not all(is_known(home_of(each)) for each in methods):
        return False
    unreached = getattr(callback, "callback_on_new_best", None)  # SB3 gives it none
    return all(shares_locals(each, names) for each in children(callback) if each is not unreached)


def has_own_schedule(model: BaseAlgorithm) -> bool:
    """Say whether an update's schedules may be the user's. It is quick: each update asks."""
    if type(model)._update_learning_rate is not _UPDATE_RATE:
        return True
    return any(type(schedule) not in _STOCK_SCHEDULES for schedule in _schedules(model))


def _schedules(model: BaseAlgorithm) -> list[object]:
    """List them as they were given: SB3 wraps each."""
    wrapped = [getattr(model, name, None) for name in _SCHEDULES]
    return [getattr(each, "value_schedule", each) for each in wrapped]


def _evaluation_envs(callback: sb3.BaseCallback) -> list[object]:
    of_children = [env for each in children(callback) for env in _evaluation_envs(each)]
    own = envs_in(callback.eval_env) if type(callback) is sb3.EvalCallback else []
    return [*own, *of_children]


def _is_passive(callback: sb3.BaseCallback, sealed: Sequence[object]) -> bool:
    """Say whether a callback is known not to read a step's locals, nor to change the model."""
    if not getattr(callback, "reads_locals", True):
        return True
    if type(callback) is sb3.ConvertCallback:
        return callback.callback is None  # what SB3 makes of no callback at all
    if type(callback) not in _PASSIVE or own_methods(callback):
        return False
    has_own_code = find_users_code([type(callback), getattr(callback, "eval_env", None)], sealed)
    return not has_own_code and all(_is_passive(each, sealed) for each in children(callback))


def _locals_read(callback: sb3.BaseCallback, sealed: Sequence[object]) -> frozenset[str] | None:
    if _is_passive(callback, sealed):
        return frozenset()
    if type(callback) is not sb3.CallbackList or own_methods(callback):
        return locals_read_by(callback)
    reads = [_locals_read(each, sealed) for each in children(callback)]
    if None in reads or find_users_code([type(callback)]):
        return None
    return frozenset().union(*filter(None, reads))


def _steps_run_users_code(model: BaseAlgorithm) -> bool:
    """A subclass's methods run only if they are called, and most are not within a rollout."""
    if not isinstance(model, OnPolicyAlgorithm):
        return True
    for base in type(model).__mro__:
        overridden = {name for name in vars(base) if hasattr(OnPolicyAlgorithm, name)}
        methods = {name for name in overridden if callable(vars(base)[name])} - _NOT_IN_STEPS
        has_properties = any(isinstance(each, property) for each in vars(base).values())
        if not is_known(home_of(base)) and (methods or has_properties):
            return True
    if _acts_beyond_programs(model):
        return True
    return find_users_code([model.env, model.rollout_buffer]) is not None


def _acts_beyond_programs(model: OnPolicyAlgorithm) -> bool:
    """Say whether a step may call code of the user's in the policy, other than its networks'.

    That of the networks is recorded, and so changes nothing, or else each step is followed anyway.
    """
    policy = model.policy
    if model.use_sde:
        return find_users_code([policy]) is not None
    bases = [base for base in type(policy).__mro__ if is_known(home_of(base))]
    own = [policy, *(base for base in type(policy).__mro__ if base not in bases)]
    is_overridden = any(name in vars(each) for each in own for name in _OF_POLICY_IN_STEPS)
    return is_overridden or find_users_code(bases) is not None
