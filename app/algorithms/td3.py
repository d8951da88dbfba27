"""TD3, and DDPG, which SB3 defines as TD3 with one critic, no delay and no target noise."""

from collections.abc import Iterator, Sequence

import torch
from stable_baselines3 import DDPG, TD3
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import polyak_update
from torch import Tensor

from ..engine.guards import Parts
from ..engine.optimizer import minimise
from ..engine.transfer import Value, rows_to_host
from .off_policy import Batch, FastActorCritics, TargetUpdater, squared_error

_NETWORKS = ("actor", "actor_target", "critic", "critic_target")


class FastTD3(FastActorCritics, TD3):
    """SB3's TD3 on the fast engine."""

    def read_parts(self) -> Sequence[object]:
        networks = self.policy, self.actor, self.actor_target, self.critic, self.critic_target
        optimizers = self.actor.optimizer, self.critic.optimizer
        return *networks, *optimizers, self.replay_buffer, *self.policy._modules.values()

    def parts(self) -> Parts:
        return Parts(
            self.policy,
            [self.policy, self.actor],
            self.replay_buffer,
            [self.actor.optimizer, self.critic.optimizer],
            {name: getattr(self, name) for name in _NETWORKS},
            [self.actor_target, self.critic_target],
        )

    def _vectors(self) -> Iterator[list[Tensor]]:
        yield from super()._vectors()
        yield list(self.actor_target.parameters())

    def _prepare(self) -> None:
        super()._prepare()
        self._actor_updater = TargetUpdater(self.actor_target, self.actor, self._flat)
        self._losses = [*map(self._runner.compiled, (self._critic_loss, self._actor_loss))]

    def _exploration_actions(self, observations: PyTorchObs, *weights: Tensor) -> Tensor:
        actions: Tensor = self.actor(observations)
        return actions

    def _critic_loss(self, batch: Batch) -> Tensor:
        observations, actions, rewards, next_observations, discounts = batch
        with torch.no_grad():
            noise = torch.randn(actions.shape, device=self.device) * self.target_policy_noise
            noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
            next_actions = (self.actor_target(next_observations) + noise).clamp(-1, 1)
            next_values = self._target_critics(next_observations, next_actions).amin(0)
            targets = rewards + discounts * next_values
        return squared_error(self._critics(observations, actions), targets)

    def _actor_loss(self, batch: Batch) -> Tensor:
        return -self._critics(batch[0], self.actor(batch[0]), first=True).mean()

    def _update(self, move_targets: bool, exposed: bool, *batch: Value) -> Tensor:
        critic_loss_of, actor_loss_of = self._losses
        losses = [critic_loss_of(batch)]
        minimise(self._critic_optimizer, losses[0])
        if move_targets:  # the actor is delayed along with them
            losses.append(actor_loss_of(batch))
            minimise(self._actor_optimizer, losses[1], self._critic_optimizer if exposed else None)
            self._critic_updater.update(self.tau)
            self._actor_updater.update(self.tau)
            if not self._flat:
                polyak_update(self.critic_batch_norm_stats, self.critic_batch_norm_stats_target, 1)
                polyak_update(self.actor_batch_norm_stats, self.actor_batch_norm_stats_target, 1)
        return torch.stack([losses[0], losses[-1]]).detach()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Update the critics on each batch, and the actor and targets every `policy_delay`."""
        if not self._check(updating=True):
            return super().train(gradient_steps, batch_size)
        self._begin_training()
        metrics, with_actor = [], []
        for step, batch in enumerate(self._batches(gradient_steps, batch_size)):
            self._n_updates += 1
            with_actor.append(self._n_updates % self.policy_delay == 0)
            exposed = self._watched and with_actor[-1] and step == gradient_steps - 1
            metrics.append(self._updates[with_actor[-1], exposed](*batch))
        critic_losses, actor_losses = rows_to_host(metrics).T
        of_actor = {"actor_loss": actor_losses[with_actor].mean()} if any(with_actor) else {}
        return self._end_training(critic_loss=critic_losses.mean(), **of_actor)


class FastDDPG(FastTD3, DDPG):
    """SB3's DDPG on the fast engine."""
