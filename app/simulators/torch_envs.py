"""The two shapes of torch simulator: Gymnasium's five values, and rsl_rl's `VecEnv`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from ..errors import RequestError
from ..learn.steps import Observations
from ..state.wrappers import effect_of
from .base import AGES, Simulator, flat_parts, simulator_layers

_LAST = ("final_obs", "final_observation")


def is_maniskill(env: Any) -> bool:
    """Say whether an env is ManiSkill's. Its vector env declares itself a plain Gymnasium one."""
    has_its_wrapper = any(hasattr(layer, "ignore_terminations") for layer in simulator_layers(env))
    return has_its_wrapper or _is_maniskills_task(getattr(env, "unwrapped", env))


def _is_maniskills_task(env: object) -> bool:
    return any(base.__module__.startswith("mani_skill.") for base in type(env).__mro__)


def _passes_last_observations(layers: Sequence[Any]) -> bool:
    """Say whether no wrapper changes the observations and leaves the last ones as they were."""
    for wrapper in layers[:-1]:
        if any("final_obs" in _source(base) for base in type(wrapper).__mro__):
            return True
        if effect_of(type(wrapper)).observations:
            return False
    return True


def _source(kind: type) -> str:
    try:
        return inspect.getsource(kind)
    except (OSError, TypeError):
        return ""


class GymnasiumSimulator(Simulator):
    """A simulator that steps as Gymnasium's envs do, and resets each env in the step that ends it.

    mjlab, Isaac Lab and ManiSkill's vector wrapper have this shape.
    """

    stored_name = "FiveValues"  # its key in a checkpoint

    def __init__(self, env: Any, first: Any = None) -> None:
        """`first` are its observations, if it has been reset already."""
        super().__init__(env)
        settings = getattr(self.layers[-1], "cfg", None)
        self._is_maniskill = is_maniskill(env)
        holder = next(
            (each for each in (*self.layers, settings) if hasattr(each, "auto_reset")), None
        )
        if not getattr(holder, "auto_reset", not _is_maniskills_task(self.layers[-1])):
            raise RequestError(
                "The simulator does not reset the envs whose episodes end. Turn its auto_reset on; "
                "for ManiSkill, wrap it in ManiSkillVectorEnv."
            )
        # In such a task the time limit is part of the problem, and nothing lies beyond it.
        self._finite = bool(getattr(settings, "is_finite_horizon", False))
        self._has_last = _passes_last_observations(self.layers)
        self.num_envs = int(self.attribute("num_envs"))
        self.action_space = self._single_action_space()
        self._describe(self.reset() if first is None else first)

    def _reset(self, seed: int | None) -> Any:
        return self.env.reset(**({} if seed is None else {"seed": seed}))[0]

    def _step(self, actions: Tensor) -> tuple[Any, Any, Any, Any, Any, Mapping[str, Any]]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        keys = _LAST if self._has_last else ()
        last = next((info[key] for key in keys if info.get(key) is not None), None)
        if isinstance(last, list | np.ndarray):  # Gymnasium's form: None for those that go on
            last = _filled_in(flat_parts(observations), last)
        if self._finite:
            terminated = terminated | truncated
        return observations, rewards, terminated, truncated, last, info

    def _keep_logs(self, info: Mapping[str, Any]) -> None:
        if not self._is_maniskill:
            super()._keep_logs(info)
            return
        # Its `episode` has each env's totals so far, which count only as its episode ends.
        self._logs.add(info.get("log"))
        if "episode" in info.get("final_info", ()):
            self._logs.add_episodes(info["final_info"]["episode"], info["_final_observation"])

    def _single_action_space(self) -> gym.Space[Any]:
        space = self.attribute("single_action_space")
        batched = False
        if space is None:
            space = self.attribute("action_space")
            batched = True
        if not hasattr(space, "low"):
            if batched or not isinstance(space, gym.Space):
                raise RequestError("The simulator needs a single_action_space: a Box, or a choice.")
            return space
        ends = (np.broadcast_to(np.float32(end), space.shape) for end in (space.low, space.high))
        low, high = (np.array(end[0] if batched and end.ndim > 1 else end) for end in ends)
        return gym.spaces.Box(low, high)


class RslRlEnv(Simulator):
    """A simulator that follows rsl_rl's `VecEnv`, as Genesis's examples and legged_gym do."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.num_envs = int(env.num_envs)
        limit = getattr(env, "clip_actions", None)
        limit = limit if isinstance(limit, int | float) else np.inf
        self.action_space = gym.spaces.Box(-limit, limit, (int(env.num_actions),))
        self._describe(self.reset())

    def _reset(self, seed: int | None) -> Any:
        env = self.env
        if seed is not None and hasattr(env, "seed"):
            env.seed(seed)
        if hasattr(env, "reset"):
            env.reset()
        elif not self._is_as_made:  # the protocol has no reset, so every episode meets its limit
            limit = self.attribute("max_episode_length")
            self._set_ages(torch.zeros_like(self.attribute(AGES)) + limit)
            env.step(torch.zeros(self.num_envs, env.num_actions, device=self.device))
        found = env.get_observations()
        if isinstance(found, tuple):
            return _with_critics(found[0], found[1].get("observations", {}).get("critic"))
        return _with_critics(found, getattr(env, "get_privileged_observations", lambda: None)())

    def _step(self, actions: Tensor) -> tuple[Any, Any, Any, Any, Any, Mapping[str, Any]]:
        # Before rsl_rl 2, the critic's observations came second.
        observations, *privileged, rewards, dones, extras = self.env.step(actions)
        critics = privileged[0] if privileged else extras.get("observations", {}).get("critic")
        dones = dones.reshape(-1) != 0
        # legged_gym renews this only in a step that ends an episode.
        truncated = (
            dones & (extras["time_outs"].reshape(-1) != 0) if "time_outs" in extras else False
        )
        truncated = torch.zeros_like(dones) | truncated
        return (
            _with_critics(observations, critics),
            rewards,
            dones & ~truncated,
            truncated,
            None,
            extras,
        )


def _with_critics(observations: Any, critics: Tensor | None) -> Any:
    if critics is None or hasattr(observations, "items"):
        return observations
    return {"policy": observations, "critic": critics}


def _filled_in(observations: Observations, rows: Any) -> Observations:
    if isinstance(observations, dict):
        flat = [row if row is None else flat_parts(row) for row in rows]
        parts = {key: [row if row is None else row[key] for row in flat] for key in observations}
        return {key: _filled_in(part, parts[key]) for key, part in observations.items()}  # type: ignore[misc]
    filled = observations.clone()
    for index, row in enumerate(rows):
        if row is not None:
            filled[index] = torch.as_tensor(row)
    return filled
