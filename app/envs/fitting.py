"""Compare the spaces that a model was trained on with those that an env would give it."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from .spaces import Space, is_image, parts

_UNBOUNDED = 1e30  # Gymnasium's envs have written the largest float32 for infinity


def differs_in_form(model: Space, env: Space) -> bool:
    """Say whether a network that reads or gives one space's values cannot do so for the other."""
    return _form(model) != _form(env)


def _form(space: Any) -> object:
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
