"""Everything that training carries from one update to the next, as plain values and arrays."""

import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize
from torch.utils._pytree import tree_leaves, tree_map_only

from ..algorithms.saving import plain_episodes, plain_metrics
from ..engine.base import FastAlgorithm
from ..engine.rng import get_rng_state, set_rng_state
from ..runs.checkpoints import Bulk, State
from .logger import exclusions

_COUNTERS = (
    "num_timesteps",
    "_n_updates",
    "_episode_num",
    "_n_calls",
    "_current_progress_remaining",
    "exploration_rate",
)
_SDE = ("exploration_mat", "exploration_matrices")
_OBSERVATIONS = ("_last_obs", "_last_original_obs", "_last_episode_starts")


def capture_state(model: Any, rollout_begun: bool) -> State:
    """Between updates only, when the rollout buffer holds nothing that is still needed."""
    tensors = {"parameters": model.get_parameters(), "variables": _variables(model), "sde": None}
    if model.use_sde and rollout_begun:
        tensors["sde"] = {name: getattr(_sde(model), name) for name in _SDE}
    state = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu().numpy(), tensors)
    buffer = getattr(model, "replay_buffer", None)
    return {
        **state,
        "counters": {name: getattr(model, name) for name in _COUNTERS if hasattr(model, name)},
        "observations": {name: getattr(model, name) for name in _OBSERVATIONS},
        "wrappers": [
            {name: getattr(owner, name) for name in names} for owner, names in _holders(model)
        ],
        "episodes": list(plain_episodes(model)),
        "unlogged": plain_metrics(model.logger.name_to_value),
        "excluded": exclusions(model.logger),
        "nanoseconds": time.time_ns() - model.start_time,
        "streams": get_rng_state(model.device),
        "action_space": model.action_space.np_random.bit_generator.state,
        "replay": buffer and {"pos": buffer.pos, "full": buffer.full, "arrays": _filled(buffer)},
    }


def restore_state(model: Any, state: State) -> None:
    """Into a model whose `learn` has just set itself up."""
    tensors = tree_map_only(np.ndarray, torch.from_numpy, [state["parameters"], state["variables"]])
    model.set_parameters(tensors[0])
    for name, variable in _variables(model).items():
        variable.data.copy_(tensors[1][name])
    if isinstance(model, FastAlgorithm):
        model.repack()
    vars(model).update(state["counters"])
    for name, saved in state["observations"].items():
        setattr(model, name, _like(getattr(model, name), saved))
    for (owner, _), saved in zip(_holders(model), state["wrappers"], strict=True):
        vars(owner).update(saved)
    model.ep_info_buffer.extend(state["episodes"][0])
    model.ep_success_buffer.extend(state["episodes"][1])
    for name, value in state["unlogged"].items():
        exclude = tuple(state.get("excluded", {}).get(name, ()))  # older checkpoints lack it
        model.logger.record(name, int(value) if name == "train/n_updates" else value, exclude)
    model.start_time = time.time_ns() - state["nanoseconds"]
    if replay := state["replay"]:
        buffer = model.replay_buffer
        buffer.pos, buffer.full = replay["pos"], replay["full"]
        for name, array in _arrays(buffer).items():
            replay["arrays"][name].read_into(array)
    model.action_space.np_random.bit_generator.state = state["action_space"]
    set_rng_state(state["streams"], model.device)


def restore_noise(model: Any, state: State) -> None:
    """SB3 draws gSDE's noise before it announces a rollout, so that draw has to be undone."""
    if state["sde"] is not None:
        for name, matrix in state["sde"].items():
            setattr(_sde(model), name, torch.as_tensor(matrix, device=model.device))
        set_rng_state(state["streams"], model.device)


def start_fresh_episodes(model: Any, seed: int) -> None:
    model.env.seed(seed)
    model._last_obs = model.env.reset()
    model._last_episode_starts = np.ones(model.n_envs, bool)
    if normalizer := model.get_vec_normalize_env():
        model._last_original_obs = normalizer.get_original_obs()
    if model.action_noise is not None:
        model.action_noise.reset()
    buffer: Any = getattr(model, "replay_buffer", None)
    if isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            buffer.truncate_last_trajectory()
    elif getattr(buffer, "handle_timeout_termination", False):
        # The old episodes were cut short, and an n-step return must not run on into the new ones.
        cut = model.replay_buffer.dones[model.replay_buffer.pos - 1] == 0
        for column in (model.replay_buffer.dones, model.replay_buffer.timeouts):
            column[model.replay_buffer.pos - 1, cut] = 1


def _sde(model: Any) -> Any:
    return getattr(model, "actor", model.policy).action_dist


def _variables(model: Any) -> dict[str, torch.Tensor]:
    found = {name: recursive_getattr(model, name) for name in model._get_torch_save_params()[1]}
    # ARS's weights, and a recurrent policy's memory.
    for name in ("weights", "_last_lstm_states"):
        leaves = filter(torch.is_tensor, tree_leaves(getattr(model, name, None)))
        found |= {f"{name}/{index}": tensor for index, tensor in enumerate(leaves)}
    return found


def _holders(model: Any) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """The objects around the model that have state, each with the attributes that hold it."""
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


def _arrays(buffer: Any) -> dict[str, Any]:
    found = {}
    for name, value in vars(buffer).items():
        for key, array in value.items() if isinstance(value, dict) else [("", value)]:
            if isinstance(array, np.ndarray) and array.ndim and not array.dtype.hasobject:
                found[f"{name}/{key}"] = array
    return found


def _filled(buffer: Any) -> dict[str, Bulk]:
    rows = buffer.size() + 1  # `optimize_memory_usage` keeps the next observation one row ahead
    return {
        name: Bulk(
            array[:rows] if array.shape[:2] == (buffer.buffer_size, buffer.n_envs) else array
        )
        for name, array in _arrays(buffer).items()
    }


def _like(current: Any, saved: Any) -> Any:
    """`saved`, laid out in memory as `current` is: a convolution's last bits depend on that."""
    if isinstance(saved, dict) and isinstance(current, dict):
        return {key: _like(part, saved[key]) for key, part in current.items()}
    if isinstance(saved, np.ndarray) and isinstance(current, np.ndarray):
        laid_out = np.empty_like(current, dtype=saved.dtype)
        laid_out[...] = saved
        return laid_out
    return saved
