"""Give the actor and the critic each their own keys of a dict observation.

The policy stays SB3's own `MultiInputPolicy`, so stock SB3 loads it. A network's first layer just
has weights of zero for the keys that it does not see, and no gradient reaches those.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import nn

from ..config.schema import PolicyConfig
from ..errors import RequestError, suggest
from ..jit.optimizer import GradientMask

log = logging.getLogger(__name__)


def restrict_observations(policy: Any, config: PolicyConfig, *, fresh: bool) -> None:
    """Apply `actor_obs` and `critic_obs`. A `fresh` layer is scaled for its fewer inputs."""
    for role, keys in (("actor", config.actor_obs), ("critic", config.critic_obs)):
        if keys is None or set(keys) == set(getattr(policy.observation_space, "spaces", [None])):
            continue
        columns = _checked_columns(policy, keys, f"policy.{role}_obs")
        if fresh:
            log.info("The %s sees only these observations: %s.", role, ", ".join(keys))
        for layer in _first_layers(policy, role):
            mask = torch.ones(layer.in_features, device=layer.weight.device)
            for key in columns.keys() - set(keys):
                mask[columns[key]] = 0
            seen = layer.in_features - sum(_width(c) for k, c in columns.items() if k not in keys)
            scale = math.sqrt(layer.in_features / seen) if fresh else 1.0
            layer.weight.data *= mask * scale
            if fresh:
                layer.bias.data *= scale
                layer.weight.register_hook(GradientMask(mask))  # type: ignore[no-untyped-call]


def unseen_by_actor(policy: Any) -> list[str]:
    """Name the keys of the observations that a saved policy's actions do not depend on."""
    if not (columns := _columns(policy)) or not (layers := [*_first_layers(policy, "actor")]):
        return []
    return [key for key, where in columns.items() if not layers[0].weight[:, where].any()]


def _width(columns: slice) -> int:
    return int(columns.stop - columns.start)


def _columns(policy: Any) -> dict[str, slice] | None:
    """Find where each key lies among the features, if those are only the keys side by side."""
    extractor = getattr(policy, "actor", policy).features_extractor
    if type(extractor) is not CombinedExtractor or hasattr(policy, "lstm_actor"):
        return None
    columns = {}
    start = 0
    for key, part in extractor.extractors.items():
        if type(part) is not nn.Flatten:
            return None
        columns[key] = slice(start, start := start + spaces.flatdim(policy.observation_space[key]))
    return columns


def _checked_columns(policy: Any, keys: Sequence[str], name: str) -> dict[str, slice]:
    known = list(getattr(policy.observation_space, "spaces", ()))
    for key in keys:
        if key not in known:
            has = f"The keys are: {', '.join(known)}" if known else "They are not a dict"
            raise RequestError(
                f"{name}: the observations have no {key}.{suggest(key, known)} {has}."
            )
    if (columns := _columns(policy)) is None or not any(_first_layers(policy, "actor")):
        raise RequestError(
            f"{name} needs an actor and a critic that are SB3's own MLPs, with no images, LSTM or "
            "features extractor of yours. Select the keys in your own network instead."
        )
    return columns


def _first_layers(policy: Any, role: str) -> Iterator[nn.Linear]:
    networks: list[Any] = []
    if hasattr(policy, "mlp_extractor"):
        hidden = ("policy_net", "value_net")[role == "critic"]
        mlp = policy.mlp_extractor
        head = policy.value_net if role == "critic" else policy.action_net
        networks = [nn.Sequential(getattr(mlp, hidden, nn.Identity()), head)]
    for network in filter(None, (getattr(policy, role + end, None) for end in ("", "_target"))):
        networks += getattr(network, "q_networks", [network])
    for network in networks:
        layers = [m for m in network.modules() if isinstance(m, nn.Linear)]
        # With no hidden layer, both of SAC's heads read the features.
        yield from layers if len(getattr(network, "latent_pi", [None])) == 0 else layers[:1]
