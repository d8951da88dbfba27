"""Turn an exception from an env into the error that its user should read."""

import bdb
import re
import traceback
from enum import Enum

from gymnasium.error import DependencyNotInstalled
from gymnasium.utils import passive_env_checker

from ..errors import BerthError, RequestError
from .api import NEW_API
from .arrays import BadValue, NotFinite
from .make import GroupSpec, Purpose

_OLD_API = re.compile(r"expected 5, got 4|reset\(\) got an unexpected keyword argument '(seed|opt)")
_OF_EVALUATION = (
    "That is the env for evaluation: eval.env if it is set, with eval.kwargs laid over env.kwargs."
)


class EnvFailed(BerthError):
    """An env raised an exception or returned a bad value, or its worker process was lost."""


class Phase(Enum):
    """What an env was doing when it failed. Each value is the wording for a message."""

    MAKE = "while it was made"
    RESET = "in reset"
    STEP = "in step"
    CLOSE = "in close"


def explain_failure(
    error: Exception, spec: GroupSpec, index: int, phase: Phase, step: int, first: bool
) -> BerthError:
    """Return the error to show the user for an exception from env `index`.

    `step` is its step in the episode, and `first` says whether these are the env's first results.
    Malformed first results are a `RequestError`, and later ones a failure of the run.
    """
    if isinstance(error, BerthError):
        evaluates = phase is Phase.MAKE and spec.purpose is Purpose.PERIODIC_EVALUATION
        return RequestError(f"{error}\n{_OF_EVALUATION}") if evaluates else error
    subject, number = f"env={spec.env.id}", spec.rank.first_env + index
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, DependencyNotInstalled):  # a renderer's, which is loaded late
        return RequestError(str(error))
    if isinstance(error, bdb.BdbQuit):
        return RequestError(
            f"The debugger in env {number} was quit, or had no terminal to read from, as in any "
            "worker or sweep job. For a prompt, start a single run in a terminal with vecenv=dummy."
        )
    if isinstance(error, BadValue):
        if first and not isinstance(error, NotFinite):
            return RequestError(f"{subject} returned {error}. {error.remedy}")
        return EnvFailed(f"Env {number} returned {error}, at step {step} of its episode.")
    if frames and frames[-1].filename == passive_env_checker.__file__:
        return RequestError(
            f"{subject} fails Gymnasium's check: {str(error).rstrip('.')}. Make its spaces "
            "Gymnasium's, none of them empty, and its observations as they declare."
        )
    if first and frames and _OLD_API.search(str(error)):
        return RequestError(
            f"{subject} or a wrapper of it seems to have the old Gym API: {error} "
            f"({frames[-1].filename}, line {frames[-1].lineno}). {NEW_API}"
        )
    trace = "".join(traceback.format_exception(error)).rstrip()
    hint = _second_copy_hint(spec, index, phase)
    # The traceback comes last, since its last line is what `status` gives as the cause.
    return EnvFailed(f"Env {number} failed {phase.value}{hint}:\n{trace}")


def _second_copy_hint(spec: GroupSpec, index: int, phase: Phase) -> str:
    """Add advice for simulators that allow one client, and so fail only in their second copy."""
    if spec.purpose is Purpose.PERIODIC_EVALUATION:
        return " (it is a second env, made for evaluation; with eval.every=0, none is made)"
    if phase is not Phase.MAKE or not index:
        return ""
    training = spec.purpose is Purpose.TRAINING
    one = "vecenv.n_envs=1 eval.every=0" if training else "eval.episodes=1"
    return (
        " (it is not the first copy: if the env allows one in a process, give each a worker with "
        f"vecenv=subproc vecenv.workers=auto, and if only one at all, use {one})"
    )
