"""The state of the user's own objects in the learner: callbacks, wrappers, and the algorithm.

What can be saved is. For the rest a checkpoint has fingerprints, so that a resume can name it.
"""

import inspect
import zlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from torch.optim import Optimizer

from ..config.schema import Config
from ..engine.callbacks import SCHEDULES, children
from ..envs.state import layers_of
from ..runs.checkpoints import State
from ..runs.fingerprint import fingerprint, is_users
from ..runs.stored_state import has_state_dict, restore, revived, snapshot, stored

# What a resume makes anew or restores by other means, in a callback, a wrapper or the model.
_ELSEWHERE = (
    *("model", "locals", "globals", "parent", "eval_env", "pbar"),
    *("venv", "class_attributes", "reset_infos", "_seeds", "_options", "t_start"),
    *("env", "_vec_normalize_env", "observation_space", "action_space", "action_noise"),
    *("rollout_buffer", "replay_buffer", "ep_info_buffer", "ep_success_buffer", "fast_engine"),
    *("_logger", "tensorboard_log", "device", "_last_obs", "_last_original_obs"),
    *("start_time", "_total_timesteps", "_num_timesteps_at_start"),
)
_BUFFER_SETTINGS = (
    *("gamma", "gae_lambda", "n_steps", "handle_timeout_termination"),
    *("her_ratio", "goal_selection_strategy"),
)
_WRAPPER_SETTINGS = (
    *("training", "norm_obs", "norm_reward", "norm_obs_keys"),
    *("clip_obs", "clip_reward", "gamma", "epsilon"),
)


class UsersObjects:
    """Saves each object's `state_dict()`, and what the user's code has changed in the model."""

    def __init__(
        self, config: Config, model: BaseAlgorithm, callbacks: Sequence[BaseCallback]
    ) -> None:
        self._model: Any = model
        self._callbacks = callbacks
        # Only a callback or a subclass can change the model's settings.
        self._exposed = bool(config.callbacks or config.algo.class_)
        self._first_numbers = self._numbers()

    def state_dict(self) -> State:
        changed = [k for k, v in self._numbers().items() if self._first_numbers.get(k) != v]
        saved = {}
        for name, thing in self._objects().items():
            saved[name] = snapshot(thing, changed if thing is self._model else ())
            if isinstance(thing, EvalCallback):
                saved[name]["eval_env"] = _rng_of(thing.eval_env)
        frozen = [name for name, p in self._model.policy.named_parameters() if not p.requires_grad]
        return {"users": saved, "frozen": frozen}

    def load_state_dict(self, state: State) -> None:
        for name, thing in self._objects().items():
            if saved := dict(state.get("users", {}).get(name, {})):  # older checkpoints have none
                if eval_rng := saved.pop("eval_env", None):
                    _set_rng_of(thing.eval_env, eval_rng)
                restore(thing, saved)
        for name, parameter in self._model.policy.named_parameters() if "frozen" in state else ():
            parameter.requires_grad_(name not in state["frozen"])

    def fingerprints(self) -> dict[str, dict[str, int]]:
        """Return checksums of the objects' data, apart by whether they have a `state_dict`."""
        model, objects = self._model, self._objects()
        saved = [name.partition(".")[0] for part in model._get_torch_save_params() for name in part]
        envs = layers_of(model.env, "venv")
        held = set(map(id, [*objects.values(), *envs, model.logger, *model.policy.modules()]))
        held |= {id(getattr(model, name, None)) for name in ("rollout_buffer", "replay_buffer")}
        found: dict[str, dict[str, int]] = {"declared": {}, "undeclared": {}}
        for name in SCHEDULES:
            schedule = getattr(model, name, None)
            prints = _data_of(getattr(schedule, "value_schedule", schedule), held)
            found["declared"] |= {f"{key} (in {name})": value for key, value in prints.items()}
        for name, thing in objects.items():
            if thing is model or is_users(thing):
                prints = fingerprint(thing, {*_ELSEWHERE, *(saved if thing is model else ())}, held)
                kind = "declared" if has_state_dict(thing) else "undeclared"
                found[kind] |= {f"{key} (in {name})": value for key, value in prints.items()}
        if self._exposed:
            settings = {name: zlib.crc32(repr(v).encode()) for name, v in _settings(model)}
            found["undeclared"] |= settings
        return found

    def _objects(self) -> dict[str, Any]:
        wrappers = layers_of(self._model.env, "venv")[:-1]
        found = {f"vec-env wrapper {n}": wrapper for n, wrapper in enumerate(reversed(wrappers))}
        found |= {f"callback {n}": each for n, each in enumerate(_walk(self._callbacks))}
        return found | ({"the model": self._model} if self._exposed else {})

    def _numbers(self) -> dict[str, float]:
        public = {k: v for k, v in vars(self._model).items() if k[0] != "_" and k not in _ELSEWHERE}
        return {name: value for name, value in public.items() if isinstance(value, int | float)}


def _walk(callbacks: Sequence[BaseCallback]) -> Iterator[BaseCallback]:
    for callback in callbacks:
        yield callback
        yield from _walk(children(callback))


def _data_of(schedule: object, held: set[int]) -> dict[str, int]:
    """A schedule of the user's may count its calls, in its attributes or in its module."""
    if not inspect.isfunction(schedule):
        return fingerprint(schedule, (), held) if is_users(schedule) else {}
    names = schedule.__code__.co_names
    read = {name: value for name, value in schedule.__globals__.items() if name in names}
    prints = fingerprint(SimpleNamespace(**read, **vars(schedule)), (), held)
    return {name.partition(".")[2]: value for name, value in prints.items()}


def _settings(model: Any) -> Iterator[tuple[str, object]]:
    """What a callback may have replaced in the model, and a fingerprint would not see."""
    for name in SCHEDULES:
        if callable(schedule := getattr(model, name, None)):
            code = getattr(getattr(schedule, "value_schedule", schedule), "__code__", None)
            yield f"the model's {name}", code and (code.co_name, code.co_code)
    buffer = getattr(model, "rollout_buffer", getattr(model, "replay_buffer", None))
    for name in _BUFFER_SETTINGS:
        yield f"the buffer's {name}", getattr(buffer, name, None)
    if (noise := model.action_noise) is not None:
        yield "the action noise", (type(noise).__name__, fingerprint(noise))
    for wrapper in (each for each in layers_of(model.env, "venv")[:-1] if not is_users(each)):
        for name in filter(vars(wrapper).__contains__, _WRAPPER_SETTINGS):
            yield f"{type(wrapper).__name__}.{name}", getattr(wrapper, name)
    for name, parameter in model.policy.named_parameters():
        hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
        if count := sum(len(each or ()) for each in hooks):
            yield f"the hooks on {name}", count
    for path, module in model.policy.named_modules(prefix="policy"):
        kinds = [type(v).__name__ for v in vars(module).values() if isinstance(v, Optimizer)]
        plain = [v for k, v in vars(module).items() if type(v) is float and k[0] != "_"]
        yield (
            f"the form of {path}",
            (type(module).__name__, len(module._forward_hooks), kinds, plain),
        )


def _rng_of(envs: Any) -> State | None:
    """Each evaluation resets these envs, so their generators are all that it carries over."""
    try:
        states = [rng.bit_generator.state for rng in envs.get_attr("np_random")]
        return {"states": stored(states), "seeds": stored(list(envs.unwrapped._seeds))}
    except Exception:  # it is the user's object, and may raise anything
        return None


def _set_rng_of(envs: Any, saved: State) -> None:
    envs.unwrapped._seeds = list(saved["seeds"])
    for index, (rng, state) in enumerate(
        zip(envs.get_attr("np_random"), saved["states"], strict=True)
    ):
        rng.bit_generator.state = revived(state)
        envs.env_method("set_wrapper_attr", "np_random", rng, indices=index)  # it may be a copy
