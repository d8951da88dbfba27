"""PPO as rsl_rl has it, which is what GPU simulators' tasks are tuned for.

Each difference from SB3's is an option of its own. None of them shows in the saved model.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from ..config.algorithms import Adaptive, Ppo
from ..engine.buffers import each
from ..engine.device_buffers import take
from ..engine.optimizer import TorchOptimizer
from ..engine.transfer import Value, rows_to_host, to_host
from .on_policy import forward, standardised
from .ppo import PPOEngine

_DESIRED_KL = 0.01
_RATE_FACTOR, _LOWEST_RATE, _HIGHEST_RATE = 1.5, 1e-5, 1e-2
_SMALLEST_STD = 1e-6
_ROUNDING = 1e-7  # the KL of a policy that has not changed yet, which says nothing about the rate


class RecipeEngine(PPOEngine):
    """PPO's update with those options. SB3 has none of them, so it also runs with no back end."""

    def __init__(self, model: Any, settings: Ppo) -> None:
        super().__init__(model)
        self._adaptive = isinstance(settings.learning_rate, Adaptive)
        self._desired_kl = settings.desired_kl or _DESIRED_KL
        self._over_rollout = settings.normalize_advantage == "rollout"
        self._pessimistic = bool(settings.pessimistic_value_clip)
        self._apart, self._once = bool(settings.clip_networks_apart), bool(settings.shuffle_once)
        gaussian = type(model.policy.action_dist) is DiagGaussianDistribution
        self._linear_std = bool(settings.linear_std) and gaussian
        self._exact_kl = self._adaptive and gaussian

    def _train_on_sb3(self, sb3s_train: Callable[..., None], *arguments: int) -> None:
        self._optimizer = TorchOptimizer(self.policy.optimizer, self.policy)
        self._loss_and_metrics, self._with_entropy = self._loss, True
        self._differentiate, self._step = self._gradient, self._apply  # type: ignore[assignment]
        self._train()

    def _train(self, *_: int) -> None:
        clips = self._read_clip_ranges()
        self._begin_training()
        metrics: list[Value] = []
        whole, last_epoch = self._whole_rollout(), 0
        for epoch in range(self.n_epochs):
            last_epoch = len(metrics)
            self.model._n_updates += 1
            if not all(self._learn_from(batch, metrics) for batch in self._epoch(whole, epoch)):
                break
        kls, losses, *others = rows_to_host(metrics).T
        names = ("policy_gradient_loss", "value_loss", "entropy_loss", "clip_fraction")
        means = dict(zip(names, map(np.mean, others), strict=False))
        if self._adaptive:
            means["learning_rate"] = self.policy.optimizer.param_groups[0]["lr"]
        self._end_training(approx_kl=kls[last_epoch:].mean(), loss=losses[-1], **means, **clips)

    def _learn_from(self, batch: Sequence[Value], metrics: list[Value]) -> bool:
        """Take one gradient step, unless the KL has passed `target_kl`."""
        metrics.append(self._differentiate(*batch))
        if self._adaptive or self.target_kl is not None:
            approximate, *_, kl = to_host(metrics[-1]).tolist()  # this waits for the device
            if self.target_kl is not None and approximate > 1.5 * self.target_kl:
                return False
            self._adapt_rate(kl)
        if extra := self._extras.get("extra_loss"):
            self._apply(self._extra_for(extra, self._samples_class(*batch[:6])))
        else:
            self._step()
        return True

    def _adapt_rate(self, kl: float) -> None:
        for group in self.policy.optimizer.param_groups if self._adaptive else ():
            if kl > 2 * self._desired_kl:
                group["lr"] = max(_LOWEST_RATE, group["lr"] / _RATE_FACTOR)
            elif _ROUNDING < kl < self._desired_kl / 2:
                group["lr"] = min(_HIGHEST_RATE, group["lr"] * _RATE_FACTOR)
        self._runner.hyperparameters.refresh()

    def _set_learning_rate(self) -> None:
        if not self._adaptive:  # or else the optimiser has it, and a checkpoint saves it there
            self.model._update_learning_rate(self.policy.optimizer)

    @torch.no_grad()
    def _whole_rollout(self) -> list[Value]:
        """Shuffle the rollout, and add the distribution that each of its actions came from."""
        [samples] = self.rollout_buffer.get(None)
        self._samples_class = type(samples)
        if self._over_rollout:
            samples = samples._replace(advantages=standardised(samples.advantages))
        if not self._exact_kl:
            return list(samples)
        pieces = _slices([samples.observations], self.batch_size)
        means = [
            self.policy._predict(observations, deterministic=True) for [observations] in pieces
        ]
        self._old_log_std = self.policy.log_std.clone()
        return [*samples, torch.cat(means)]

    def _epoch(self, whole: list[Value], epoch: int) -> Iterator[Sequence[Value]]:
        if epoch and not self._once:
            order = torch.randperm(len(whole[1]), device=self.device)
            whole = [take(column, order) for column in whole]
        constants = [self._old_log_std] if self._exact_kl else []
        return ([*batch, *constants] for batch in _slices(whole, self.batch_size))

    def _loss(self, observations: PyTorchObs, *batch: Tensor) -> tuple[Tensor, Tensor]:
        actions, old_values, old_log_probs, advantages, returns, *old = batch
        values, log_probs, entropy_loss, mean = self._evaluate(observations, actions)
        if self.normalize_advantage and not self._over_rollout and len(advantages) > 1:
            advantages = standardised(advantages)
        policy_loss, approximate_kl, clipped = self._surrogate(
            log_probs - old_log_probs, advantages
        )

        errors = (values - returns) ** 2
        if self._clips_values:
            nearby = old_values + (values - old_values).clamp(-self._value_clip, self._value_clip)
            of_nearby = (nearby - returns) ** 2
            errors = torch.maximum(errors, of_nearby) if self._pessimistic else of_nearby
        value_loss = errors.mean()
        loss = self._total_loss(policy_loss, entropy_loss, value_loss)

        with torch.no_grad():
            kl = _gaussian_kl(old[0], old[1], mean, self.policy.log_std) if old else approximate_kl
            parts = [approximate_kl, loss, policy_loss, value_loss, entropy_loss, clipped, kl]
            return loss, torch.stack(parts)

    def _evaluate(self, observations: PyTorchObs, actions: Tensor) -> tuple[Tensor, ...]:
        """Return the values, the log-probabilities, the entropy loss, and a Gaussian's mean."""
        distribution: Any
        if self.backend:
            distribution, values = forward(self.policy, observations)
            log_probs, entropy = distribution.log_prob(actions), distribution.entropy()
        else:
            one_choice = self.action_space.shape == ()
            taken = actions.long().flatten() if one_choice else actions
            values, log_probs, entropy = self.policy.evaluate_actions(observations, taken)
            distribution = self.policy.action_dist.distribution
        entropy_loss = log_probs.mean() if entropy is None else -entropy.mean()
        return (
            values.flatten(),
            log_probs,
            entropy_loss,
            distribution.mean if self._exact_kl else values,
        )

    def _apply(self, extra: Tensor | None = None) -> Tensor:
        self._optimizer.step(None, extra, self._edit_gradients)
        if self._linear_std:
            std = self.policy.log_std.data
            std.copy_(std.clamp(min=_SMALLEST_STD).log())
        return torch.empty(0, device=self.device)

    def _edit_gradients(self, gradient_of: Callable[[Tensor], Tensor | None]) -> None:
        """Clip them. With `linear_std`, `log_std` holds the deviation itself during the step."""
        policy = self.policy
        if self._linear_std:
            std = policy.log_std.data
            std.copy_(std.exp())
            if (gradient := gradient_of(policy.log_std)) is not None:
                gradient /= std
        critic = [*policy.mlp_extractor.value_net.parameters(), *policy.value_net.parameters()]
        if not policy.share_features_extractor:
            critic += policy.vf_features_extractor.parameters()
        apart = set(map(id, critic if self._apart else ()))
        for of_critic in {False, bool(apart)}:
            found = (gradient_of(p) for p in policy.parameters() if (id(p) in apart) == of_critic)
            if gradients := [gradient for gradient in found if gradient is not None]:
                norm = torch.linalg.vector_norm(torch.cat([each.flatten() for each in gradients]))
                scale = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
                for gradient in gradients:
                    gradient *= scale


def _slices(columns: Sequence[Value], size: int) -> Iterator[list[Value]]:
    first = columns[0]
    count = len(next(iter(first.values())) if isinstance(first, dict) else first)
    for start in range(0, count, size):
        yield [each(itemgetter(slice(start, start + size)), column) for column in columns]


def _gaussian_kl(old_mean: Tensor, old_log_std: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """Return the mean divergence of the policy from the one that acted."""
    shift = old_log_std - log_std
    distances = ((old_mean - mean) ** 2).mean(0) * (-2 * log_std).exp()
    return 0.5 * ((2 * shift).exp() - 1 - 2 * shift + distances).sum()
