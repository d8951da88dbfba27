"""TD3, and DDPG, which SB3 defines as TD3 with one critic, no delay and no target noise."""

from collections.abc import Iterator, Sequence
from typing import SupportsFloat

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import polyak_update
from torch import Tensor

from ..engine.obstacles import Parts
from ..engine.transfer import Value, rows_to_host
from .accelerated import AcceleratedActorCritics, Placed
from .off_policy import ActorCriticsEngine, Batch, TargetUpdater, squared_error

_NETWORKS = ("actor", "actor_target", "critic", "critic_target")


class TD3Engine(ActorCriticsEngine):
    """TD3's update."""

    def read_parts(self) -> Sequence[object]:
        model = self.model
        networks = model.policy, model.actor, model.actor_target, model.critic, model.critic_target
        optimizers = model.actor.optimizer, model.critic.optimizer
        return *networks, *optimizers, model.replay_buffer, *model.policy._modules.values()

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
        self._minimise(self._critic_optimizer, losses[0], "extra_critic_loss")
        if move_targets:  # the actor is delayed along with them
            losses.append(actor_loss_of(batch))
            also = self._critic_optimizer if exposed else None
            self._minimise(self._actor_optimizer, losses[1], "extra_actor_loss", also)
            self._critic_updater.update(self.tau)
            self._actor_updater.update(self.tau)
            if not self._flat:
                polyak_update(self.critic_batch_norm_stats, self.critic_batch_norm_stats_target, 1)
                polyak_update(self.actor_batch_norm_stats, self.actor_batch_norm_stats_target, 1)
        return torch.stack([losses[0], losses[-1]]).detach()

    def _train(self, *arguments: int) -> None:
        """Update the critics on each batch, and the actor and targets every `policy_delay`."""
        gradient_steps, batch_size = arguments
        self._begin_training()
        metrics, with_actor = [], []
        for step, batch in enumerate(self._batches(gradient_steps, batch_size)):
            self.model._n_updates += 1
            with_actor.append(self.model._n_updates % self.policy_delay == 0)
            exposed = self._watched and with_actor[-1] and step == gradient_steps - 1
            metrics.append(self._updates[with_actor[-1], exposed](*batch))

        def read_metrics() -> dict[str, SupportsFloat]:
            critic_losses, actor_losses = rows_to_host(metrics).T
            of_actor = {"actor_loss": actor_losses[with_actor].mean()} if any(with_actor) else {}
            return {"critic_loss": critic_losses.mean(), **of_actor}

        self._end_update(read_metrics)


class TD3(AcceleratedActorCritics, sb3.TD3, Placed, OffPolicyAlgorithm):
    """SB3's TD3, on the fast engine."""

    fast_engine_class = TD3Engine


class DDPG(TD3, sb3.DDPG):
    """SB3's DDPG, on the fast engine."""
