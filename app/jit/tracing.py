"""Note the functions of libraries that run in a block, so that what they read can be guarded."""

import contextlib
import gc
import signal
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType

from torch import Tensor, nn

from ..state.users_code import home_of_globals, is_known, package_of
from .tape import READS_A_VALUE, NotRecordable

_GUARDED = ("berth", "gymnasium", "sb3_contrib", "stable_baselines3", "torch")
# It does the same whatever the model, or is the recording's own machinery.
_PLUMBING = ("torch._", "torch.utils.", "torch.overrides", "torch.autograd", "berth.jit.")
_COMPILERS = ("torch._dynamo.eval_frame", "torch.jit._script")
_RUNNING = "berth.jit.program"  # whose frames lie beneath all that a recording runs
_BENEATH = ("berth.jit.", "torch.")
_READS = ("__array__", "data_ptr", "item", "numpy", "tolist")


class MetUsersCode(BaseException):
    """Some of the user's code was about to run, unwatched."""


@dataclass
class Trace:
    """What ran."""

    functions: dict[CodeType, dict[str, object]] = field(default_factory=dict)  # with their globals
    modules: set[nn.Module] = field(default_factory=set)  # those whose methods they were
    codes: set[CodeType] | None = None  # of all that ran, plumbing too; None if that is not known

    def leaves_out(self, value: object) -> bool:
        """Say whether a value is a function that did not run, so that nothing depends on it."""
        code = value.__code__ if isinstance(value, FunctionType) else None
        return code is not None and self.codes is not None and code not in self.codes

    def names(self, *, of_berth: bool = True) -> set[str]:
        """Name the globals and attributes that they may read, by a name or by a text."""
        names: set[str] = set()
        for code, namespace in self.functions.items():
            if not of_berth and package_of(namespace["__name__"]) == "berth":
                continue
            names.update(code.co_names)
            names.update(each for each in code.co_consts if isinstance(each, str))
        return names


@contextlib.contextmanager
def tracing(*, is_watched: bool) -> Iterator[Trace]:
    """Yield what runs of libraries' code in the block.

    Unless the block `is_watched`, it raises `MetUsersCode` before any of the user's code runs.
    """
    seen: set[CodeType] = set()
    trace = Trace(codes=seen)
    functions = trace.functions

    def on_event(frame: FrameType, event: str, called: object) -> None:
        if event == "call":
            if frame.f_code not in seen and _is_guarded(frame, is_watched):
                functions[frame.f_code] = frame.f_globals
            seen.add(frame.f_code)
            owner = frame.f_locals.get("self") if frame.f_code in functions else None
            if isinstance(owner, nn.Module):
                trace.modules.add(owner)
        elif event == "c_call" and frame.f_code in functions and _reads_a_tensor(called):
            raise NotRecordable(f"{place_of(frame)} {READS_A_VALUE}")

    earlier = sys.getprofile()
    with gc_disabled():  # or a finaliser would be taken for the networks' code
        sys.setprofile(on_event)
        try:
            yield trace
            if sys.getprofile() is not on_event:  # Python removes it once it has raised
                raise NotRecordable("code that Berth does not know ran in the networks")
        finally:
            sys.setprofile(earlier if callable(earlier) else None)
            getattr(earlier, "enable", bool)()  # cProfile's


@contextlib.contextmanager
def gc_disabled() -> Iterator[None]:
    """Pause garbage collection."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _is_guarded(frame: FrameType, is_watched: bool) -> bool:
    home = home_of_globals(frame.f_globals)
    if not is_known(home):
        if is_watched or is_interruption(frame):
            return False
        raise MetUsersCode
    if home in _COMPILERS and frame.f_code.co_name in ("__call__", "compile_wrapper"):
        raise NotRecordable("a module is compiled")
    return package_of(home) in _GUARDED and not home.startswith(_PLUMBING)


def is_interruption(frame: FrameType | None) -> bool:
    """Say whether a frame runs for a finaliser, a first import or a signal's handler.

    It is then no part of what its caller does on every call.
    """
    codes = set()
    while frame and frame.f_globals.get("__name__") != _RUNNING:
        if frame.f_code.co_name in ("__del__", "_find_and_load"):
            return True
        codes.add(frame.f_code)
        frame = frame.f_back
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return any(getattr(getattr(each, "func", each), "__code__", None) in codes for each in handlers)


def _reads_a_tensor(called: object) -> bool:
    is_method = isinstance(getattr(called, "__self__", None), Tensor)
    return is_method and getattr(called, "__name__", "") in _READS


def place_of(frame: FrameType) -> str:
    """Name a frame's function, file and line."""
    code = frame.f_code
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return f"{name} ({code.co_filename}, line {frame.f_lineno})"


def culprit_of(error: BaseException) -> str:
    """Name the last function outside torch and the recorder that an error has passed through."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    homes = [str(frame.f_globals.get("__name__")) for frame in frames]
    outside = [f for f, home in zip(frames, homes, strict=True) if not home.startswith(_BENEATH)]
    return place_of((outside or frames)[-1])
