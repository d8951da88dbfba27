"""The modules that a subclass has beside its policy: placed, trained, saved and loaded with it.

They have an optimiser and a member of the zip to themselves, so stock SB3 still loads the model.
"""

import functools
import io
import logging
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.save_util import open_path
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import RequestError
from ..jit.optimizer import parameters_of
from ..jit.vectors import are_only_views, pack
from ..trees import tree_leaves
from .audit import audit_module, enforce, optimizers_of
from .overrides import is_overridden

log = logging.getLogger(__name__)

File = str | Path | io.BufferedIOBase

_MEMBER = "berth_extra_modules.pt"  # SB3 would take a .pth for a part of its own
_FORMAT = 1
_MODULES = "_extra_modules"
_OPTIMIZER = "extra_optimizer"


def modules_of(model: object) -> Mapping[str, nn.Module]:
    """Return a model's extra modules, by name."""
    modules: Mapping[str, nn.Module] = vars(model).get(_MODULES, {})
    return modules


def optimizer_of(model: object) -> Optimizer | None:
    """Return the optimiser of those, if they have parameters that no other trains."""
    optimizer: Optimizer | None = vars(model).get(_OPTIMIZER)
    return optimizer


def attach_when_made(kind: Any) -> None:
    """Wrap a subclass's constructor, so that a model has its modules as soon as it is made."""
    own = vars(kind).get("__init__")

    @functools.wraps(kind.__init__)
    def construct(self: Any, *arguments: object, **named: object) -> None:
        if own is None:
            super(kind, self).__init__(*arguments, **named)
        else:
            own(self, *arguments, **named)
        if type(self) is kind and isinstance(vars(self).get("policy"), nn.Module):
            attach(self)

    kind.__init__ = construct


def attach(model: Any) -> None:
    """Ask a model for its extra modules, once. Place them, audit them and make their optimiser."""
    if _MODULES in vars(model) or not is_overridden(model, "extra_modules"):
        return
    modules = _checked(model, model.extra_modules())
    for name, module in modules.items():
        setattr(model, name, module.to(model.device))
        enforce(audit_module(module, name, model.device))
    trained = {id(p) for each in optimizers_of(model).values() for p in parameters_of(each)}
    own = [each for each in _parameters(modules.values()) if id(each) not in trained]
    is_plain = all(each.dtype == torch.float32 and each.is_contiguous() for each in own)
    if is_plain and are_only_views(own):
        pack(each for each in own if each.requires_grad)
    vars(model)[_MODULES] = modules
    vars(model)[_OPTIMIZER] = torch.optim.Adam(own, model.lr_schedule(1)) if own else None


def unsaved_names(model: object) -> list[str]:
    """Name the attributes that hold the modules, which SB3 would pickle with their classes."""
    parts = {id(part) for module in modules_of(model).values() for part in module.modules()}

    def holds_one(value: object) -> bool:
        members = tree_leaves(tuple(value) if isinstance(value, list) else value)
        return not parts.isdisjoint(map(id, members))

    holders = [name for name, value in vars(model).items() if parts and holds_one(value)]
    return [*holders, _MODULES, _OPTIMIZER]


def state_of(model: object) -> dict[str, Any]:
    """Return the modules' weights and their optimiser's state."""
    optimizer = optimizer_of(model)
    return {
        "format": _FORMAT,
        "modules": {name: module.state_dict() for name, module in modules_of(model).items()},
        "optimizer": optimizer and optimizer.state_dict(),
    }


def restore(model: object, state: Mapping[str, Any], *, with_optimizer: bool = True) -> None:
    """Load what `state_of` returned."""
    if state["format"] > _FORMAT:
        raise RequestError("The model was saved by a later Berth. Upgrade Berth.")
    modules = modules_of(model)
    if state["modules"].keys() != modules.keys():
        raise RequestError(
            f"The saved extra modules are {', '.join(state['modules']) or 'none'}, and those of "
            f"{type(model).__name__} are {', '.join(modules) or 'none'}. Load it with the class "
            "that saved it, or with SB3's for the policy alone."
        )
    for name, module in modules.items():
        module.load_state_dict(state["modules"][name])
    optimizer = optimizer_of(model)
    if optimizer and with_optimizer:
        optimizer.load_state_dict(state["optimizer"])


def save_with_modules(model: Any, path: File, save: Callable[[io.BytesIO], None]) -> None:
    """Write the zip that `save` makes, with the modules added."""
    content = io.BytesIO()
    save(content)
    with zipfile.ZipFile(content, "a") as archive, archive.open(_MEMBER, "w") as member:
        torch.save(state_of(model), member)
    file = open_path(path, "w", suffix="zip")
    file.write(content.getvalue())
    if isinstance(path, str | Path):
        file.close()


def load_modules(model: Any, path: File, *, with_optimizer: bool = True) -> None:
    """Give a model's extra modules what a zip holds of them."""
    attach(model)
    if not modules_of(model):
        return
    file = open_path(path, "r", suffix="zip")
    with zipfile.ZipFile(file) as archive:
        content = archive.read(_MEMBER) if _MEMBER in archive.namelist() else None
    if isinstance(path, str | Path):
        file.close()
    if content is None:
        names = ", ".join(modules_of(model))
        log.warning("The file has no extra modules, so these keep their weights: %s.", names)
        return
    state = torch.load(io.BytesIO(content), map_location=model.device, weights_only=True)
    restore(model, state, with_optimizer=with_optimizer)


def _checked(model: object, modules: object) -> dict[str, nn.Module]:
    method = f"{type(model).__name__}.extra_modules"
    if not isinstance(modules, Mapping | nn.ModuleDict):
        raise RequestError(f"{method} must return a dict of modules by name, not {modules!r}.")
    for name, module in modules.items():
        if not (isinstance(name, str) and isinstance(module, nn.Module)):
            raise RequestError(
                f"{method} must return modules by name, and {name!r} is a "
                f"{type(module).__name__}. Put a parameter or a list into an nn.Module."
            )
        taken = getattr(model, name, None)
        if taken is not None and taken is not module:
            raise RequestError(f"{method}: the model has another {name}. Choose a new name.")
    return dict(modules.items())


def _parameters(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Each comes once, in an order that any process repeats."""
    return list(nn.ModuleList(modules).parameters())
