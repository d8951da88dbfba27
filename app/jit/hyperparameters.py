"""Pass hyperparameters to recordings as inputs, so that changing one is free.

An algorithm declares them as a frozen dataclass. In a recording each float is a tensor, which
`refresh` keeps up to date. The other values are constants of the recording, and are its key.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from .tape import NotRecordable
from .transfer import Transfer

_MOST_INPUTS = 512


class Hyperparameters:
    """An algorithm's declared values, and any other numbers that are inputs of its recordings."""

    def __init__(self, device: torch.device, values: object = None) -> None:
        self._array = np.zeros(_MOST_INPUTS, np.float32)
        self._transfer = Transfer([self._array], device) if device.type == "cuda" else None
        self._vector = (
            self._transfer.tensors[0] if self._transfer else torch.from_numpy(self._array)
        )
        self._readers: list[Callable[[], SupportsFloat]] = []
        self._numbers: list[float] = []
        self._tensors: dict[str, Tensor] = {}
        self._keys: dict[tuple[object, ...], int] = {}
        self.values: Any = None
        self.key = 0  # the same for any values that one recording serves
        if values is not None:
            self.refresh(values)

    def input(self, read: Callable[[], SupportsFloat]) -> Tensor:
        """Return a tensor that holds what `read` returns, as of the last `refresh`."""
        if len(self._readers) == _MOST_INPUTS:
            raise NotRecordable(f"the update reads more than {_MOST_INPUTS} numbers")
        self._readers.append(read)
        self.refresh(self.values)
        return self._vector[len(self._readers) - 1]

    def refresh(self, values: object) -> None:
        """Take the declared values, and copy every input's number into its tensor."""
        if values != self.values:
            self.values = values
            constants = (float if type(v) is float else v for v in vars(values).values())
            self.key = self._keys.setdefault(tuple(constants), len(self._keys))
        numbers = [float(read()) for read in self._readers]
        if numbers != self._numbers:
            self._numbers = numbers
            self._array[: len(numbers)] = numbers
            if self._transfer:
                self._transfer.send([self._array])

    def as_tensors(self) -> Any:
        """Return the declared values, with a tensor in the place of each float."""
        floats = [name for name, value in vars(self.values).items() if type(value) is float]
        for name in floats:
            if name not in self._tensors:
                self._tensors[name] = self.input(partial(self._number, name))
        return dataclasses.replace(self.values, **{name: self._tensors[name] for name in floats})

    def _number(self, name: str) -> float:
        return getattr(self.values, name) or 0.0  # it may since have become None
