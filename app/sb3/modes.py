"""Switch a policy between training and evaluation. SB3's way takes as long as a small step."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..jit.guards import Guards
from ..jit.patches import first_patch, names_behind

_SETTING = ("set_training_mode", "train", "eval")


class TrainingModes:
    """Writes the flags that `set_training_mode` would, while the methods for that are stock."""

    def __init__(self, policy: Any, structure: Guards) -> None:
        """`structure` guards the policy's modules, and gains the methods."""
        self._policy = policy
        self._structure: Guards | None = structure  # None if the real method must be called
        self._flags: list[dict[str, object]] = []  # the attributes of the modules that it reaches
        modules: list[nn.Module] = list(policy.modules())
        one_of_each = {type(module): module for module in modules}.values()
        names = [name for module in one_of_each for name in names_behind(module, _SETTING)]
        if first_patch(names):
            self._structure = None
            return
        for name in names:
            structure.watch(name.namespace, name.name, name.owner)
        for module in modules:
            for method in _SETTING:
                structure.watch(vars(module), method, type(module).__name__)
        with _modes_set_to(None, list(map(vars, modules))):
            policy.set_training_mode(True)
            self._flags = [vars(module) for module in modules if module.training is not None]

    def set(self, *, training: bool, checks: bool) -> None:
        """Set the mode. With `checks`, the modules may have changed since this object was made."""
        if self._structure is None or (checks and self._structure.broken()):
            self._policy.set_training_mode(training)
            return
        for attributes in self._flags:
            attributes["training"] = training

    def as_if_acting(self) -> contextlib.AbstractContextManager[None]:
        """Have the flags read as they do in a rollout, within the block."""
        return _modes_set_to(False, self._flags)


@contextlib.contextmanager
def _modes_set_to(mode: bool | None, modules: list[dict[str, object]]) -> Iterator[None]:
    """Set the flag in each module's attributes, within the block."""
    before = [attributes["training"] for attributes in modules]
    for attributes in modules:
        attributes["training"] = mode
    try:
        yield
    finally:
        for attributes, earlier in zip(modules, before, strict=True):
            attributes["training"] = earlier
