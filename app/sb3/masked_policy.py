"""Action masks for any of sb3-contrib's recurrent policies, or a user's subclass of one.

They add no weights, so the policy's class without them loads the same file.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, SupportsIndex

import torch
from stable_baselines3.common.distributions import BernoulliDistribution
from torch import Tensor

from ..errors import RequestError
from ..trees import Tree

# A logit that is never drawn. An infinite one would make the entropy's gradient a NaN.
_NEVER = -1e8


@dataclass
class _Masks:
    allowed: Tensor
    were_applied: bool = False


def _taking_masks(name: str) -> Callable[..., Any]:
    def method(self: "TakesMasks", *arguments: Any, action_masks: Tree = None, **named: Any) -> Any:
        with self._masked_by(action_masks):
            return getattr(super(TakesMasks, self), name)(*arguments, **named)

    method.__name__ = name
    method.__doc__ = f"Do as the policy's own `{name}` does, within any `action_masks`."
    return method


class TakesMasks:
    """A mixin that gives each method which makes a distribution the keyword `action_masks`."""

    device: torch.device
    _masks: _Masks | None = None  # during such a call

    forward = _taking_masks("forward")
    evaluate_actions = _taking_masks("evaluate_actions")
    get_distribution = _taking_masks("get_distribution")
    predict = _taking_masks("predict")
    _predict = _taking_masks("_predict")

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), vars(self)

    @contextlib.contextmanager
    def _masked_by(self, allowed: Tree) -> Iterator[None]:
        if allowed is None:
            yield
            return
        attributes = vars(self)
        outer = attributes.get("_masks")
        masks = attributes["_masks"] = _Masks(torch.as_tensor(allowed, device=self.device).bool())
        try:
            yield
        finally:
            del attributes["_masks"]
            attributes.update({"_masks": outer} if outer else {})
        if not masks.were_applied:
            raise RequestError(
                f"{type(self).__name__} cannot be masked, since it makes its distribution without "
                "_get_action_dist_from_latent. Have it call that method."
            )

    def _get_action_dist_from_latent(self, *arguments: Any, **named: Any) -> Any:
        distribution = super()._get_action_dist_from_latent(*arguments, **named)  # type: ignore[misc]
        if self._masks is None:
            return distribution
        self._masks.were_applied = True
        return distribution.proba_distribution(_masked_logits(distribution, self._masks.allowed))


@functools.cache
def with_masks(kind: type) -> type:
    """Return the subclass of a policy's class that takes masks."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (TakesMasks, kind), names)


def _blank(kind: type) -> object:
    return object.__new__(with_masks(kind))


def _masked_logits(distribution: Any, allowed: Tensor) -> Tensor:
    """As in MaskablePPO, each bit of a `MultiBinary` has two flags: for 0, and for 1."""
    parts = distribution.distribution
    logits = torch.cat([part.logits for part in (parts if isinstance(parts, list) else [parts])], 1)
    is_binary = isinstance(distribution, BernoulliDistribution)
    rows, width = logits.shape
    flags = 2 * width if is_binary else width
    if allowed.numel() != rows * flags:
        raise RequestError(
            f"action_masks has the shape {tuple(allowed.shape)}. Give {flags} flags for each of "
            f"the {rows} observations."
        )
    forbidden = ~allowed.reshape(rows, flags)
    if is_binary:
        logits = logits.masked_fill(forbidden[:, 1::2], _NEVER)
        return logits.masked_fill(forbidden[:, ::2], -_NEVER)
    return logits.masked_fill(forbidden, _NEVER)
