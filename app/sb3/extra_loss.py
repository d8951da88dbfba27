"""The methods, such as `extra_loss`, by which a subclass adds a term to one of an update's losses.

Such a method is recorded with the update if it is a function of its tensors. Otherwise it runs as
Python once for each gradient step, and its gradient is added to the engine's own.
"""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import RequestError
from ..jit.leaves import leaves_of
from ..jit.optimizer import parameters_of, pool_gradients
from ..state.users_code import home_of, is_known
from .audit import optimizers_of
from .extra_modules import optimizer_of
from .overrides import is_overridden, replaced

log = logging.getLogger(__name__)

_NAMES = ("extra_loss", "extra_actor_loss", "extra_critic_loss", "extra_ent_coef_loss")


@dataclass(frozen=True)
class LossMethod:
    """A method of the model that adds to a loss."""

    name: str
    optimizer: str  # the dotted attribute of the model that minimises that loss
    metric: str  # the name that SB3 logs the loss under
    logs_last: bool = False  # whether that is the last batch's loss, rather than the mean

    def is_used_by(self, model: object) -> bool:
        """Say whether the model has a method of its own here."""
        return is_overridden(model, self.name)


def warn_of_unused(model: Any, methods: Sequence[LossMethod]) -> None:
    """Warn of a method that is named as a loss method, and that nothing will call."""
    if not is_known(home_of(model.train)):
        return  # a `train` of the user's may call it
    called = [method.name for method in methods if attrgetter(method.optimizer)(model) is not None]
    for name in _NAMES:
        if name not in called and is_overridden(model, name):
            log.warning(
                "%s.%s is never called, since this model has no such loss. It has: %s.",
                *(type(model).__name__, name, ", ".join(called)),
            )


class ExtraLoss:
    """One loss method of one model. It also trains the model's extra modules."""

    def __init__(self, model: Any, method: LossMethod) -> None:
        self.function = getattr(model, method.name)
        self._model = model
        self._method = method
        # The latest term, the latest that was applied, and the sum of those.
        self.values = torch.zeros(3, device=model.device)
        self.count = 0
        self._trained: dict[int, Tensor] = {}  # the leaves that are known to have an optimiser

    def __call__(self, batch: object, *, checks: bool = True) -> Tensor:
        """Return the term for a batch, as a tensor with no dimensions."""
        term = self.function(batch)
        if isinstance(term, int | float):
            term = self.values.new_full((), term)
        if not isinstance(term, Tensor) or term.numel() != 1:
            found = f"the shape {tuple(term.shape)}" if isinstance(term, Tensor) else repr(term)
            raise RequestError(
                f"{self._name()} must return one number, as a tensor, and it returned {found}. "
                "Take the mean over the batch, or return 0."
            )
        term = term.reshape(())
        for leaf in leaves_of(term) if checks else ():
            if id(leaf) not in self._trained:
                self._check_trained(leaf)
        self.values[0].copy_(term.detach())
        return term

    def begin(self, batch: object) -> Tensor:
        """Return the term, ready for a `backward` that `finish` will follow."""
        term = self(batch)
        if optimizer := optimizer_of(self._model):
            optimizer.zero_grad()
        return term

    def finish(self) -> None:
        """Step the extra modules along the gradient that they have got, and count the term."""
        if optimizer := optimizer_of(self._model):
            if (jit := self._model.fast_engine.jit).ranks:
                pool_gradients(parameters_of(optimizer), jit)
            optimizer.step()
        self.add_to_sum()
        self.count_terms(1)

    def add_to_sum(self) -> None:
        """Take the latest term as applied."""
        self.values[1].copy_(self.values[0])
        self.values[2].add_(self.values[0])

    def count_terms(self, terms: int) -> None:
        """Count so many that have been added."""
        self.count += terms

    def _check_trained(self, leaf: Tensor) -> None:
        """A leaf that is no parameter, as for a penalty on a gradient, needs no optimiser."""
        model = self._model
        if not (isinstance(leaf, nn.Parameter) or any(leaf is v for v in vars(model).values())):
            return
        for find in (optimizers_of(model).values, _live_optimizers):
            self._trained |= {id(p): p for each in find() for p in parameters_of(each)}
            if id(leaf) in self._trained:
                return
        raise RequestError(
            f"{self._name()} gives {_name_of(leaf, model)} a gradient, and no optimiser trains "
            "it. Return its module from extra_modules(). If it is to stay as it is, call it under "
            "torch.no_grad(), or set requires_grad_(False)."
        )

    def _name(self) -> str:
        return f"{type(self._model).__name__}.{self._method.name}"

    @contextlib.contextmanager
    def added_to_sb3(self, extend: Callable[[object], object] | None) -> Iterator[None]:
        """Add the term within SB3's own `train`, which has no place for one.

        That draws a batch, clears the gradients and backpropagates, so this comes in between.
        `extend` adds to the batch what SB3's lacks.
        """
        model = self._model
        batches: list[object] = []
        if (optimizer := attrgetter(self._method.optimizer)(model)) is None:
            yield
            return
        zero_grad = optimizer.zero_grad
        step = optimizer.step

        def zero_and_add(*arguments: object, **named: object) -> None:
            follow_rate(model, optimizer)
            term = self.begin(batches[-1])
            zero_grad(*arguments, **named)
            if term.requires_grad:
                term.backward(retain_graph=True)  # type: ignore[no-untyped-call]

        def step_and_finish(*arguments: object, **named: object) -> object:
            result = step(*arguments, **named)
            self.finish()
            return result

        def kept(batch: object) -> object:
            batches[:] = [extend(batch) if extend else batch]
            return batch

        on_policy = hasattr(model, "rollout_buffer")
        buffer = model.rollout_buffer if on_policy else model.replay_buffer
        draw = buffer.get if on_policy else buffer.sample

        def draw_and_keep(*arguments: object, **named: object) -> object:
            drawn = draw(*arguments, **named)
            return map(kept, drawn) if on_policy else kept(drawn)

        with (
            replaced(optimizer, "zero_grad", zero_and_add),
            replaced(optimizer, "step", step_and_finish),
            replaced(buffer, "get" if on_policy else "sample", draw_and_keep),
        ):
            yield

    def log(self) -> None:
        """Log the term's mean under the method's name, and count it into SB3's own metric."""
        if not self.count:
            return
        _, last, total = self.values.tolist()
        mean = total / self.count
        self.values.zero_()
        self.count = 0
        logger = self._model.logger
        logger.record(f"train/{self._method.name}", mean)
        metric = f"train/{self._method.metric}"
        if metric in logger.name_to_value:
            logger.name_to_value[metric] += last if self._method.logs_last else mean


def follow_rate(model: object, leader: Optimizer) -> None:
    """Give the optimiser of the extra modules another's learning rate."""
    optimizer = optimizer_of(model)
    for group in optimizer.param_groups if optimizer else ():
        group["lr"] = leader.param_groups[0]["lr"]


def _live_optimizers() -> list[Optimizer]:
    """The user may keep one anywhere."""
    return [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]


def _name_of(leaf: Tensor, model: object) -> str:
    for name, value in vars(model).items():
        named = value.named_parameters(name) if isinstance(value, nn.Module) else [(name, value)]
        for path, parameter in named:
            if parameter is leaf:
                return path
    return f"a parameter of the shape {tuple(leaf.shape)}"
