"""What PPO and A2C share: acting, and the terms of their losses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from .steps import Minibatch, Observations

# What an update reads of a rollout. All but the first two are (batch,).
COLUMNS = ("observations", "actions", "values", "log_probs", "advantages", "returns")
# What a policy with memory takes after the actions. Its batches are padded, and list their `rows`.
MEMORY_COLUMNS = ("lstm_states", "episode_starts")


class Policy(Protocol):
    """The part of SB3's `ActorCriticPolicy` that they call. `inputs` are such as action masks."""

    def __call__(
        self, observations: Observations, /, **inputs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return actions (batch, ...), values (batch, 1) and log-probabilities (batch,)."""

    def evaluate_actions(
        self, observations: Observations, actions: Tensor, /, *memory: Tensor, **inputs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return values (batch, 1), log-probabilities (batch,) and any entropies (batch,)."""


@dataclass(frozen=True)
class Hyper:
    """The hyperparameters that they share. In a recording each float is a tensor."""

    vf_coef: float
    ent_coef: float | None  # None for as long as it has been 0, which spares its gradient
    max_grad_norm: float
    normalize_advantage: bool
    discrete: bool  # whether an action is one choice
    policy_inputs: tuple[str, ...]  # the further columns that the policy takes, by name
    # Those of all the ranks' shares of the minibatch. None where there is one rank.
    advantage_mean: float | None = field(default=None, kw_only=True)
    advantage_std: float | None = field(default=None, kw_only=True)


def act(
    policy: Policy, names: Sequence[str], observations: Observations, *inputs: Tensor
) -> Tensor:
    """Sample actions. Return a row for each env: its value, its log-probability, its action.

    They are one tensor so that one transfer brings them all to the host.
    """
    with torch.no_grad():
        return as_rows(*policy(observations, **dict(zip(names, inputs, strict=False))))


def as_rows(actions: Tensor, values: Tensor, log_probs: Tensor, *more: Tensor) -> Tensor:
    """Join what a policy has returned, and any `more` of the shape (envs, any)."""
    flat = actions.reshape(len(values), -1).float()
    return torch.cat([values, log_probs[:, None], flat, *more], 1)


def evaluate(policy: Policy, hyper: Hyper, batch: Minibatch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values (batch,), the actions' log-probabilities (batch,), and the entropy loss."""
    actions = batch["actions"].long().flatten() if hyper.discrete else batch["actions"].float()
    inputs = {name: batch[name] for name in hyper.policy_inputs}
    memory = [batch[name] for name in MEMORY_COLUMNS if name in batch]
    evaluated = policy.evaluate_actions(batch["observations"], actions, *memory, **inputs)
    values = without_padding(batch, evaluated[0].flatten())
    log_probs = without_padding(batch, evaluated[1])
    if evaluated[2] is None:
        return values, log_probs, log_probs.mean()
    return values, log_probs, -without_padding(batch, evaluated[2]).mean()


def without_padding(batch: Minibatch, column: Tensor) -> Tensor:
    """Return those rows of a column that are the batch's real ones."""
    return column.index_select(0, batch["rows"]) if "rows" in batch else column


def total_loss(
    hyper: Hyper, policy_loss: Tensor, value_loss: Tensor, entropy_loss: Tensor
) -> Tensor:
    """Weigh the three terms."""
    loss = policy_loss + hyper.vf_coef * value_loss
    if hyper.ent_coef is None:
        return loss
    return loss + hyper.ent_coef * entropy_loss


def advantages_of(hyper: Hyper, batch: Minibatch) -> Tensor:
    """Return a minibatch's advantages, standardised if the hyperparameters ask for that."""
    advantages = batch["advantages"]
    if not hyper.normalize_advantage:
        return advantages
    if hyper.advantage_mean is None or hyper.advantage_std is None:
        return standardised(advantages)
    return (advantages - hyper.advantage_mean) / (hyper.advantage_std + 1e-8)


def standardised(advantages: Tensor) -> Tensor:
    """Scale the advantages (batch,) to a mean of 0 and a standard deviation of 1."""
    centred = advantages - advantages.mean()
    variance = (centred**2).sum() / (len(centred) - 1)
    return centred / (variance.sqrt() + 1e-8)
