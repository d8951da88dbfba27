"""Soft actor-critic."""

from functools import partial
from typing import Any

import torch
from stable_baselines3 import SAC
from torch import Tensor

from app.algorithms.backends.program import rows_to_host
from app.algorithms.fast.critics import Critics, follow, layer_stacks, squared_error
from app.algorithms.fast.distributions import (
    Gaussian,
    StateDependent,
    squash_correction,
    weights_std,
)
from app.algorithms.fast.off_policy import FastOffPolicy


class FastSAC(FastOffPolicy, SAC):
    actor: Any

    def _prepare(self) -> None:
        super()._prepare()
        self._actor_optimizer = self._flatten(self.actor.optimizer)
        self._critic_optimizer = self._flatten(self.critic.optimizer, layer_stacks(self.critic))
        self._temperature_optimizer = self.ent_coef_optimizer and self._flatten(
            self.ent_coef_optimizer
        )
        self._critics = Critics(self.critic, self._critic_optimizer.stacked)
        self._targets = Critics(self.critic_target)
        parts: list[Any] = [self._sample, self._critic_loss, self._actor_loss]
        self._parts = [self.backend.compiled(part) for part in parts]
        self._updates = [self._program(partial(self._update, flag)) for flag in (False, True)]

    def _sample(self, observations: Any, *weights: Tensor) -> tuple[Tensor, Tensor]:
        """Actions, and their log-probabilities as a column."""
        mean, log_std, extra = self.actor.get_action_dist_params(observations)
        if self.use_sde:
            noisy = StateDependent(
                self.actor.action_dist, mean, log_std, extra["latent_sde"], *weights
            )
            actions = noisy.sample()
            return actions, noisy.log_prob(actions)[:, None]
        gaussian = Gaussian(mean, log_std)
        unsquashed = gaussian.sample()
        actions = unsquashed.tanh()
        return actions, (gaussian.log_prob(unsquashed) - squash_correction(actions))[:, None]

    def _choose(self, observations: Any, *weights: Tensor) -> Tensor:
        return self._sample(observations, *weights)[0]

    def _critic_loss(self, batch: Any, temperature: Tensor, *weights: Tensor) -> Tensor:
        observations, actions, rewards, next_observations, discounts = batch
        with torch.no_grad():
            next_actions, log_probs = self._sample(next_observations, *weights)
            next_values = self._targets(next_observations, next_actions).amin(0)
            targets = rewards + discounts * (next_values - temperature * log_probs)
        return 0.5 * squared_error(self._critics(observations, actions), targets)

    def _actor_loss(self, observations: Any, actions: Tensor, entropy_term: Tensor) -> Tensor:
        return (entropy_term - self._critics(observations, actions, for_actor=True).amin(0)).mean()

    def _update(self, move_targets: bool, *batch: Any) -> Tensor:
        sample, critic_loss_of, actor_loss_of = self._parts
        weights = []
        if self.use_sde:
            std = weights_std(self.actor.action_dist, self.actor.log_std)
            weights.append(std * torch.randn(std.shape, device=self.device))
            torch.randn(
                std.shape, device=self.device
            )  # SB3 draws a second matrix, and never uses it
        actions, log_probs = sample(batch[0], *weights)

        if self._temperature_optimizer and self.log_ent_coef is not None:
            temperature = self.log_ent_coef.detach().exp()
            temperature_loss = -(
                self.log_ent_coef * (log_probs.detach() + self.target_entropy)
            ).mean()
            self._temperature_optimizer.minimise(temperature_loss)
        else:
            temperature = temperature_loss = self.ent_coef_tensor

        critic_loss = critic_loss_of(batch, temperature, *weights)
        self._critic_optimizer.minimise(critic_loss)
        actor_loss = actor_loss_of(batch[0], actions, temperature * log_probs)
        self._actor_optimizer.minimise(actor_loss)
        if move_targets:
            follow(self.critic_target, self.critic, self.tau)
        return torch.stack([temperature.sum(), actor_loss, critic_loss, temperature_loss]).detach()

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        self._begin_training()
        figures = [
            self._updates[step % self.target_update_interval == 0](*batch)
            for step, batch in enumerate(self._batches(gradient_steps, batch_size))
        ]
        self._n_updates += gradient_steps
        names = ["ent_coef", "actor_loss", "critic_loss"]
        names += ["ent_coef_loss"] if self._temperature_optimizer else []
        self._record(**dict(zip(names, rows_to_host(figures).mean(0), strict=False)))
