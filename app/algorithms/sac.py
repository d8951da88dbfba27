"""Soft actor-critic."""

from collections.abc import Sequence
from typing import Any

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.distributions import (
    SquashedDiagGaussianDistribution,
    StateDependentNoiseDistribution,
)
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs, ReplayBufferSamples
from stable_baselines3.common.utils import polyak_update
from torch import Tensor

from ..engine.distributions import (
    Gaussian,
    LatestDistribution,
    StateDependent,
    exploration_weights,
    squash_correction,
    weights_std,
)
from ..engine.extra_loss import Hook, adds_nothing
from ..engine.obstacles import Parts
from ..engine.transfer import Array, Value, rows_to_host
from .accelerated import AcceleratedActorCritics, Placed
from .off_policy import ActorCriticsEngine, Batch, squared_error


class SACEngine(ActorCriticsEngine):
    """SAC's update."""

    hooks = (
        *ActorCriticsEngine.hooks,
        Hook("extra_ent_coef_loss", "ent_coef_optimizer", "ent_coef_loss"),
    )

    def read_parts(self) -> Sequence[object]:
        model = self.model
        policy, actor, critic = model.policy, model.actor, model.critic
        networks = policy, actor, actor.action_dist, model.use_sde, critic, model.critic_target
        optimizers = actor.optimizer, critic.optimizer, model.ent_coef_optimizer
        return *networks, *optimizers, model.replay_buffer, *policy._modules.values()

    def parts(self) -> Parts:
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        return Parts(
            self.policy,
            [self.policy, self.actor, self.actor.action_dist],
            self.replay_buffer,
            [optimizer for optimizer in optimizers if optimizer is not None],
            {"actor": self.actor, "critic": self.critic, "critic_target": self.critic_target},
            [self.critic_target],
            [StateDependentNoiseDistribution if self.use_sde else SquashedDiagGaussianDistribution],
        )

    def _prepare(self) -> None:
        super()._prepare()
        learned = self.ent_coef_optimizer
        self._temperature_optimizer = learned and self._optimizer_for(learned)
        parts: list[Any] = [self._sample, self._critic_loss, self._actor_loss]
        self._losses = [self._runner.compiled(part) for part in parts]

    def _distribution(self, observations: PyTorchObs, *weights: Tensor) -> Gaussian:
        mean, log_std, extra = self.actor.get_action_dist_params(observations)
        if not weights:
            return Gaussian(mean, log_std)
        return StateDependent(self.actor.action_dist, mean, log_std, extra["latent_sde"], *weights)

    def _exploration_actions(self, observations: PyTorchObs, *weights: Tensor) -> Tensor:
        drawn = self._distribution(observations, *weights).sample()
        return drawn if weights else drawn.tanh()

    def _explore(self, observations: Value, *weights: Tensor) -> Array:
        distribution = self.actor.action_dist
        if self._watched:
            distribution.distribution = LatestDistribution(self.actor, observations)
        return super()._explore(observations, *exploration_weights(distribution, self.n_envs))

    def _sample(self, observations: PyTorchObs, *weights: Tensor) -> tuple[Tensor, Tensor]:
        """Sample actions, and return them with their log-probabilities as a column."""
        distribution = self._distribution(observations, *weights)
        drawn = distribution.sample()
        if weights:
            return drawn, distribution.log_prob(drawn)[:, None]
        actions = drawn.tanh()
        return actions, (distribution.log_prob(drawn) - squash_correction(actions))[:, None]

    def _critic_loss(self, batch: Batch, temperature: Tensor, *weights: Tensor) -> Tensor:
        observations, actions, rewards, next_observations, discounts = batch
        with torch.no_grad():
            next_actions, log_probs = self._sample(next_observations, *weights)
            next_values = self._target_critics(next_observations, next_actions).amin(0)
            targets = rewards + discounts * (next_values - temperature * log_probs)
        return 0.5 * squared_error(self._critics(observations, actions), targets)

    def _actor_loss(self, batch: Batch, actions: Tensor, entropy_term: Tensor) -> Tensor:
        return (entropy_term - self._critics(batch[0], actions).amin(0)).mean()

    def _update(self, move_targets: bool, exposed: bool, *batch: Value) -> Tensor:
        sample, critic_loss_of, actor_loss_of = self._losses
        weights = []
        if self.use_sde:
            std = weights_std(self.actor.action_dist, self.actor.log_std)
            weights.append(std * torch.randn(std.shape, device=self.device))
            torch.randn(std.shape, device=self.device)  # SB3 draws a second one, and never uses it
        actions, log_probs = sample(batch[0], *weights)

        if self._temperature_optimizer and self.log_ent_coef is not None:
            temperature = self.log_ent_coef.detach().exp()
            shortfall = log_probs.detach() + self.target_entropy
            temperature_loss = -(self.log_ent_coef * shortfall).mean()
            self._minimise(self._temperature_optimizer, temperature_loss, "extra_ent_coef_loss")
        else:
            temperature = self.ent_coef_tensor
            temperature_loss = temperature.sum()

        critic_loss = critic_loss_of(batch, temperature, *weights)
        self._minimise(self._critic_optimizer, critic_loss, "extra_critic_loss")
        actor_loss = actor_loss_of(batch, actions, temperature * log_probs)
        also = self._critic_optimizer if exposed else None
        self._minimise(self._actor_optimizer, actor_loss, "extra_actor_loss", also)
        if move_targets:
            self._critic_updater.update(self.tau)
            if not self._flat:
                polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
        return torch.stack([temperature.sum(), actor_loss, critic_loss, temperature_loss]).detach()

    def _train(self, *arguments: int) -> None:
        """Update the temperature, the critics and the actor on each of `gradient_steps` batches."""
        gradient_steps, batch_size = arguments
        self._begin_training()
        metrics = []
        for step, batch in enumerate(self._batches(gradient_steps, batch_size)):
            exposed = self._watched and step == gradient_steps - 1
            metrics.append(self._updates[step % self.target_update_interval == 0, exposed](*batch))
        self.model._n_updates += gradient_steps
        names = ["ent_coef", "actor_loss", "critic_loss"]
        names += ["ent_coef_loss"] if self._temperature_optimizer else []
        self._end_update(lambda: dict(zip(names, rows_to_host(metrics).mean(0), strict=False)))


class SAC(AcceleratedActorCritics, sb3.SAC, Placed, OffPolicyAlgorithm):
    """SB3's SAC, on the fast engine."""

    fast_engine_class = SACEngine

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take `gradient_steps` steps. It differs from the others' only in SB3's default."""
        super().train(gradient_steps, batch_size)

    @adds_nothing
    def extra_ent_coef_loss(self, batch: ReplayBufferSamples) -> Tensor | float:
        """Override this to add a scalar to the loss of the temperature, if that is learned."""
        return 0.0
