"""Import the classes and functions that the config names, such as `my_module.MyClass`."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from types import ModuleType
from typing import Any

from ..errors import RequestError, suggest


def check_findable(module: str, key: str) -> None:
    """Refuse a module whose top-level package does not exist, without importing anything."""
    top = module.partition(".")[0]
    if top == "__main__":
        raise RequestError(
            f"{key}: a run has processes of its own, which cannot see what a script or a notebook "
            "defines. Move it to a module, and name that."
        )
    if top not in sys.modules and not (top and importlib.util.find_spec(top)):
        raise _no_module(top, key)


def import_users_module(name: str, key: str) -> ModuleType:
    """Import a module that the config's `key` names, or say which module is missing."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise _no_module(str(error.name), key) from None
        raise RequestError(
            f"{key}: {name} imports {error.name}, which is not installed. Install it."
        ) from None


def _no_module(name: str, key: str) -> RequestError:
    nearby = (module.name for module in pkgutil.iter_modules(["."]))
    return RequestError(
        f"{key}: there is no module {name}.{suggest(name, nearby)} "
        "Modules are looked for in the current folder and among the installed packages."
    )


def locate(name: str, key: str, home: str | None = None) -> Any:
    """Import and return the class or function `module.name`, which the config's `key` names.

    A bare name is looked for in the module `home`.
    """
    module_name, _, last = name.replace(":", ".").rpartition(".")
    if home and module_name.startswith("th."):  # RL Zoo imports torch as `th`
        module_name = module_name.replace("th", "torch", 1)
    if home and module_name in ("", home.rpartition(".")[2]):
        module_name = home
    if not module_name:
        raise RequestError(f"{key}: {name} needs its module, as in my_module.{name}.")
    module = import_users_module(module_name, key)
    if not callable(getattr(module, last, None)):
        hint = suggest(last, dir(module))
        raise RequestError(f"{key}: {module_name} has no class {last}, nor such a function.{hint}")
    return getattr(module, last)


def construct(name: str, key: str, /, *given: object, **named: object) -> Any:
    """Import `name` and call it, after checking that it takes the user's `named` arguments."""
    maker = locate(name, key)
    signature = inspect.signature(maker)
    try:
        signature.bind(*given, **named)
    except TypeError as error:
        takes = ", ".join(list(signature.parameters)[len(given) :]) or "no arguments"
        raise RequestError(f"{key}: {name}: {error}. It takes {takes}.").about(key) from None
    return maker(*given, **named)
