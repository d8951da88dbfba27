"""`init_from`: start training from the networks of any SB3 model."""

import logging
import pickle
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize

from ..config.schema import Config, PolicyConfig, policy_kind
from ..errors import RequestError, describe
from ..runs.sb3_file import NORMALIZER, WARM_START_NORMALIZER
from .build import algorithm_class

log = logging.getLogger(__name__)

_TRAINING_KEYS = ("optimizer_class", "optimizer_kwargs", "actor_obs", "critic_obs")


@dataclass(frozen=True)
class WarmStart:
    """The contents of the SB3 model file that a run starts from."""

    given: str  # `init_from`, as the user typed it
    statistics: Path  # where the run has the model's normaliser, if that had one
    data: dict[str, Any]
    weights: Any
    variables: dict[str, torch.Tensor]

    @classmethod
    def read(cls, given: str, path: Path) -> "WarmStart":
        """Load the model at `path`, or raise a `RequestError` that calls it `given`."""
        try:
            data, parameters, variables = load_from_zip_file(path, device="cpu")
            if not data or not data["policy_class"] or "policy_kwargs" not in data:
                raise ValueError("it holds no policy; a checkpoint is for `berth resume`")
            statistics = path.with_name(WARM_START_NORMALIZER)
            return cls(given, statistics, data, parameters["policy"], variables or {})
        except Exception as error:
            raise RequestError(
                f"init_from={given} cannot be read as an SB3 model ({describe(error)}). Give a "
                "model.zip, and run where the modules that it uses can be imported."
            ) from None

    def adopted(self, config: Config) -> Config:
        """Return `config` with the model's network architecture, but its own `_TRAINING_KEYS`."""
        policy = self.data["policy_class"]
        aliases = algorithm_class(config).policy_aliases
        stock = next(c for c in policy.mro() if c.__module__.startswith(("stable_b", "sb3_")))
        alias = next((name for name, known in aliases.items() if known is stock), None)
        if alias is None:
            raise RequestError(
                f"init_from={self.given} holds a {stock.__module__}.{stock.__name__}, which "
                f"algo={config.algo.name} cannot train. Choose the algorithm that made it."
            )
        if bool(self.data.get("use_sde")) != getattr(config.algo, "use_sde", False):
            raise RequestError(f"init_from={self.given} needs algo.use_sde={self.data['use_sde']}.")
        named = {k: v for k, v in self.data["policy_kwargs"].items() if k != "use_sde"}
        named |= {key: getattr(config.policy, key) for key in _TRAINING_KEYS}
        if getattr(named.get("activation_fn"), "__module__", "").startswith("torch.nn."):
            named["activation_fn"] = named["activation_fn"].__name__
        keys: dict[str, Any] = {f.name: named.pop(f.name, None) for f in fields(PolicyConfig)}
        keys["name"] = policy_kind(alias)
        keys |= {"class_": None if policy is stock else policy, "kwargs": named}
        log.info("The networks are those of %s, whatever policy.* says.", self.given)
        return replace(config, policy=PolicyConfig(**keys))

    def load_into(self, model: BaseAlgorithm) -> None:
        """Copy the weights, SAC's temperature and the normalisation statistics into `model`."""
        try:
            model.policy.load_state_dict(self.weights)
        except RuntimeError as error:
            raise RequestError(
                f"init_from={self.given} observes {self.data['observation_space']} and acts in "
                f"{self.data['action_space']}, and does not fit this env: {error}\nUse the env, "
                "wrappers and env.frame_stack that it was trained with."
            ) from None
        if hasattr(model, "weights"):  # ARS trains a vector of its own
            model.weights = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()
        entropy = getattr(model, "log_ent_coef", None)
        if entropy is not None and "log_ent_coef" in self.variables:
            entropy.data.copy_(self.variables["log_ent_coef"])
        self._load_normalizer(model.get_vec_normalize_env())

    def _load_normalizer(self, ours: VecNormalize | None) -> None:
        found = self.statistics if self.statistics.exists() else None
        if found is None or ours is None:
            if found or ours:
                log.warning(
                    "%s has %s %s beside it, but env.normalize is %s, so the policy may not see "
                    "what it was trained on.",
                    *(self.given, "a" if found else "no", NORMALIZER, "on" if ours else "off"),
                )
            return
        theirs = pickle.loads(found.read_bytes())
        for name in ("obs_rms", "ret_rms"):
            if name in vars(theirs):
                setattr(ours, name, vars(theirs)[name])
