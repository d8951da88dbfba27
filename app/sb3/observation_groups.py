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
from ..learn.lstm import Rnn

log = logging.getLogger(__name__)


def restrict_observations(policy: Any, config: PolicyConfig, *, fresh: bool) -> None:
    """Apply `actor_obs` and `critic_obs`. A `fresh` layer is scaled for its fewer inputs."""
    every = getattr(policy.observation_space, "spaces", ())
    are_apart = set(config.actor_obs or every) != set(config.critic_obs or every)
    if are_apart and getattr(policy, "shared_lstm", False):
        raise RequestError(
            "With policy.shared_lstm the critic sees only what the actor does, and "
            "policy.actor_obs and policy.critic_obs differ. Give the critic an LSTM of its own."
        )
    for role, keys in (("actor", config.actor_obs), ("critic", config.critic_obs)):
        if keys is None or set(keys) == set(getattr(policy.observation_space, "spaces", [None])):
            continue
        columns = _checked_columns(policy, keys, f"policy.{role}_obs")
        if fresh:
            log.info("The %s sees only these observations: %s.", role, ", ".join(keys))
        for layer in _first_layers(policy, role):
            weight = _input_weight(layer)
            inputs = weight.shape[1]
            mask = torch.ones(inputs, device=weight.device)
            for key in columns.keys() - set(keys):
                mask[columns[key]] = 0
            weight.data *= mask
            if fresh and isinstance(layer, nn.Linear):  # an RNN's start does not depend on them
                seen = inputs - sum(_width(c) for k, c in columns.items() if k not in keys)
                weight.data *= math.sqrt(inputs / seen)
                layer.bias.data *= math.sqrt(inputs / seen)
            if fresh:
                weight.register_hook(GradientMask(mask))


def unseen_by_actor(policy: Any) -> list[str]:
    """Name the keys of the observations that a saved policy's actions do not depend on."""
    if not (columns := _columns(policy)) or not (layers := [*_first_layers(policy, "actor")]):
        return []
    weight = _input_weight(layers[0])
    return [key for key, where in columns.items() if not weight[:, where].any()]


def _input_weight(layer: nn.Module) -> Any:
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight_ih_l0


def _width(columns: slice) -> int:
    return int(columns.stop - columns.start)


def _columns(policy: Any) -> dict[str, slice] | None:
    """Find where each key lies among the features, if those are only the keys side by side."""
    extractor = getattr(policy, "actor", policy).features_extractor
    if type(extractor) is not CombinedExtractor:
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
    columns = _columns(policy)
    if columns is None or not all(any(_first_layers(policy, role)) for role in ("actor", "critic")):
        raise RequestError(
            f"{name} needs an actor and a critic that are SB3's own MLPs or LSTMs, with no images "
            "or features extractor of yours. Select the keys in your own network instead."
        )
    return columns


def _memory_of(policy: Any, role: str) -> nn.Module | None:
    """Return what reads the features before the MLP does, in a recurrent policy."""
    if not hasattr(policy, "lstm_actor"):
        return None
    layer: nn.Module = policy.lstm_actor
    if role == "critic" and not policy.shared_lstm:
        layer = policy.critic if policy.lstm_critic is None else policy.lstm_critic
    return layer.core if isinstance(layer, Rnn) else layer


def _first_layers(policy: Any, role: str) -> Iterator[nn.Module]:
    if (memory := _memory_of(policy, role)) is not None:
        is_known = type(memory) in (nn.Linear, nn.LSTM, nn.GRU)
        if is_known and not getattr(memory, "bidirectional", False):
            yield memory
        return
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
