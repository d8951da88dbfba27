"""From a config to an SB3 model. What goes into it is SB3's own, so stock SB3 can load it."""

import copy
import inspect
import re
import warnings
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from app.algorithms.backends.program import Backend
from app.algorithms.fast.a2c import FastA2C
from app.algorithms.fast.base import FastAlgorithm
from app.algorithms.fast.dqn import FastDQN
from app.algorithms.fast.ppo import FastPPO
from app.algorithms.fast.sac import FastSAC
from app.algorithms.fast.td3 import FastDDPG, FastTD3
from app.algorithms.fit import check_actions, check_goals
from app.config.algos import Algo, Linear, Noise
from app.config.dotted import construct, locate
from app.config.schema import POLICY_KINDS, Config, PolicyConfig
from app.errors import RequestError

_FAST: dict[str, Any] = {
    "ppo": FastPPO,
    "a2c": FastA2C,
    "dqn": FastDQN,
    "sac": FastSAC,
    "td3": FastTD3,
    "ddpg": FastDDPG,
}
_NOISES = {"normal": NormalActionNoise, "ornstein_uhlenbeck": OrnsteinUhlenbeckActionNoise}
# Keys that name a class, and where a bare name such as ReLU is looked for.
_CLASS_HOMES = {
    "activation_fn": "torch.nn",
    "optimizer_class": "torch.optim",
    "features_extractor_class": "stable_baselines3.common.torch_layers",
    "rollout_buffer_class": "stable_baselines3.common.buffers",
    "replay_buffer_class": "stable_baselines3.common.buffers",
}
_ELSEWHERE = {"HerReplayBuffer": HerReplayBuffer, "RMSpropTFLike": RMSpropTFLike}


def algorithm_class(config: Config) -> type[BaseAlgorithm]:
    name = config.algo.class_ or config.algo.target
    found: type[BaseAlgorithm] = _subclass(name, "algo.class", BaseAlgorithm)
    return found


def build_model(
    config: Config, envs: VecEnv, policy: str, device: str, backend: Backend | None = None
) -> BaseAlgorithm:
    """On the fast engine if a `backend` is given, else on stock SB3."""
    check_actions(config, envs.action_space)
    algorithm = _FAST[config.algo.name] if backend else algorithm_class(config)
    arguments = sb3_arguments(config, envs)
    if issubclass(arguments.get("replay_buffer_class", object), HerReplayBuffer):
        check_goals(config, envs)
    chosen: Any = f"{POLICY_KINDS[policy]}{'Lstm' * (config.algo.name == 'ppo_lstm')}Policy"
    if config.policy.class_:
        chosen = _subclass(config.policy.class_, "policy.class", BasePolicy)
    with warnings.catch_warnings():
        # The plan has weighed this already, and says why.
        warnings.filterwarnings("ignore", "You are trying to run .* on the GPU")
        try:
            model: BaseAlgorithm = algorithm(
                chosen, envs, seed=config.seed, device=device, **arguments
            )
        except TypeError as error:
            _blame_arguments(error, config)
            raise
    if model.device.type != device.partition(":")[0]:
        raise RequestError(f"SB3 put the model on {model.device}, not {device}. Check nvidia-smi.")
    if backend and isinstance(model, FastAlgorithm):
        model.accelerate(backend)
    return model


def sb3_arguments(config: Config, envs: VecEnv) -> dict[str, Any]:
    policy_kwargs = _arguments("policy", config.policy, envs)
    return _arguments("algo", config.algo, envs) | {"policy_kwargs": policy_kwargs}


def build_callbacks(config: Config) -> list[BaseCallback]:
    callbacks = [construct(name, "callbacks", **named) for name, named in config.callbacks]
    for (name, _), callback in zip(config.callbacks, callbacks, strict=True):
        if not isinstance(callback, BaseCallback):
            raise RequestError(f"callbacks: {name} must be a subclass of SB3's BaseCallback.")
    return callbacks


def _subclass(name: Any, key: str, base: Any = object, home: str | None = None) -> Any:
    """`name` is a class already where it came from a model file."""
    found = _ELSEWHERE.get(name) or (locate(name, key, home) if isinstance(name, str) else name)
    if not (inspect.isclass(found) and issubclass(found, base)):
        kind = "class" if base is object else f"subclass of SB3's {base.__name__}"
        raise RequestError(f"{key} must name a {kind}, not {found}.")
    return found


def _arguments(group: str, values: Algo | PolicyConfig, envs: VecEnv) -> dict[str, Any]:
    arguments = {}
    for key, value in (vars(values) | (values.kwargs or {})).items():
        if key in ("name", "class_", "kwargs") or value is None:
            continue
        if key in _CLASS_HOMES:
            value = _subclass(value, f"{group}.{key}", home=_CLASS_HOMES[key])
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
            if key.endswith("kwargs") and any(f"'{name}'" in str(error) for name in named or ()):
                raise RequestError(f"{error}. Check {group}.{key}.") from None
        if values.class_ and re.search("unexpected keyword|missing .* required", str(error)):
            raise RequestError(
                f"{error}. {group}.class gets the keys under `{group}`, and {group}.kwargs."
            ) from None
