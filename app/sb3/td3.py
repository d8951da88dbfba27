"""TD3, and DDPG, which SB3 defines as TD3 with one critic, no delay and no target noise."""

from collections.abc import Sequence
from typing import SupportsFloat

import stable_baselines3 as sb3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ..jit.transfer import rows_to_host
from ..learn import td3
from .algorithm import DeviceChecked, FastActorCritics
from .off_policy import ActorCriticsEngine, mean_of, stand_ins_with
from .support import Parts

_NUMBERS = ("tau", "target_policy_noise", "target_noise_clip")


class TD3Engine(ActorCriticsEngine):
    """TD3's update."""

    stand_ins = stand_ins_with(*_NUMBERS)

    def parts(self) -> Parts:
        model = self.model
        targets = [model.critic_target, model.actor_target]
        return Parts(
            networks=[model.policy, model.actor, model.critic, *targets],
            optimizers=[model.actor.optimizer, model.critic.optimizer],
            buffer=model.replay_buffer,
            targets=targets,
        )

    def _read_parts(self) -> Sequence[object]:
        model = self.model
        networks = model.policy, model.actor, model.actor_target, model.critic, model.critic_target
        return *networks, model.actor.optimizer, model.critic.optimizer, model.replay_buffer

    def _read_hyper(self) -> td3.Hyper:
        return td3.Hyper(*(float(getattr(self.model, name)) for name in _NUMBERS))

    def _prepare(self) -> None:
        super()._prepare()
        model = self.model
        losses = td3.Losses(model.actor, model.actor_target, model.critic, model.critic_target)
        update = td3.Update(
            critic_loss=self.jit.compiled(losses.of_critics),
            actor_loss=self.jit.compiled(losses.of_actor),
            actor_optimizer=self._optimizer_for(model.actor.optimizer),
            critic_optimizer=self._optimizer_for(model.critic.optimizer),
            targets=[self._target_of(n, f"{n}_batch_norm_stats") for n in ("critic", "actor")],
        )
        self._prepare_updates(update.run)

    def _train(self, *arguments: int) -> None:
        """Update the critics on each batch, and the actor and targets every `policy_delay`."""
        metrics, with_actor = self._train_with_delayed_actor(*arguments)

        def read_metrics() -> dict[str, SupportsFloat]:
            rows = rows_to_host(metrics)
            means = {"critic_loss": mean_of(rows[:, 0])}
            if any(with_actor):
                means["actor_loss"] = mean_of(rows[with_actor, 1])
            return means

        self._end_update(read_metrics)


class TD3(FastActorCritics, sb3.TD3, DeviceChecked, OffPolicyAlgorithm):
    """SB3's TD3, on the fast engine."""

    fast_engine_class = TD3Engine


class DDPG(TD3, sb3.DDPG):
    """SB3's DDPG, on the fast engine."""
