"""Whether an algorithm and a policy fit an env's spaces."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from app.config.algos import ALGOS
from app.config.schema import Config
from app.envs.arrays import Space
from app.errors import RequestError

_ANY = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_FLATTEN = "Flatten it with env.wrappers=[gymnasium.wrappers.FlattenObservation]."


def choose_policy(config: Config, observations: Space) -> str:
    has = f"{config.env.id} observes {observations}"
    parts = observations.values() if isinstance(observations, spaces.Dict) else [observations]
    if not all(isinstance(part, _ANY) for part in parts):
        raise RequestError(f"{has}, which SB3's policies cannot read. {_FLATTEN}")
    scaled = config.policy.normalize_images is False
    image = is_image_space(observations, normalized_image=scaled)
    fitting = "multi_input" if isinstance(observations, spaces.Dict) else "cnn" if image else "mlp"
    asked = config.policy.name
    if asked in ("auto", "lstm"):
        asked = fitting if fitting in config.algo.policies else "mlp"
    if fitting == "multi_input" and fitting not in config.algo.policies:
        raise RequestError(f"{has}, and {config.algo.name} has no policy for a dict. {_FLATTEN}")
    own_extractor = config.policy.features_extractor_class or config.policy.class_
    if (asked == "multi_input") != (fitting == "multi_input") or (
        asked == "cnn" and not image and not own_extractor
    ):
        raise RequestError(f"policy={asked} does not fit: {has}. Use policy={fitting}.")
    return asked


def check_actions(config: Config, actions: Space) -> None:
    name, has = config.algo.name, f"{config.env.id} has the actions {actions}"
    kinds = {base.__name__ for base in type(actions).mro()}
    if kinds.isdisjoint(config.algo.actions):
        others = [other for other, schema in ALGOS.items() if not kinds.isdisjoint(schema.actions)]
        remedy = f"Use algo={' or '.join(others)}." if others else "Flatten them with a wrapper."
        raise RequestError(f"algo={name} does not fit: {has}. {remedy}")
    if np.any(getattr(actions, "start", 0)):
        raise RequestError(f"SB3 counts actions from 0, but {has}. Shift them with a wrapper.")
    if not isinstance(actions, spaces.Box):
        if getattr(config.algo, "use_sde", False):
            raise RequestError(f"algo.use_sde needs continuous actions, but {has}. Leave it off.")
    elif not np.isfinite([actions.low, actions.high]).all():
        raise RequestError(f"SB3 needs bounded actions, but {has}. Give the space finite bounds.")


def check_goals(config: Config, envs: VecEnv) -> None:
    parts = getattr(envs.observation_space, "spaces", ())
    if not ({"achieved_goal", "desired_goal"} <= set(parts) and envs.has_attr("compute_reward")):
        raise RequestError(
            f"HER needs a goal env, which observes a dict with achieved_goal and desired_goal and "
            f"has a compute_reward method. {config.env.id} is not one: leave "
            "algo.replay_buffer_class out."
        )


def check_fits(policy: BasePolicy, envs: VecEnv) -> None:
    def outline(space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: outline(part) for key, part in space.items()}
        return sorted(space.shape), getattr(space, "n", None)  # an image may be transposed

    theirs, ours = ((each.observation_space, each.action_space) for each in (policy, envs))
    if list(map(outline, theirs)) != list(map(outline, ours)):
        raise RequestError(
            f"The policy was trained on the spaces {theirs}, and this env has {ours}. "
            "Use the env and wrappers that it was trained with."
        )
