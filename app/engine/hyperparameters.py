"""Pass an algorithm's hyperparameters to its recordings as inputs, so that changing one is free.

An update reads `self.ent_coef` as it would anywhere. A dry run finds which attributes it reads.
While it is recorded, each float among them is a tensor, which `refresh` keeps up to date. The
others are constants of the recording, and `unchanged` says whether they still are what they were.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .transfer import Transfer

_MOST_INPUTS = 512
_FLOATS = (float, np.floating)
_NUMBERS = (*_FLOATS, int, np.integer)
_CONSTANTS = (int, np.integer, np.bool_, str, type(None), torch.device, Tensor)


class NotRecordable(Exception):
    """A recording of the function could not be trusted. The message says why."""


class Hyperparameters:
    """The attributes of an algorithm, `owner`, that its recorded functions read."""

    def __init__(self, owner: Any, device: torch.device) -> None:
        self._owner = owner
        self._array = np.zeros(_MOST_INPUTS, np.float32)
        self._transfer = None if device.type == "cpu" else Transfer([self._array], device)
        [self._vector] = (
            self._transfer.tensors if self._transfer else [torch.from_numpy(self._array)]
        )
        self._readers: list[Callable[[], Any]] = []
        self._values: list[float] = []
        self._inputs: list[str] = []
        self._constants: dict[str, tuple[Any, int]] = {}
        self._with_tensors = type(type(owner).__name__, (type(owner),), {})

    def input(self, read: Callable[[], Any]) -> Tensor:
        """Return a tensor that holds what `read` returns, as of the last `refresh`."""
        if len(self._readers) == _MOST_INPUTS:
            raise NotRecordable(f"the update reads more than {_MOST_INPUTS} numbers")
        self._readers.append(read)
        self.refresh()
        return self._vector[len(self._readers) - 1]

    def refresh(self) -> None:
        """Copy the inputs' current values into their tensors."""
        values = [float(read()) for read in self._readers]
        if values != self._values:
            self._values = values
            self._array[: len(values)] = values
            if self._transfer:
                self._transfer.send([self._array])

    def unchanged(self) -> bool:
        """Return whether each input is still a number, and each constant still has its value."""
        owner = self._owner
        for name in self._inputs:
            if not isinstance(getattr(owner, name, None), _NUMBERS):
                return False
        for name, (kept, address) in self._constants.items():
            value = getattr(owner, name, ...)
            if value is not kept and (type(value) is not type(kept) or address or value != kept):
                return False
            if address and value.data_ptr() != address:
                return False
        return True

    def note(self, name: str, value: object) -> None:
        """Register an attribute that is read: a float as an input, anything else as a constant."""
        if name in self._inputs:
            return
        if isinstance(value, _FLOATS):
            tensor = self.input(partial(getattr, self._owner, name))
            setattr(self._with_tensors, name, property(lambda _: tensor))
            self._inputs.append(name)
        elif isinstance(value, _CONSTANTS):
            self._constants[name] = value, value.data_ptr() if isinstance(value, Tensor) else 0
        else:
            raise NotRecordable(
                f"the update reads self.{name}, a {type(value).__name__}, whose changes cannot "
                "be seen"
            )

    @contextlib.contextmanager
    def tracking_reads(self, is_guarded: Callable[[str, object], bool]) -> Iterator[None]:
        """Register each attribute that is read in the block, unless `is_guarded` covers it."""
        read: dict[str, object] = {}
        plain = type(self._owner)

        def spy(owner: object, name: str) -> object:
            # As the plain class, so that a property counts as one value, however it is computed.
            with self._as(plain):
                value = read[name] = getattr(owner, name)
            return value

        def refuse(owner: object, name: str, value: object) -> None:
            raise NotRecordable(f"the update sets self.{name}, which a replay would not do")

        members = {"__getattribute__": spy, "__setattr__": refuse}
        with self._as(type(plain.__name__, (plain,), members)):
            yield
        for name, value in read.items():
            if not (name.startswith("__") or inspect.isroutine(value) or is_guarded(name, value)):
                self.note(name, value)

    def as_tensors(self) -> contextlib.AbstractContextManager[None]:
        """Make the owner's float attributes read as their tensors, within a block."""
        return self._as(self._with_tensors)

    @contextlib.contextmanager
    def _as(self, kind: type) -> Iterator[None]:
        """Give the owner another class only within a block, so that other reads cost nothing."""
        before = type(self._owner)
        object.__setattr__(self._owner, "__class__", kind)
        try:
            yield
        finally:
            object.__setattr__(self._owner, "__class__", before)
