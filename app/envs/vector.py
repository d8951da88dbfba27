"""Make a Gymnasium vector env or an EnvPool, and convert its results to NumPy arrays."""

import contextlib
import inspect
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorWrapper

from ..config.schema import EnvConfig
from ..config.suites import is_atari, is_task
from ..errors import RequestError, suggest
from ..simulators.tasks import make_task
from ..trees import Array, Tree, tree_map
from .api import ResetResult, StepResult, Vector, check_result
from .arrays import NotANumber
from .infos import Info
from .make import GroupSpec, Purpose, explaining_make_errors
from .naming import find_env, is_sb3s
from .seeds import seed_of_env

if TYPE_CHECKING:
    import torch
    from stable_baselines3.common.vec_env import VecEnv


class NumpyVector(VectorWrapper):
    """Converts between NumPy and whatever arrays a vector env uses, such as torch's or JAX's.

    It lies beneath the user's wrappers, and keeps the env's own rewards for episode returns.
    """

    raw_rewards: Array | float = 0.0
    games_over: Array | bool = True  # false where an episode ended only with a lost life

    def __init__(self, env: Vector, env_id: str) -> None:
        super().__init__(env)
        self._env_id = env_id
        self._shape = (env.num_envs,)
        self.device: torch.device | None = None  # the device of its tensors, if it uses torch

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        result = self.env.reset(seed=seed, options=options)
        check_result(self._env_id, "reset", result)
        return _map_leaves(self._to_host, result[0]), on_host(result[1])

    def step(self, actions: Tree) -> StepResult:
        if self.device is not None:
            actions = self._to_device(actions)
        result = self.env.step(actions)
        check_result(self._env_id, "step", result)
        observations, rewards, terminated, truncated = _map_leaves(self._to_host, tuple(result[:4]))
        rewards = self._column(rewards, "rewards")
        self.raw_rewards = rewards.copy()
        flags = self._column(terminated, "flags"), self._column(truncated, "flags")
        return observations, rewards, *flags, on_host(result[4])

    def _column(self, values: Tree, name: str) -> Array:
        """Return one number for each env, from any shape that holds as many, or one for all."""
        array = np.asarray(values)
        if array.dtype.kind not in "biuf" or array.size not in (1, self._shape[0]):
            raise NotANumber(
                f"{name} of {array.dtype} and shape {array.shape}, not one for each of its "
                f"{self._shape[0]} envs"
            )
        return array if array.shape == self._shape else np.resize(array, self._shape)

    def _to_device(self, actions: Tree) -> Tree:
        return tree_map(partial(sys.modules["torch"].as_tensor, device=self.device), actions)

    def _to_host(self, value: Tree) -> Tree:
        if self.device is None and hasattr(value, "detach"):
            self.device = value.device
        return _array(value)


def on_host(value: Tree) -> Tree:
    """Turn the arrays of any library in an info into NumPy's."""
    return _map_leaves(_array_or_itself, value)


def _map_leaves(change: Callable[[Tree], Tree], value: Tree) -> Tree:
    """Gymnasium also keeps values in arrays of objects, with one for each env."""

    def changed(leaf: Tree) -> Tree:
        if not isinstance(leaf, np.ndarray):
            return change(leaf)
        if leaf.dtype.hasobject and leaf.ndim == 1:
            return np.fromiter((tree_map(changed, part) for part in leaf), object, len(leaf))
        return np.asarray(leaf)

    return tree_map(changed, value)


def _array(value: Tree) -> Tree:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return (value.float() if value.dtype is sys.modules["torch"].bfloat16 else value).numpy()
    if hasattr(value, "__dlpack__"):  # CuPy's arrays have `get`, and JAX's convert themselves
        return value.get() if hasattr(value, "get") else np.asarray(value)
    return value


def _array_or_itself(value: Tree) -> Tree:
    """Convert an info's value if possible. It may be a sparse tensor, or only resemble an array."""
    if hasattr(value, "__dlpack__"):
        with contextlib.suppress(Exception):
            return _array(value)
    return value


def make_batch(spec: GroupSpec, n_envs: int) -> "Vector | VecEnv":
    """Make the env's vector version, or call the factory that returns one or an SB3 `VecEnv`."""
    config = spec.env
    with explaining_make_errors(config):
        if is_task(config.id):
            seed = seed_of_env(spec.seed, spec.rank.first_env, spec.vecenv)
            env = _as_batch(make_task(config.id, n_envs, seed, config.kwargs), config, n_envs)
        elif isinstance(found := find_env(config.id), str):
            env = gym.make_vec(found, n_envs, "vector_entry_point", **config.kwargs)
        else:
            env = _call_factory(found, spec, n_envs)
    if not is_sb3s(env) and "autoreset_mode" not in env.metadata:
        raise RequestError(
            f"{config.id} does not say when it resets an env whose episode has ended. Set its "
            f"metadata['autoreset_mode'] to one of {', '.join(map(str, AutoresetMode))}."
        )
    return env


def _call_factory(
    factory: Callable[..., object], spec: GroupSpec, n_envs: int
) -> "Vector | VecEnv":
    """A factory that takes a count is given one, unless that would replace its default with 1."""
    config = spec.env
    parameters = inspect.signature(factory).parameters
    count = {
        name: n_envs
        for name in parameters.keys() & {"num_envs", "n_envs"} - config.kwargs.keys()
        if n_envs * spec.rank.count > 1 or parameters[name].default is inspect.Parameter.empty
    }
    arguments = count | config.kwargs
    for name in parameters.keys() & {"num_envs", "n_envs"}:
        own = arguments.get(name, parameters[name].default)
        if spec.most_envs and isinstance(own, int) and own > spec.most_envs:
            arguments[name] = spec.most_envs
    env = _as_batch(factory(**arguments), config, n_envs)
    is_all = spec.purpose is Purpose.TRAINING and spec.rank.count == 1  # a share is checked later
    if n_envs not in (1, env.num_envs) and not count and is_all:
        env.close()
        raise RequestError(
            f"env={config.id} makes {env.num_envs} envs, and vecenv.n_envs is {n_envs}. Leave that "
            "out, or give the factory a num_envs argument."
        )
    return env


def _as_batch(env: object, config: EnvConfig, n_envs: int) -> "Vector | VecEnv":
    """Leave SB3's and Gymnasium's batches as they are, and adapt a simulator."""
    if is_sb3s(env) or (isinstance(env, gym.vector.VectorEnv) and "torch" not in sys.modules):
        return env
    from ..simulators.vector import SimulatorVector, adapted, is_plain_gymnasium  # it loads torch

    if isinstance(env, gym.vector.VectorEnv) and is_plain_gymnasium(env):
        return env
    if (simulator := adapted(env, n_envs, config.action_limit)) is None:
        raise RequestError(
            f"env={config.id} returned a {type(env).__name__}, and vecenv=native needs an SB3 "
            "VecEnv, a Gymnasium vector env or a simulator. For a single env, leave "
            "vecenv=native out."
        )
    return SimulatorVector(simulator)


class EnvPool(NumpyVector):
    """An EnvPool as a Gymnasium vector env that resets only when asked to."""

    _latest: Array  # every env's observation
    _actions: Array

    def __init__(self, config: EnvConfig, n_envs: int, threads: int) -> None:
        self._id, arguments = _envpool_task(config)
        self._arguments = {"num_envs": n_envs, "num_threads": threads, **arguments, **config.kwargs}
        self._atari = is_atari(config.id)
        super().__init__(self._make(0), config.id)
        self.metadata = {**self.env.metadata, "autoreset_mode": AutoresetMode.DISABLED}
        if self._atari:  # channels last, as the other vec-envs have them
            channels, *size = self.env.single_observation_space.shape or ()
            self.single_observation_space = gym.spaces.Box(0, 255, (*size, channels), np.uint8)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        if options and "reset_mask" in options:
            # A step of just these envs resets them, and unlike `reset` lets a game go on.
            ended = np.flatnonzero(options["reset_mask"]).astype(np.int32)
            some, *_, info = self.env.step(self._actions[ended], ended)  # type: ignore[call-arg]
            self._latest = self._latest.copy()
            self._latest[info["env_id"]] = self._frames(some)
            return self._latest, {}
        if seed is not None:  # EnvPool takes a seed only when it is made
            self.env.close()
            self.env = self._make(seed)
        observations, info = self.env.reset()
        return self._frames(observations), info

    def step(self, actions: Tree) -> StepResult:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        self.raw_rewards = info["reward"] if self._atari else rewards
        if self._atari:
            self.games_over = info["terminated"].astype(bool) | truncated
        self._latest = self._frames(observations)
        self._actions = actions
        return self._latest, rewards, terminated, truncated, info

    def _frames(self, observations: Array | dict[str, Array]) -> Array:
        if isinstance(observations, dict):
            raise RequestError(f"EnvPool's {self._id} observes a dict. Use vecenv=subproc for it.")
        return np.moveaxis(observations, 1, -1) if self._atari else observations

    def _make(self, seed: int) -> Vector:
        import envpool  # an optional dependency

        if self._id not in (known := envpool.list_all_envs()):
            raise RequestError(
                f"EnvPool has no {self._id}.{suggest(self._id, known)} "
                "For any other env, use vecenv=subproc."
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            try:
                # Env i gets seed + i, which must fit 31 bits.
                pool = envpool.make_gymnasium(self._id, seed=seed >> 1, **self._arguments)
            except TypeError as error:
                raise RequestError(f"EnvPool's {self._id}: {error}. Check env.kwargs.") from None
            pool.single_observation_space, pool.single_action_space  # noqa: B018 (both are lazy)
        return cast(Vector, pool)


def _envpool_task(config: EnvConfig) -> tuple[str, dict[str, object]]:
    """Return EnvPool's name for the env, and the arguments that make it the same env."""
    if not is_atari(config.id):
        return config.id, {}
    if (atari := config.atari) is None:
        raise RequestError("EnvPool always preprocesses Atari games. Leave env.atari on.")
    sticky = atari.action_repeat_probability
    if sticky is None:
        sticky = 0.0 if config.id.endswith("-v4") else 0.25
    game = re.sub(r"^ALE/|NoFrameskip|-v\d+$", "", config.id)
    return f"{game}-v5", {
        "stack_num": 1,
        "noop_max": max(atari.noop_max, 1),
        "frame_skip": atari.frame_skip,
        "img_height": atari.screen_size,
        "img_width": atari.screen_size,
        "episodic_life": atari.terminal_on_life_loss,
        "reward_clip": atari.clip_reward,
        "repeat_action_probability": sticky,
    }
