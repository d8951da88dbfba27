"""From a config to an SB3 model. What goes into it is SB3's own, so stock SB3 can load it."""

import copy
import inspect
import warnings
from typing import Any

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from app.algorithms.backends.program import Backend
from app.algorithms.fast.a2c import FastA2C
from app.algorithms.fast.base import FastAlgorithm
from app.algorithms.fast.dqn import FastDQN
from app.algorithms.fast.ppo import FastPPO
from app.algorithms.fast.sac import FastSAC
from app.algorithms.fast.td3 import FastDDPG, FastTD3
from app.algorithms.fit import check_actions
from app.config.algos import Linear, Noise
from app.config.dotted import locate
from app.config.schema import Config
from app.errors import RequestError

_FAST: dict[str, Any] = {
    "ppo": FastPPO,
    "a2c": FastA2C,
    "dqn": FastDQN,
    "sac": FastSAC,
    "td3": FastTD3,
    "ddpg": FastDDPG,
}
_POLICIES = {"mlp": "MlpPolicy", "cnn": "CnnPolicy", "multi_input": "MultiInputPolicy"}
_NOISES = {"normal": NormalActionNoise, "ornstein_uhlenbeck": OrnsteinUhlenbeckActionNoise}
# Keys that name a class, and where a bare name such as ReLU is looked for.
_CLASS_HOMES = {
    "activation_fn": "torch.nn",
    "optimizer_class": "torch.optim",
    "features_extractor_class": "stable_baselines3.common.torch_layers",
    "rollout_buffer_class": "stable_baselines3.common.buffers",
    "replay_buffer_class": "stable_baselines3.common.buffers",
}


def algorithm_class(config: Config) -> type[BaseAlgorithm]:
    found: type[BaseAlgorithm] = getattr(sb3, config.algo.name.upper())
    return found


def build_model(
    config: Config, envs: VecEnv, policy: str, device: str, backend: Backend | None = None
) -> BaseAlgorithm:
    """On the fast engine if a `backend` is given, else on stock SB3."""
    check_actions(config, envs.action_space)
    arguments = _arguments("algo", config.algo, envs)
    policy_kwargs = _arguments("policy", config.policy, envs)
    with warnings.catch_warnings():
        # The plan has weighed this already, and says why.
        warnings.filterwarnings("ignore", "You are trying to run .* on the GPU")
        try:
            model: BaseAlgorithm = (
                _FAST[config.algo.name] if backend else algorithm_class(config)
            )(
                _POLICIES[policy],
                envs,
                policy_kwargs=policy_kwargs,
                seed=config.seed,
                device=device,
                **arguments,
            )
        except TypeError as error:
            _blame_arguments(error, config)
            raise
    if model.device.type != device.partition(":")[0]:
        raise RequestError(f"SB3 put the model on {model.device}, not {device}. Check nvidia-smi.")
    if backend and isinstance(model, FastAlgorithm):
        model.accelerate(backend)
    return model


def _arguments(group: str, values: object, envs: VecEnv) -> dict[str, Any]:
    arguments = {}
    for key, value in vars(values).items():
        if key == "name" or value is None:
            continue
        if key in _CLASS_HOMES:
            value = locate(value, f"{group}.{key}", _CLASS_HOMES[key])
            if not inspect.isclass(value):
                raise RequestError(f"{group}.{key} must name a class, not {value}.")
            if key == "activation_fn":
                _check_activation(value)
        elif isinstance(value, Linear):
            value = LinearSchedule(value.start, 0.0, end_fraction=1.0)
        elif isinstance(value, Noise):
            zeros = np.zeros(envs.action_space.shape or ())
            value = _NOISES[value.type](zeros, zeros + value.std)
        arguments[key] = copy.deepcopy(value)  # SB3 writes into the dicts that it is given
    return arguments


def _check_activation(activation: type) -> None:
    try:
        inspect.signature(activation).bind()
    except TypeError as error:
        raise RequestError(
            f"policy.activation_fn: {activation.__name__} cannot be made without arguments "
            f"({error}). Name an activation, such as ReLU."
        ) from None


def _blame_arguments(error: TypeError, config: Config) -> None:
    for group, values in (("algo", config.algo), ("policy", config.policy)):
        for key, named in vars(values).items():
            if key.endswith("_kwargs") and any(f"'{name}'" in str(error) for name in named or ()):
                raise RequestError(f"{error}. Check {group}.{key}.") from None
