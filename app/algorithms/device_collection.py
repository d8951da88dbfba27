"""Collect on the learner's device, for PPO and A2C, and for SAC, TD3 and DDPG."""

from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn
from torch import Tensor

from ..engine.device_buffers import moved_to_device, take, write
from ..jit.transfer import Value
from .device_callbacks import DeviceCallbacks
from .device_steps import DeviceSteps, Transition

# An off-policy rollout may be one step long, so its statistics are read after this many.
READ_EVERY = 100


class _Collector:
    def __init__(self, engine: Any, steps: DeviceSteps) -> None:
        self._engine, self._model, self._steps = engine, engine.model, steps
        self._callbacks = DeviceCallbacks(engine.model, steps)

    def synchronise(self) -> None:
        """Bring what the host holds up to date, before it is saved or evaluated."""
        self._steps.synchronise()

    def _act(self) -> Any:
        try:
            return self._engine.act_on_device(self._steps.observations)
        except ValueError:  # torch has met a NaN, which an env may be to blame for
            self._steps.synchronise()
            raise


class RolloutCollector(_Collector):
    """Fills a rollout buffer on the device."""

    def __init__(self, engine: Any, steps: DeviceSteps) -> None:
        super().__init__(engine, steps)
        self._buffer = self._model.rollout_buffer = moved_to_device(self._model.rollout_buffer)
        # By row, the steps still to be bootstrapped: their time-outs, and any last observations.
        self._timeouts: dict[int, Tensor] = {}
        self._lasts: dict[int, Value] = {}

    def collect(self, callback: BaseCallback, n_steps: int) -> bool:
        """Collect one rollout. Returns False if a callback has stopped training."""
        model, steps = self._model, self._steps
        if model.rollout_buffer is not self._buffer:  # a callback has made another
            self._buffer = model.rollout_buffer = moved_to_device(model.rollout_buffer)
        buffer = self._buffer
        model.policy.set_training_mode(False)
        buffer.reset()
        buffer.before_lending, self._timeouts, self._lasts = self._bootstrap, {}, {}
        self._callbacks.between_steps(callback.on_rollout_start)
        steps.take_over()
        for row in range(n_steps):
            actions, values, log_probs = self._act()
            actions, clipped = self._for_the_envs(actions)
            transition = steps.step(clipped)
            model.num_timesteps += model.n_envs
            edited = self._callbacks.on_step(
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
            transition, arrays = edited
            stored = {"observations": steps.observations, "episode_starts": steps.starts}
            stored |= {"actions": arrays["actions"], "rewards": transition.rewards}
            buffer.take_back()
            for name, value in (stored | {"values": values, "log_probs": log_probs}).items():
                write(buffer.columns[name], row, value)
            buffer.pos, buffer.full = row + 1, row + 1 == buffer.buffer_size
            self._timeouts[row] = transition.timeouts
            if transition.raw.last is not None:
                self._lasts[row] = steps.normalizer.observations(transition.raw.last)
            steps.advance(transition)
        self._bootstrap()
        with torch.no_grad():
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

    @torch.no_grad()
    def _bootstrap(self) -> None:
        """Add to the reward of a step that met a time limit the value of what lay beyond it.

        That is the last observation's where the simulator gave one, and else the step's own.
        """
        timeouts, lasts, self._timeouts, self._lasts = self._timeouts, self._lasts, {}, {}
        if not timeouts:
            return
        columns, rows = self._buffer.columns, slice(min(timeouts), max(timeouts) + 1)
        beyond = columns["values"].clone()
        if lasts:
            where = torch.cat([timeouts[row] for row in lasts]).nonzero().flatten()
            found = torch.cat([beyond[row] for row in lasts])
            if len(where):
                values = self._model.policy.predict_values(take(_joined([*lasts.values()]), where))
                found.index_copy_(0, where, values.flatten())
            for row, values in zip(lasts, found.chunk(len(lasts)), strict=True):
                beyond[row] = values
        cut = torch.stack([*timeouts.values()])
        columns["rewards"][rows] += self._model.gamma * beyond[rows] * cut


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
        self._callbacks.between_steps(callback.on_rollout_start)
        steps.take_over()
        count = named["train_freq"].frequency
        for done in range(1, count + 1):
            scaled = self._explore(named["learning_starts"])
            actions = steps.low + 0.5 * (scaled + 1) * (steps.high - steps.low)
            transition = steps.step(actions)
            model.num_timesteps += model.n_envs
            arrays = {"actions": actions, "buffer_actions": scaled}
            edited = self._callbacks.on_step(
                callback, transition, arrays, num_collected_steps=done, **named
            )
            if edited is None:
                return RolloutReturn(done * model.n_envs, 0, False)
            transition, arrays = edited
            self._store(transition, arrays["buffer_actions"])
            steps.advance(transition)
            model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
            model._on_step()
        self._buffer.normalizer = steps.normalizer
        self._callbacks.between_steps(callback.on_rollout_end)
        return RolloutReturn(count * model.n_envs, 0, True)

    def _explore(self, learning_starts: int) -> Tensor:
        model = self._model
        shape = model.n_envs, *model.action_space.shape
        if model.num_timesteps < learning_starts:
            scaled = 2 * torch.rand(shape, device=model.device) - 1
        else:
            scaled = self._act().reshape(shape)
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


def _joined(batches: list[Value]) -> Value:
    if isinstance(batches[0], dict):
        return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    return torch.cat(batches)


def _where(flags: Tensor, chosen: Value, others: Value) -> Value:
    if isinstance(others, dict):
        return {key: _where(flags, chosen[key], part) for key, part in others.items()}
    return torch.where(flags.reshape(-1, *[1] * (others.ndim - 1)), chosen, others)
