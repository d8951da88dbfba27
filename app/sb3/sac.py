"""Soft actor-critic."""

from collections.abc import Sequence

import stable_baselines3 as sb3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor

from ..jit.transfer import rows_to_host
from ..learn import sac
from .algorithm import DeviceChecked, FastActorCritics
from .extra_loss import LossMethod, adds_nothing
from .off_policy import ActorCriticsEngine, stand_ins_with
from .support import Parts


class SACEngine(ActorCriticsEngine):
    """SAC's update."""

    stand_ins = stand_ins_with("tau", "target_entropy")
    loss_methods = (
        *ActorCriticsEngine.loss_methods,
        LossMethod("extra_ent_coef_loss", "ent_coef_optimizer", "ent_coef_loss"),
    )

    def parts(self) -> Parts:
        model = self.model
        optimizers = [model.actor.optimizer, model.critic.optimizer, model.ent_coef_optimizer]
        return Parts(
            networks=[model.policy, model.actor, model.critic, model.critic_target],
            optimizers=[optimizer for optimizer in optimizers if optimizer is not None],
            buffer=model.replay_buffer,
            targets=[model.critic_target],
            tensors=[self._temperature()],
        )

    def _read_parts(self) -> Sequence[object]:
        model = self.model
        networks = model.policy, model.actor, model.critic, model.critic_target
        optimizers = model.actor.optimizer, model.critic.optimizer, model.ent_coef_optimizer
        others = model.replay_buffer, vars(model.actor).get("action_dist"), self._temperature()
        return *networks, *optimizers, *others

    def _learns_temperature(self) -> bool:
        return self.model.ent_coef_optimizer is not None and self.model.log_ent_coef is not None

    def _temperature(self) -> Tensor:
        model = self.model
        tensor: Tensor = model.log_ent_coef if self._learns_temperature() else model.ent_coef_tensor
        return tensor

    def _read_hyper(self) -> sac.Hyper:
        model = self.model
        return sac.Hyper(float(model.tau), float(model.target_entropy), bool(model.use_sde))

    def _prepare(self) -> None:
        super()._prepare()
        model = self.model
        losses = sac.Losses(model.actor, model.critic, model.critic_target)
        temperature_optimizer = None
        if self._learns_temperature():
            temperature_optimizer = self._optimizer_for(model.ent_coef_optimizer)
        update = sac.Update(
            actor=model.actor,
            sample=self.jit.compiled(losses.sample),
            critic_loss=self.jit.compiled(losses.of_critics),
            actor_loss=self.jit.compiled(losses.of_actor),
            actor_optimizer=self._optimizer_for(model.actor.optimizer),
            critic_optimizer=self._optimizer_for(model.critic.optimizer),
            temperature_optimizer=temperature_optimizer,
            temperature=self._temperature(),
            target=self._target_of("critic", "batch_norm_stats"),
        )
        self._prepare_updates(update.run)

    def _train(self, *arguments: int) -> None:
        """Update the temperature, the critics and the actor on each of `gradient_steps` batches."""
        gradient_steps, batch_size = arguments
        self._begin_training()
        metrics = []
        for step, batch in enumerate(self._batches(gradient_steps, batch_size)):
            moves_target = step % self.model.target_update_interval == 0
            is_seen = self.reach.anywhere and step == gradient_steps - 1
            metrics.append(self._updates[moves_target, is_seen](*batch))
        self.model._n_updates += gradient_steps
        names = sac.METRICS if self._learns_temperature() else sac.METRICS[:-1]
        self._end_update(lambda: dict(zip(names, rows_to_host(metrics).mean(0), strict=False)))


class SAC(FastActorCritics, sb3.SAC, DeviceChecked, OffPolicyAlgorithm):
    """SB3's SAC, on the fast engine."""

    fast_engine_class = SACEngine

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take `gradient_steps` steps. It differs from the others' only in SB3's default."""
        super().train(gradient_steps, batch_size)

    @adds_nothing
    def extra_ent_coef_loss(self, batch: ReplayBufferSamples) -> Tensor | float:
        """Override this to add a scalar to the loss of the temperature, if that is learned."""
        return 0.0
