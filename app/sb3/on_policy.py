"""What the engines of PPO and A2C share: the programs that act, and the minibatches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, SupportsFloat, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from ..jit.tape import CheckFailed, check_not_nan
from ..learn.actor_critic import COLUMNS, act, evaluate, without_padding
from ..learn.collect import Row
from ..learn.steps import GradientStep, Loss
from ..learn.storage import Epoch
from ..trees import Array, Tree, tree_map
from .buffers import as_rollout_samples, rollout_of
from .engine import Engine, noise_of
from .lazy import Movable, stock_class_of
from .pooling import Moments, pooled_moments
from .support import Parts, StandIns

_SAMPLE_FIELDS = {"values": "old_values", "log_probs": "old_log_prob"}  # by column
_ADVANTAGES = COLUMNS.index("advantages")
Batches = Iterable[Sequence[Tree]]


class OnPolicyEngine(Engine):
    """The base of PPO's and A2C's engines, which step on their `loss`."""

    stand_ins = StandIns(("collect_rollouts",), ("ent_coef", "vf_coef", "max_grad_norm"))
    loss: Loss  # it takes the policy first
    # The buffers whose arrays it works on, and their further columns, which the policy takes.
    buffer_classes: ClassVar[tuple[type, ...]] = (RolloutBuffer, DictRolloutBuffer)
    policy_inputs: ClassVar[tuple[str, ...]] = ()
    movable_buffers: ClassVar[tuple[type[Movable], ...]] = ()  # for those that are not SB3's
    # Whether callbacks' `values` are the last observations' at the end of a rollout.
    shows_last_values: ClassVar[bool] = True

    has_stock_twin: ClassVar[bool] = True  # whether SB3 or sb3-contrib has the algorithm

    _with_entropy = False
    _moments: Moments | None = None  # of the next minibatch's advantages, over all the ranks
    _samples: object = None  # the latest minibatch, if the buffer's own `get` gave it

    def parts(self) -> Parts:
        policy = self.model.policy
        return Parts([policy], [policy.optimizer], self.model.rollout_buffer)

    def stores_in(self, buffer: RolloutBuffer) -> bool:
        """Say whether the engine may work on a buffer's arrays, and leave its methods uncalled."""
        return bool(self.backend) and buffer is self._stock_buffer

    def act_in_python(self, observations: PyTorchObs, inputs: Row, *memory: Tree) -> Sequence[Tree]:
        """Return actions (envs, ...), values (envs, 1), log-probabilities (envs,), any states."""

        def sample() -> Sequence[Tree]:
            acted: Sequence[Tree] = self.model.policy(observations, *memory, **inputs)
            check_not_nan(acted[2])
            return acted

        with torch.no_grad():
            try:
                with self.jit.skipping_validation():
                    return sample()
            except (CheckFailed, RuntimeError) as error:
                return self.jit.with_validation(sample, error)

    def _read_parts(self) -> Sequence[object]:
        policy = self.model.policy
        return policy, vars(policy).get("action_dist"), policy.optimizer, self.model.rollout_buffer

    def _shared_hyper(self) -> dict[str, Any]:
        model = self.model
        if model.ent_coef:
            self._with_entropy = True  # it stays on, so that a schedule may pass through zero
        return {
            "vf_coef": float(model.vf_coef),
            "ent_coef": float(model.ent_coef) if self._with_entropy else None,
            "max_grad_norm": float(model.max_grad_norm),
            "normalize_advantage": bool(model.normalize_advantage),
            "discrete": isinstance(model.action_space, spaces.Discrete),
            "policy_inputs": self.policy_inputs,
            "advantage_mean": self._moments and self._moments.mean,
            "advantage_std": self._moments and self._moments.std,
        }

    def _find_stock_buffer(self) -> None:
        buffer = self.model.rollout_buffer
        is_plain = self.backend and stock_class_of(buffer) in self.buffer_classes
        self._stock_buffer = buffer if is_plain and self.support.has_stock_buffer else None

    def _prepare(self) -> None:
        jit = self.jit
        policy = self.model.policy
        self._find_stock_buffer()
        self._columns = (*COLUMNS, *self.policy_inputs)
        acting = partial(_checked, self._compiled(partial(act, policy, self.policy_inputs)))
        # As in SB3, the user's code may change the observations that are then stored.
        program = partial(jit.program, guards=self._acting, shares_inputs=True)
        self.act = program(acting, input_attributes=noise_of(policy))
        self.value = program(partial(_values_of, policy))
        loss = self._compiled(partial(type(self).loss, policy))
        self._prepare_gradient_step(self._step_for(loss))

    def _compiled(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Return a function that calls the policy, as the back end is to run it."""
        return self.jit.compiled(function)

    def _train_without_backend(self) -> None:
        """Make an update that SB3 does not have, in plain torch and with torch's own optimiser."""
        self._is_updating = True
        try:
            self._build()
        finally:
            self._is_updating = False
        self._train_own()

    def _step_for(self, loss: Loss) -> GradientStep:
        return GradientStep(loss, self._optimizer_for(self.model.policy.optimizer), self._columns)

    def _gives_next_observations(self) -> bool:
        return self.stores_in(self.model.rollout_buffer) or self.next_observations is None

    def _minibatches(self, size: int | None) -> Iterable[Sequence[Tree]]:
        buffer = self.model.rollout_buffer
        self._samples = None
        if self.stores_in(buffer):
            more = [self.next_observations.rows] if self.next_observations else []
            return rollout_of(buffer).minibatches(self._columns, size, *more)
        return self._minibatches_of(buffer, size)

    def _pools_advantages(self) -> bool:
        return bool(self.jit.ranks and self.jit.hyperparameters.values.normalize_advantage)

    def _with_moments(self, epochs: Sequence[Batches]) -> list[Batches]:
        """Have each minibatch's advantages standardised as those of all the ranks together.

        It takes one collective. A buffer of the user's gives each batch only when it is needed, and
        so takes one for each.
        """
        if not self.stores_in(self.model.rollout_buffer):
            return [self._pooled_singly(epoch) for epoch in epochs]
        if all(isinstance(epoch, Epoch) for epoch in epochs):
            lazy = cast(Sequence[Epoch], epochs)
            drawn: list[Iterable[Any]] = [zip(each, itertools.repeat(None)) for each in lazy]
            shares = [own for each in lazy for [own] in each.of_column(_ADVANTAGES)]
        else:
            drawn = [[(batch, self._samples) for batch in epoch] for epoch in epochs]
            shares = [self._advantages_in(batch) for epoch in drawn for batch, _ in epoch]
        moments = iter(self._pooled_moments(shares))
        return [self._announcing(epoch, moments) for epoch in drawn]

    def _pooled_singly(self, epoch: Batches) -> Iterator[Sequence[Tree]]:
        for batch in epoch:
            moments = self._pooled_moments([self._advantages_in(batch)])
            yield from self._announcing([(batch, self._samples)], iter(moments))

    def _announcing(
        self, drawn: Iterable[tuple[Sequence[Tree], object]], moments: Iterator[Moments]
    ) -> Iterator[Sequence[Tree]]:
        for batch, samples in drawn:
            self._samples = samples
            self._moments = next(moments)
            self.jit.hyperparameters.refresh(self._read_hyper())
            yield batch

    def _pooled_moments(self, shares: Sequence[Tree]) -> list[Moments]:
        assert self.jit.ranks is not None
        return pooled_moments(shares, self.jit.ranks)

    def _advantages_in(self, batch: Sequence[Tree]) -> Tree:
        return without_padding(dict(zip(self._columns, batch, strict=False)), batch[_ADVANTAGES])

    def _minibatches_of(self, buffer: RolloutBuffer, size: int | None) -> Iterator[Sequence[Tree]]:
        for samples in buffer.get(size):
            if self.reach.anywhere and not self.support.has_stock_buffer:
                self._after_users_code()
            self._samples = samples
            yield [getattr(samples, _SAMPLE_FIELDS.get(name, name)) for name in self._columns]

    def _as_tensors(self, batch: Sequence[Tree]) -> list[Tree]:
        return list(tree_map(partial(_on, self.model.device), tuple(batch)))

    def _as_samples(self, batch: Sequence[Tree]) -> object:
        return self._samples or as_rollout_samples(self._as_tensors(batch[: len(COLUMNS)]))

    def _evaluate_again(self, batch: Sequence[Tree]) -> object:
        named = dict(zip(self._columns, self._as_tensors(batch), strict=False))
        return evaluate(self.model.policy, self.jit.hyperparameters.values, named)

    def _end_training(self, **metrics: SupportsFloat) -> None:
        buffer = self.model.rollout_buffer
        values, returns = buffer.values.ravel(), buffer.returns.ravel()
        if self.jit.ranks:
            total, left = (
                each.std**2 for each in self._pooled_moments([returns, returns - values])
            )
            metrics["explained_variance"] = 1 - left / total if total else np.nan
        else:
            metrics["explained_variance"] = _explained_variance(values, returns)
        if hasattr(self.model.policy, "log_std"):
            metrics["std"] = self.model.policy.log_std.detach().exp().mean().item()
        super()._end_training(**metrics)


def has_minibatch_of_one(model: Any) -> bool:
    """Unlike PPO, sb3-contrib's variants normalise such a one's advantage, which gives a NaN."""
    samples = model.rollout_buffer.buffer_size * model.n_envs * model.fast_engine.n_ranks
    size = model.batch_size or samples
    return 1 in (size, samples % size)


def _on(device: torch.device, column: Tree) -> Tensor:
    return column if isinstance(column, Tensor) else torch.tensor(column, device=device)


def _checked(act: Callable[..., Tensor], observations: PyTorchObs, *inputs: Tensor) -> Tensor:
    acted = act(observations, *inputs)
    check_not_nan(acted[:, 1])
    return acted


def _values_of(policy: Any, observations: PyTorchObs) -> Tensor:
    with torch.no_grad():
        values: Tensor = policy.predict_values(observations)
    return values


def _explained_variance(values: Array, returns: Array) -> float:
    """It avoids `np.var`, which on a short rollout would take a tenth of the update's time."""

    def sum_of_squares(x: Array) -> float:
        centred = x - x.sum() / len(x)
        return float(centred.dot(centred))

    total = sum_of_squares(returns)
    return 1 - sum_of_squares(returns - values) / total if total else np.nan
