"""Step a simulator whose tensors are on the learner's device, with no copy to the host and no wait.

SB3's own objects on the host stay the ones that are saved: the normaliser, the latest observations
and the recent episodes. `DeviceSteps` takes them over, and `synchronise` brings them up to date.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..engine.device_normalizer import DeviceNormalizer
from ..envs.arrays import NotFinite
from ..envs.batched import NO_LAST_OBSERVATION, BatchedEnvs
from ..envs.failures import EnvFailed, Phase
from ..envs.infos import INFO, SUCCESS, Info
from ..envs.own_settings import OWN_SETTINGS
from ..errors import RequestError
from ..jit.transfer import Array, Value, to_host, to_numpy_copy, tree_map
from ..simulators.base import Simulator, Step
from ..simulators.vector import plain_info


class Transition(NamedTuple):
    """One step, both as the simulator gave it and as the policy is to see it."""

    raw: Step
    observations: Value
    rewards: Tensor
    dones: Tensor
    timeouts: Tensor  # where a time limit alone ended the episode


class DeviceSteps:
    """Steps, normalises and counts episodes on the device."""

    def __init__(self, model: Any, group: BatchedEnvs, info_keys: tuple[str, ...]) -> None:
        self._model, self._group, self._keys = model, group, (SUCCESS, *info_keys)
        self.plain_info: Any = plain_info if group.simulator else dict
        self._resident = False
        self._rewards: Tensor | None = None  # the latest step's, before normalising
        self._unread: list[Tensor] = []  # for each step: rewards, dones, probes, and then `_keys`
        self._lacking_last: list[bool] = []
        self._latest: Array = np.zeros((0, 0))  # the episodes that the latest step ended
        self.episodes = 0
        self.take_over()
        self._simulator: Simulator = group.as_simulator(self.raw)

    def take_over(self) -> None:
        """Copy to the device what the host holds, unless the device has the later state."""
        if not self._resident:
            model, space = self._model, self._model.action_space
            normalizer = model.get_vec_normalize_env()
            self.normalizer = DeviceNormalizer(normalizer, model.device)
            self.observations: Value = self.uploaded(model._last_obs)
            self.raw = self.uploaded(model._last_original_obs) if normalizer else self.observations
            self.starts: Tensor = self.uploaded(model._last_episode_starts)
            if isinstance(space, spaces.Box):
                self.low, self.high = self.uploaded(space.low), self.uploaded(space.high)
            self._resident = True

    def uploaded(self, arrays: Value) -> Value:
        """Copy an array, or a dict of them, to the device."""
        return tree_map(lambda array: torch.tensor(array, device=self._model.device), arrays)

    def step(self, actions: Tensor) -> Transition:
        """Step the simulator. `advance` then moves on to the result."""
        try:
            with OWN_SETTINGS.in_force():
                step = self._simulator.step(actions)
            parts, dones = step.observations, step.terminated | step.truncated
            probes, self._rewards = _sums(parts), step.rewards
            if step.last is not None:
                probes = probes + _sums(step.last).masked_fill(~dones, 0)
            rows = [step.rewards, dones, probes, *self._reported(step)]
            self._unread.append(torch.stack([row.float() for row in rows]))
            self._lacking_last.append(step.last is None and not self._group.simulator)
            self.normalizer.learn_from(step.observations, step.rewards, dones)
        except Exception as error:
            raise self._group.failure(error, 0, Phase.STEP) from None
        seen, rewards = self.normalizer.observations(parts), self.normalizer.rewards(step.rewards)
        return Transition(step, seen, rewards, dones, step.truncated & ~step.terminated)

    def advance(self, transition: Transition) -> None:
        """Make a step's observations the current ones."""
        self.raw, self.observations = transition.raw.observations, transition.observations
        self.starts = transition.dones

    def synchronise(self, amid: Transition | None = None) -> None:
        """Bring the host up to date, and let it lead until `take_over`. Raises for a NaN.

        `amid` is a step that has yet to `advance`. As in SB3, its episodes are not counted yet.
        """
        if self._resident:
            self._read_statistics(but_latest=amid is not None)
            model, self._resident = self._model, False
            model._last_obs = tree_map(to_numpy_copy, self.observations)
            model._last_episode_starts = to_numpy_copy(self.starts)
            if normalizer := model.get_vec_normalize_env():
                model._last_original_obs = tree_map(to_numpy_copy, self.raw)
                normalizer.old_obs = tree_map(
                    to_numpy_copy, amid.raw.observations if amid else self.raw
                )
                if self._rewards is not None:
                    normalizer.old_reward = to_numpy_copy(self._rewards)

    def _read_statistics(self, *, but_latest: bool) -> None:
        """Check the steps since the last call, count their episodes, and update the normaliser."""
        steps, self._unread = self._unread, []
        lacking, self._lacking_last = self._lacking_last, []
        group, ended = self._group, []
        for (rewards, dones, probes, *reported), no_last in zip(
            to_host(torch.stack(steps)) if steps else (), lacking, strict=True
        ):
            group.returns += rewards
            group.lengths += 1
            self._check_finite(rewards, probes)
            envs = np.flatnonzero(dones)
            if no_last and len(envs):
                raise RequestError(NO_LAST_OBSERVATION)
            columns = (group.returns, group.lengths, *reported)
            ended.append(np.array([envs, *(column[envs] for column in columns)], float).T)
            group.returns[envs] = group.lengths[envs] = 0
        if ended:
            episodes, self._latest = np.concatenate(ended), ended[-1]
            self.episodes += len(episodes)
            self._note(episodes[: len(episodes) - but_latest * len(self._latest)])
        self.normalizer.write_back()

    def latest_episodes(self) -> dict[int, Info]:
        """Return by env the episodes that ended in the last step whose statistics were read."""
        return {int(row[0]): self._episode(row) for row in self._latest}

    def _reported(self, step: Step) -> list[Tensor]:
        """Each env's value under each of `_keys`, or NaN."""
        info = self.plain_info(step.info)
        final = info.get("final_info")
        info = final if isinstance(final, dict) and final else info
        missing = step.rewards.new_full(step.rewards.shape, torch.nan)
        found = (info.get(key) for key in self._keys)
        return [
            torch.as_tensor(value, device=missing.device).reshape(-1)
            if isinstance(value, Tensor | np.ndarray) and np.prod(value.shape) == len(missing)
            else missing
            for value in found
        ]

    def _check_finite(self, rewards: Array, probes: Array) -> None:
        for name, values in (("an observation", probes), ("a reward", rewards)):
            if len(bad := np.flatnonzero(~np.isfinite(values))):
                error = NotFinite(f"{name} with NaN or infinity in it")
                raise EnvFailed(str(self._group.failure(error, int(bad[0]), Phase.STEP)))

    def _note(self, episodes: Array) -> None:
        """Only as many as SB3 keeps are turned into dicts."""
        model = self._model
        recent = episodes[-model.ep_info_buffer.maxlen :]
        model.ep_info_buffer.extend(map(self._episode, recent))
        model.ep_success_buffer.extend(recent[np.isfinite(recent[:, 3]), 3].tolist())

    def _episode(self, row: Array) -> Info:
        _, total, length, success, *values = row.tolist()
        named = zip(self._keys[1:], values, strict=True)
        metrics = {f"{INFO}{key}": value for key, value in named if np.isfinite(value)}
        if np.isfinite(success):
            metrics[SUCCESS] = success
        return self._group.episode_so_far(0) | {"r": round(total, 6), "l": int(length), **metrics}


def _sums(observations: Value) -> Tensor:
    """Add up each env's numbers, so that one shows whether all are finite."""
    first, *rest = (part.flatten(1).sum(1) for part in tree_leaves(observations))
    total: Tensor = sum(rest, first)
    return total
