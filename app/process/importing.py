"""Import libraries without the garbage collector's sweeps."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def keeping_objects() -> Iterator[None]:
    """Never sweep what exists by the end of the block. Sweeping torch's objects takes a second.

    It is for Berth's own processes, in which those objects are there to stay.
    """
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
