"""Build an SB3 model from a config. Everything in it is SB3's own, so stock SB3 can load it."""

import copy
import inspect
import logging
import math
import re
import warnings
from collections.abc import Callable
from typing import Any, SupportsFloat, cast

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv
from threadpoolctl import ThreadpoolController

from ..config.algorithms import Adaptive, Algo, Custom, Linear, Named, Noise, Recipe, WithRecipe
from ..config.dotted import construct, locate
from ..config.fields import field_names
from ..config.schema import POLICY_KINDS, Config, PolicyConfig
from ..devices.device_plan import ProcessPlan
from ..devices.learner_setup import LearnerSetup
from ..errors import RequestError
from ..jit.program import Backend
from ..process.parent import inherited_environ
from ..ranks.group import Ranks
from ..state.users_code import home_of, is_known
from .algorithm import FastAlgorithm, engine_for, engine_of
from .buffers import make_buffer_movable
from .compatibility import check_actions, check_goals
from .custom import build_custom
from .device_normalizer import MovableVecNormalize
from .lazy import as_movable
from .observation_groups import restrict_observations
from .pooling import check_poolable
from .ppo import PPO
from .recipe import RecipeEngine
from .torch_compiler import compiler_left_unloaded

log = logging.getLogger(__name__)

# Keys that are not arguments of SB3's classes.
_OURS = ("name", "class_", "kwargs", "actor_obs", "critic_obs", *field_names(Recipe))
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
    """Return the stock class of the config's algorithm, or the user's own."""
    name = config.algo.class_ or config.algo.target
    return cast(type[BaseAlgorithm], _subclass(name, "algo.class", BaseAlgorithm))


def build_model(
    config: Config,
    envs: VecEnv,
    policy: str,
    device: str,
    backend: Backend | None = None,
    ranks: Ranks | None = None,
) -> BaseAlgorithm:
    """Build the model: on the fast engine if a `backend` is given, and else on stock SB3.

    With `ranks` it has their totals as its hyperparameters, and this one's share of the buffer.
    """
    check_actions(config, envs.action_space)
    given = algorithm_class(config)
    recipe = isinstance(config.algo, WithRecipe) and config.algo.follows_recipe
    algorithm = _with_engine(given, config) if backend or config.algo.class_ or recipe else given
    arguments: dict[str, Any] = sb3_arguments(config, envs) | {"seed": config.seed}
    if issubclass(arguments.get("replay_buffer_class") or object, HerReplayBuffer):
        check_goals(config, envs)
    buffer_size = arguments.get("buffer_size")
    if ranks and buffer_size:
        arguments["buffer_size"] = buffer_size // ranks.count
    chosen: Any = POLICY_KINDS[policy] + ("LstmPolicy" if config.algo.recurrent else "Policy")
    if config.policy.class_:
        chosen = _subclass(config.policy.class_, "policy.class", BasePolicy)
    may_move = bool(backend) and config.vecenv.name == "native"  # its data, to the envs' device
    if may_move:
        envs = as_movable(envs, [MovableVecNormalize])
    with warnings.catch_warnings():
        # The plan has weighed this already, and says why.
        warnings.filterwarnings("ignore", "You are trying to run .* on the GPU")
        if ranks:  # SB3 compares the total batch with this rank's share of the rollout
            warnings.filterwarnings("ignore", "You have specified a mini-batch size")
        try:
            if isinstance(config.algo, Custom):
                model = build_custom(algorithm, chosen, envs, arguments | {"device": device})
            else:
                model = algorithm(chosen, envs, device=device, **arguments)
        except TypeError as error:
            _blame_arguments(error, config)
            raise
    if model.device.type != device.partition(":")[0]:
        raise RequestError(f"SB3 put the model on {model.device}, not {device}. Check nvidia-smi.")
    restrict_observations(model.policy, config.policy, fresh=True)
    if may_move and isinstance(model, FastAlgorithm):
        make_buffer_movable(model)
    if recipe:
        _follow_recipe(model, cast(WithRecipe, config.algo))
    if ranks:
        check_poolable(model, engine_of(model) is not None)
        engine_for(model).join(ranks)
        vars(model).update({"buffer_size": buffer_size} if buffer_size else {})
    if engine := engine_of(model):
        own = [method.name for method in engine.loss_methods if hasattr(given, method.name)]
        if own and not issubclass(given, FastAlgorithm) and _has_own_train(given):
            engine.calls_loss_methods = (
                False  # it was written for SB3, where only that `train` calls them
            )
            log.warning(
                "%s is built on SB3's class and has its own train, so Berth does not add its %s to "
                "the loss. To have it added, derive the class from Berth's.",
                given.__name__,
                own[0],
            )
        engine.start(backend)
    return model


def _follow_recipe(model: Any, settings: WithRecipe) -> None:
    base: type = PPO
    engine = RecipeEngine
    if settings.recurrent:  # only then is sb3-contrib there
        from .recurrent_ppo import RecurrentPPO
        from .recurrent_recipe import RecurrentRecipeEngine

        base = RecurrentPPO
        engine = RecurrentRecipeEngine
    if not isinstance(model, base):
        raise RequestError(f"rsl_rl's recipe needs an algo.class that is built on {base.__name__}.")
    vars(model)["fast_engine"] = engine(model, settings)


def _with_engine(given: type[BaseAlgorithm], config: Config) -> type[BaseAlgorithm]:
    """Put Berth's class between SB3's and any subclass of it, if the algorithm has one."""
    if config.algo.fast_class is None or issubclass(given, FastAlgorithm):
        return given
    ours: Any = locate(f"{__package__}.{config.algo.fast_class}", "algo")
    if not issubclass(given, stock := locate(config.algo.target, "algo")):
        return given
    names = {"__module__": given.__module__, "__qualname__": given.__qualname__}
    return ours if given is stock else type(given.__name__, (given, ours), names)


def _has_own_train(kind: Any) -> bool:
    return not is_known(home_of(kind.train))


def sb3_arguments(config: Config, envs: VecEnv) -> dict[str, Any]:
    """Translate the config's `algo` and `policy` into the arguments of SB3's class."""
    policy_kwargs = _arguments("policy", config.policy, envs)
    if isinstance(config.algo, Custom):
        return _custom_arguments(config.algo) | {"policy_kwargs": policy_kwargs}
    return _arguments("algo", config.algo, envs) | {"policy_kwargs": policy_kwargs}


def _custom_arguments(algo: Custom) -> dict[str, Any]:
    """They are the class's own, so only schedules and the names of SB3's classes are read."""
    arguments: dict[str, Any] = copy.deepcopy(algo.arguments())
    for key, value in arguments.items():
        if key in _CLASS_HOMES and value is not None:
            arguments[key] = _subclass(value, f"algo.kwargs.{key}", home=_CLASS_HOMES[key])
        elif isinstance(value, Linear):
            arguments[key] = LinearSchedule(value.start, 0.0, end_fraction=1.0)
        elif isinstance(value, Named):
            arguments[key] = _users_schedule(value.name, f"algo.kwargs.{key}")
    return arguments


def build_callbacks(config: Config) -> list[BaseCallback]:
    """Make the user's callbacks."""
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
        if key in _OURS or value is None:
            continue
        if key in _CLASS_HOMES:
            value = _subclass(value, f"{group}.{key}", home=_CLASS_HOMES[key])
            if key == "activation_fn":
                _check_activation(value)
        elif isinstance(value, Linear):
            value = LinearSchedule(value.start, 0.0, end_fraction=1.0)
        elif isinstance(value, Adaptive):
            value = value.start
        elif key == "normalize_advantage":
            value = bool(value)
        elif isinstance(value, Named):
            arguments[key] = _users_schedule(value.name, f"{group}.{key}")
            continue
        elif isinstance(value, Noise):
            zeros = np.zeros(envs.action_space.shape or ())
            value = _NOISES[value.type](zeros, zeros + value.std)
        arguments[key] = copy.deepcopy(value)  # SB3 writes into the dicts that it is given
    return arguments


def _users_schedule(name: str, key: str) -> Any:
    schedule = locate(name, key)
    remedy = "Make it take the share of the run that remains, from 1 to 0, and return a number."
    try:
        inspect.signature(schedule).bind(1.0)
    except TypeError as error:
        raise RequestError(f"{key}: {name}: {error}. {remedy}") from None
    if not (isinstance(first := schedule(1.0), SupportsFloat) and 0 <= float(first) < math.inf):
        raise RequestError(f"{key}: {name}(1.0) returned {first!r}. {remedy}")
    return _within_bounds(schedule)


def _within_bounds(schedule: Callable[[float], float]) -> Callable[[float], float]:
    """SB3 finishes its last rollout, so the progress that it gives a schedule falls below 0.

    An inner function is pickled whole, so stock SB3 loads the model without Berth.
    """

    def bounded(progress_remaining: float) -> float:
        return schedule(min(max(progress_remaining, 0.0), 1.0))

    return bounded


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


def set_up_torch(process: ProcessPlan, setup: LearnerSetup) -> str:
    """Set torch up as planned, and return the device to give SB3.

    It raises if torch cannot compute on the GPU, where SB3 would fall to the CPU in silence.
    """
    compiler_left_unloaded()  # for good, since the process is Berth's own
    torch.set_num_threads(process.threads or setup.threads or 1)
    if "OPENBLAS_NUM_THREADS" not in inherited_environ():
        # NumPy's pool and torch's would stall each other, so torch's alone gets the threads.
        ThreadpoolController().select(threading_layer="pthreads").limit(limits=1)
    device = "cuda:0" if process.on_gpu(setup) else "cpu"  # its mask shows it one GPU
    if device != "cpu":
        try:
            (torch.ones(1, device=device) + 1).item()
        except (RuntimeError, AssertionError) as error:
            raise RequestError(
                f"torch {torch.__version__} cannot compute on {process.gpu}: {error}\nCheck that "
                f"this torch fits the driver and the card, or set device.{process.role.value}=cpu."
            ) from None
    return device
