"""`algo=custom`: learn what kind of algorithm the user's class is, and build its model."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from ..config.algorithms import ALGOS, Algo, Custom
from ..config.dotted import locate
from ..config.schema import Config, policy_kind
from ..errors import RequestError
from ..state.users_code import package_of

# What a spec says of its algorithm, which holds for a class that is built on that algorithm too.
_TRAITS = ("target", "fast_class", "default_width", "population_based")


def described(config: Config) -> Config:
    """Return the config with what only a custom algorithm's class can tell. It imports that."""
    algo = config.algo
    if not isinstance(algo, Custom) or algo.is_described:
        return config
    kind = locate(str(algo.class_), "algo.class")
    if not (inspect.isclass(kind) and issubclass(kind, BaseAlgorithm)):
        raise RequestError(f"algo.class must name a subclass of SB3's BaseAlgorithm, not {kind}.")
    base = _nearest_spec(kind)
    traits = {name: getattr(base, name) for name in _TRAITS}
    traits["replays"] = issubclass(kind, OffPolicyAlgorithm)
    traits["recurrent"] = any("Lstm" in alias for alias in kind.policy_aliases)
    traits["uses_masks"] = "action_masks" in inspect.signature(kind.predict).parameters
    kinds = [name for name in map(policy_kind, kind.policy_aliases) if name]
    if kinds and not config.policy.class_:
        traits["policies"] = tuple(kinds)
    if config.policy.name == "lstm" and not traits["recurrent"]:
        raise RequestError(f"{kind.__name__} has no recurrent policy. Leave policy=lstm out.")
    settings = _defaults(kind) | (algo.kwargs or {})
    for name in ("gamma", "use_sde", "batch_size"):
        if isinstance(settings.get(name), int | float):
            traits[name] = settings[name]
    return replace(config, algo=algo.with_traits(traits))


def _nearest_spec(kind: type) -> type[Algo]:
    """Return the spec of the algorithm that a class is built on, or `Custom` if there is none."""
    by_target = {spec.target: spec for spec in ALGOS.values()}
    for base in kind.mro():
        if spec := by_target.get(f"{package_of(base.__module__)}.{base.__name__}"):
            return spec
    return Custom


def _defaults(kind: type) -> dict[str, Any]:
    """Return the defaults of the constructor, and of those that it passes its keywords on to."""
    defaults: dict[str, Any] = {}
    for base in kind.mro():
        if "__init__" not in vars(base):
            continue
        parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        defaults = {each.name: each.default for each in parameters} | defaults
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return defaults


def build_custom(
    kind: type[BaseAlgorithm], policy: Any, envs: VecEnv, arguments: dict[str, Any]
) -> BaseAlgorithm:
    """Make the user's model, or say what its class lacks."""
    name = kind.__name__
    if inspect.isabstract(kind):
        lacking = " and ".join(sorted(kind.__abstractmethods__))
        raise RequestError(f"algo.class: {name} lacks {lacking}, which SB3 leaves to it.")
    if not arguments["policy_kwargs"]:
        del arguments["policy_kwargs"]
    # SB3 leaves this to `_setup_model`, and a class that omits it would ignore `seed`.
    set_random_seed(arguments["seed"])
    envs.seed(arguments["seed"])
    envs.action_space.seed(arguments["seed"])
    with _explaining_refusals(kind):
        model = kind(policy=policy, env=envs, **arguments)
    if not isinstance(getattr(model, "policy", None), BasePolicy):
        raise RequestError(
            f"algo.class: {name} has no `policy` to evaluate and save. Make self.policy, a "
            "subclass of SB3's BasePolicy, in _setup_model, and call that from __init__."
        )
    if "policy" not in model._get_torch_save_params()[0]:
        raise RequestError(
            f'algo.class: {name} would not save its policy. Add "policy" to the first list that '
            "its _get_torch_save_params returns."
        )
    return model


@contextlib.contextmanager
def _explaining_refusals(kind: type[BaseAlgorithm]) -> Iterator[None]:
    """Add the remedy to what Python or SB3 says of the constructor's arguments."""
    parameters = inspect.signature(kind).parameters.values()
    named = [each.name for each in parameters if each.default is not each.empty]
    own = [name for name in named if name not in (*Custom.given_by_berth, "_init_setup_model")]
    remedies = {
        "__init__() ": (
            f"It gets {', '.join(Custom.given_by_berth)} by name, and algo.kwargs. Its own "
            f"parameters with defaults are: {', '.join(own) or 'none'}. Its policy gets the keys "
            "under `policy`."
        ),
        "Policy unknown": "Add that name to its policy_aliases, or name a class in policy.class.",
        "support multiple envs": "Give SB3 support_multi_env=True, or set vecenv.n_envs=1.",
        "as action spaces": "Choose an env with such actions.",
    }
    try:
        yield
    except (TypeError, ValueError, AssertionError) as error:
        for sign, remedy in remedies.items():
            if sign in str(error):
                cause = str(error).rstrip(".")
                raise RequestError(f"algo.class={kind.__name__}: {cause}. {remedy}") from None
        raise
