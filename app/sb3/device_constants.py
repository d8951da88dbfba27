"""Make a constant on the device, where a library would copy it there and wait."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..trees import Tree


class FillingConstants(TorchFunctionMode):
    """Within it `torch.tensor(0.5, device=...)` is a fill, which a CUDA graph can also hold."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Tree = (), kwargs: Tree = None
    ) -> Any:
        if function is torch.tensor and len(args) == 1 and type(args[0]) is float:
            return torch.full((), *args, **kwargs or {})
        return function(*args, **kwargs or {})
