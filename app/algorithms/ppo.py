"""Proximal policy optimisation."""

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from ..engine.extra_loss import Hook
from ..engine.transfer import Value, rows_to_host, to_host
from .accelerated import AcceleratedOnPolicy, Placed
from .on_policy import OnPolicyEngine, evaluate, standardised


class PPOEngine(OnPolicyEngine):
    """PPO's update."""

    hooks = (Hook("extra_loss", "policy.optimizer", "loss", logs_last=True),)
    _clip = _value_clip = 0.0  # what the schedules say for this update

    def _prepare(self) -> None:
        super()._prepare()
        self._clips_values = self.clip_range_vf is not None

    def check(self, *, updating: bool) -> bool:
        if updating and self.backend:
            self._clips_values = self.clip_range_vf is not None
        return super().check(updating=updating)

    def _loss(self, observations: PyTorchObs, *batch: Tensor) -> tuple[Tensor, Tensor]:
        actions, old_values, old_log_probs, advantages, returns = batch
        values, log_probs, entropy_loss = evaluate(self.policy, observations, actions)
        if self.normalize_advantage and len(advantages) > 1:
            advantages = standardised(advantages)

        policy_loss, kl, clip_fraction = self._surrogate(log_probs - old_log_probs, advantages)
        if self._clips_values:
            values = old_values + (values - old_values).clamp(-self._value_clip, self._value_clip)
        value_loss = ((values - returns) ** 2).mean()
        loss = self._total_loss(policy_loss, entropy_loss, value_loss)

        with torch.no_grad():
            metrics = torch.stack([kl, loss, policy_loss, value_loss, entropy_loss, clip_fraction])
        return loss, metrics

    def _surrogate(self, log_ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the clipped objective as a loss, the approximate KL, and the share clipped."""
        ratio, clip = log_ratio.exp(), self._clip
        # The smaller of the two objectives; the clipped one has no gradient.
        unclipped = advantages * ratio
        clipped = advantages * ratio.detach().clamp(1 - clip, 1 + clip)
        loss = -torch.where(unclipped <= clipped, unclipped, clipped).mean()
        with torch.no_grad():
            return loss, (ratio - 1 - log_ratio).mean(), ((ratio - 1).abs() > clip).float().mean()

    def _read_clip_ranges(self) -> dict[str, float]:
        """Ask the schedules, and return their values under the names that they are logged by."""
        clips = {"clip_range": self.clip_range(self._current_progress_remaining)}
        if self.clip_range_vf is not None:
            clips["clip_range_vf"] = self.clip_range_vf(self._current_progress_remaining)
        self._clip = float(clips["clip_range"])
        self._value_clip = float(clips.get("clip_range_vf", 0))
        self._clips_values = self.clip_range_vf is not None
        return clips

    def _train(self, *_: int) -> None:
        """Train on the rollout for `n_epochs`, stopping early if the KL passes 1.5 `target_kl`."""
        clips = self._read_clip_ranges()
        self._begin_training()

        kl_exceeded, target_kl = False, self.target_kl
        metrics: list[Value] = []
        for epoch in range(self.n_epochs):
            last_epoch = len(metrics)
            self.model._n_updates += 1
            for batch in self._minibatches(self.batch_size):
                if target_kl is None and not self._extras:
                    metrics.append(self._update(*batch))
                    continue
                metrics.append(self._differentiate(*batch))
                # The one place that waits for the device.
                if (
                    kl_exceeded := target_kl is not None
                    and to_host(metrics[-1])[0] > 1.5 * target_kl
                ):
                    break
                self._step_on(batch)
                if target_kl is not None:
                    self._expose_gradients()  # now, since the next one may not be applied
            if kl_exceeded:
                if self.verbose >= 1:
                    kl = to_host(metrics[-1])[0]
                    print(f"Early stopping at step {epoch} due to reaching max kl: {kl:.2f}")
                break

        kls, losses, *others = rows_to_host(metrics).T
        names = ("policy_gradient_loss", "value_loss", "entropy_loss", "clip_fraction")
        means = dict(zip(names, map(np.mean, others), strict=True))
        last = {"approx_kl": kls[last_epoch:].mean(), "loss": losses[-1]}
        self._end_training(**last, **means, **clips)


class PPO(AcceleratedOnPolicy, sb3.PPO, Placed, OnPolicyAlgorithm):
    """SB3's PPO, on the fast engine."""

    fast_engine_class = PPOEngine
