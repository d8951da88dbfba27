"""Soft actor-critic."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar, SupportsFloat

import stable_baselines3 as sb3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor, nn

from ..jit.transfer import rows_to_host
from ..learn import sac
from .algorithm import DeviceChecked, FastActorCritics
from .extra_loss import LossMethod
from .off_policy import ActorCriticsEngine, mean_of, stand_ins_with
from .overrides import adds_nothing
from .support import Parts


class SoftEngine(ActorCriticsEngine):
    """The base of the engines that weigh the policy's entropy by a temperature."""

    stand_ins = stand_ins_with("tau", "target_entropy")
    loss_methods = (
        *ActorCriticsEngine.loss_methods,
        LossMethod("extra_ent_coef_loss", "ent_coef_optimizer", "ent_coef_loss"),
    )

    def parts(self) -> Parts:
        model = self.model
        optimizers = [model.actor.optimizer, model.critic.optimizer, model.ent_coef_optimizer]
        return Parts(
            networks=[model.policy, model.actor, model.critic, *self._targets()],
            optimizers=[optimizer for optimizer in optimizers if optimizer is not None],
            buffer=model.replay_buffer,
            targets=self._targets(),
            tensors=[self._temperature()],
        )

    def _read_parts(self) -> Sequence[object]:
        model = self.model
        networks = model.policy, model.actor, model.critic, *self._targets()
        optimizers = model.actor.optimizer, model.critic.optimizer, model.ent_coef_optimizer
        others = model.replay_buffer, vars(model.actor).get("action_dist"), self._temperature()
        return *networks, *optimizers, *others

    def _targets(self) -> Sequence[nn.Module]:
        return ()

    def _learns_temperature(self) -> bool:
        return self.model.ent_coef_optimizer is not None and self.model.log_ent_coef is not None

    def _is_temperature_a_logarithm(self) -> bool:
        return self._learns_temperature()

    def _temperature(self) -> Tensor:
        name = "log_ent_coef" if self._is_temperature_a_logarithm() else "ent_coef_tensor"
        tensor: Tensor = getattr(self.model, name)
        return tensor

    def _make_temperature(self) -> sac.Temperature:
        optimizer = None
        if self._learns_temperature():
            optimizer = self._optimizer_for(self.model.ent_coef_optimizer)
        return sac.Temperature(self._temperature(), self._is_temperature_a_logarithm(), optimizer)

    def _metric_names(self) -> Sequence[str]:
        return sac.METRICS if self._learns_temperature() else sac.METRICS[:-1]

    def _read_hyper(self) -> sac.Hyper:
        model = self.model
        return sac.Hyper(float(model.tau), float(model.target_entropy), bool(model.use_sde))


class SACEngine(SoftEngine):
    """SAC's update."""

    losses_class: ClassVar[type[sac.Losses]] = sac.Losses

    def _targets(self) -> Sequence[nn.Module]:
        return (self.model.critic_target,)

    def _prepare(self) -> None:
        super()._prepare()
        model = self.model
        losses = self.losses_class(model.actor, model.critic, model.critic_target)
        update = sac.Update(
            actor=model.actor,
            sample=self.jit.compiled(partial(sac.sample, model.actor)),
            critic_loss=self.jit.compiled(losses.of_critics),
            actor_loss=self.jit.compiled(losses.of_actor),
            actor_optimizer=self._optimizer_for(model.actor.optimizer),
            critic_optimizer=self._optimizer_for(model.critic.optimizer),
            temperature=self._make_temperature(),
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
        names = self._metric_names()

        def read_metrics() -> dict[str, SupportsFloat]:
            means = mean_of(rows_to_host(metrics))
            return {name: means[index] for index, name in enumerate(names)}

        self._end_update(read_metrics)


class FastSoft(FastActorCritics):
    """What SAC, TQC and CrossQ share."""

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take `gradient_steps` steps. It differs from the others' only in SB3's default."""
        super().train(gradient_steps, batch_size)

    @adds_nothing
    def extra_ent_coef_loss(self, batch: ReplayBufferSamples) -> Tensor | float:
        """Override this to add a scalar to the loss of the temperature, if that is learned."""
        return 0.0


class SAC(FastSoft, sb3.SAC, DeviceChecked, OffPolicyAlgorithm):
    """SB3's SAC, on the fast engine."""

    fast_engine_class = SACEngine
