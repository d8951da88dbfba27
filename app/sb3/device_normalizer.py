"""`VecNormalize`'s arithmetic on a device. SB3's object is still the one that is saved."""

from typing import Any

import torch
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from ..jit.transfer import to_host
from ..trees import Tree
from .lazy import Fetched, Movable, fetch_for


class _Statistics:
    """A base of its own, or for a missing one `VecNormalize.__getattr__` would never return."""

    obs_rms = Fetched()
    ret_rms = Fetched()
    returns = Fetched()
    old_obs = Fetched()
    old_reward = Fetched()
    # A `DeviceNormalizer` reads these settings once, and the others at each step.
    epsilon = Fetched()
    norm_obs = Fetched()


class MovableVecNormalize(Movable, _Statistics, VecNormalize):
    """SB3's normaliser, whose statistics a `DeviceNormalizer` may have for a while."""

    stock_class = VecNormalize

    def stock_state(self) -> dict[str, Any]:
        fetch_for(self)
        return self.__getstate__()


class _Moments:
    def __init__(self, original: RunningMeanStd, epsilon: float, device: torch.device) -> None:
        self._original = original
        self._epsilon = epsilon
        self._count = original.count
        self._mean = torch.tensor(original.mean, dtype=torch.float64, device=device)
        self._variance = torch.tensor(original.var, dtype=torch.float64, device=device)
        self._derive()

    def update(self, batch: Tensor) -> None:
        batch = batch.float()
        mean = batch.mean(0)
        variance = (batch - mean).square_().mean(0)  # `var` is many times slower on the CPU
        self._count += len(batch)
        share = len(batch) / self._count
        shift = mean - self._mean
        self._mean = self._mean + share * shift
        self._variance = (1 - share) * (self._variance + share * shift**2) + share * variance
        self._derive()

    def write_back(self) -> None:
        mean, variance = to_host(torch.stack([self._mean, self._variance]))
        vars(self._original).update(mean=mean, var=variance, count=self._count)

    def _derive(self) -> None:
        self.mean, self.scale = self._mean.float(), (self._variance + self._epsilon).rsqrt().float()


class DeviceNormalizer:
    """Takes over a `VecNormalize`'s statistics until `write_back`. With None it changes nothing."""

    def __init__(self, original: VecNormalize | None, device: torch.device) -> None:
        self._original: Any = original
        self._parts: dict[str | None, _Moments] = {}  # by key, or None for the whole observation
        if original is not None:
            moments = original.obs_rms if original.norm_obs else {}
            keyed: Any = moments if isinstance(moments, dict) else {None: moments}
            self._parts = {k: _Moments(each, original.epsilon, device) for k, each in keyed.items()}
            self._of_returns = _Moments(original.ret_rms, original.epsilon, device)
            self._returns = torch.tensor(original.returns, dtype=torch.float32, device=device)

    def learn_from(self, observations: Tree, rewards: Tensor, dones: Tensor) -> None:
        """Count one step into the statistics."""
        if self._original is None:
            return
        if self._original.training:
            for key, moments in self._parts.items():
                moments.update(observations if key is None else observations[key])
            self._returns = self._returns * self._original.gamma + rewards
            self._of_returns.update(self._returns)
        self._returns = self._returns.masked_fill(dones, 0)

    def observations(self, raw: Tree) -> Tree:
        """Normalise observations."""

        def normalised(part: Tensor, moments: _Moments | None) -> Tensor:
            if moments is None:
                return part
            limit = self._original.clip_obs
            return (part - moments.mean).mul_(moments.scale).clamp_(-limit, limit)

        if isinstance(raw, dict):
            return {key: normalised(part, self._parts.get(key)) for key, part in raw.items()}
        return normalised(raw, self._parts.get(None))

    def rewards(self, raw: Tensor) -> Tensor:
        """Normalise rewards."""
        if self._original is None or not self._original.norm_reward:
            return raw
        limit = self._original.clip_reward
        return (raw * self._of_returns.scale).clamp(-limit, limit)

    def write_back(self) -> None:
        """Bring SB3's object up to date."""
        if self._original is not None:
            for moments in (*self._parts.values(), self._of_returns):
                moments.write_back()
            self._original.returns = to_host(self._returns).astype(float)
