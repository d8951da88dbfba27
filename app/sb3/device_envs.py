"""A simulator whose tensors are on the learner's device, as `Envs` that never copy and never wait.

SB3's objects on the host stay the ones that are saved: the normaliser, the latest observations and
the recent episodes. Either they or the device have the latest state, and it moves when it is used.
So a callback that looks finds what SB3 would give it, and its edits count.
"""

import copy
from collections import deque
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from torch import Tensor

from ..envs.arrays import copy_of
from ..envs.batched import BatchedEnvs
from ..envs.failures import Phase
from ..envs.infos import Info, split_by_env
from ..envs.own_settings import OWN_SETTINGS
from ..envs.vector import on_host
from ..jit.transfer import as_tensor, to_host, to_numpy_copy
from ..learn.collect import Row, Step
from ..learn.storage import with_rows
from ..simulators.torch_envs import GymnasiumSimulator
from ..simulators.vector import plain_info
from ..trees import Array, Tree, tree_leaves, tree_map
from .device_episodes import DeviceEpisodes
from .device_normalizer import DeviceNormalizer
from .host_envs import FINAL, STEP_LOCALS, TIMEOUT, as_step
from .lazy import LazyLocals, fetch_on_use
from .reach import shares_locals

_EPISODES = "num_collected_episodes"  # a local of SB3's off-policy loop
_LONGEST_ROLLOUT = 2**16  # in steps, as far as that local counts


class DeviceEnvs:
    """It steps, normalises and counts episodes. `HostEnvs` has the same methods."""

    is_on_device = True

    def __init__(self, model: Any, group: BatchedEnvs, info_keys: tuple[str, ...]) -> None:
        self.vec_env = model.env
        self.episodes_ended = 0  # as far as they have been read
        self._model = model
        self._group = group
        self._vec_normalize = model.get_vec_normalize_env()
        self._owners = [model, *filter(None, [self._vec_normalize])]
        self._episodes = DeviceEpisodes(group, info_keys)
        self._latest_episodes: Array = np.zeros((0, 0))
        self._has_latest_state = False
        self._raw_step: Step | None = None  # the latest, before normalising
        self._in_callback: LazyLocals | None = None  # its locals, while one has the step
        self._shown: Row = {}  # what it has been given of them
        self._shown_finals: list[Tree] = []
        if isinstance(model.action_space, spaces.Box):
            self.low = self.upload(model.action_space.low)
            self.high = self.upload(model.action_space.high)
        self._ended_by_step: deque[int] = deque(maxlen=_LONGEST_ROLLOUT)
        self._upload_state()
        group.before_use = self._on_use
        self._simulator = group.simulator or GymnasiumSimulator(group.bare, self._raw_observations)

    @property
    def observations(self) -> Tree:
        self._upload_state()
        return self._observations

    @property
    def episode_starts(self) -> Tree:
        self._upload_state()
        return self._episode_starts

    @property
    def normalizer(self) -> DeviceNormalizer:
        self._upload_state()
        return self._normalizer

    def step(self, actions: Tensor) -> Step:
        normalizer = self.normalizer
        try:
            with OWN_SETTINGS.in_force():
                raw = self._simulator.step(actions)
            self._episodes.note(raw, self._info_of(raw))
            normalizer.learn_from(raw.observations, raw.rewards, raw.dones)
        except Exception as error:
            raise self._group.failure(error, 0, Phase.STEP) from None
        self._model.num_timesteps += self._model.n_envs * self._model.fast_engine.n_ranks
        self._raw_step = raw
        self._raw_before = self._raw_observations
        finals = raw.final_observations
        return raw._replace(
            observations=normalizer.observations(raw.observations),
            rewards=normalizer.rewards(raw.rewards),
            final_observations=None if finals is None else normalizer.observations(finals),
        )

    def action_masks(self) -> Tensor:
        """Return the actions that are allowed next (envs, flags), as a copy."""
        with OWN_SETTINGS.in_force():
            masks = as_tensor(self._group.action_masks())
        return masks.to(self._model.device, torch.bool, copy=True)

    def before_normalising(self, step: Step) -> tuple[Tree, Step]:
        """Return the observations before a step, and the step, as a replay buffer has them."""
        if self._vec_normalize is None or self._raw_step is None:
            return self.observations, step
        self._upload_state()
        raw = self._raw_step._replace(dones=step.dones, timeouts=step.timeouts)
        return self._raw_observations, raw

    def advance(self, step: Step) -> None:
        """Make a step's observations the current ones."""
        self._raw_observations = self.before_normalising(step)[1].observations
        self._observations = step.observations
        self._episode_starts = step.dones

    def call(self, callback: BaseCallback, names: Row, arrays: Row, step: Step) -> Step | None:
        """Call a callback with these locals and the step's. Return the step as it has left that."""
        assert isinstance(callback.locals, LazyLocals)
        self._in_callback = callback.locals
        self.latest_step = step
        try:
            self.offer(callback, names, arrays, step)
            if not callback.on_step():
                return None
        finally:
            self._in_callback = None
        shown = self._shown
        if not shown:
            return step
        self._model._update_info_buffer(shown["infos"], shown["dones"])
        self._count_off_policy(int(np.count_nonzero(shown["dones"])))
        arrays.update({name: self.upload(shown[name]) for name in arrays})
        return self._edited(step, as_step(*map(shown.get, STEP_LOCALS)))  # type: ignore[arg-type]

    def offer(self, callback: BaseCallback, names: Row, arrays: Row, step: Step) -> None:
        """Give a callback its locals. The step's and `arrays` are copied only if it reads one."""

        def show() -> Row:
            self._shown = self._as_locals(step)
            self._shown.update(tree_map(to_numpy_copy, arrays))
            self._shown_finals = copy.deepcopy([info.get(FINAL) for info in self._shown["infos"]])
            if _EPISODES in names:
                earlier = list(self._ended_by_step)[-names["num_collected_steps"] : -1]
                self._shown[_EPISODES] = sum(earlier)
            return self._shown

        self._shown = {}
        assert isinstance(callback.locals, LazyLocals)
        callback.locals.update(names)
        callback.locals.offer((*STEP_LOCALS, _EPISODES, *arrays), show)
        if not shares_locals(callback, callback.locals):
            callback.update_locals(callback.locals.copy())

    def on_host(self, step: Step) -> Step:
        """Return the latest step as a `VecEnv` would have, for SB3's own code to store."""
        results = self._as_locals(step).values()
        if self._vec_normalize is not None and self._raw_step:
            self._vec_normalize.old_obs = tree_map(to_numpy_copy, self._raw_step.observations)
        return as_step(*results)

    def fetch(self, value: Tree) -> Tensor:
        """Return an array or a tensor as the kind that these envs take."""
        return as_tensor(value)

    def as_tensors(self, observations: Tree) -> Tree:
        """Return observations as the policy takes them."""
        return observations

    def within_bounds(self, actions: Tensor, *, unscales: bool) -> Tensor:
        """Return an on-policy algorithm's actions as the envs are to get them.

        There is nothing to unscale, since only gSDE squashes them, which explores on the host.
        """
        if isinstance(self._model.action_space, spaces.Box):
            return actions.clamp(self.low, self.high)
        return actions.clone()

    def upload(self, arrays: Tree) -> Tree:
        """Copy arrays to the device."""
        return tree_map(lambda array: torch.tensor(array, device=self._model.device), arrays)

    def synchronise(self) -> None:
        """Bring the host's objects up to date. It raises if a step has given a NaN."""
        if not self._has_latest_state:
            return
        self._has_latest_state = False
        fetch_on_use(self._owners, None)
        self._count_episodes()
        self._normalizer.write_back()
        model = self._model
        model._last_obs = tree_map(to_numpy_copy, self._observations)
        model._last_episode_starts = to_numpy_copy(self._episode_starts)
        if self._vec_normalize is None:
            return
        model._last_original_obs = tree_map(to_numpy_copy, self._raw_observations)
        latest = self._raw_observations
        if self._raw_step:
            self._vec_normalize.old_reward = to_numpy_copy(self._raw_step.rewards)
            latest = latest if self._in_callback is None else self._raw_step.observations
        self._vec_normalize.old_obs = tree_map(to_numpy_copy, latest)

    def _upload_state(self) -> None:
        if self._has_latest_state:
            return
        model = self._model
        self._normalizer = DeviceNormalizer(self._vec_normalize, model.device)
        self._observations = self.upload(model._last_obs)
        self._raw_observations = self._observations
        if self._vec_normalize is not None:
            self._raw_observations = self.upload(model._last_original_obs)
        self._episode_starts = self.upload(model._last_episode_starts)
        self._has_latest_state = True
        fetch_on_use(self._owners, self._on_use)

    def _on_use(self) -> None:
        if self._in_callback is not None:
            self._in_callback.fill()
        self.synchronise()

    def _count_episodes(self) -> None:
        """As in SB3, those of a step that a callback has are counted only after it."""
        ended = self._episodes.read()
        if not ended:
            return
        self._latest_episodes = ended[-1]
        episodes = np.concatenate(ended)
        self._ended_by_step.extend(map(len, ended))
        self.episodes_ended += len(episodes)
        if self._in_callback is not None:
            episodes = episodes[: len(episodes) - len(ended[-1])]
        self._count_off_policy(len(episodes))
        recent = episodes[-self._model.ep_info_buffer.maxlen :]
        successes = recent[:, 3]
        self._model.ep_info_buffer.extend(map(self._episodes.as_info, recent))
        self._model.ep_success_buffer.extend(successes[np.isfinite(successes)].tolist())

    def _count_off_policy(self, episodes: int) -> None:
        if hasattr(self._model, "replay_buffer"):
            self._model._episode_num += episodes

    def _info_of(self, step: Step) -> Info:
        return plain_info(step.info) if self._group.simulator else dict(step.info)

    def _as_locals(self, step: Step) -> Row:
        """Return the latest step as a `VecEnv` would have, under the names of SB3's locals."""
        self.synchronise()
        dones = to_numpy_copy(step.dones)
        infos = split_by_env(on_host(self._info_of(step)), len(dones))
        finals = step.final_observations
        if finals is None:
            finals = self._normalizer.observations(self._raw_before)
        finals = tree_map(to_host, finals)
        episodes = {int(row[0]): self._episodes.as_info(row) for row in self._latest_episodes}
        for index, timeout in enumerate(to_host(step.timeouts).tolist()):
            for key in ("final_obs", "episode"):
                infos[index].pop(key, None)
            final_info = infos[index].pop("final_info", None)
            if dones[index]:
                if isinstance(final_info, dict) and final_info:
                    infos[index] = dict(final_info)
                infos[index] |= {FINAL: copy_of(finals, index), "episode": episodes.get(index)}
            infos[index][TIMEOUT] = timeout
        observations = tree_map(to_numpy_copy, step.observations)
        if step.observations is self._observations:  # it has advanced, so edits must reach those
            observations = self._model._last_obs
        values = observations, to_numpy_copy(step.rewards), dones, infos
        return dict(zip(STEP_LOCALS, values, strict=True))

    def _edited(self, step: Step, edited: Step) -> Step:
        """Upload a step that a callback has had. Final observations that it left alone stay."""
        rows = edited.final_observations or [None] * len(edited.dones)
        has_final = np.array([row is not None for row in rows])
        timeouts = has_final & (False if edited.timeouts is None else edited.timeouts)
        pairs = zip(rows, self._shown_finals, edited.dones, strict=True)
        are_same = all(
            row is not None and _is_same(row, shown) for row, shown, done in pairs if done
        )
        finals = step.final_observations
        if not are_same:
            finals = self.upload(with_rows(edited.observations, rows))
        if self._vec_normalize is not None and self._raw_step:
            self._raw_step = self._edited_raw(self._raw_step, None if are_same else rows)
        observations, rewards, dones = self.upload(edited[:3])
        return Step(observations, rewards, dones, self.upload(timeouts), finals, step.info)

    def _edited_raw(self, raw: Step, finals: list[Tree] | None) -> Step:
        """Read the step from the normaliser, as SB3 does to store it."""
        normalize = self._vec_normalize
        if finals is not None:
            rows = [None if row is None else normalize.unnormalize_obs(row) for row in finals]
            raw = raw._replace(final_observations=self.upload(with_rows(normalize.old_obs, rows)))
        observations, rewards = self.upload((normalize.old_obs, normalize.old_reward))
        return raw._replace(observations=observations, rewards=rewards)


def _is_same(first: Tree, second: Tree) -> bool:
    return second is not None and all(map(np.array_equal, tree_leaves(first), tree_leaves(second)))
