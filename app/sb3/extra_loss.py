"""The methods, such as `extra_loss`, by which a subclass adds a term to one of an update's losses.

Such a method is never recorded. It runs as plain Python once for each gradient step, so it may do
anything, and its gradient is added to the engine's own.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import RequestError
from ..state.users_code import home_of, is_known

F = TypeVar("F", bound=Callable[..., object])

log = logging.getLogger(__name__)

_NAMES = ("extra_loss", "extra_actor_loss", "extra_critic_loss", "extra_ent_coef_loss")
_DEFAULTS: set[object] = set()


def adds_nothing(method: F) -> F:
    """Mark a loss method's default, so that a model which keeps it pays nothing for it."""
    _DEFAULTS.add(method)
    return method


@dataclass(frozen=True)
class LossMethod:
    """A method of the model that adds to a loss."""

    name: str
    optimizer: str  # the dotted attribute of the model that minimises that loss
    metric: str  # the name that SB3 logs the loss under
    logs_last: bool = False  # whether that is the last batch's loss, rather than the mean

    def is_used_by(self, model: object) -> bool:
        """Say whether the model has a method of its own here."""
        return _is_overridden(model, self.name)


def warn_of_unused(model: Any, methods: Sequence[LossMethod]) -> None:
    """Warn of a method that is named as a loss method, and that nothing will call."""
    if not is_known(home_of(model.train)):
        return  # a `train` of the user's may call it
    called = [method.name for method in methods if attrgetter(method.optimizer)(model) is not None]
    for name in _NAMES:
        if name not in called and hasattr(model, name) and _is_overridden(model, name):
            log.warning(
                "%s.%s is never called, since this model has no such loss. It has: %s.",
                *(type(model).__name__, name, ", ".join(called)),
            )


def _is_overridden(model: object, name: str) -> bool:
    return getattr(getattr(model, name), "__func__", None) not in _DEFAULTS


class ExtraLoss:
    """One loss method of one model, during one update."""

    def __init__(self, model: Any, method: LossMethod) -> None:
        self._model = model
        self._method = method
        self._values: list[Tensor] = []

    def __call__(self, batch: object) -> Tensor:
        """Return the term for a batch, as a tensor with no dimensions."""
        term = getattr(self._model, self._method.name)(batch)
        if isinstance(term, int | float):
            term = torch.tensor(float(term), device=self._model.device)
        if not isinstance(term, Tensor) or term.numel() != 1:
            found = f"the shape {tuple(term.shape)}" if isinstance(term, Tensor) else repr(term)
            raise RequestError(
                f"{type(self._model).__name__}.{self._method.name} must return one number, as a "
                f"tensor, and it returned {found}. Take the mean over the batch, or return 0."
            )
        self._values.append(term.detach().reshape(()).float().to(self._model.device))
        return term.reshape(())

    @contextlib.contextmanager
    def added_to_sb3(self) -> Iterator[None]:
        """Add the term within SB3's own `train`, which has no place for one.

        That draws a batch, clears the gradients and backpropagates, so this comes in between.
        """
        model = self._model
        batches: list[object] = []
        if (optimizer := attrgetter(self._method.optimizer)(model)) is None:
            yield
            return
        zero_grad = optimizer.zero_grad

        def zero_and_add(*arguments: object, **named: object) -> None:
            zero_grad(*arguments, **named)
            if (term := self(batches[-1])).requires_grad:
                term.backward(retain_graph=True)  # type: ignore[no-untyped-call]

        def kept(batch: object) -> object:
            batches[:] = [batch]
            return batch

        on_policy = hasattr(model, "rollout_buffer")
        buffer = model.rollout_buffer if on_policy else model.replay_buffer
        draw = buffer.get if on_policy else buffer.sample

        def draw_and_keep(*arguments: object, **named: object) -> object:
            drawn = draw(*arguments, **named)
            return map(kept, drawn) if on_policy else kept(drawn)

        with (
            _replaced(optimizer, "zero_grad", zero_and_add),
            _replaced(buffer, "get" if on_policy else "sample", draw_and_keep),
        ):
            yield

    def log(self) -> None:
        """Log the term's mean under the method's name, and count it into SB3's own metric."""
        if self._values:
            values = torch.stack(self._values).cpu()
            logger = self._model.logger
            logger.record(f"train/{self._method.name}", mean := values.mean().item())
            if (metric := f"train/{self._method.metric}") in logger.name_to_value:
                logger.name_to_value[metric] += (
                    values[-1].item() if self._method.logs_last else mean
                )


@contextlib.contextmanager
def _replaced(owner: object, name: str, method: object) -> Iterator[None]:
    attributes = vars(owner)
    own = attributes.get(name)
    attributes[name] = method
    try:
        yield
    finally:
        del attributes[name]
        attributes.update({name: own} if own else {})
