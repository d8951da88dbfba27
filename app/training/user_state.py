"""The state of the objects in the learner: callbacks, wrappers, buffers, and the model itself.

model_state.py saves what SB3 is known to carry. This saves whatever else training has changed.
"""

from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.save_util import recursive_getattr
from torch.distributions import Distribution
from torch.optim import Optimizer

from ..config.fields import call
from ..envs.state import not_state
from ..models.model_file import class_name
from ..sb3.algorithm import engine_of
from ..sb3.data_readers import OF_CALLBACKS
from ..sb3.support import distributions_in
from ..state.code import names_in
from ..state.graph import View
from ..state.keeper import Keeper, Neighbours
from ..state.renewal import Renewal, is_number
from ..state.users_code import is_library, methods_of
from ..state.wrappers import layers_of
from ..stored.checkpoints import State
from .model_state import MODEL_ATTRIBUTES, arrays_of, contrib_tensors, holders, sb3_buffer
from .new_values import (
    CallbackNames,
    Changes,
    all_callbacks,
    caches_of,
    changed_attributes,
    warn_of_stale_values,
    worked_out_at_start,
)

# What a resume makes anew, in a wrapper and the model.
_OF_WRAPPERS = ("reset_infos", "_seeds", "_options", "actions", "observation_space", "action_space")
_OF_MODEL = (
    *("env", "_vec_normalize_env", "observation_space", "action_space", "device", "fast_engine"),
    *("_logger", "tensorboard_log"),
    *("_total_timesteps", "_num_timesteps_at_start"),
)
# What SB3's buffers hold beside their arrays, and a resume rebuilds or restores.
_OF_BUFFERS = (
    *("pos", "full", "generator_ready", "device", "env", "infos"),
    *("observation_space", "action_space"),
)
_ROLLOUT_COLUMNS = (
    *("observations", "actions", "rewards", "returns", "episode_starts", "values", "log_probs"),
    *("advantages", "action_masks"),
    *(f"{part}_states_{net}" for part in ("hidden", "cell") for net in ("pi", "vf")),
    *("seq_start_indices", "pad", "pad_and_flatten"),
)
_ON_DEVICE = ("device_columns", "device_envs")
_BUFFER_SETTINGS = (
    *("gamma", "gae_lambda", "n_steps", "handle_timeout_termination"),
    *("her_ratio", "goal_selection_strategy"),
)


class UsersObjects:
    """Saves all that the callbacks and the model can reach, where training has changed it."""

    def __init__(
        self,
        model: BaseAlgorithm,
        callbacks: Sequence[BaseCallback],
        neighbours: Neighbours | None,
        saved: State | None = None,
    ) -> None:
        """`saved` is the model's part of the checkpoint that the run goes on from."""
        self._model: Any = model
        self._callbacks, self._neighbours = callbacks, neighbours
        self._names = CallbackNames(callbacks, saved or {})
        self.keeper = Keeper("the learner", self._view, neighbours)
        # The callbacks' attributes that training has not changed, with their first checksums.
        self._at_start: dict[str, int | None] = {}
        self._worked_out: list[tuple[BaseCallback, str]] = []

    def claim(self) -> None:
        """Before the envs in this process are saved or restored, tell them what is not theirs."""
        if self._neighbours:
            view = self._view()
            self._neighbours.clear()
            self._neighbours.add("the start", {**view.roots, **view.anchors})
            self._neighbours.add("the start", self.keeper.originals())

    def started(self, state: State | None) -> None:
        """Note that the callbacks have started, on a run that has been restored from `state`."""
        self.keeper.started()
        if state is None and self._callbacks:
            classes = tuple(f"{type(each).__name__}." for each in self._named_callbacks().values())
            checksums = self.keeper.save()["checksums"].items()
            self._at_start = {label: sum_ for label, sum_ in checksums if label.startswith(classes)}
        elif state is not None:
            self._at_start = dict.fromkeys(state.get("unchanged", ()))
        if state is not None and "changed" in state:
            self._note_worked_out(state)

    def state_dict(self) -> State:
        eval_envs = {name: _rng_of(each.eval_env) for name, each in self._evaluators().items()}
        users = self.keeper.save()
        now = users["checksums"]
        for label, first in list(self._at_start.items()):
            if first is None:  # a resume's first look
                self._at_start[label] = now.get(label)
            elif first != now.get(label):
                del self._at_start[label]
        callbacks = {"callback_names": self._names.names, "unchanged": list(self._at_start)}
        return {"users": users, "eval_envs": eval_envs, **callbacks}

    def load_state_dict(self, state: State) -> None:
        users = state["users"]
        if "changed" in state:
            users = users | {"renewal": self._renewal(state["changed"])}
        new = [(each, name, vars(each).pop(name)) for each, name in self._worked_out]
        self.keeper.restore(users)
        for callback, name, value in new:
            setattr(callback, name, value)
        for name, callback in self._evaluators().items():
            if saved := state["eval_envs"].get(name):
                _set_rng_of(callback.eval_env, saved)

    def _note_worked_out(self, state: State) -> None:
        changes, nodes = state["changed"], state["users"]["nodes"]
        trained = nodes.get("the model", {}).get("attributes", {})
        kept = (value for name, value in trained.items() if name not in changed_attributes(changes))
        progress = list(filter(is_number, (*kept, *state["counters"].values())))
        for callback in self._named_callbacks().values():
            names = worked_out_at_start(callback, changes, self._at_start, progress)
            self._worked_out += [(callback, name) for name in names]
        renewed = {*self._names.given_others, *self._names.added}
        roots = {name: root for name, root in self._view().roots.items() if name not in renewed}
        warn_of_stale_values(roots, state["users"], changes)

    def _renewal(self, changes: Changes) -> Renewal:
        """Say what must not be restored, since the config has changed."""
        old, new = changes.get("vecenv.wrappers", ([], []))
        edited = {class_name(call(b)[0]) for a, b in zip(old, new, strict=True) if a != b}
        roots = self._view().roots.items()
        wrappers = [name for name, root in roots if type(root).__name__ in edited]
        given_others = [*self._names.given_others, *wrappers]
        caches = {name: caches_of(type(root), changes) for name, root in roots}
        return Renewal(given_others, None, self._names.added, changed_attributes(changes), caches)

    def _named_callbacks(self) -> dict[str, BaseCallback]:
        return self._names.by_name()

    def _evaluators(self) -> dict[str, EvalCallback]:
        named = self._named_callbacks().items()
        return {name: each for name, each in named if isinstance(each, EvalCallback)}

    def _view(self) -> View:
        model = self._model
        *wrappers, envs = layers_of(model.env, "venv")
        roots: dict[str, Any] = {"the model": model, **self._named_callbacks()}
        skipped = {id(model): {*_OF_MODEL, *MODEL_ATTRIBUTES, *contrib_tensors(model)}}
        for callback in all_callbacks(self._callbacks):
            skipped[id(callback)] = set(OF_CALLBACKS)
        for evaluator in self._evaluators().values():
            skipped[id(evaluator)].add("eval_env")
        for number, wrapper in enumerate(reversed(wrappers)):
            roots[f"vec-env wrapper {number}"] = wrapper
            skipped[id(wrapper)] = not_state(wrapper).union(_OF_WRAPPERS)
        for name in ("rollout_buffer", "replay_buffer"):
            if (buffer := sb3_buffer(model, name)) is not None:
                skipped[id(model)].add(name)
                roots[f"the {name}"] = buffer
                skipped[id(buffer)] = _not_state_of(buffer, name)
        for holder, names in holders(model):
            skipped.setdefault(id(holder), set()).update(names)
        for module in model.policy.modules():
            skipped[id(module)] = {"action_dist", "observation_space", "action_space"}
        distributions = filter(None, distributions_in(model.policy.modules()))
        for number, distribution in enumerate(distributions):
            roots[f"distribution {number}"] = distribution
            skipped[id(distribution)] = _names_of_libraries(type(distribution)).union(
                name for name, value in vars(distribution).items() if _is_latest(value)
            )
        for name in model._get_torch_save_params()[0]:
            if isinstance(part := recursive_getattr(model, name), Optimizer):
                skipped[id(part)] = {"state"}
        anchors = {"the envs": envs, "the engine": engine_of(model), "the logger": model._logger}
        anchors = {name: anchor for name, anchor in anchors.items() if anchor is not None}
        anchors |= {"the actions": model.action_space, "the observations": model.observation_space}
        weights = set(map(id, model.policy.state_dict(keep_vars=True).values()))
        return View(roots, anchors, skipped, weights)


def _not_state_of(buffer: object, name: str) -> set[str]:
    if is_library(type(buffer).__module__):
        stock = _names_of_libraries(type(buffer)).union(_OF_BUFFERS, _ROLLOUT_COLUMNS, _ON_DEVICE)
        arrays = arrays_of(buffer) if name == "replay_buffer" else ()
        return stock.union(path.partition("/")[0] for path, _ in arrays) - set(_BUFFER_SETTINGS)
    if name == "rollout_buffer":
        return {*_OF_BUFFERS, *_ROLLOUT_COLUMNS}
    return {*_OF_BUFFERS, *(path.partition("/")[0] for path, _ in arrays_of(buffer))}


def _names_of_libraries(kind: type) -> set[str]:
    """Name the attributes that a class's bases from libraries use."""
    bases = (base for base in kind.__mro__ if is_library(base.__module__))
    methods = (method for base in bases for method in methods_of(base))
    return {name for method in methods for name in names_in(method.__code__).attributes}


def _is_latest(value: object) -> bool:
    """Say whether an attribute holds torch's distributions, which each call makes anew."""
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(part, Distribution) for part in parts)


def _rng_of(envs: Any) -> State | None:
    """Each evaluation resets these envs, so their generators are all that it carries over."""
    try:
        states = [rng.bit_generator.state for rng in envs.get_attr("np_random")]
        return {"states": states, "seeds": list(envs.unwrapped._seeds)}
    except Exception:  # it is the user's object, and may raise anything
        return None


def _set_rng_of(envs: Any, saved: State) -> None:
    envs.unwrapped._seeds = list(saved["seeds"])
    for index, (rng, state) in enumerate(
        zip(envs.get_attr("np_random"), saved["states"], strict=True)
    ):
        rng.bit_generator.state = state
        envs.env_method("set_wrapper_attr", "np_random", rng, indices=index)  # it may be a copy
