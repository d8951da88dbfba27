"""Keep the envs that share a process from noticing each other."""

import logging
import pickle
import types
from collections.abc import Callable, Mapping
from typing import TypeVar

from ..process.parent import CLOSE_SECONDS
from ..process.signals import time_limit
from ..state.users_code import home_of, is_library
from ..state.wrappers import layers_of

log = logging.getLogger(__name__)

T = TypeVar("T")
_SUITES = ("gymnasium.envs.", "ale_py.")


def is_standard_env(env: object) -> bool:
    """Say whether an env is of a standard suite, and runs no code of the user's."""
    *wrappers, bare = layers = layers_of(env)
    held = (value for layer in layers for value in vars(layer).values())
    functions = [value for value in held if isinstance(value, types.FunctionType)]
    in_suite = type(bare).__module__.startswith(_SUITES)
    return in_suite and all(is_library(home_of(each)) for each in (*wrappers, *functions))


def own_copy(value: T) -> T:
    """Copy what has come through the pipe for several envs, as a pipe to each would."""
    from ..process.pickling import dumps  # which most workers never need

    copy: T = pickle.loads(dumps(value))
    return copy


def close_each(
    closers: Mapping[int, Callable[[], object]], explain: Callable[[Exception, int], object]
) -> None:
    """Close every env, each in its own time. A failure is logged, and spoils nothing."""
    for index, close in closers.items():
        try:
            with time_limit(CLOSE_SECONDS):
                close()
        except Exception as error:
            log.warning("%s", explain(error, index))
