"""Choose a back end as the planner does for `engine.backend=auto`, but from the model itself."""

import math
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from ..devices.learner_setup import against_tape
from .guarded import GuardedEngine

_CONVOLVED = 4  # numbers that a convolution makes of each of an image's, roughly


def why_not_on_tape(engine: GuardedEngine) -> str | None:
    """Say why a model is not for the tape, or return None."""
    if engine.why_always_eager:
        return engine.why_always_eager
    model = engine.model
    try:
        why_not_flat = engine.inspect().why_not_flat
    except AttributeError:  # the engine will say what the policy lacks
        return "the policy is not built as SB3's are"
    modules = list(model.policy.modules())
    batch = getattr(model, "batch_size", None) or model.n_steps * model.n_envs
    widths = [each.out_features for each in modules if isinstance(each, nn.Linear)]
    largest = batch * max([*widths, _first_layers_size(model.observation_space)])
    has_cnn = any(type(each) is NatureCNN for each in modules)
    return against_tape(model.device.type != "cpu", why_not_flat, has_cnn, largest)


def _first_layers_size(space: spaces.Space[Any]) -> int:
    """Estimate how many numbers a network first makes of one observation."""
    if isinstance(space, spaces.Dict):
        return sum(map(_first_layers_size, space.values()))
    shape = space.shape or ()
    return math.prod(shape) * (_CONVOLVED if len(shape) == 3 else 1)
