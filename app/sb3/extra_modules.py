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
from .overrides import is_overridden, replaced

log = logging.getLogger(__name__)

File = str | Path | io.BufferedIOBase

_MEMBER = "berth_extra_modules.pt"  # SB3 would take a .pth for a part of its own
_FORMAT = 1
_MODULES = "_extra_modules"
_OPTIMIZER = "extra_optimizer"
_WEIGHTS = "extra_modules"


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
    return [*holders, _MODULES, _OPTIMIZER, *(["get_parameters"] if parts else [])]


def parameters_by_name(model: object) -> dict[str, Any]:
    """Return the modules' weights and their optimiser's state, as `get_parameters` has them."""
    if not modules_of(model):
        return {}
    optimizer = optimizer_of(model)
    weights = {
        f"{name}.{key}": tensor
        for name, module in modules_of(model).items()
        for key, tensor in module.state_dict().items()
    }
    return {_WEIGHTS: weights} | ({_OPTIMIZER: optimizer.state_dict()} if optimizer else {})


def without_modules(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rest of such a dict, which is what SB3 knows."""
    return {name: part for name, part in parameters.items() if name not in (_WEIGHTS, _OPTIMIZER)}


def restore(model: object, parameters: Mapping[str, Any]) -> None:
    """Load what such a dict has of the model's extra modules."""
    modules = modules_of(model)
    if not modules:
        return
    if _WEIGHTS not in parameters:
        log.warning(
            "No extra modules were saved, so these keep their weights: %s.", ", ".join(modules)
        )
        return
    weights = parameters[_WEIGHTS]
    if weights.keys() != parameters_by_name(model)[_WEIGHTS].keys():
        raise RequestError(
            f"The saved extra modules are not {type(model).__name__}'s ({', '.join(modules)}). "
            "Load them with the class that saved them, or use SB3's for the policy alone."
        )
    for name, module in modules.items():
        module.load_state_dict({key: weights[f"{name}.{key}"] for key in module.state_dict()})
    optimizer = optimizer_of(model)
    if optimizer and _OPTIMIZER in parameters:
        optimizer.load_state_dict(parameters[_OPTIMIZER])


def save_with_modules(model: Any, path: File, save: Callable[[io.BytesIO], None]) -> None:
    """Write the zip that `save` makes, with the modules in a member that SB3 passes over."""
    content = io.BytesIO()
    sb3s = without_modules(model.get_parameters())
    with replaced(model, "get_parameters", lambda: sb3s):
        save(content)
    with zipfile.ZipFile(content, "a") as archive, archive.open(_MEMBER, "w") as member:
        torch.save({"format": _FORMAT, **parameters_by_name(model)}, member)
    file = open_path(path, "w", suffix="zip")
    file.write(content.getvalue())
    if isinstance(path, str | Path):
        file.close()


def load_modules(model: Any, path: File, *, with_optimizer: bool = True) -> None:
    """Give a model's extra modules what a zip holds of them."""
    attach(model)
    if not modules_of(model):
        return
    saved: dict[str, Any] = {}
    file = open_path(path, "r", suffix="zip")
    with zipfile.ZipFile(file) as archive:
        if _MEMBER in archive.namelist():
            content = io.BytesIO(archive.read(_MEMBER))
            saved = torch.load(content, map_location=model.device, weights_only=True)
    if isinstance(path, str | Path):
        file.close()
    if saved.get("format", _FORMAT) > _FORMAT:
        raise RequestError("The model was saved by a later Berth. Upgrade Berth.")
    if not with_optimizer:
        saved.pop(_OPTIMIZER, None)
    restore(model, saved)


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
