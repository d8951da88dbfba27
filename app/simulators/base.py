"""The interface that every simulator is adapted to."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from ..errors import RequestError
from ..learn.collect import Step
from ..learn.steps import Observations
from ..trees import tree_map
from .curriculum import Curriculum, write_in_place
from .logs import Logs

AGES = "episode_length_buf"
_OF_ACTIONS = ("action_size", "action_space", "num_actions", "single_action_space")


class Simulator(ABC):
    """`Envs` whose tensors are on a device. Stepping it never waits for that."""

    num_envs: int
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    device: torch.device
    evaluates = False  # whether it is evaluation's own

    def __init__(self, env: Any) -> None:
        self.env = env
        self.unwrapped = getattr(env, "unwrapped", env)
        self.layers = simulator_layers(env)
        self.curriculum = Curriculum(self.layers)
        self._logs = Logs()
        self._is_as_made = True
        self.observations: Observations

    @abstractmethod
    def _reset(self, seed: int | None) -> Any:
        """Start a new episode in every env, and return the observations."""

    @abstractmethod
    def _step(self, actions: Tensor) -> tuple[Any, Any, Any, Any, Any, Mapping[str, Any]]:
        """Return the observations, rewards, both flags, any last observations, and the info."""

    def reset(self, seed: int | None = None) -> Observations:
        """Start a new episode in every env, and return the observations."""
        with self.curriculum.resetting():
            self.observations = _copied(self._reset(seed))
        return self.observations

    def step(self, actions: Tensor) -> Step:
        """Step every env. The results are copies, since simulators write into theirs again."""
        self._is_as_made = False
        with torch.no_grad(), self.curriculum.stepping():
            observations, rewards, terminated, truncated, last, info = self._step(actions)
        before = self.observations
        self.observations = _copied(observations)
        self._keep_logs(info)
        if last is not None:
            last = _copied(last)
            if _shapes(last) != _shapes(before):
                raise RequestError(
                    f"The simulator's last observations have the shapes {_shapes(last)}, and its "
                    f"others {_shapes(before)}. A wrapper must change both alike."
                )
        rewards = self._column(rewards, torch.float32, "rewards")
        terminated = self._column(terminated, torch.bool, "flags")
        truncated = self._column(truncated, torch.bool, "flags")
        dones = terminated | truncated
        return Step(self.observations, rewards, dones, truncated & ~terminated, last, info)

    def randomise_ages(self) -> None:
        """Age each episode by a random share of its limit, so that they do not all end together."""
        ages = self.attribute(AGES)
        limit = self.attribute("max_episode_length")
        if ages is None or limit is None:
            raise RequestError(
                "algo.random_episode_ages needs a simulator with episode_length_buf and "
                "max_episode_length. Set it to false."
            )
        self._set_ages(torch.rand(ages.shape, device=ages.device) * limit)
        self.curriculum.spare_shortened_episodes(int(limit))

    def zero_ages(self) -> None:
        """Give each episode its whole time limit. Some simulators spread the ages as they reset."""
        ages = self.attribute(AGES)
        if isinstance(ages, Tensor):
            self._set_ages(torch.zeros_like(ages))

    def attribute(self, name: str) -> Any:
        """Return an attribute of the outermost layer that has it, or None."""
        return next((getattr(each, name) for each in self.layers if hasattr(each, name)), None)

    def _set_ages(self, ages: Tensor) -> None:
        owner = next(each for each in reversed(self.layers) if hasattr(each, AGES))
        write_in_place(owner, AGES, ages)

    def take_logs(self) -> dict[str, float]:
        """Return the mean of each value that the simulator has logged since the last call."""
        return self._logs.take_means()

    def state_dict(self) -> dict[str, Any]:
        """Return its curriculum. A checkpoint also holds each of its `layers`' own state."""
        return self.curriculum.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the curriculum. The envs then need a reset."""
        self.curriculum.load_state_dict(state)
        self._is_as_made = False

    def render(self) -> Any:
        """Return an image of the first env."""
        if not hasattr(self.env, "render"):
            raise RequestError(
                f"To be filmed, {type(self.env).__name__} needs a render() that returns an image."
            )
        image = self.env.render()
        image = image.cpu().numpy() if isinstance(image, Tensor) else image
        return image[0] if np.ndim(image) == 4 else image

    def close(self) -> None:
        """Close the simulator."""
        getattr(self.env, "close", lambda: None)()

    def _describe(self, observations: Any) -> None:
        """Take the count, the device and the observation space from a first batch."""
        self.observations = first = _copied(observations)
        parts = first if isinstance(first, dict) else {"": first}
        if not parts or any(not part.ndim or len(part) != self.num_envs for part in parts.values()):
            raise RequestError(
                f"The simulator's observations need a row for each of its {self.num_envs} envs, "
                f"and have the shapes {[tuple(part.shape) for part in parts.values()]}."
            )
        self.device = next(iter(parts.values())).device
        boxes: dict[str, Any] = {name: _box_for(part) for name, part in parts.items()}
        self.observation_space = gym.spaces.Dict(boxes) if isinstance(first, dict) else boxes[""]

    def _keep_logs(self, info: Mapping[str, Any]) -> None:
        self._logs.add(info.get("log", info.get("episode")))

    def _column(self, values: Any, dtype: torch.dtype, name: str) -> Tensor:
        column = torch.as_tensor(values).detach().to(self.device, dtype, copy=True).reshape(-1)
        if len(column) != self.num_envs and values is not False:
            raise RequestError(
                f"The simulator returned {len(column)} {name}. Give one to each of its "
                f"{self.num_envs} envs."
            )
        return column.expand(self.num_envs)


def simulator_layers(env: Any) -> list[Any]:
    """List a simulator's wrappers from the outside in, and then itself.

    Their wrappers have no common class, so any object that holds another env counts as one.
    """
    layers = [env]
    while True:
        attributes = getattr(layers[-1], "__dict__", {})
        held = (value for name, value in attributes.items() if _is_env(name, value))
        inner = next((each for each in held if not any(each is seen for seen in layers)), None)
        if inner is None:
            break
        layers.append(inner)
    bare = getattr(env, "unwrapped", env)
    return layers if any(bare is layer for layer in layers) else [*layers, bare]


def _is_env(name: str, value: object) -> bool:
    """A simulator's scene and its physics have a `step` too, but take no actions."""
    if not hasattr(type(value), "step"):
        return False
    return name in ("env", "_env") or any(hasattr(value, each) for each in _OF_ACTIONS)


def flat_parts(observations: Any, prefix: str = "") -> Any:
    """Turn nested mappings, a TensorDict included, into one dict with keys such as `arm_joints`."""
    if not hasattr(observations, "items"):
        return observations
    found: dict[str, Any] = {}
    for key, value in observations.items():
        name = f"{prefix}{key}".replace(".", "_")
        found |= flat_parts(value, f"{name}_") if hasattr(value, "items") else {name: value}
    return found


def _copied(observations: Any) -> Observations:
    def copy(part: Any) -> Tensor:
        if not isinstance(part, Tensor):
            raise RequestError(
                f"The simulator observes a {type(part).__name__}, not a torch tensor. If it is a "
                "Gymnasium vector env, set its metadata['autoreset_mode']."
            )
        dtype = torch.uint8 if part.dtype == torch.uint8 else torch.float32
        own = part.detach().to(dtype=dtype, copy=True, memory_format=torch.contiguous_format)
        return own[:, None] if own.ndim == 1 else own

    parts = flat_parts(observations)
    # In the order of a Dict space's keys.
    return {k: copy(parts[k]) for k in sorted(parts)} if isinstance(parts, dict) else copy(parts)


def _shapes(observations: Observations) -> object:
    return tree_map(lambda part: tuple(part.shape), observations)


def _box_for(batch: Tensor) -> gym.spaces.Box:
    if batch.dtype == torch.uint8:
        return gym.spaces.Box(0, 255, tuple(batch.shape[1:]), np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, tuple(batch.shape[1:]), np.float32)
