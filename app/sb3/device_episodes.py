"""Count a simulator's episodes, and check its numbers, without a wait at each step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..envs.arrays import NotFinite
from ..envs.batched import NO_LAST_OBSERVATION, BatchedEnvs
from ..envs.failures import EnvFailed, Phase
from ..envs.infos import INFO, SUCCESS, Info
from ..errors import RequestError
from ..jit.transfer import to_host
from ..learn.collect import Step
from ..trees import Array, Tree, tree_leaves


class DeviceEpisodes:
    """Keeps a few numbers of each step on the device, and reads them all in one transfer."""

    def __init__(self, group: BatchedEnvs, info_keys: Sequence[str]) -> None:
        self._group = group
        self._keys = (SUCCESS, *info_keys)
        # For each step, (3 + keys, envs): rewards, dones, sums of the observations, and the keys.
        self._unread: list[Tensor] = []
        self._lacks_finals: list[bool] = []

    def note(self, step: Step, info: Info) -> None:
        """Take in one step."""
        sums = _sums(step.observations)
        if step.final_observations is not None:
            sums = sums + _sums(step.final_observations).masked_fill(~step.dones, 0)
        rows = [step.rewards, step.dones, sums, *self._reported(step, info)]
        self._unread.append(torch.stack([row.float() for row in rows]))
        self._lacks_finals.append(step.final_observations is None and not self._group.simulator)

    def read(self) -> list[Array]:
        """Return for each step since the last call the episodes that it ended. Raises for a NaN.

        An episode is a row: its env, its return, its length, and its value under each key.
        """
        steps = to_host(torch.stack(self._unread)) if self._unread else ()
        lacks_finals = self._lacks_finals
        self._unread = []
        self._lacks_finals = []
        group = self._group
        ended = []
        for (rewards, dones, sums, *reported), lacks in zip(steps, lacks_finals, strict=True):
            group.returns += rewards
            group.lengths += 1
            self._check_finite(sums, "an observation")
            self._check_finite(rewards, "a reward")
            envs = np.flatnonzero(dones)
            if lacks and len(envs):
                raise RequestError(NO_LAST_OBSERVATION)
            columns = (group.returns, group.lengths, *reported)
            ended.append(np.array([envs, *(column[envs] for column in columns)], float).T)
            group.returns[envs] = 0
            group.lengths[envs] = 0
        return ended

    def as_info(self, episode: Array) -> Info:
        """Return an episode as SB3's `Monitor` gives it."""
        _, total, length, success, *values = episode.tolist()
        named = zip(self._keys[1:], values, strict=True)
        metrics = {f"{INFO}{key}": value for key, value in named if np.isfinite(value)}
        if np.isfinite(success):
            metrics[SUCCESS] = success
        return self._group.episode_so_far(0) | {"r": round(total, 6), "l": int(length), **metrics}

    def _reported(self, step: Step, info: Info) -> list[Tensor]:
        """Return each env's value under each key, or NaN."""
        final = info.get("final_info")
        if isinstance(final, dict) and final:
            info = final
        missing = step.rewards.new_full(step.rewards.shape, torch.nan)
        rows = []
        for value in map(info.get, self._keys):
            if isinstance(value, Tensor | np.ndarray) and np.prod(value.shape) == len(missing):
                rows.append(torch.as_tensor(value, device=missing.device).reshape(-1))
            else:
                rows.append(missing)
        return rows

    def _check_finite(self, values: Array, name: str) -> None:
        for env in np.flatnonzero(~np.isfinite(values)).tolist():
            error = NotFinite(f"{name} with NaN or infinity in it")
            raise EnvFailed(str(self._group.failure(error, env, Phase.STEP)))


def _sums(observations: Tree) -> Tensor:
    """Add up each env's numbers, so that one shows whether all are finite."""
    first, *rest = (part.flatten(1).sum(1) for part in tree_leaves(observations))
    total: Tensor = sum(rest, first)
    return total
