"""The parts of an SB3 model that training carries from one update to the next."""

import copy
import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..jit.rng import get_rng_state, set_rng_state
from ..sb3.algorithm import engine_of
from ..sb3.buffers import is_on_device
from ..sb3.saving import plain_episodes, plain_metrics
from ..state.users_code import home_of, is_known, package_of
from ..stored.checkpoints import Bulk, State
from .logger import exclusions
from .rank_states import RESHARED

_COUNTERS = (
    "num_timesteps",
    "_n_updates",
    "_episode_num",
    "_n_calls",
    "_current_progress_remaining",
    "exploration_rate",
)
_COLUMNS = (
    *("observations", "next_observations", "actions", "rewards", "dones", "timeouts"),
    *("ep_start", "ep_length"),
)
_SDE = ("exploration_mat", "exploration_matrices")
_OBSERVATIONS = ("_last_obs", "_last_original_obs", "_last_episode_starts")
# The attributes of a model that the parts here save.
MODEL_ATTRIBUTES = (
    *_COUNTERS,
    *_OBSERVATIONS,
    *("start_time", "ep_info_buffer", "ep_success_buffer"),
)


def contrib_tensors(model: BaseAlgorithm) -> tuple[str, ...]:
    """Name the attributes with ARS's weights and a recurrent policy's memory.

    In an algorithm that is not built on sb3-contrib's, those names are the user's own.
    """
    if any(package_of(base.__module__) == "sb3_contrib" for base in type(model).mro()):
        return "weights", "_last_lstm_states"
    return ()


def sb3_buffer(model: BaseAlgorithm, name: str) -> Any:
    """Return the model's "replay_buffer" or "rollout_buffer", if that is what SB3 means by it."""
    if name == "rollout_buffer" and not isinstance(model, OnPolicyAlgorithm):
        return None
    buffer = getattr(model, name, None)
    return buffer if isinstance(buffer, BaseBuffer) else None


class _Part:
    def __init__(self, model: BaseAlgorithm) -> None:
        self._model: Any = model  # each algorithm has attributes of its own


class Networks(_Part):
    """The networks, their optimisers, and learned values such as SAC's temperature."""

    def __init__(self, model: BaseAlgorithm) -> None:
        super().__init__(model)
        self._first_options = _options_in(model.get_parameters())

    def state_dict(self) -> State:
        tensors = {"parameters": self._model.get_parameters(), "variables": self._variables()}
        gradients = {name: each.grad for name, each in self._accumulating().items()}
        return _as_arrays(tensors | {"gradients": gradients}) | {"options": self._first_options}

    def load_state_dict(self, state: State) -> None:
        tensors = tree_map_only(np.ndarray, torch.tensor, [state["parameters"], state["variables"]])
        if "changed" in state:
            self._keep_new_options(tensors[0], state.get("options", {}))
        self._model.set_parameters(tensors[0])
        has_new_entropy = any(key.endswith(".ent_coef") for key in state.get("changed", ()))
        for name, variable in self._variables().items():
            is_new = has_new_entropy and name == "ent_coef_tensor"  # SAC's, if it is not learnt
            if not is_new and (name in tensors[1] or RESHARED not in state):
                variable.data.copy_(tensors[1][name])
        saved = state.get("gradients", {})  # an older checkpoint has none
        for name, parameter in self._accumulating().items():
            if saved.get(name) is not None:
                parameter.grad = torch.tensor(saved[name], device=parameter.device)
        if engine := engine_of(self._model):
            engine.pack()
            engine.rebuild()

    def _keep_new_options(self, parameters: State, earlier: State) -> None:
        """Loading an optimiser would undo a rate, or any option, that the config has changed."""
        for name, groups in self._first_options.items():
            saved = parameters[name]["param_groups"]
            # A group that was added in training has no first options, nor has an old checkpoint.
            before: Iterator[State] = itertools.chain(earlier.get(name, ()), itertools.repeat({}))
            for group, first, old in zip(saved, groups, before, strict=False):
                group.update({key: value for key, value in first.items() if old.get(key) != value})

    def _accumulating(self) -> dict[str, torch.Tensor]:
        """Name the parameters whose gradients may outlive an update: those of a user's class."""
        if is_known(home_of(self._model)):
            return {}
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for name, value in sorted(vars(self._model).items()):
            if isinstance(value, nn.Module):
                found |= {id(each): (path, each) for path, each in value.named_parameters(name)}
            elif isinstance(value, torch.Tensor) and value.is_leaf:
                found[id(value)] = name, value
        return dict(found.values())

    def _variables(self) -> dict[str, torch.Tensor]:
        model = self._model
        found = {name: recursive_getattr(model, name) for name in model._get_torch_save_params()[1]}
        found = {name: tensor for name, tensor in found.items() if tensor is not None}
        for name in contrib_tensors(model):
            leaves = filter(torch.is_tensor, tree_leaves(getattr(model, name, None)))
            found |= {f"{name}/{index}": tensor for index, tensor in enumerate(leaves)}
        return found


class Progress(_Part):
    """The counters, the time spent, and the observations that the next rollout starts from."""

    def state_dict(self) -> State:
        model = self._model
        return {
            "counters": {name: getattr(model, name) for name in _COUNTERS if hasattr(model, name)},
            "observations": {name: getattr(model, name) for name in _OBSERVATIONS},
            "nanoseconds": time.time_ns() - model.start_time,
        }

    def load_state_dict(self, state: State) -> None:
        vars(self._model).update(state["counters"])
        for name, saved in state["observations"].items():
            setattr(self._model, name, _like(getattr(self._model, name), saved))
        self._model.start_time = time.time_ns() - state["nanoseconds"]


class Wrappers(_Part):
    """The normaliser's statistics, the stacked frames, and the action noise."""

    def state_dict(self) -> State:
        found = holders(self._model)
        return {"wrappers": [{n: getattr(owner, n) for n in names} for owner, names in found]}

    def load_state_dict(self, state: State) -> None:
        owners, states = list(holders(self._model)), state["wrappers"]
        if RESHARED in state:  # all but the moments belong to episodes
            owners = [(owner, names) for owner, names in owners if "mean" in names]
            states = [saved for saved in states if "mean" in saved]
            _fit_noise(self._model)
        for (owner, _), saved in zip(owners, states, strict=True):
            vars(owner).update(copy.deepcopy(saved))


class Logs(_Part):
    """SB3's recent episodes, and the metrics that it has recorded but not yet written."""

    def state_dict(self) -> State:
        return {
            "episodes": list(plain_episodes(self._model)),
            "unlogged": plain_metrics(self._model.logger.name_to_value),
            "excluded": exclusions(self._model.logger),
            "counts": plain_metrics(self._model.logger.name_to_count),  # of `record_mean`
        }

    def load_state_dict(self, state: State) -> None:
        model = self._model
        recent = model.ep_info_buffer, model.ep_success_buffer
        for buffer, saved in zip(recent, state["episodes"], strict=True):
            buffer.clear()
            buffer.extend(saved)
        for name, value in state["unlogged"].items():
            exclude = tuple(state["excluded"].get(name, ()))
            model.logger.record(name, int(value) if name == "train/n_updates" else value, exclude)
        model.logger.name_to_count.update(state.get("counts", {}))


class ReplayBuffer(_Part):
    """The filled rows of the replay buffer. A rollout buffer holds nothing between updates."""

    def state_dict(self) -> State:
        if (buffer := sb3_buffer(self._model, "replay_buffer")) is None:
            return {"replay": None}
        buffer = copy.copy(buffer) if is_on_device(buffer) else buffer  # a copy is on the host
        rows = buffer.size() + 1  # `optimize_memory_usage` keeps the next observation one row ahead
        shape = buffer.buffer_size, buffer.n_envs
        arrays = {}
        for name, array in arrays_of(buffer):
            fills_in_order = name.partition("/")[0] in _COLUMNS and array.shape[:2] == shape
            arrays[name] = Bulk(array[:rows] if fills_in_order else array)
        return {"replay": {"pos": buffer.pos, "full": buffer.full, "arrays": arrays}}

    def load_state_dict(self, state: State) -> None:
        if replay := state["replay"]:
            buffer = self._model.replay_buffer
            if (buffer.pos, buffer.full) == (replay["pos"], replay["full"]):
                return  # it has been read already, or is empty
            buffer.pos, buffer.full = replay["pos"], replay["full"]
            present = dict(arrays_of(buffer, with_any_dict=True))  # as older checkpoints have
            for name, stored in replay["arrays"].items():
                attribute, _, key = name.partition("/")
                has_its_shape = name in present and present[name].shape == stored.shape()
                if attribute in _COLUMNS or has_its_shape:
                    stored.read_into(present[name])
                elif not key:  # the user's, which has grown or was made in training
                    setattr(buffer, attribute, stored.read())
                else:
                    getattr(buffer, attribute)[key] = stored.read()


def arrays_of(buffer: object, *, with_any_dict: bool = False) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a buffer's arrays, each under its attribute and any key.

    A dict counts only if its arrays have a row for each step. Any other may gain keys.
    """
    size = getattr(buffer, "buffer_size", None)
    for name, value in vars(buffer).items():
        parts = value.items() if isinstance(value, dict) else [("", value)]
        has_rows = all(isinstance(a, np.ndarray) and a.shape[:1] == (size,) for _, a in parts)
        if isinstance(value, dict) and not (has_rows or with_any_dict):
            continue
        for key, array in parts:
            if isinstance(array, np.ndarray) and array.ndim and not array.dtype.hasobject:
                yield f"{name}/{key}", array


class RngState(_Part):
    """The global random generators, the action space's, and gSDE's noise if it has been drawn."""

    noise_drawn = False  # whether the coming rollout has its gSDE noise already
    _kept: State | None = None  # the generators' state to save, if it is not the present one
    _unrestored: State | None = None  # a checkpoint whose noise waits for the rollout to start

    def keep_for_checkpoint(self) -> None:
        """Have the next checkpoint hold the generators as they are now."""
        self._kept = get_rng_state(self._model.device)

    def state_dict(self) -> State:
        noise = self._unrestored and self._unrestored["sde"]
        if self._model.use_sde and self.noise_drawn:
            noise = _as_arrays({name: getattr(self._distribution(), name) for name in _SDE})
        return {
            "streams": self._kept or get_rng_state(self._model.device),
            "action_space": self._model.action_space.np_random.bit_generator.state,
            "sde": noise,
        }

    def load_state_dict(self, state: State) -> None:
        self._model.action_space.np_random.bit_generator.state = state["action_space"]
        set_rng_state(state["streams"], self._model.device)
        has_noise = state["sde"] is not None and "seed" not in state.get("changed", ())
        self._unrestored = state if has_noise else None

    def restore_noise(self) -> None:
        """Undo the draw with which SB3 starts a rollout, if the checkpoint had that noise."""
        if state := self._unrestored:
            for name, matrix in state["sde"].items():
                tensor = torch.as_tensor(matrix, device=self._model.device)
                setattr(self._distribution(), name, tensor)
            set_rng_state(state["streams"], self._model.device)
            self._unrestored = None

    def _distribution(self) -> object:
        return getattr(self._model, "actor", self._model.policy).action_dist


def _fit_noise(model: Any) -> None:
    """Give each env a copy of the action noise, of which there may be another number."""
    noise = model.action_noise
    if isinstance(noise, VectorizedActionNoise):
        noise = noise.noises[0]
    if noise is not None and model.n_envs > 1:
        noise = VectorizedActionNoise(noise, model.n_envs)
    model.action_noise = noise


def _options_in(parameters: State) -> dict[str, list[State]]:
    """Return each optimiser's settings, such as its rate, for each of its groups."""
    return {
        name: [
            {key: value for key, value in group.items() if key != "params" and _is_plain(value)}
            for group in state["param_groups"]
        ]
        for name, state in parameters.items()
        if "param_groups" in state
    }


def _is_plain(value: object) -> bool:
    return all(isinstance(part, int | float) for part in tree_leaves(value))


def _as_arrays(tensors: State) -> State:
    arrays: State = tree_map_only(torch.Tensor, lambda each: each.detach().cpu().numpy(), tensors)
    return arrays


def holders(model: Any) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """Yield the objects around the model that have state, each with the attributes that hold it."""
    envs = model.env
    while isinstance(envs, VecEnvWrapper):
        if isinstance(envs, VecNormalize):
            yield envs, ("returns", "old_obs", "old_reward")
            moments = vars(envs).get("obs_rms", {})
            for running in (
                envs.ret_rms,
                *(moments.values() if isinstance(moments, dict) else [moments]),
            ):
                yield running, ("mean", "var", "count")
        elif isinstance(envs, VecFrameStack):
            stacks = getattr(envs.stacked_obs, "sub_stacked_observations", {"": envs.stacked_obs})
            yield from ((stack, ("stacked_obs",)) for stack in stacks.values())
        envs = envs.venv
    for noise in getattr(model.action_noise, "noises", [model.action_noise]):
        if hasattr(noise, "noise_prev"):
            yield noise, ("noise_prev",)


def _like(current: Any, saved: Any) -> Any:
    """`saved`, laid out in memory as `current` is: a convolution's last bits depend on that."""
    if isinstance(saved, dict) and isinstance(current, dict):
        return {key: _like(part, saved[key]) for key, part in current.items()}
    if isinstance(saved, np.ndarray) and isinstance(current, np.ndarray):
        laid_out = np.empty_like(current, dtype=saved.dtype)
        laid_out[...] = saved
        return laid_out
    return saved
