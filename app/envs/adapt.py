"""`env.adapt_spaces`: convert between an env's spaces and those that SB3 trains on.

Each conversion takes one env's value, or a batch's with the envs on the first axis.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorWrapper
from gymnasium.vector.utils import batch_space

from ..trees import Array, Tree
from .api import Env, ResetResult, Vector, Wrapper
from .infos import Info
from .spaces import (
    Path,
    Space,
    action_refusal,
    has_channels_last,
    is_empty,
    is_image,
    is_too_small_for_cnn,
    mixes_channel_orders,
    parts,
    unusable_actions,
    unusable_observations,
)

# Takes a value and its batch shape: () for one env, or (n_envs,) for a batch.
Convert = Callable[[Tree, tuple[int, ...]], Tree]

# SB3 keeps a network for each key in a torch ModuleDict, so a key must not be an attribute of one.
RESERVED_KEYS = frozenset(
    """T_destination add_module apply bfloat16 buffers call_super_init children clear compile cpu
    cuda double dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter
    get_submodule half ipu items keys load_state_dict modules mtia named_buffers named_children
    named_modules named_parameters parameters pop requires_grad_ set_extra_state set_submodule
    share_memory state_dict to to_empty train training type update values xpu
    zero_grad""".split()  # noqa: SIM905 (one name a line would fill the screen)
)


class AdaptSpaces(Wrapper):
    """Gives an env the spaces that a model trained with `env.adapt_spaces=true` expects."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.observation_space, self._observed = adapt_observations(env.observation_space)
        self.action_space, self._acted = adapt_actions(env.action_space)

    def reset(self, **arguments: Any) -> ResetResult:
        observation, info = self.env.reset(**arguments)
        return self._observed(observation, ()), info

    def step(self, action: Tree) -> Tree:
        observation, *rest = self.env.step(self._acted(action, ()))
        return self._observed(observation, ()), *rest

    def observation(self, observation: Tree) -> Tree:
        """Convert one of the env's observations."""
        return self._observed(observation, ())

    def action(self, action: Tree) -> Tree:
        """Convert an action into the env's."""
        return self._acted(action, ())


class AdaptBatch(VectorWrapper):
    """Does for a vector env what `AdaptSpaces` does for a single one."""

    def __init__(self, env: Vector) -> None:
        super().__init__(env)
        self._batch = (env.num_envs,)
        observations, self._observed = adapt_observations(env.single_observation_space)
        actions, self._acted = adapt_actions(env.single_action_space)
        self.single_observation_space = observations
        self.single_action_space = actions
        self.observation_space = batch_space(observations, env.num_envs)
        self.action_space = batch_space(actions, env.num_envs)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        observations, info = self.env.reset(seed=seed, options=options)
        return self._observed(observations, self._batch), info

    def step(self, actions: Tree) -> Tree:
        observations, *rest, info = self.env.step(self._acted(actions, self._batch))
        if (last := info.get("final_obs")) is not None:
            if isinstance(last, list) or getattr(last, "dtype", None) == np.dtype(object):
                last = [None if each is None else self._observed(each, ()) for each in last]
            else:
                last = self._observed(last, self._batch)
            info = {**info, "final_obs": last}
        return self._observed(observations, self._batch), *rest, info


def adapt_observations(space: Space) -> tuple[Space, Convert]:
    """Return an observation space that SB3 can read, and the conversion into it.

    Nested parts become one flat `Dict`. A space that cannot be converted stays, and refused later.
    """
    if unusable_observations(space):
        return space, _unchanged
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return _observed_part(space)
    mixed = mixes_channel_orders(space)
    adapted: dict[str, Space] = {}
    sources: dict[str, tuple[Path, Convert]] = {}
    for path, part in parts(space):
        if not is_empty(part):
            key = _key(path, adapted)
            image = is_image(part)
            adapted[key], convert = _image_in_dict(part, mixed) if image else _observed_part(part)
            sources[key] = path, convert

    def gather(value: Tree, batch: tuple[int, ...]) -> dict[str, Tree]:
        return {
            key: convert(functools.reduce(operator.getitem, path, value), batch)
            for key, (path, convert) in sources.items()
        }

    return spaces.Dict(adapted), gather


def adapt_actions(space: Space) -> tuple[Space, Convert]:
    """Return an action space that SB3 can produce, and the conversion back to the env's.

    Discrete parts become one `Discrete` or `MultiDiscrete`. With any `Box`, all become one `Box`.
    """
    whole_numbers = isinstance(space, spaces.Box) and space.low.dtype.kind != "f"
    if unusable_actions(space) or not (whole_numbers or action_refusal(space)):
        return space, _unchanged
    leaves = [part for _, part in parts(space)]
    adapted: Space
    if scored := any(isinstance(leaf, spaces.Box) and not is_empty(leaf) for leaf in leaves):
        lows, highs = zip(*map(_bounds, leaves), strict=True)
        low, high = (np.concatenate(end).astype(np.float32) for end in (lows, highs))
        adapted = spaces.Box(low, high)
        widths = list(map(len, lows))
    else:
        counts = [count for leaf in leaves for count in _choices(leaf)]
        adapted = spaces.Discrete(counts[0]) if len(counts) == 1 else spaces.MultiDiscrete(counts)
        widths = [len(_choices(leaf)) for leaf in leaves]
    cuts = np.cumsum(widths)[:-1]

    def scatter(action: Tree, batch: tuple[int, ...]) -> Tree:
        pieces = np.split(np.reshape(action, (*batch, -1)), cuts, axis=-1)
        values = (_acted_part(*pair, batch, scored) for pair in zip(leaves, pieces, strict=True))
        return nested(space, values)

    return adapted, scatter


def _unchanged(value: Tree, batch: tuple[int, ...]) -> Tree:
    return value


def _key(path: Path, taken: dict[str, Space]) -> str:
    key = "_".join(map(str, path)).replace(".", "_")
    if not key or key in RESERVED_KEYS or key.startswith(("_", "register_")):
        key = f"obs_{key}"
    while key in taken:
        key += "_"
    return key


def _observed_part(space: Space) -> tuple[Space, Convert]:
    adapted: Space
    if isinstance(space, spaces.Text | spaces.OneOf):
        adapted = spaces.flatten_space(space)
        assert isinstance(adapted, spaces.Box)
        if isinstance(space, spaces.Text):  # a character is a choice, not an amount
            adapted = spaces.MultiDiscrete(adapted.high + 1)
        encode = functools.partial(spaces.flatten, space)
        return adapted, lambda value, batch: np.array(
            list(map(encode, value)) if batch else encode(value), adapted.dtype
        )
    if isinstance(space, spaces.Discrete):
        adapted = spaces.Discrete(int(space.n))
    elif isinstance(space, spaces.MultiDiscrete):
        adapted = spaces.MultiDiscrete(_choices(space))
    elif isinstance(space, spaces.Box) and (not space.shape or space.low.itemsize > 8):
        dtype = np.float64 if space.low.itemsize > 8 else space.low.dtype.type
        low, high = (np.atleast_1d(end).astype(dtype) for end in (space.low, space.high))
        adapted = spaces.Box(low, high, dtype=dtype)
    else:
        return space, _unchanged
    shape = adapted.shape or ()
    start = np.reshape(space.start, shape) if hasattr(space, "start") else None

    def convert(value: Tree, batch: tuple[int, ...]) -> Tree:
        array = np.array(value, adapted.dtype).reshape((*batch, *shape))
        return array if start is None else array - start.astype(np.int64)

    return adapted, convert


def _image_in_dict(space: spaces.Box, mixed: bool) -> tuple[Space, Convert]:
    if is_too_small_for_cnn(space):
        flat = spaces.Box(0, 1, (space.low.size,))
        return flat, lambda value, batch: np.asarray(value, np.float32).reshape((*batch, -1)) / 255
    if mixed and has_channels_last(space):
        *size, channels = space.shape
        turned = spaces.Box(0, 255, (channels, *size), np.uint8)
        return turned, lambda value, batch: np.moveaxis(value, -1, -3)
    return space, _unchanged


def _choices(space: Space) -> list[int]:
    """Return how many values each element of a discrete space can take."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return list(space.nvec.ravel().tolist())
    return [2] * int(np.prod(space.shape or ()))


def _bounds(space: Space) -> tuple[Array, Array]:
    """Return a part's bounds in the joint `Box`. A discrete part has a score for each value."""
    if isinstance(space, spaces.Box):
        return space.low.ravel(), space.high.ravel()
    ones = np.ones(sum(_choices(space)))
    return -ones, ones


def _acted_part(space: Space, piece: Array, batch: tuple[int, ...], scored: bool) -> Tree:
    shape = (*batch, *(space.shape or ()))
    if is_empty(space):
        return np.zeros(shape, space.dtype)
    if isinstance(space, spaces.Box):
        piece = (piece if space.low.dtype.kind == "f" else np.rint(piece)).reshape(shape)
        return np.asarray(np.clip(piece, space.low, space.high), space.dtype)
    if scored:
        scores = np.split(piece, np.cumsum(_choices(space))[:-1], axis=-1)
        piece = np.stack([each.argmax(-1) for each in scores], -1)
    choices = np.asarray(piece.reshape(shape) + getattr(space, "start", 0), space.dtype)
    return choices[()] if isinstance(space, spaces.Discrete) else choices


def nested(space: Space, values: Iterator[Tree]) -> Tree:
    """Put the values of a space's parts, in the order of `parts`, into its dicts and tuples."""
    if isinstance(space, spaces.Dict):
        return {key: nested(part, values) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple([nested(part, values) for part in space])
    return next(values)
