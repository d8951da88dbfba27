"""Proximal policy optimisation."""

from collections.abc import Iterable, Sequence

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ..jit.transfer import as_tensor, rows_to_host, to_host
from ..learn import ppo
from ..learn.storage import Epoch
from ..trees import Tree
from .algorithm import DeviceChecked, FastOnPolicy
from .extra_loss import LossMethod
from .on_policy import Batches, OnPolicyEngine

_SAMPLES_AT_ONCE = 2**14  # short epochs share a call, but a signal must wait for its end


class PPOEngine(OnPolicyEngine):
    """PPO's update."""

    loss_methods = (LossMethod("extra_loss", "policy.optimizer", "loss", logs_last=True),)
    loss = ppo.loss

    _reads_each_kl = False
    _ahead: list[Batches]  # the epochs that have been drawn, and are still to come

    def _ask_schedules(self) -> None:
        super()._ask_schedules()
        self._read_clip_ranges()

    def _read_clip_ranges(self) -> None:
        model = self.model
        self._clip_ranges = {"clip_range": model.clip_range(model._current_progress_remaining)}
        if model.clip_range_vf is not None:
            value_range = model.clip_range_vf(model._current_progress_remaining)
            self._clip_ranges["clip_range_vf"] = value_range

    def _read_hyper(self) -> ppo.Hyper:
        value_range = self._clip_ranges.get("clip_range_vf")
        clips_values = value_range is not None and self.model.clip_range_vf is not None
        return ppo.Hyper(
            **self._shared_hyper(),
            clip_range=float(self._clip_ranges["clip_range"]),
            clip_range_vf=float(value_range) if clips_values else None,  # type: ignore[arg-type]
        )

    def _train(self, *_: int) -> None:
        """Train on the rollout for `n_epochs`, stopping early if the KL passes 1.5 `target_kl`."""
        self._begin_training()
        metrics: list[Tree] = []
        last_epoch = 0
        number = 0
        at_once = 1
        while number < self.model.n_epochs:
            before = len(metrics)
            epoch = self._pooled_epoch(number) if self._pools_advantages() else self._epoch(number)
            count = min(at_once, self.model.n_epochs - number)
            if isinstance(epoch, Epoch) and not self._needs_python_between_steps():
                rest = self._learn_in_one_call(epoch.repeated(count), metrics)
                # Only where no Python runs between epochs may their orders be drawn ahead.
                at_once = 1 if len(rest.order) else max(1, _SAMPLES_AT_ONCE // len(epoch.order))
                epoch = rest
            goes_on = all(self._learn_unless_far(batch, metrics) for batch in epoch)
            last_epoch = len(metrics) - (len(metrics) - before) // count
            self.model._n_updates += count
            if not goes_on:
                if self.model.verbose >= 1:
                    kl = to_host(metrics[-1])[0]
                    print(f"Early stopping at step {number} due to reaching max kl: {kl:.2f}")
                break
            number += count

        columns = dict(zip(ppo.METRICS, rows_to_host(metrics).T, strict=False))
        logged = {name: np.mean(column) for name, column in columns.items()}
        logged["approx_kl"] = columns["approx_kl"][last_epoch:].mean()
        logged["loss"] = columns["loss"][-1]
        self._end_training(**logged, **self._clip_ranges)

    def _may_drop_a_step(self) -> bool:
        return self.model.target_kl is not None

    def _epoch(self, number: int) -> Iterable[Sequence[Tree]]:
        return self._minibatches(self._share_of(self.model.batch_size))

    def _pooled_epoch(self, number: int) -> Batches:
        """An `Epoch` is only an order, so those are all drawn now and share one collective."""
        if number == 0 or not self._ahead:
            epochs = [self._epoch(number)]
            if isinstance(epochs[0], Epoch):
                epochs += map(self._epoch, range(number + 1, self.model.n_epochs))
            self._ahead = self._with_moments(epochs)
        return self._ahead.pop(0)

    def _needs_python_between_steps(self) -> bool:
        return self.model.target_kl is not None or self._reads_each_kl or self._calls_extras

    def _learn_in_one_call(self, epoch: Epoch, metrics: list[Tree]) -> Epoch:
        """Return the minibatches that are left for ordinary calls."""
        done = self._minimise.on_minibatches(epoch.columns, epoch.order, epoch.size)
        metrics += done
        return epoch.after(len(done))

    def _learn_unless_far(self, batch: Sequence[Tree], metrics: list[Tree]) -> bool:
        """Take one gradient step, unless the KL has passed `target_kl`."""
        target_kl = self.model.target_kl
        if target_kl is None and not self._reads_each_kl:
            metrics.append(self._learn_from(batch))
            return True
        metrics.append(self._gradient_on(batch))
        if self.jit.ranks and not self._gradient_step.optimizer.pools_metrics:
            [metrics[-1]] = self.jit.averaged(as_tensor(metrics[-1]))
        row = to_host(metrics[-1]).tolist()  # the one place that waits for the device
        if target_kl is not None and row[0] > 1.5 * target_kl:
            return False
        self._follow_kl(row)
        if self._calls_extras:
            self._apply_with_extra(batch)
        else:
            self._apply()
        if target_kl is not None:
            self._show()  # now, since the next gradient may not be applied
        return True

    def _follow_kl(self, metrics: Sequence[float]) -> None:
        """Change the learning rate, given a minibatch's metrics."""


class PPO(FastOnPolicy, sb3.PPO, DeviceChecked, OnPolicyAlgorithm):
    """SB3's PPO, on the fast engine."""

    fast_engine_class = PPOEngine
