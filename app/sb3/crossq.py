"""sb3-contrib's SAC with batch renormalisation in place of target networks."""

from typing import SupportsFloat

import sb3_contrib
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ..config import algorithms
from ..jit.transfer import rows_to_host
from ..learn import crossq
from .algorithm import DeviceChecked
from .sac import FastSoft, SoftEngine


class CrossQEngine(SoftEngine):
    """CrossQ's update, which always runs as Python."""

    why_always_eager = algorithms.CrossQ.why_always_eager

    def _is_temperature_a_logarithm(self) -> bool:
        return self.model.log_ent_coef is not None

    def _prepare(self) -> None:
        super()._prepare()
        model = self.model
        update = crossq.Update(
            actor=model.actor,
            critic=model.critic,
            actor_optimizer=self._optimizer_for(model.actor.optimizer),
            critic_optimizer=self._optimizer_for(model.critic.optimizer),
            temperature=self._make_temperature(),
        )
        self._prepare_updates(update.run)

    def _train(self, *arguments: int) -> None:
        """Update the critics on each batch, and the temperature and actor every `policy_delay`."""
        metrics, with_actor = self._train_with_delayed_actor(*arguments)

        def read_metrics() -> dict[str, SupportsFloat]:
            columns = dict(zip(self._metric_names(), rows_to_host(metrics).T, strict=False))
            means = {name: columns.pop(name).mean() for name in ("ent_coef", "critic_loss")}
            if any(with_actor):
                means |= {name: column[with_actor].mean() for name, column in columns.items()}
            return means

        self._end_update(read_metrics)


class CrossQ(FastSoft, sb3_contrib.CrossQ, DeviceChecked, OffPolicyAlgorithm):
    """sb3-contrib's CrossQ, on the fast engine."""

    fast_engine_class = CrossQEngine
