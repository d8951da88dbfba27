"""Choose a back end as the planner does but from the model, and say how the user's code runs."""

import logging
import math
import sys
from collections.abc import Sequence
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from ..devices.device_plan import ADOPTED
from ..devices.learner_setup import against_tape
from .guarded import GuardedEngine

log = logging.getLogger(__name__)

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


def say_how_code_runs(engine: GuardedEngine, extra_losses: Sequence[str]) -> None:
    """After a first update, say whether the user's code is recorded, unless a fallback has."""
    records = engine.jit.backend.records
    recorded = (place.partition(" ")[0] for place in engine.jit.examiner.users_functions.values())
    names = ", ".join(dict.fromkeys(recorded))
    if records and names:
        _tell(f"Berth has recorded your code ({names}), and replays it.")
        return
    if not engine.backend or any(change.outcome != ADOPTED for change in engine.changes):
        return
    name = engine.support.users_code or next(iter(extra_losses), None)
    if name and not records:
        reason = why_not_on_tape(engine) or f"the back end is {engine.backend}"
        _tell(f"Your {name} runs as Python, since {reason}.")
    elif name and not engine.records_update:
        _tell(f"Your {name} runs as Python, as this algorithm's update does.")


def _tell(message: str) -> None:
    """Log a message that is no warning. A script that has not set up logging sees it too."""
    if log.hasHandlers():
        log.info("%s", message)
    else:
        print(message, file=sys.stderr)


def _first_layers_size(space: spaces.Space[Any]) -> int:
    """Estimate how many numbers a network first makes of one observation."""
    if isinstance(space, spaces.Dict):
        return sum(map(_first_layers_size, space.values()))
    shape = space.shape or ()
    return math.prod(shape) * (_CONVOLVED if len(shape) == 3 else 1)
