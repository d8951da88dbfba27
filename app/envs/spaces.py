"""Find the part of a space that SB3, or a trained model, cannot use, and name the remedy."""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from ..trees import Tree

Space = spaces.Space[Tree]
Path = tuple[str | int, ...]

_UNBOUNDED = 1e30  # Gymnasium's envs have written the largest float32 for infinity
ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
SMALLEST_IMAGE = 36  # the side that the three convolutions of SB3's NatureCNN need
ADAPT = "Set env.adapt_spaces=true, and Berth converts between the env's spaces and SB3's."
OWN_WRAPPER = (
    "Give it a Box or a Discrete space with a gymnasium.{}Wrapper of yours, in env.wrappers."
)


@dataclass(frozen=True)
class Refusal:
    """Why SB3 cannot use a space as it is, and what the user can do about it."""

    problem: str
    remedy: str | None = None  # None where `env.adapt_spaces` solves the problem

    def __str__(self) -> str:
        return f"{self.problem}. {self.remedy or ADAPT}"


def parts(space: Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf of nested `Dict` and `Tuple` spaces, after the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from parts(part, (*path, key))
    else:
        yield path, space


def parts_of(space: Space, value: Tree) -> dict[Path, Tree]:
    """Return each leaf of one of a space's values, by the keys that lead to it."""
    return {path: functools.reduce(operator.getitem, path, value) for path, _ in parts(space)}


def describe(whole: str, path: Path, space: Space) -> str:
    """Describe a part of a space for a message, as in "observation['x'] is Discrete(2)"."""
    return f"{whole}{''.join(f'[{key!r}]' for key in path)} is {space}"


def is_empty(space: Space) -> bool:
    """Return whether the space's values have no elements."""
    return space.shape is not None and not math.prod(space.shape)


def is_image(space: Space) -> bool:
    """Return whether SB3 takes the space for an image, without importing SB3 and torch."""
    return (
        isinstance(space, spaces.Box)
        and len(space.shape) == 3
        and space.dtype == np.uint8
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


def has_channels_last(space: Space) -> bool:
    """Return whether the space is an image that SB3 takes to have its channels last."""
    return is_image(space) and int(np.argmin(space.shape or ())) != 0


def is_too_small_for_cnn(space: Space) -> bool:
    """Return whether an image has a side too short for SB3's default CNN."""
    shape = space.shape or ()
    return min(shape[:2] if has_channels_last(space) else shape[1:]) < SMALLEST_IMAGE


def mixes_channel_orders(space: Space) -> bool:
    """Return whether some images in the space have channels first and others last."""
    return len({has_channels_last(part) for _, part in parts(space) if is_image(part)}) > 1


def unusable_observations(space: Space) -> str | None:
    """Say why even `env.adapt_spaces` cannot turn these into arrays, or return None."""
    for path, part in parts(space):
        encodable = isinstance(part, spaces.Text | spaces.OneOf) and part.is_np_flattenable
        if not (encodable or isinstance(part, ARRAYS)):
            return f"{describe('observation', path, part)}, which has no fixed size or form"
    if all(is_empty(part) for _, part in parts(space)):
        return f"{describe('observation', (), space)}, which holds nothing"
    return None


def unusable_actions(space: Space) -> str | None:
    """Say why even `env.adapt_spaces` cannot make these from arrays, or return None."""
    for path, part in parts(space):
        if not isinstance(part, ARRAYS):
            return f"{describe('action', path, part)}, which no policy of SB3's can produce"
    if all(is_empty(part) for _, part in parts(space)):
        return f"{describe('action', (), space)}, which holds nothing"
    return None


def observation_refusal(space: Space, *, scalars: bool = False) -> Refusal | None:
    """Say why SB3 cannot read these observations as they are, or return None if it can.

    `scalars` allows a `Box` of shape (), which a feature extractor of the user's may read.
    """
    if fault := unusable_observations(space):
        return Refusal(fault, OWN_WRAPPER.format("Observation"))
    outer = {(k,): v for k, v in space.items()} if isinstance(space, spaces.Dict) else {(): space}
    for path, part in outer.items():
        why = _fault(part)
        if isinstance(part, spaces.Box) and not part.shape and not scalars:
            why = "and SB3's networks need a shape with at least one axis, not ()"
        if why:
            return Refusal(f"{describe('observation', path, part)}, {why}")
    if mixes_channel_orders(space):
        shapes = {path[0]: part.shape for path, part in parts(space) if is_image(part)}
        return Refusal(f"the images {shapes} mix channels first and last, which SB3 cannot")
    return None


def action_refusal(space: Space) -> Refusal | None:
    """Say why SB3 cannot produce these actions as they are, or return None if it can."""
    if fault := unusable_actions(space):
        return Refusal(fault, OWN_WRAPPER.format("Action"))
    for path, part in parts(space):
        if isinstance(part, spaces.Box) and not np.isfinite([part.low, part.high]).all():
            fault = f"{describe('action', path, part)}, and SB3 needs bounded actions"
            return Refusal(fault, "Give the space finite bounds.")
    why = _fault(space)
    if isinstance(space, spaces.MultiBinary) and not isinstance(space.n, int):
        why = "and SB3 needs its n to be one number"
    if isinstance(space, spaces.Box) and space.dtype == bool:
        why = "and SB3 takes a Box to hold real numbers"
    return Refusal(f"{describe('action', (), space)}, {why}") if why else None


def _fault(space: Space) -> str | None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return "and SB3 takes no parts but those of one flat Dict of observations"
    if not isinstance(space, ARRAYS):
        return "which has no fixed size"
    if is_empty(space):
        return "which holds nothing"
    if np.any(getattr(space, "start", 0)):
        return "and SB3 counts from 0, not from its start"
    if np.dtype(space.dtype).itemsize > 8:
        return "and torch has no such type"
    if isinstance(space, spaces.MultiDiscrete):
        if space.nvec.ndim != 1:
            return "and SB3 needs its nvec to be one-dimensional"
        if sum(space.nvec.tolist()) > np.iinfo(space.nvec.dtype).max:
            return f"and the sum of its nvec overflows {space.dtype}"
    return None


def differs_in_form(model: Space, env: Space) -> bool:
    """Say whether a network that reads or gives one space's values cannot do so for the other."""
    return _form(model) != _form(env)


def _form(space: Space) -> object:
    if isinstance(space, spaces.Dict):
        return {key: _form(part) for key, part in space.items()}
    if isinstance(space, spaces.Discrete):
        return "Discrete", int(space.n), int(space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return "MultiDiscrete", space.nvec.tolist(), space.start.tolist()
    return isinstance(space, spaces.Box), space.shape, is_image(space)


def differs_in_bounds(model: Space, env: Space) -> bool:
    """Say whether two spaces of the same form have other bounds."""
    of_env = dict(parts(env))
    for path, part in parts(model):
        if isinstance(part, spaces.Box) and not np.allclose(_bounds(part), _bounds(of_env[path])):
            return True
    return False


def _bounds(box: spaces.Box) -> np.ndarray:
    return np.array([box.low, box.high], float).clip(-_UNBOUNDED, _UNBOUNDED)


def stacking_hint(model: Space, env: Space, frames: int) -> str:
    """Suggest `env.frame_stack`, if the model's observations are a multiple of the env's."""
    _, of_model = next(parts(model))
    _, of_env = next(parts(env))
    if not (isinstance(of_model, spaces.Box) and isinstance(of_env, spaces.Box)):
        return ""
    count, rest = divmod(math.prod(of_model.shape) * frames, math.prod(of_env.shape) or 1)
    if rest or count in (0, frames):
        return ""
    return f" If it was trained on {count} stacked frame(s), set env.frame_stack={count}."


def key_order(space: Space) -> list[str]:
    """List the parts of a nested space in the order in which they are flattened."""
    return ["/".join(map(str, path)) for path, _ in parts(space) if path]
