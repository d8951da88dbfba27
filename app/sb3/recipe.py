"""PPO as rsl_rl has it, which is what GPU simulators' tasks are tuned for.

Each difference from SB3's is an option of its own. None of them shows in the saved model.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, SupportsFloat

import torch
from stable_baselines3.common.distributions import DiagGaussianDistribution

from ..config.algorithms import Adaptive, WithRecipe
from ..errors import RequestError
from ..learn import ppo
from ..learn.actor_critic import COLUMNS, standardised
from ..learn.steps import GradientStep, Loss
from ..learn.storage import take
from ..trees import Tree, tree_map
from .buffers import as_rollout_samples, rollout_of
from .lazy import stock_class_of
from .ppo import PPOEngine

_DESIRED_KL = 0.01
_RATE_FACTOR = 1.5
_LOWEST_RATE = 1e-5
_HIGHEST_RATE = 1e-2
_ROUNDING = 1e-7  # the KL of a policy that has not changed yet, which says nothing about the rate


class RecipeEngine(PPOEngine):
    """PPO's update with those options. SB3 has none of them, so it also runs with no back end."""

    def __init__(self, model: Any, settings: WithRecipe) -> None:
        super().__init__(model)
        is_plain = stock_class_of(model.rollout_buffer) in self.buffer_classes
        if model.needs_next_observations and not is_plain:
            raise RequestError(
                "With rsl_rl's recipe, needs_next_observations is only for SB3's own rollout "
                "buffers. Use the batch's observations."
            )
        is_gaussian = type(model.policy.action_dist) is DiagGaussianDistribution
        self._settings = settings
        self._adapts_rate = isinstance(settings.learning_rate, Adaptive)
        self._reads_each_kl = self._adapts_rate
        self._has_exact_kl = self._adapts_rate and is_gaussian
        self._has_linear_std = bool(settings.linear_std) and is_gaussian
        self._over_rollout = settings.normalize_advantage == "rollout"
        self._whole: list[Tree] = []  # the rollout's columns, during an update

    def _train_on_sb3(self, sb3s_train: Callable[..., None], *arguments: int) -> None:
        self._train_without_backend()

    def _step_for(self, loss: Loss) -> GradientStep:
        policy = self.model.policy
        groups = [list(policy.parameters())]
        if self._settings.clip_networks_apart:
            critic = [*policy.mlp_extractor.value_net.parameters(), *policy.value_net.parameters()]
            if not policy.share_features_extractor:
                critic += policy.vf_features_extractor.parameters()
            for layer in map(policy._modules.get, ("lstm_critic", "critic")):  # a recurrent one's
                critic += () if layer is None else layer.parameters()
            of_critic = set(map(id, critic))
            groups = [[each for each in groups[0] if id(each) not in of_critic], critic]
        log_std = policy.log_std if self._has_linear_std else None
        columns = (*self._columns, *(ppo.GAUSSIAN_COLUMNS if self._has_exact_kl else ()))
        return ppo.RecipeStep(loss, self._optimizer_for(policy.optimizer), columns, groups, log_std)

    def _read_hyper(self) -> ppo.Hyper:
        hyper = super()._read_hyper()
        return replace(
            hyper,
            normalize_advantage=hyper.normalize_advantage and not self._over_rollout,
            pessimistic_value_clip=bool(self._settings.pessimistic_value_clip),
        )

    def _ask_schedules(self) -> None:
        if self._adapts_rate:  # the optimiser has it, and a checkpoint saves it there
            self._read_clip_ranges()
        else:
            super()._ask_schedules()

    def _follow_kl(self, metrics: Sequence[float]) -> None:
        if not self._adapts_rate:
            return
        kl = metrics[-1] if self._has_exact_kl else metrics[0]
        desired = self._settings.desired_kl or _DESIRED_KL
        for group in self.model.policy.optimizer.param_groups:
            if kl > 2 * desired:
                group["lr"] = max(_LOWEST_RATE, group["lr"] / _RATE_FACTOR)
            elif _ROUNDING < kl < desired / 2:
                group["lr"] = min(_HIGHEST_RATE, group["lr"] * _RATE_FACTOR)
        self.jit.hyperparameters.refresh(self.jit.hyperparameters.values)

    def _epoch(self, number: int) -> Iterator[Sequence[Tree]]:
        if number == 0:
            self._whole = self._whole_rollout()
        columns = self._whole
        if number and not self._settings.shuffle_once:
            order = torch.randperm(len(columns[1]), device=self.model.device)
            columns = take(columns, order)
        constants = [self._old_log_std] if self._has_exact_kl else []
        end = len(columns) - bool(self.next_observations)  # which stay last
        batches = _slices(columns, self._share_of(self.model.batch_size))
        return ([*batch[:end], *constants, *batch[end:]] for batch in batches)

    @torch.no_grad()
    def _whole_rollout(self) -> list[Tree]:
        """Shuffle the rollout, and add the distribution that each of its actions came from."""
        policy = self.model.policy
        samples, *following = self._shuffled()
        if self._over_rollout:
            samples = samples._replace(advantages=self._standardised_whole(samples.advantages))
        if not self._has_exact_kl:
            return [*samples, *following]
        pieces = _slices([samples.observations], self._share_of(self.model.batch_size))
        with self.jit.skipping_validation():
            means = [policy._predict(observations, deterministic=True) for [observations] in pieces]
        self._old_log_std = policy.log_std.clone()
        return [*samples, torch.cat(means), *following]

    def _standardised_whole(self, advantages: Tree) -> Tree:
        if self.jit.ranks is None:
            return standardised(advantages)
        [(mean, std)] = self._pooled_moments([advantages])
        return (advantages - mean) / (std + 1e-8)

    def _shuffled(self) -> list[Any]:
        """Return the rollout's samples, and their next observations if those are needed."""
        buffer = self.model.rollout_buffer
        if self.next_observations is None:
            return list(buffer.get(None))
        [batch] = rollout_of(buffer).minibatches(COLUMNS, None, self.next_observations.rows)
        *columns, following = self._as_tensors(batch)
        return [as_rollout_samples(columns), following]

    def _end_training(self, **metrics: SupportsFloat) -> None:
        self._whole = []
        if self._adapts_rate:
            metrics["learning_rate"] = self.model.policy.optimizer.param_groups[0]["lr"]
        super()._end_training(**metrics)


def _slices(columns: Sequence[Tree], size: int) -> Iterator[list[Tree]]:
    first = columns[0]
    count = len(next(iter(first.values())) if isinstance(first, dict) else first)
    for start in range(0, count, size):
        yield [tree_map(itemgetter(slice(start, start + size)), column) for column in columns]
