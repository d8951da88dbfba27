"""Keep some of a weight's entries at zero, by masking their gradient."""

from typing import Any

from torch import Tensor


class GradientMask:
    """A hook for torch's own optimisers. The flat one applies the mask itself."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def __call__(self, gradient: Tensor) -> Tensor:
        return gradient * self.mask


def mask_of(parameter: Tensor) -> Tensor | None:
    """Return the mask on a parameter's gradient, if it has one."""
    hooks: Any = parameter._backward_hooks or {}
    return next((hook.mask for hook in hooks.values() if isinstance(hook, GradientMask)), None)
