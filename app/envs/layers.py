"""Name the wrappers around an env, and say what each may change or learn."""

import inspect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import RequestError
from ..state.users_code import is_transparent
from ..state.wrappers import Effect, effect_of
from .adapt import AdaptBatch, AdaptSpaces
from .state import wrappers_in

UPDATES = "update_running_mean"  # Gymnasium's switch
STEPPING = ("reset", "step", "step_wait", "get_observations")  # in which a wrapper may learn


@dataclass(frozen=True)
class Layer:
    """One of the wrappers around an env."""

    name: str  # its class's, with a number if it is not the innermost of that class
    observations: bool  # whether it may change them
    actions: bool
    own: bool  # whether it is a part of what `env=` names, and not added by the config
    watched: bool = False  # whether it may learn
    normalises: bool = False  # whether it is Gymnasium's NormalizeObservation, and learning

    @property
    def changes(self) -> bool:
        """Whether it may change observations or actions."""
        return self.observations or self.actions


def named_wrappers(env: object) -> dict[str, object]:
    """Return an env's wrappers from the inside out, by the names of their `Layer`s."""
    own, added = wrappers_in(env)
    counts: Counter[str] = Counter()
    named = {}
    for wrapper in (*own, *added):
        name = type(wrapper).__name__
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name} {counts[name]}"] = wrapper
    return named


def survey(env: object) -> list[Layer]:
    """Describe an env's wrappers from the inside out."""
    own, _ = wrappers_in(env)
    layers = []
    for name, wrapper in named_wrappers(env).items():
        effect = _effect(wrapper)
        watched = (effect.observations or effect.actions) and _may_learn(wrapper)
        is_gymnasiums = any(b.__name__ == "NormalizeObservation" for b in type(wrapper).__mro__)
        normalises = is_gymnasiums and bool(getattr(wrapper, UPDATES, False))
        layer = Layer(
            name, effect.observations, effect.actions, wrapper in own, watched, normalises
        )
        layers.append(layer)
    return layers


def _effect(wrapper: object) -> Effect:
    if isinstance(wrapper, AdaptSpaces | AdaptBatch):
        inner = wrapper.env
        observations = wrapper.observation_space != inner.observation_space
        return Effect(observations, wrapper.action_space != inner.action_space)
    return effect_of(type(wrapper))


def _may_learn(wrapper: object) -> bool:
    is_stock = is_transparent(wrapper)
    function = vars(wrapper).get("func")  # of Gymnasium's TransformObservation
    has_object = function is not None and not inspect.isroutine(function)
    return not is_stock or has_object or hasattr(type(wrapper), UPDATES)


def check_reachable(env_id: str, learning: Sequence[bool]) -> None:
    """Refuse `NormalizeObservation`s that are `learning` in processes of a batch's own."""
    if any(learning):
        raise RequestError(
            f"env={env_id} has a NormalizeObservation in processes of its own, whose statistics "
            "could not be saved with the model. Take it out and set env.normalize, or have the "
            "function make one env, and leave vecenv=native out."
        )
