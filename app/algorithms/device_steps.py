"""Step a simulator whose tensors are on the learner's device, with no copy to the host and no wait.

SB3's own objects on the host stay the ones that are saved: the normaliser, the latest observations
and the recent episodes. `DeviceSteps` takes them over, and `synchronise` brings them up to date.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..engine.buffers import each
from ..engine.device_normalizer import DeviceNormalizer
from ..engine.transfer import Array, Value, to_host
from ..envs.arrays import NotFinite, copy_of
from ..envs.batched import NO_LAST_OBSERVATION, BatchedEnvs
from ..envs.failures import EnvFailed, Phase
from ..envs.infos import INFO, Info, split_by_env
from ..envs.vector import on_host
from ..errors import RequestError
from ..simulators.base import Simulator, Step
from ..simulators.vector import plain_info

_SUCCESS = "is_success"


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
        self._model, self._group, self._keys = model, group, (_SUCCESS, *info_keys)
        self._plain: Any = plain_info if group.simulator else dict
        self._resident = False
        self._unread: list[Tensor] = []  # for each step: rewards, dones, probes, and then `_keys`
        self._lacking_last: list[bool] = []
        self._latest: Array = np.zeros((0, 0))  # the episodes that the latest step ended
        self.episodes = 0
        self.take_over()
        self._simulator: Simulator = group.as_simulator(self.raw)

    @property
    def unread(self) -> int:
        """How many steps have been taken since their statistics were last read."""
        return len(self._unread)

    def take_over(self) -> None:
        """Copy to the device what the host holds, unless the device has the later state."""
        if not self._resident:
            model, space = self._model, self._model.action_space
            normalizer = model.get_vec_normalize_env()
            self.normalizer = DeviceNormalizer(normalizer, model.device)
            self.observations: Value = self.uploaded(model._last_obs)
            self.raw = self.uploaded(normalizer.old_obs) if normalizer else self.observations
            self.starts: Tensor = self.uploaded(model._last_episode_starts)
            if isinstance(space, spaces.Box):
                self.low, self.high = self.uploaded(space.low), self.uploaded(space.high)
            self._resident = True

    def uploaded(self, arrays: Value) -> Value:
        """Copy an array, or a dict of them, to the device."""
        return each(lambda array: torch.tensor(array, device=self._model.device), arrays)

    def step(self, actions: Tensor) -> Transition:
        """Step the simulator. `advance` then moves on to the result."""
        try:
            step = self._simulator.step(actions)
            parts = step.observations
            probes = [
                part.flatten(1).sum(1)
                for part in (parts.values() if isinstance(parts, dict) else [parts])
            ]
            dones = step.terminated | step.truncated
            rows = [step.rewards, dones, sum(probes[1:], probes[0]), *self._reported(step)]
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

    def synchronise(self) -> None:
        """Bring the host up to date, and let it lead until `take_over`. Raises for a NaN."""
        if self._resident:
            self.read_statistics()
            model, self._resident = self._model, False
            model._last_obs = each(_own_array, self.observations)
            model._last_episode_starts = _own_array(self.starts)
            if normalizer := model.get_vec_normalize_env():
                normalizer.old_obs = model._last_original_obs = each(_own_array, self.raw)

    def read_statistics(self) -> None:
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
            self._note(np.concatenate(ended), ended[-1])
        self.normalizer.write_back()

    def for_callbacks(self, transition: Transition) -> dict[str, Any]:
        """Return the latest step as SB3's `VecEnv` would have, under the names of SB3's locals."""
        self.read_statistics()
        raw, dones = transition.raw, _own_array(transition.dones)
        infos = split_by_env(on_host(self._plain(raw.info)), len(dones))
        last = each(
            to_host, self.normalizer.observations(raw.before if raw.last is None else raw.last)
        )
        episodes = {int(row[0]): self._episode(row) for row in self._latest}
        for index, cut in enumerate(to_host(transition.timeouts).tolist()):
            infos[index].pop("final_obs", None)
            final = infos[index].pop("final_info", None)
            if dones[index]:
                infos[index] = dict(final if isinstance(final, dict) and final else infos[index])
                infos[index] |= {"terminal_observation": copy_of(last, index)}
                infos[index] |= {"episode": episodes[index]}
            infos[index]["TimeLimit.truncated"] = cut
        if normalizer := self._model.get_vec_normalize_env():
            normalizer.old_obs = each(_own_array, raw.observations)
            normalizer.old_reward = _own_array(raw.rewards)
        arrays = {"new_obs": transition.observations, "rewards": transition.rewards}
        return {k: each(_own_array, v) for k, v in arrays.items()} | {
            "dones": dones,
            "infos": infos,
        }

    def _reported(self, step: Step) -> list[Tensor]:
        """Each env's value under each of `_keys`, or NaN."""
        info = self._plain(step.info)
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

    def _note(self, episodes: Array, latest: Array) -> None:
        """Only as many as SB3 keeps are turned into dicts."""
        model, self._latest = self._model, latest
        self.episodes += len(episodes)
        recent = episodes[-model.ep_info_buffer.maxlen :]
        model.ep_info_buffer.extend(map(self._episode, recent))
        model.ep_success_buffer.extend(recent[np.isfinite(recent[:, 3]), 3].tolist())

    def _episode(self, row: Array) -> Info:
        _, total, length, _, *values = row.tolist()
        named = zip(self._keys[1:], values, strict=True)
        metrics = {f"{INFO}{key}": value for key, value in named if np.isfinite(value)}
        return self._group.episode_so_far(0) | {"r": round(total, 6), "l": int(length), **metrics}


def _own_array(tensor: Tensor) -> Array:
    return np.array(to_host(tensor))
