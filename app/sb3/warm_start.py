"""`init_from`: start training from the networks of any SB3 model."""

import logging
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file

from ..config.schema import Config, PolicyConfig, policy_kind
from ..envs.interface import Interface
from ..errors import RequestError, describe
from ..models.normalizers import Normalizer
from ..state.users_code import SB3
from ..stored.sb3_file import WARM_START_NORMALIZER, is_policy_alone, stored_interface
from .build import algorithm_class
from .extra_modules import load_modules, modules_of
from .loading import completed, read_policy_alone

log = logging.getLogger(__name__)

_TRAINING_KEYS = ("optimizer_class", "optimizer_kwargs", "actor_obs", "critic_obs")
_NOT_KWARGS = ("observation_space", "action_space", "lr_schedule")  # in a policy's own file
_REWARD_KEYS = ("norm_reward", "clip_reward", "gamma")


@dataclass(frozen=True)
class WarmStart:
    """The contents of the SB3 model file that a run starts from."""

    given: str  # `init_from`, as the user typed it
    interface: Interface
    policy_class: type[BasePolicy]
    policy_kwargs: dict[str, Any]
    weights: Any
    variables: dict[str, torch.Tensor]
    path: Path

    @classmethod
    def read(cls, path: Path, config: Config) -> "WarmStart":
        """Load the run's copy of the model, at `path`."""
        weights: Any
        try:
            if is_policy_alone(path):
                kind, data, weights = read_policy_alone(path, config)
                named = {key: value for key, value in data.items() if key not in _NOT_KWARGS}
                variables = None
            else:
                saved, parameters, variables = load_from_zip_file(path, device="cpu")
                data = saved or {}
                weights = parameters["policy"]
                kind = data["policy_class"]
                named = data["policy_kwargs"] | {"use_sde": data.get("use_sde")}
        except Exception as error:
            raise RequestError(
                f"init_from={config.init_from} cannot be read as an SB3 model ({describe(error)}). "
                "Give a model.zip, and run where the modules that it uses can be imported."
            ) from None
        stored = stored_interface(path)
        interface = Interface.from_stored(stored) if stored else Interface()
        interface = interface.with_spaces(data["observation_space"], data["action_space"])
        statistics = path.with_name(WARM_START_NORMALIZER)
        interface = completed(interface, statistics if statistics.exists() else None, config)
        interface = replace(interface, normalizer=_to_go_on_with(interface.normalizer, config))
        return cls(str(config.init_from), interface, kind, named, weights, variables or {}, path)

    def adopted(self, config: Config) -> Config:
        """Return `config` with the model's network architecture, but its own `_TRAINING_KEYS`."""
        policy = self.policy_class
        aliases = algorithm_class(config).policy_aliases
        listed = (c for c in policy.mro() if c in aliases.values() or c.__module__.startswith(SB3))
        stock = next(listed)
        alias = next((name for name, known in aliases.items() if known is stock), None)
        if alias is None:
            raise RequestError(
                f"init_from={self.given} holds a {stock.__module__}.{stock.__name__}, which "
                f"algo={config.algo.name} cannot train. Choose the algorithm that made it."
            )
        named = dict(self.policy_kwargs)
        use_sde = bool(named.pop("use_sde", False))
        if use_sde != getattr(config.algo, "use_sde", False):
            raise RequestError(f"init_from={self.given} needs algo.use_sde={use_sde}.")
        named |= {key: getattr(config.policy, key) for key in _TRAINING_KEYS}
        if getattr(named.get("activation_fn"), "__module__", "").startswith("torch.nn."):
            named["activation_fn"] = named["activation_fn"].__name__
        keys: dict[str, Any] = {f.name: named.pop(f.name, None) for f in fields(PolicyConfig)}
        keys["name"] = policy_kind(alias)
        keys |= {"class_": None if policy is stock else policy, "kwargs": named}
        log.info("The networks are those of %s, whatever policy.* says.", self.given)
        return replace(config, policy=PolicyConfig(**keys))

    def load_into(self, model: BaseAlgorithm) -> None:
        """Copy the weights, any extra modules' and SAC's temperature into `model`."""
        try:
            model.policy.load_state_dict(self.weights)
        except RuntimeError as error:
            raise RequestError(
                f"The weights of init_from={self.given} do not fit the policy that "
                "algo and policy.class name. Give those that it was trained with.\n"
                f"{error}"
            ) from None
        if hasattr(model, "weights") and hasattr(model, "n_delta"):  # ARS trains a vector
            model.weights = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()
        if modules_of(model):
            load_modules(model, self.path, with_optimizer=False)
        entropy = getattr(model, "log_ent_coef", None)
        if entropy is not None and "log_ent_coef" in self.variables:
            entropy.data.copy_(self.variables["log_ent_coef"])


def _to_go_on_with(trained: Normalizer | None, config: Config) -> Normalizer | None:
    """The model decides how observations are normalised, and the config may how rewards are."""
    asked = config.env.normalize and vars(config.env.normalize)
    if trained is None:
        if asked and asked["norm_obs"] and not config.vecnormalize:
            log.info("Observations are not normalised, since the model's were not.")
            asked = asked | {"norm_obs": False, "norm_obs_keys": None}
        return Normalizer(asked) if asked else None
    log.info("Observations are normalised as the model's were, whatever env.normalize says.")
    rewards = {key: asked[key] for key in _REWARD_KEYS} if asked else {"gamma": None}
    return replace(trained, settings=trained.settings | rewards)
