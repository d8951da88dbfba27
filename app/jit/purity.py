"""What the user's code may use, if it is to be a function of its tensors.

These are lists of what is known to keep no state and to draw from no generator but torch's. Code
that uses anything else runs as Python.
"""

import builtins
import functools
import re
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from ..state.kinds import is_mutable_class, native_base
from ..state.users_code import home_of, home_of_globals, package_of

F = TypeVar("F", bound=Callable[..., object])

# Values that never change, and lead to nothing that does.
CONSTANTS = (
    *(bool, bytes, complex, float, int, range, slice, str, type(None), type(...), re.Pattern),
    *(np.dtype, np.generic, np.ufunc, np.finfo, np.iinfo, types.CodeType),
    *(torch.Size, torch.device, torch.dtype, torch.layout, torch.memory_format),
    *(torch.finfo, torch.iinfo, functools.cached_property, types.GenericAlias, types.UnionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
    type(vars(functools._CacheInfo)["hits"]),  # a field of a named tuple
)
# The classes written in C whose objects show all their state.
_OPEN: tuple[type, ...] = (
    *(object, dict, list, tuple, set, frozenset, OrderedDict, defaultdict, types.SimpleNamespace),
    *(property, classmethod, staticmethod, functools.partial, types.MethodType),
    *(types.FunctionType, types.ModuleType, np.ndarray, torch._C.TensorBase),
)
_IMPURE_BUILTINS = (
    *("__import__", "breakpoint", "compile", "delattr", "dir", "eval", "exec", "exit", "globals"),
    *("hash", "help", "id", "input", "locals", "memoryview", "open", "print", "quit", "setattr"),
    *("getattr", "hasattr", "vars"),  # the first two are replaced by ones that tell their names
)
_PURE_IN_C = (
    *("_collections", "_functools", "_operator", "_typing", "cmath", "collections", "functools"),
    *("itertools", "math", "types", "torch._C._fft", "torch._C._linalg", "torch._C._nn"),
    "torch._C._special",
)
_TORCHS_QUESTIONS = ("get_default_dtype", "is_autocast_enabled", "is_grad_enabled")
# They read a tensor's values without torch's dispatcher, or a file.
_READERS = (
    *("ctc_loss", "from_file", "frombuffer", "fromfile", "tensor_split"),
    *("pack_padded_sequence", "pack_sequence", "pad_packed_sequence"),
)
_PURE_IN_PYTHON = re.compile(
    r"""(abc|_collections_abc|collections|contextlib|enum|functools|importlib._bootstrap|types
    |typing|typing_extensions|einops|berth\.jit|gymnasium\.spaces
    |numpy(?!\.random|\.lib\._npyio)
    |torch\.(nn|distributions|functional|autograd|linalg|fft|special|jit|compiler|_jit_internal
        |_tensor|_VF|_library\.simple_registry|utils\._contextlib)
    |stable_baselines3\.(common\.(distributions|preprocessing|torch_layers|utils)|\w+\.policies)
    |sb3_contrib\.([\w.]+\.(distributions|policies|torch_layers)|common\.utils)
    )(\.|$)|torch$""",
    re.VERBOSE,
)
_WITH_STATE = (
    *("compile", "configure_logger", "np_random", "save", "seed", "set_random_seed"),
    *("set_default_device", "set_default_dtype", "set_default_validate_args"),
    *_READERS,
)
_PURE_CODE: set[types.CodeType] = set()


def pure(function: F) -> F:
    """Mark a function of Berth's that the user's recorded code may call."""
    _PURE_CODE.add(function.__code__)
    return function


def is_pure_call(frame: types.FrameType) -> bool:
    """Say whether the user's code may call the library's function that starts in this frame."""
    home = home_of_globals(frame.f_globals)
    name = frame.f_code.co_name
    if package_of(home) == "berth" and isinstance(frame.f_locals.get("self"), nn.Module):
        return True
    if name == "__torch_function__":  # of a mode, such as a default device
        return True
    if name in _WITH_STATE or (name == "sample" and package_of(home) == "gymnasium"):
        return False
    return frame.f_code in _PURE_CODE or _PURE_IN_PYTHON.match(home) is not None


def is_pure_value(value: object) -> bool:
    """Say whether the user's code may use a value. What that leads to is another question."""
    if isinstance(value, CONSTANTS):
        return True
    if isinstance(value, type):
        return is_mutable_class(value) or _is_pure_class(value)
    if isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
        return _is_pure_builtin(value)
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    home = home_of(value)
    if callable(value) and home.startswith(("numpy", "typing")):
        return not home.startswith("numpy.random")
    kind: type = type(value)
    return native_base(kind) in _OPEN


def _is_pure_class(kind: type) -> bool:
    home = kind.__module__
    if home == "builtins":
        return kind.__name__ not in _IMPURE_BUILTINS
    if package_of(home) in ("numpy", "torch"):
        return "random" not in home and kind.__name__ != "Generator"
    return home in _PURE_IN_C


def _is_pure_builtin(function: types.BuiltinFunctionType | types.MethodWrapperType) -> bool:
    name = function.__name__
    owner = function.__self__
    if owner is builtins:
        return name not in _IMPURE_BUILTINS
    if name in _READERS:
        return False
    if function.__qualname__.startswith("_VariableFunctionsClass."):
        return True
    if not (owner is None or isinstance(owner, types.ModuleType)):
        return is_pure_value(owner)
    home = str(getattr(function, "__module__", None))
    if package_of(home) == "numpy":
        return "random" not in home
    return home in _PURE_IN_C or (package_of(home) == "torch" and name in _TORCHS_QUESTIONS)
