"""Collect on the learner's device, for PPO and A2C, and for SAC, TD3 and DDPG.

Callbacks get SB3's locals only if they read them, and what they edit there counts.
"""

from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn
from torch import Tensor

from ..engine.callbacks import LazyLocals
from ..engine.device_buffers import moved_to_device, take, write
from ..engine.transfer import Value, to_host
from .device_steps import DeviceSteps, Transition

# An off-policy rollout may be one step long, so its statistics are read after this many.
READ_EVERY = 100
_OF_THE_STEP = ("new_obs", "rewards", "dones", "infos")


class _Collector:
    def __init__(self, engine: Any, steps: DeviceSteps) -> None:
        self._engine, self._model, self._steps = engine, engine.model, steps

    def synchronise(self) -> None:
        """Bring what the host holds up to date, before it is saved or evaluated."""
        self._steps.synchronise()

    def _call(
        self, callback: BaseCallback, transition: Transition, arrays: dict[str, Tensor], **rest: Any
    ) -> dict[str, Value] | None:
        """Call `on_step`. Return None to stop, or else the locals that it may have edited."""
        shown: dict[str, Any] = {}

        def make() -> dict[str, Any]:
            shown.update(self._steps.for_callbacks(transition))
            shown.update({name: to_host(tensor).copy() for name, tensor in arrays.items()})
            return shown

        names = callback.locals
        assert isinstance(names, LazyLocals)
        names.update(rest, env=self._model.env, callback=callback)
        names.offer((*_OF_THE_STEP, *arrays), make)
        if not callback.on_step():
            return None
        return {k: self._steps.uploaded(v) for k, v in shown.items() if k != "infos"}


class RolloutCollector(_Collector):
    """Fills a rollout buffer on the device."""

    def __init__(self, engine: Any, steps: DeviceSteps) -> None:
        super().__init__(engine, steps)
        self._buffer = self._model.rollout_buffer = moved_to_device(self._model.rollout_buffer)

    def collect(self, callback: BaseCallback, n_steps: int) -> bool:
        """Collect one rollout. Returns False if a callback has stopped training."""
        model, steps = self._model, self._steps
        if model.rollout_buffer is not self._buffer:  # a callback has made another
            self._buffer = model.rollout_buffer = moved_to_device(model.rollout_buffer)
        buffer = self._buffer
        model.policy.set_training_mode(False)
        buffer.reset()
        callback.on_rollout_start()
        steps.take_over()
        timeouts, lasts = [], {}
        for row in range(n_steps):
            actions, values, log_probs = self._engine.act_on_device(steps.observations)
            actions, clipped = self._for_the_envs(actions)
            transition = steps.step(clipped)
            model.num_timesteps += model.n_envs
            edited = self._call(
                callback,
                transition,
                {"actions": actions, "clipped_actions": clipped},
                obs_tensor=steps.observations,
                values=values[:, None],
                log_probs=log_probs,
                rollout_buffer=buffer,
                n_steps=row,
                n_rollout_steps=n_steps,
            )
            if edited is None:
                return False
            transition = _with(transition, edited)
            stored = {"observations": steps.observations, "episode_starts": steps.starts}
            stored |= {"actions": edited.get("actions", actions), "rewards": transition.rewards}
            buffer.take_back()
            for name, value in (stored | {"values": values, "log_probs": log_probs}).items():
                write(buffer.columns[name], row, value)
            buffer.pos, buffer.full = row + 1, row + 1 == buffer.buffer_size
            timeouts.append(transition.timeouts)
            if transition.raw.last is not None:
                lasts[row] = steps.normalizer.observations(transition.raw.last)
            steps.advance(transition)
        with torch.no_grad():
            self._bootstrap(torch.stack(timeouts), lasts)
            last_values = model.policy.predict_values(steps.observations)
        buffer.estimate_advantages(last_values.flatten(), steps.starts)
        steps.synchronise()
        callback.locals.update(values=last_values, n_steps=n_steps)
        callback.on_rollout_end()
        return True

    def _for_the_envs(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        space = self._model.action_space
        actions = actions.reshape(-1, *space.shape)
        if isinstance(space, spaces.Box):
            return actions, actions.clamp(self._steps.low, self._steps.high)
        actions = actions if isinstance(space, spaces.MultiBinary) else actions.long()
        return actions, actions.clone()

    def _bootstrap(self, timeouts: Tensor, lasts: dict[int, Value]) -> None:
        """Add to the reward of a step that met a time limit the value of what lay beyond it.

        That is the last observation's where the simulator gave one, and else the step's own.
        """
        columns = self._buffer.columns
        beyond = columns["values"].clone()
        if lasts:
            where = torch.cat([timeouts[row] for row in lasts]).nonzero().flatten()
            found = torch.cat([beyond[row] for row in lasts])
            if len(where):
                values = self._model.policy.predict_values(take(_joined([*lasts.values()]), where))
                found.index_copy_(0, where, values.flatten())
            for row, values in zip(lasts, found.chunk(len(lasts)), strict=True):
                beyond[row] = values
        columns["rewards"] += self._model.gamma * beyond * timeouts


class ReplayCollector(_Collector):
    """Fills a replay buffer on the device."""

    read_metrics: Callable[[], dict[str, Any]] | None = None  # those of the latest update

    def __init__(self, engine: Any, steps: DeviceSteps) -> None:
        super().__init__(engine, steps)
        self._buffer = self._model.replay_buffer = moved_to_device(self._model.replay_buffer)
        self._buffer.normalizer, self._read_at = steps.normalizer, self._model.num_timesteps
        self._noise: Any = None

    def synchronise(self) -> None:
        super().synchronise()
        self._read_at, self._noise = self._model.num_timesteps, None
        if read := self.read_metrics:
            self.read_metrics = None
            self._engine.log_update(read())
        ended, self._steps.episodes = self._steps.episodes, 0
        self._model._episode_num += ended
        if ended:
            self._model.dump_logs()

    def collect(self, env: object, callback: BaseCallback, **named: Any) -> RolloutReturn:
        """Collect `train_freq` steps, as SB3's `collect_rollouts` does."""
        model, steps = self._model, self._steps
        if model.num_timesteps - self._read_at >= READ_EVERY * model.n_envs:
            self.synchronise()
        if model.replay_buffer is not self._buffer:  # a callback has made another
            self._buffer = model.replay_buffer = moved_to_device(model.replay_buffer)
        callback.on_rollout_start()
        steps.take_over()
        self._buffer.normalizer, count = steps.normalizer, named["train_freq"].frequency
        for done in range(1, count + 1):
            scaled = self._explore(named["learning_starts"])
            actions = steps.low + 0.5 * (scaled + 1) * (steps.high - steps.low)
            transition = steps.step(actions)
            model.num_timesteps += model.n_envs
            arrays = {"actions": actions, "buffer_actions": scaled}
            edited = self._call(callback, transition, arrays, num_collected_steps=done, **named)
            if edited is None:
                return RolloutReturn(done * model.n_envs, 0, False)
            transition = _with(transition, edited)
            self._store(transition, edited.get("buffer_actions", scaled))
            steps.advance(transition)
            model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
            model._on_step()
        callback.on_rollout_end()
        return RolloutReturn(count * model.n_envs, 0, True)

    def _explore(self, learning_starts: int) -> Tensor:
        model = self._model
        shape = model.n_envs, *model.action_space.shape
        if model.num_timesteps < learning_starts:
            scaled = 2 * torch.rand(shape, device=model.device) - 1
        else:
            scaled = self._engine.act_on_device(self._steps.observations).reshape(shape)
        if model.action_noise is None:
            return scaled
        if self._noise is None:
            noise = getattr(model.action_noise, "noises", [model.action_noise])[0]
            self._noise = [self._steps.uploaded(each).float() for each in (noise._mu, noise._sigma)]
        mean, deviation = self._noise
        return torch.clamp(scaled + mean + deviation * torch.randn_like(scaled), -1, 1)

    def _store(self, transition: Transition, actions: Tensor) -> None:
        buffer, raw = self._buffer, transition.raw
        normalised = self._model.get_vec_normalize_env() is not None
        after = raw.observations if normalised else transition.observations
        last = raw.before if raw.last is None else raw.last
        stored = {
            "observations": self._steps.raw if normalised else self._steps.observations,
            "next_observations": _where(transition.dones, last, after),
            "actions": actions,
            "rewards": raw.rewards if normalised else transition.rewards,
            "dones": transition.dones,
            "timeouts": transition.timeouts & buffer.handle_timeout_termination,
        }
        buffer.take_back()
        for name, value in stored.items():
            write(buffer.columns[name], buffer.pos, value)
        buffer.full |= buffer.pos + 1 == buffer.buffer_size
        buffer.pos = (buffer.pos + 1) % buffer.buffer_size


def _with(transition: Transition, edited: dict[str, Value]) -> Transition:
    if not edited:
        return transition
    changes = {"rewards": edited["rewards"], "dones": edited["dones"]}
    return transition._replace(observations=edited["new_obs"], **changes)


def _joined(batches: list[Value]) -> Value:
    if isinstance(batches[0], dict):
        return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    return torch.cat(batches)


def _where(flags: Tensor, chosen: Value, others: Value) -> Value:
    if isinstance(others, dict):
        return {key: _where(flags, chosen[key], part) for key, part in others.items()}
    return torch.where(flags.reshape(-1, *[1] * (others.ndim - 1)), chosen, others)
