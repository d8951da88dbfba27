"""Follow the user's code line by line, and stop it where it is no function of its tensors.

Before a line runs, `Reads` copies all that its names lead to, and refuses what it cannot follow.
After it, nothing there may have changed.
"""

import builtins
import contextlib
import dis
import functools
import gc
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NoReturn

from torch import nn

from ..errors import describe
from ..state.code import nested_code
from ..state.users_code import home_of_globals, is_known, package_of
from .purity import is_pure_call, is_pure_value
from .reads import Reads, TooLarge, Unusable
from .tape import NotRecordable
from .tensor_reads import refusing_reads
from .tracing import Trace, is_interruption, place_of

_NAMING = ("_ATTR", "_METHOD", "_GLOBAL", "_DEREF", "_NAME", "IMPORT_FROM")
_SCOPED = ("_GLOBAL", "_DEREF", "_NAME")
_FIELD = re.compile(r"\{\w*\.([\w.]+)")  # attributes that `str.format` reads
_REFLECTION = (
    "__dict__",
    "__getattribute__",
    "__globals__",
    "__closure__",
    "attrgetter",
    "suppress",
)
_MISSING = object()

_WRITES = "writes to {}. Keep what changes in a buffer and change that in place, or in a callback"
_UNKNOWN = (
    "uses {}, which may not do the same on every call. Compute and draw with torch alone, and "
    "leave logging to a callback"
)
_CATCHES = "catches exceptions, so it may branch on a later batch's values. Use torch.where"
_LARGE = "reads {}, which is too large to check at every step. Make it a tensor"


class _Stop(BaseException):
    """Ends the user's code, whatever that catches."""


class Watch:
    """What the user's code has done in one call."""

    def __init__(self, roots: Sequence[object], transient: Sequence[object], trace: Trace) -> None:
        self.reads = Reads(roots, transient)
        self.functions: dict[CodeType, str] = {}  # those that ran, each with its place
        self.owners: list[object] = []  # the `self` of each
        self.looked_up: set[str] = set()  # the names given to `getattr` and `hasattr`
        self._trace = trace
        self._transient = transient
        self._frames: list[FrameType] = []  # those of the user's that are running
        self._place = ""  # of the line that ran last
        self._inner: set[CodeType] = set()  # defined by those functions, so made in this call
        self._candidates: dict[CodeType, list[FunctionType]] = {}
        self._replaced: list[tuple[dict[str, object], str]] = []
        self._refusal: str | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the block, and undo what the user's code does in it. It raises `NotRecordable`."""
        earlier = sys.gettrace()
        try:
            with refusing_reads(lambda: bool(self._frames)):
                sys.settrace(self._on_call)
                try:
                    yield
                finally:
                    sys.settrace(earlier)
            if self.reads.has_altered_a_tensor():
                self._stop(_WRITES.format("a tensor's shape or requires_grad"))
        except _Stop:
            pass
        finally:
            self._frames.clear()
            self.reads.restore()
            for namespace, name in self._replaced:
                namespace.pop(name, None)
        if self._refusal:
            raise NotRecordable(self._refusal)

    def _stop(self, what: str) -> NoReturn:
        self._refusal = self._refusal or f"{self._place} {what}"
        raise _Stop

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        home = home_of_globals(frame.f_globals)
        if is_known(home):
            is_direct = self._frames and frame.f_back is self._frames[-1]
            if is_direct and not is_pure_call(frame) and not is_interruption(frame):
                self._place = place_of(self._frames[-1])
                self._stop(_UNKNOWN.format(f"{home}.{code.co_name}"))
            if self._frames and package_of(home) not in ("berth", "torch"):
                self._follow_method(frame)
            return None
        if is_interruption(frame):
            return None
        self._frames.append(frame)
        self._place = place_of(frame)
        if code not in self._inner:
            self._enter(frame)
        return self._on_event

    def _follow_method(self, frame: FrameType) -> None:
        """A library's object, such as a schedule or a `UserDict`, reads for the user's code."""
        owner = frame.f_locals.get("self")
        is_guarded = isinstance(owner, nn.Module) or any(owner is each for each in self._transient)
        if id(owner) in self.reads.objects and not is_guarded:
            self.reads.names.update(set(frame.f_code.co_names) - set(_REFLECTION))
            self._extend()

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        if code not in self.functions:
            self.functions[code] = self._place
            if _catches(code):
                self._stop(_CATCHES)
            self.owners.append(frame.f_locals.get("self"))
            self._inner.update(list(nested_code(code))[1:])
            self._replace_lookups(frame.f_globals)
            self.reads.add_globals(frame.f_globals)
            self._extend()
        for function in self._functions_of(frame):
            self.reads.add_function(function)

    def _functions_of(self, frame: FrameType) -> list[FunctionType]:
        """A frame does not say whose it is, and several closures may share their code."""
        code = frame.f_code
        if code in self.reads.functions and set(code.co_freevars) <= {"__class__"}:
            return [self.reads.functions[code]]
        if code not in self._candidates:
            holders = gc.get_referrers(code)
            self._candidates[code] = [each for each in holders if isinstance(each, FunctionType)]
        return [each for each in self._candidates[code] if _has_closure_of(each, frame)]

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if written := self.reads.written():
            self._stop(_WRITES.format(written))
        self._place = place_of(frame)
        if event == "line":
            self._before_line(frame)
        elif event == "return":
            self._frames.pop()
            self._place = place_of(self._frames[-1]) if self._frames else self._place
        elif isinstance(argument[1], NotRecordable):
            self._stop(str(argument[1]))
        elif not isinstance(argument[1], StopIteration | GeneratorExit):
            self._stop(f"meets {describe(argument[1]).strip().splitlines()[0].rstrip('.')}")
        return self._on_event

    def _before_line(self, frame: FrameType) -> None:
        steps = _steps_by_line(frame.f_code).get(frame.f_lineno, ())
        for step in steps:
            self._check_step(step, frame)
        self.reads.names.update(step.argval for step in steps if step.opname.endswith(_NAMING))
        self.reads.globals.update(step.argval for step in steps if step.opname.endswith(_SCOPED))
        for text in (step.argval for step in steps if isinstance(step.argval, str)):
            for field in _FIELD.findall(text):
                self.reads.names.update(field.split("."))
        self._extend()

    def _check_step(self, step: dis.Instruction, frame: FrameType) -> None:
        name = step.argval
        if step.opname == "MATCH_CLASS":
            self._stop(_UNKNOWN.format("a pattern of a class"))
        if step.opname.endswith(_NAMING) and name in _REFLECTION:
            self._stop(_UNKNOWN.format(name))
        is_builtin = step.opname == "LOAD_GLOBAL" and name not in frame.f_globals
        if is_builtin and not is_pure_value(frame.f_builtins.get(name)):
            self._stop(_UNKNOWN.format(name))
        if step.opname == "IMPORT_NAME":
            if name not in sys.modules:
                self._stop(f"imports {name}. Import it at the top of the file")
            self.reads.add_root(sys.modules[name])
            self.reads.add_root(sys.modules[name.partition(".")[0]])

    def _extend(self) -> None:
        try:
            self.reads.extend(self._trace.names(of_berth=False))
        except Unusable as error:
            self._stop((_LARGE if isinstance(error, TooLarge) else _UNKNOWN).format(error))

    def _replace_lookups(self, namespace: dict[str, object]) -> None:
        """Give a module a `getattr` and a `hasattr` that tell the name which they are asked for."""
        for name in ("getattr", "hasattr"):
            if name not in namespace:
                namespace[name] = self._telling(getattr(builtins, name))
                self._replaced.append((namespace, name))

    def _telling(self, lookup: Callable[..., object]) -> Callable[..., object]:
        def look_up(owner: object, name: str, *default: object) -> object:
            if name not in self.looked_up and sys.gettrace() == self._on_call:
                self.looked_up.add(name)
                if name in _REFLECTION:
                    self._stop(_UNKNOWN.format(name))
                self.reads.names.add(name)
                self._untraced(self._extend)
            return lookup(owner, name, *default)

        return look_up

    def _untraced(self, call: Callable[[], None]) -> None:
        profile = sys.getprofile()
        sys.settrace(None)
        sys.setprofile(None)
        try:
            call()
        finally:
            sys.setprofile(profile)
            sys.settrace(self._on_call)


def _catches(code: CodeType) -> bool:
    """Say whether a function has an `except`, and not only a `finally` or a `with`."""
    names = [step.opname for step in dis.get_instructions(code)]
    is_bare = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
    return is_bare or any(name.endswith(("_EXC_MATCH", "_EG_MATCH")) for name in names)


def _has_closure_of(function: FunctionType, frame: FrameType) -> bool:
    cells = zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True)
    values = frame.f_locals
    for name, cell in cells:
        with contextlib.suppress(ValueError):  # it is empty
            if cell.cell_contents is not values.get(name, _MISSING):
                return False
    return True


@functools.lru_cache(1024)
def _steps_by_line(code: CodeType) -> dict[int | None, list[dis.Instruction]]:
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
    steps: dict[int | None, list[dis.Instruction]] = {}
    for step in dis.get_instructions(code):
        steps.setdefault(lines.get(step.offset), []).append(step)
    return steps
