"""What the off-policy engines share: exploring, and the batches."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar, SupportsFloat

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from ..jit.tape import check_not_nan
from ..jit.transfer import as_tensor, to_host
from ..learn.critics import Batch, Target
from ..learn.storage import Replay
from ..trees import Array, Tree, tree_leaves, tree_map
from .action_bounds import ActionBounds
from .buffers import is_on_device, replay_of
from .device_envs import DeviceEnvs
from .engine import Engine, noise_of
from .extra_loss import LossMethod
from .host_envs import are_plain
from .lazy import stock_class_of
from .support import StandIns

# On a device, a rollout may be one step long, so statistics and metrics are read after this many.
READ_EVERY = 100
_GATHERED = 2**17  # bytes of observations
_ReadMetrics = Callable[[], dict[str, SupportsFloat]]


def stand_ins_with(*numbers: str) -> StandIns:
    """Return the stand-ins of an off-policy engine that reads these hyperparameters."""
    of_policy = ("predict", "obs_to_tensor", "scale_action", "unscale_action")
    of_steps = ("predict", "_sample_action", "_store_transition", "_update_info_buffer")
    return StandIns(("collect_rollouts", "predict"), numbers, of_policy, of_steps)


class OffPolicyEngine(Engine):
    """The base of the off-policy engines."""

    _samples: Any  # the latest batch, if the buffer's own `sample` gave it
    _read_at = 0
    _read_metrics: _ReadMetrics | None = None  # those of the latest update on a device
    _noise: tuple[Array, Tensor] | None = None  # (envs, 2, actions), on the host and the device
    _bounds: ActionBounds | None = None

    def samples_rows_of(self, buffer: ReplayBuffer) -> bool:
        """Say whether a buffer on the host only stores transitions as they are, and takes rows."""
        if buffer is not self._stock_buffer or self.model._vec_normalize_env:
            return False
        is_plain = stock_class_of(buffer) in (ReplayBuffer, DictReplayBuffer)
        return is_plain and not (buffer.optimize_memory_usage or is_on_device(buffer))

    def is_still_stock(self) -> bool:
        """After a callback, say whether the methods that sample and store a step are SB3's own."""
        if not self.reach.anywhere:
            return True
        self._acts_fast()
        support = self.support
        is_stock = support.has_stock_buffer and support.has_stock_predict
        return is_stock and not support.why_not_own_steps

    def act_to_collect(self) -> Array | None:
        """Return the actions for the model's latest observations, or None if SB3's code must."""
        observations = self.model._last_obs
        return self._actions_for(observations) if self._can_act_on(observations) else None

    def can_explore(self, observations: Tree, noise: ActionNoise | None) -> bool:
        """Say whether `explore` may stand in for the model's `_sample_action`, after the warm-up.

        If so, the guards hold until the envs step.
        """
        if self.support.why_not_own_steps or not self.support.has_stock_predict:
            return False
        if noise is not None and self.reach.anywhere:  # the noise may change what follows it
            return False
        return self._can_act_on(observations) and not self.support.why_not_own_steps

    def explore(self, observations: Tree, noise: ActionNoise | None) -> tuple[Array, Array]:
        """Do as SB3's `_sample_action` does: return the actions, and those that are stored."""
        actions = self._actions_for(observations)
        if not isinstance(self.model.action_space, spaces.Box):
            return actions, actions
        assert self._bounds is not None
        scaled = self._bounds.scale(actions)
        if noise is None:
            return self._bounds.unscale(scaled), scaled
        scaled = (scaled + noise()).clip(-1, 1)
        return self.model.policy.unscale_action(scaled), scaled  # the noise may have any shape

    def explore_on_device(self, envs: DeviceEnvs, learning_starts: int) -> tuple[Tensor, Tensor]:
        """Do as SB3's `_sample_action` does: return the actions, and those between -1 and 1."""
        model = self.model
        shape = model.n_envs, *model.action_space.shape
        if model.num_timesteps < learning_starts:
            scaled = 2 * torch.rand(shape, device=model.device) - 1
        elif self._acts_fast():
            scaled = as_tensor(self._acted(envs.observations)).reshape(shape)
        else:
            self.set_mode(training=False)
            with self.jit.skipping_validation():
                scaled = _explore(model.policy, envs.observations).reshape(shape)
        if model.action_noise is not None:
            scaled = torch.clamp(scaled + self._draw_noise(envs, scaled), -1, 1)
        return envs.low + 0.5 * (scaled + 1) * (envs.high - envs.low), scaled

    def end_step_of_rank(self) -> None:
        """Call the model's `_on_step`, where it has only a share of the envs."""
        self.model._on_step()

    def synchronise_if_due(self) -> None:
        """Call `synchronise` every `READ_EVERY` steps."""
        if (
            self.model.num_timesteps - self._read_at
            >= READ_EVERY * self.model.n_envs * self.n_ranks
        ):
            self.synchronise()

    def synchronise(self) -> None:
        envs = self.device_envs
        if envs is None:
            return
        envs.synchronise()
        self._read_at = self.model.num_timesteps
        if self._read_metrics:
            metrics = self._read_metrics()
            self._read_metrics = None
            self._log(metrics)
        if envs.episodes_ended and self.n_ranks == 1:  # ranks log once they have met
            envs.episodes_ended = 0
            self.model.dump_logs()

    def _draw_noise(self, envs: DeviceEnvs, actions: Tensor) -> Tree:
        """Each env's mean and deviation are read anew only if a callback may change them."""
        if self._noise is None or self.reach.passive_callback is None:
            noises = getattr(self.model.action_noise, "noises", [self.model.action_noise])
            if any(type(noise) is not NormalActionNoise for noise in noises):
                return envs.upload(np.float32(self.model.action_noise()))
            rows = [np.broadcast_arrays(noise._mu, noise._sigma) for noise in noises]
            moments = np.array(rows, np.float32).reshape(len(rows), 2, -1)
            if self._noise is None or not np.array_equal(moments, self._noise[0]):
                self._noise = moments, envs.upload(moments)
        mean, deviation = self._noise[1].unbind(1)
        return mean + deviation * torch.randn_like(actions)

    def _prepare(self) -> None:
        policy = self.model.policy
        is_stock = self.backend and self.support.has_stock_buffer
        self._stock_buffer = self.model.replay_buffer if is_stock else None
        actor = getattr(policy, "actor", policy)
        acting = partial(_checked, self.jit.compiled(partial(_explore, policy)))
        self.act = self.jit.program(acting, self._acting, input_attributes=noise_of(actor))

    def _can_act_on(self, observations: Tree) -> bool:
        if self.reach.anywhere and not are_plain(observations, self.model):
            return False
        return self._acts_fast()

    def _acts_fast(self) -> bool:
        if self.reach.anywhere and (self.is_flat or self.device_envs):
            self.set_mode(training=False)  # as `predict` does, whatever a callback has left
            self.check(updating=False)
        return self.is_flat and self.support.has_stock_predict

    def _acted(self, observations: Tree) -> Tree:
        actions = self.act(observations)
        if self.reach.anywhere:
            self.jit.show_side_effects()
        return actions

    def _actions_for(self, observations: Tree) -> Array:
        model = self.model
        actions = to_host(self._acted(observations))
        if not isinstance(model.action_space, spaces.Box):
            return actions
        if not self.is_on_cpu and np.isnan(actions).any():
            self.validate()
        actions = actions.reshape(-1, *model.action_space.shape)
        policy = model.policy
        if self._bounds is None or not self._bounds.fit(policy.action_space, actions):
            self._bounds = ActionBounds(policy.action_space, actions)
        if policy.squash_output:
            return self._bounds.unscale(actions)
        return np.clip(actions, model.action_space.low, model.action_space.high)

    def _batches(self, count: int, size: int) -> Iterator[Sequence[Tree]]:
        """Return `count` batches, each with the columns of a `Batch`, drawn as they are needed."""
        model = self.model
        size = self._share_of(size)
        if self.is_flat and not self._extras and self.samples_rows_of(model.replay_buffer):
            return _gathered(replay_of(model.replay_buffer), count, size, model.gamma)
        return self._sampled(count, size)

    def _sampled(self, count: int, size: int) -> Iterator[Sequence[Tree]]:
        model = self.model
        for _ in range(count):
            buffer = model.replay_buffer
            is_stock = buffer is self._stock_buffer
            if is_stock and not self._extras and not is_on_device(buffer):
                samples = _sampled_on_host(buffer, size, model._vec_normalize_env)
            else:
                samples = buffer.sample(size, env=model._vec_normalize_env)
            if self.reach.beyond_callbacks or (self.reach.anywhere and not is_stock):
                self._after_users_code()
            self._samples = samples
            gamma = model.gamma if samples.discounts is None else samples.discounts
            transition = samples.observations, samples.actions, samples.rewards
            batch = [*transition, samples.next_observations, (1 - samples.dones) * gamma]
            if self._records_extras:
                batch += [each for each in (samples.dones, samples.discounts) if each is not None]
            yield batch

    def _as_samples(self, batch: Sequence[Tree]) -> object:
        if not self._records_extras:
            return self._samples
        observations, actions, rewards, next_observations, _, dones, *discounts = batch
        fields = observations, actions, next_observations, dones, rewards, *discounts
        return type(self._samples)(*fields)


class ActorCriticsEngine(OffPolicyEngine):
    """The base of the engines that train an actor and several critics."""

    loss_methods: ClassVar[Sequence[LossMethod]] = (
        LossMethod("extra_critic_loss", "critic.optimizer", "critic_loss"),
        LossMethod("extra_actor_loss", "actor.optimizer", "actor_loss"),
    )

    _has_inline_extras = True  # for the update in which their recording is refused

    def _can_train(self) -> bool:
        """Extra losses come between an update's steps, so as Python they are left to SB3's `train`.

        That cannot pool, so with several ranks the programs call them.
        """
        return not self._calls_extras or self.n_ranks > 1

    def _why_not_flat(self) -> str | None:
        if self._extras and not self.jit.backend.records:
            return f"the update calls your {next(iter(self._extras))}"
        return super()._why_not_flat() or (self._why_extras_in_python() if self._extras else None)

    def _prepare_updates(self, run: Callable[..., Tensor]) -> None:
        """Make a program for each value of the two flags that `run` takes first."""
        self._updates = {
            flags: self._update_program(partial(run, *flags), len(Batch._fields))
            for flags in itertools.product((False, True), repeat=2)
        }

    def _train_with_delayed_actor(
        self, gradient_steps: int, batch_size: int
    ) -> tuple[list[Tree], list[bool]]:
        """Take the steps. Return each one's metrics, and whether it has updated the actor."""
        self._begin_training()
        metrics = []
        with_actor = []
        batches = self._batches(gradient_steps, batch_size)
        for step in range(gradient_steps):
            self.model._n_updates += 1
            batch = next(batches)
            with_actor.append(self.model._n_updates % self.model.policy_delay == 0)
            is_seen = self.reach.anywhere and with_actor[-1] and step == gradient_steps - 1
            metrics.append(self._updates[with_actor[-1], is_seen](*batch))
        return metrics, with_actor

    def _target_of(self, name: str, statistics: str) -> Target:
        model = self.model
        copies = zip(
            getattr(model, f"{statistics}_target"), getattr(model, statistics), strict=True
        )
        target = getattr(model, f"{name}_target")
        return Target(target, getattr(model, name), list(copies), is_flat=self.is_flat)

    def _end_update(self, read_metrics: _ReadMetrics) -> None:
        """Reading the metrics waits for the device, so with envs there it is done now and then."""
        if self.device_envs:
            self._read_metrics = read_metrics
            self._end_training()
        else:
            self._end_training(**read_metrics())


def mean_of(rows: Array) -> Tree:
    """Average the metrics of an update's steps. Most updates have one, and `mean` is slow."""
    return rows[0] if len(rows) == 1 else rows.mean(0)


def _gathered(replay: Replay, count: int, size: int, gamma: float) -> Iterator[Sequence[Tree]]:
    """Take several batches at a time, since a gradient step leaves the CPU's caches cold."""
    if count == 1:
        yield _batch_at(replay, replay.draw(size), gamma)
        return
    row_bytes = sum(part[0, 0].nbytes for part in tree_leaves(replay.columns["observations"]))
    at_once = max(1, _GATHERED // (size * row_bytes))
    for done in range(0, count, at_once):
        indices = [replay.draw(size) for _ in range(min(at_once, count - done))]
        columns = _batch_at(replay, np.concatenate(indices), gamma)
        parts = [slice(start, start + size) for start in range(0, len(indices) * size, size)]
        yield from [tree_map(itemgetter(part), columns) for part in parts]


def _batch_at(replay: Replay, indices: Array, gamma: float) -> Sequence[Tree]:
    sample = replay.sample(indices)
    transition = sample["observations"], sample["actions"], sample["rewards"]
    return *transition, sample["next_observations"], (1 - sample["dones"]) * np.float32(gamma)


def _sampled_on_host(buffer: ReplayBuffer, size: int, normalizer: Any) -> Any:
    """Have a stock buffer sample a batch, which a program then sends to the GPU in one copy."""
    device = buffer.device
    buffer.device = torch.device("cpu")
    try:
        return buffer.sample(size, env=normalizer)
    finally:
        buffer.device = device


def _explore(policy: Any, observations: PyTorchObs) -> Tensor:
    with torch.no_grad():
        actions: Tensor = policy._predict(observations, deterministic=False)
    return actions


def _checked(explore: Callable[[PyTorchObs], Tensor], observations: PyTorchObs) -> Tensor:
    actions = explore(observations)
    if actions.is_floating_point():
        check_not_nan(actions)
    return actions
