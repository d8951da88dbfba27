"""sb3-contrib's PPO with an LSTM."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import sb3_contrib
import torch
from sb3_contrib.common.recurrent import buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from ..jit.tape import check_not_nan
from ..learn.actor_critic import COLUMNS, MEMORY_COLUMNS, as_rows
from ..learn.sequences import padded_loss
from ..learn.steps import Loss, Minibatch
from ..trees import Tree
from . import recurrent_buffers
from .algorithm import DeviceChecked, FastOnPolicy, engine_for
from .device_path import leave_device_if_needed
from .engine import noise_of
from .lazy import Movable
from .memory import Batch, Memory
from .on_policy import has_minibatch_of_one
from .ppo import PPOEngine
from .recurrent_buffers import Drawn, SequenceSampler, as_states
from .recurrent_collector import RecurrentCollector
from .support import Parts
from .transitions import with_next_observations

_BUFFERS = (buffers.RecurrentRolloutBuffer, buffers.RecurrentDictRolloutBuffer)


class RecurrentPPOEngine(PPOEngine):
    """PPO's update on padded sequences. Their shapes vary, so only acting is recorded."""

    buffer_classes = _BUFFERS
    movable_buffers: ClassVar[tuple[type[Movable], ...]] = (
        recurrent_buffers.RecurrentRolloutBuffer,
        recurrent_buffers.RecurrentDictRolloutBuffer,
    )
    shows_last_values = False
    records_update = False

    memory: Memory
    _sampler: SequenceSampler | None = None  # during an update
    _skips_padding = False

    def pack(self) -> None:
        if self.is_on_cpu:  # cuDNN has arranged an LSTM's weights as it needs them
            super().pack()

    def validate(self) -> None:
        self.model.policy.predict(self.model._last_obs, deterministic=True)

    def value_in_python(self, observations: PyTorchObs, starts: Tensor, *states: Tensor) -> Tensor:
        """Return the values (envs, 1), given the critic's hidden and cell states."""
        with torch.no_grad(), self.memory.standing_in():
            values: Tensor = self.model.policy.predict_values(observations, states, starts)
        return values

    def _build(self) -> None:
        self.memory = Memory(self.model.policy, may_stand_in=bool(self.backend))
        super()._build()

    def _prepare(self) -> None:
        jit = self.jit
        policy = self.model.policy
        memory = self.memory
        self._skips_padding = False
        self._find_stock_buffer()
        sample = jit.compiled(partial(_act, policy, self.policy_inputs))

        def act(*inputs: Tree) -> Tensor:
            with memory.standing_in():
                acted = sample(*inputs)
            check_not_nan(acted[:, 1])
            return acted

        self.act = jit.program(act, self._acting, input_attributes=noise_of(policy))
        self.value = jit.program(self.value_in_python, self._acting)
        self._columns = (*COLUMNS, *MEMORY_COLUMNS, "mask", *self.policy_inputs, "rows", "lengths")
        loss = partial(padded_loss, partial(type(self).loss, policy))
        step = self._gradient_step = self._step_for(partial(self._loss_with_memory, loss))
        self._differentiate = partial(jit.call_unrecorded, step.differentiate)  # type: ignore[assignment]
        self._apply = partial(jit.call_unrecorded, step.apply)  # type: ignore[assignment]
        self._minimise = partial(jit.call_unrecorded, step.minimise)  # type: ignore[assignment]

    def _add_guards(self, parts: Parts) -> None:
        super()._add_guards(parts)
        self.memory.guard(self._acting)
        self.memory.guard(self._updating)

    def _can_train(self) -> bool:
        return not (self.model.normalize_advantage and has_minibatch_of_one(self.model))

    def _begin_training(self) -> None:
        super()._begin_training()
        self._sampler = None
        self._skips_padding = not self._extras and self.memory.may_skip_padding()

    def _minibatches(self, size: int | None) -> Iterator[Sequence[Tree]]:
        return map(self._as_batch, self._draw(size))

    def _as_batch(self, drawn: Drawn) -> list[Tree]:
        """Return its columns, for the gradient step that comes next."""
        self._samples = drawn.samples
        if drawn.next_observations is not None:
            self._samples = with_next_observations(drawn.samples, drawn.next_observations)
        return [*drawn.samples, drawn.rows, drawn.lengths]

    def _draw(self, size: int | None, *, rotated: bool = True) -> Iterator[Drawn]:
        buffer = self.model.rollout_buffer
        following = self.next_observations
        if self.stores_in(buffer):
            self._sampler = self._sampler or SequenceSampler(buffer, following and following.rows)
            yield from self._sampler.epoch(size, rotated=rotated)
            return
        batches = iter(buffer.get(size))
        while True:
            with following.following_get() if following else contextlib.nullcontext():
                samples = next(batches, None)
            if samples is None:
                return
            if self.backend and self.reach.anywhere and not self.support.has_stock_buffer:
                self._after_users_code()
            whole: Any = following and following.added_to(samples)
            rows = (samples.mask > 1e-8).nonzero().flatten()
            yield Drawn(samples, rows, None, whole and whole.next_observations)

    def _gives_next_observations(self) -> bool:
        return True

    def _for_extra_loss(self, batch: Sequence[Tree]) -> object:
        return self._samples

    def _loss_with_memory(self, loss: Loss, hyper: object, batch: Minibatch) -> Tree:
        with self._standing_in(batch):
            return loss(hyper, batch)

    def _standing_in(self, batch: Any) -> Any:
        starts = batch["episode_starts"]
        count = batch["lstm_states"].pi[0].shape[1]
        # In a batch of the user's own buffer, an episode may start anywhere.
        if batch["lengths"] is None and starts.reshape(count, -1)[:, 1:].any():
            return self.memory.standing_in()
        lengths = batch["lengths"] if self._skips_padding else None
        return self.memory.standing_in(Batch(starts, starts._version, lengths))


def _act(
    policy: Any, names: Sequence[str], observations: PyTorchObs, starts: Tensor, *inputs: Tensor
) -> Tensor:
    """Return the rows that `act` does, each followed by that env's four next states."""
    named = dict(zip(names, inputs[4:], strict=False))
    with torch.no_grad():
        *acted, states = policy(observations, as_states(inputs), starts, **named)
        parts = [part.transpose(0, 1).flatten(1) for part in (*states.pi, *states.vf)]
        return as_rows(*acted, *parts)


class RecurrentPPO(FastOnPolicy, sb3_contrib.RecurrentPPO, DeviceChecked, OnPolicyAlgorithm):
    """sb3-contrib's RecurrentPPO, on the fast engine."""

    fast_engine_class = RecurrentPPOEngine

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        """Fill the rollout buffer. Returns False if a callback has stopped training."""
        engine = engine_for(self)
        leave_device_if_needed(engine)
        if engine.backend and isinstance(rollout_buffer, _BUFFERS):
            return RecurrentCollector(engine, env, callback, rollout_buffer).run(n_rollout_steps)
        stock: Any = super(FastOnPolicy, self)
        return bool(stock.collect_rollouts(env, callback, rollout_buffer, n_rollout_steps))
