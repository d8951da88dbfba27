"""Notice state that the user's code keeps where no walk finds it: in files, and in caches."""

import contextlib
import gc
import os
import sys
import traceback
from collections import Counter, defaultdict, deque
from types import CodeType
from typing import Any

from .users_code import is_library, package_of

# They read files on behalf of whoever calls them.
_LOADERS = ("PIL", "cv2", "imageio", "numpy", "omegaconf", "pandas", "stable_baselines3", "yaml")
_HOOKS = ("berth.snapshots.imports", "berth.envs.own_files", "berth.state.unseen")

files_read: dict[CodeType, str] = {}  # a file that changes in training, by the code that read it
_cached: dict[int, str] = {}  # each cached result as it was first seen, by id


def note_read(path: Any, since: int) -> None:
    """Note who is opening a file, if that has been written `since` the job's start."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        status = os.stat(path)
        if status.st_mtime_ns < since or not status.st_size:
            return
        for frame, _ in traceback.walk_stack(sys._getframe()):
            module = str(frame.f_globals.get("__name__"))
            if not is_library(module):
                files_read[frame.f_code] = os.path.basename(os.fsdecode(path))
            elif not _reads_for_its_caller(module):
                return


def _reads_for_its_caller(module: str) -> bool:
    package = package_of(module)
    in_python = package in sys.stdlib_module_names and "importlib" not in module
    return in_python or package in _LOADERS or module in (*_HOOKS, "torch.serialization")


def cache_has_state(function: Any) -> bool:
    """Say whether a result that `functools.cache` holds is changed by those who get it."""
    if not hasattr(function, "cache_info"):
        return False
    held = [part for part in gc.get_referents(function) if part is not vars(function)]
    results = [*held, *(v for part in held if type(part) is dict for v in part.values())]
    own_tables = [id(part) for part in held if type(part) is dict]
    for result in results:
        if isinstance(result, Counter | defaultdict | deque):
            return True
        if isinstance(result, dict | list | set) and id(result) not in own_tables:
            now = str(hash(repr(result)))
            if _cached.setdefault(id(result), now) != now:
                return True
    return False
