"""Pickle what a script defines for another process, so that it never redefines a class there.

cloudpickle sends such a class by value. A process that has the class already would get its methods
and attributes replaced, with copies whose globals are frozen.
"""

import io
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

_defined: weakref.WeakSet[type] = weakref.WeakSet()  # the classes that this process has whole


def dumps(value: object) -> bytes:
    """Pickle a value that may hold lambdas, local classes and what `__main__` defines."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not (isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6):
            return reduced
        _defined.add(value)
        make, arguments, state, _, _, define = reduced
        return make, arguments, (define, state), None, None, _define_once


def _define_once(kind: type, definition: tuple[Callable[[type, object], object], object]) -> None:
    define, state = definition
    if kind not in _defined:
        define(kind, state)
        _defined.add(kind)
