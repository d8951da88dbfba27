"""Check that an algorithm and a policy fit an env's spaces."""

from typing import Any, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from ..config.algorithms import ALGOS, Continuous, OffPolicy
from ..config.schema import Config
from ..envs.spaces import (
    ADAPT,
    OWN_WRAPPER,
    SMALLEST_IMAGE,
    Refusal,
    Space,
    action_refusal,
    describe,
    is_image,
    is_too_small_for_cnn,
    observation_refusal,
    parts,
    unusable_observations,
)
from ..errors import RequestError

_STOCK_EXTRACTORS = ("NatureCNN", "CombinedExtractor", "FlattenExtractor")
_TOO_SMALL = f"too small for SB3's CNN, which needs {SMALLEST_IMAGE} pixels a side"


def choose_policy(config: Config, observations: Space) -> str:
    """Return the kind of policy for these observations, or raise if none can read them."""
    has = f"{config.env.id} observes {observations}"
    own_extractor = _has_own_extractor(config)
    _check_observations(config, observations, own_extractor)
    image = is_image_space(observations, normalized_image=config.policy.normalize_images is False)
    too_small = image and not own_extractor and is_too_small_for_cnn(observations)
    fitting = "cnn" if image and not too_small else "mlp"
    fitting = "multi_input" if isinstance(observations, spaces.Dict) else fitting
    asked = config.policy.name
    if asked in ("auto", "lstm"):
        asked = fitting if fitting in config.algo.policies else "mlp"
    if (asked == "multi_input") != (fitting == "multi_input") or (
        asked == "cnn" and fitting != "cnn" and not own_extractor
    ):
        why = f", an image that is {_TOO_SMALL}" if too_small else ""
        raise RequestError(f"policy={asked} does not fit: {has}{why}. Use policy={fitting}.")
    return asked


def _has_own_extractor(config: Config) -> bool:
    extractor: Any = config.policy.features_extractor_class
    name = getattr(extractor, "__name__", extractor)  # a class, if it came from a model file
    stock = not name or name.rpartition(".")[2] in _STOCK_EXTRACTORS
    return bool(config.policy.class_) or not stock


def _check_observations(config: Config, observations: Space, own_extractor: bool) -> None:
    has_parts = isinstance(observations, spaces.Dict | spaces.Tuple)
    flattenable = not unusable_observations(observations)
    if has_parts and flattenable and (limit := _why_no_dict(config)):
        raise RequestError(
            f"{config.env.id} observes {observations}, and {limit}. Flatten it with "
            f"{_flattening(config)}."
        )
    refusal = observation_refusal(observations, scalars=own_extractor)
    if not refusal and isinstance(observations, spaces.Dict) and not own_extractor:
        refusal = _combined_extractor_refusal(config, observations)
    if not refusal and config.algo.recurrent and not own_extractor:
        refusal = _recurrent_refusal(config, observations)
    if not refusal:
        return
    remedy = refusal.remedy
    if remedy is None and config.env.adapt_spaces:  # it is on already, and did not help
        remedy = OWN_WRAPPER.format("Observation")
    elif remedy is None and has_parts:
        remedy = f"{ADAPT} Or make it one vector with {_flattening(config)}."
    raise RequestError(f"In {config.env.id}, {Refusal(refusal.problem, remedy)}")


def _why_no_dict(config: Config) -> str | None:
    algo = config.algo
    if "multi_input" not in algo.policies:
        return f"{algo.name} has no policy for one with parts"
    if isinstance(algo, OffPolicy) and not algo.replay_buffer_class:
        if algo.optimize_memory_usage:
            return "SB3's buffer for one with parts cannot do algo.optimize_memory_usage"
        if algo.n_steps != 1:
            return "SB3's buffer for one with parts needs algo.n_steps=1"
    return None


def _flattening(config: Config) -> str:
    wrapper = f"gymnasium.wrappers.{'vector.' if config.vecenv.batched else ''}FlattenObservation"
    if config.env.wrappers:
        return f"{wrapper} at the end of env.wrappers"
    return f"env.wrappers=[{wrapper}]"


def _combined_extractor_refusal(config: Config, observations: spaces.Dict) -> Refusal | None:
    """Check a `Dict` against SB3's extractor, which has a network a key and a CNN an image."""
    scaled = config.policy.normalize_images is False
    networks = nn.ModuleDict()
    for path, part in parts(observations):
        which = describe("observation", path, part)
        try:
            networks.add_module(cast(str, path[0]), None)
        except (KeyError, TypeError):
            return Refusal(f"{which}, and torch cannot name a network after that key")
        if is_image_space(part, normalized_image=scaled) and is_too_small_for_cnn(part):
            remedy = None if is_image(part) else "Set policy.normalize_images=true."
            return Refusal(f"{which}, an image that is {_TOO_SMALL}", remedy)
    return None


def _recurrent_refusal(config: Config, observations: Space) -> Refusal | None:
    """Refuse a `MultiDiscrete`: sb3-contrib gives torch's LSTM its size as a NumPy integer."""
    for path, part in parts(observations):
        if isinstance(part, spaces.MultiDiscrete):
            problem = f"{describe('observation', path, part)}, which {config.algo.name} cannot read"
            return Refusal(problem, f"Flatten it with {_flattening(config)}.")
    return None


def check_actions(config: Config, actions: Space) -> None:
    """Raise if the algorithm cannot produce these actions."""
    name = config.algo.name
    has = f"{config.env.id} has the actions {actions}"
    if refusal := action_refusal(actions):
        raise RequestError(f"In {config.env.id}, {refusal}")
    kinds = {base.__name__ for base in type(actions).mro()}
    if kinds.isdisjoint(config.algo.actions):
        others = [other for other, schema in ALGOS.items() if not kinds.isdisjoint(schema.actions)]
        raise RequestError(f"algo={name} does not fit: {has}. Use algo={' or '.join(others)}.")
    is_contribs = config.algo.recurrent and not config.algo.uses_masks
    if is_contribs and isinstance(actions, spaces.MultiBinary):
        raise RequestError(
            f"{has}, on which ppo_lstm fails. Use algo=ppo without policy=lstm, or give the env "
            f"MultiDiscrete({[2] * actions.shape[0]})."
        )
    if not isinstance(actions, spaces.Box):
        if getattr(config.algo, "use_sde", False):
            raise RequestError(f"algo.use_sde needs continuous actions, but {has}. Leave it off.")
        return
    if isinstance(config.algo, Continuous) or config.policy.squash_output:
        with np.errstate(over="ignore"):
            widths = actions.high - actions.low
        if not (np.isfinite(widths).all() and widths.all()):
            raise RequestError(
                f"algo={name} divides each action by the width of its bounds, but {has}. Give the "
                "space finite bounds, with each high above its low."
            )


def check_goals(config: Config, envs: VecEnv) -> None:
    """Raise unless the envs are goal envs, as hindsight experience replay (HER) needs."""
    parts = getattr(envs.observation_space, "spaces", ())
    if not ({"achieved_goal", "desired_goal"} <= set(parts) and envs.has_attr("compute_reward")):
        raise RequestError(
            f"HER needs a goal env, which observes a dict with achieved_goal and desired_goal and "
            f"has a compute_reward method. {config.env.id} is not one: leave "
            "algo.replay_buffer_class out."
        )
