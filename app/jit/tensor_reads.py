"""Refuse the uses of a tensor that torch's dispatcher does not see, and so no tape would hold.

`torch.tensor([x.mean()])`, for one, reads a value through `__float__` with the dispatcher off.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .tape import READS_A_VALUE, NotRecordable

_GRADIENTS = "handles gradients itself. Return a loss, or use torch.autograd.grad"
_MEMORY = "replaces a tensor's memory. Change it in place"
_READING = (
    *("__bool__", "__complex__", "__float__", "__index__", "__int__", "__dlpack__"),
    *("apply_", "data_ptr", "item", "map_", "numpy", "tensor_split", "tolist", "untyped_storage"),
)
_METHODS = {
    **dict.fromkeys(_READING, READS_A_VALUE),
    **dict.fromkeys(("backward", "register_hook", "retain_grad"), _GRADIENTS),
    **dict.fromkeys(("resize_", "set_"), _MEMORY),
}
_VALIDATING = "torch.distributions.distribution"  # whose reads become checks on the tape


@contextlib.contextmanager
def refusing_reads(applies: Callable[[], bool]) -> Iterator[None]:
    """Have those uses raise `NotRecordable` in this thread, whenever it `applies`."""
    thread = threading.get_ident()

    def refusing(call: Callable[..., Any], cause: str) -> Callable[..., Any]:
        def method(*arguments: object, **named: object) -> object:
            if threading.get_ident() == thread and applies() and not _is_trusted():
                raise NotRecordable(cause)
            return call(*arguments, **named)

        return method

    members: dict[str, object] = {
        name: refusing(getattr(Tensor, name), cause) for name, cause in _METHODS.items()
    }
    grad: Any = Tensor.grad
    data: Any = Tensor.data
    members["grad"] = property(
        refusing(grad.__get__, _GRADIENTS), refusing(grad.__set__, _GRADIENTS)
    )
    members["data"] = property(data.__get__, refusing(data.__set__, _MEMORY))
    own = {name: vars(Tensor)[name] for name in members if name in vars(Tensor)}
    try:
        for name, member in members.items():
            setattr(Tensor, name, member)
        yield
    finally:
        for name in members:
            if name in own:
                setattr(Tensor, name, own[name])
            else:
                delattr(Tensor, name)


def _is_trusted() -> bool:
    """Say whether the caller validates a distribution, or works for the dispatcher."""
    frame = sys._getframe(2)
    if frame.f_globals.get("__name__") == _VALIDATING:
        return True
    while frame.f_back and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    return frame.f_back is not None
