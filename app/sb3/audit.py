"""Find the tensors and modules that `policy.to(device)` cannot reach, or did not move."""

import logging
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import Distribution
from torch import nn

from ..errors import RequestError

log = logging.getLogger(__name__)

# Never looked into. A distribution holds gSDE's noise, which SB3 draws anew before using it.
_OPAQUE = (type, types.ModuleType, types.FunctionType, logging.Logger, torch.optim.Optimizer)
_OPAQUE_SB3 = (Distribution, BaseAlgorithm)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Finding:
    """A tensor or module that is on the wrong device, or that torch does not know of."""

    path: str
    problem: str
    misplaced: bool  # on the wrong device, and not only hidden from torch


def enforce(findings: list[Finding]) -> None:
    """Raise for findings on the wrong device, and warn of those that are only hidden."""
    for finding in findings:
        if not finding.misplaced:
            log.warning("%s %s", finding.path, finding.problem)
    if errors := [f"{f.path} {f.problem}" for f in findings if f.misplaced]:
        raise RequestError("Part of the model is on the wrong device:\n  " + "\n  ".join(errors))


def audit(model: BaseAlgorithm) -> list[Finding]:
    """Check every tensor of the model, including those that its modules have not registered."""
    device = model.device
    findings = [
        Finding(name, f"is on {value.device}, not {device}.", True)
        for name, value in vars(model).items()
        if torch.is_tensor(value) and not _is_on(value, device)
    ]
    return audit_module(model.policy, "policy", device) + findings + audit_optimizers(model)


def audit_module(network: nn.Module, name: str, device: torch.device) -> list[Finding]:
    """Check the tensors of one network."""
    registered = dict([*network.named_parameters(name), *network.named_buffers(name)])
    findings = [
        Finding(path, f"is on {tensor.device}, not {device}.", True)
        for path, tensor in registered.items()
        if not _is_on(tensor, device)
    ]
    known = {id(thing) for thing in (*network.modules(), *registered.values())}
    for prefix, module in network.named_modules(prefix=name):
        for key, value in vars(module).items():
            if key not in _MODULE_INTERNALS:
                findings += _hidden(f"{prefix}.{key}", value, known, device)
    return findings


def optimizers_of(model: BaseAlgorithm) -> dict[str, torch.optim.Optimizer]:
    """Return the optimisers that the model and its policy hold, by their paths."""
    holders = {"model": model, **dict(model.policy.named_modules(prefix="policy"))}
    return {
        f"{prefix}.{name}": value
        for prefix, holder in holders.items()
        for name, value in vars(holder).items()
        if isinstance(value, torch.optim.Optimizer)
    }


def audit_optimizers(model: BaseAlgorithm) -> list[Finding]:
    """Check the optimisers' state. They make it at their first step, so repeat this after it."""
    return [
        Finding(f"{path}'s {key}", f"is on {value.device}, not {model.device}.", True)
        for path, optimizer in optimizers_of(model).items()
        for state in optimizer.state.values()
        for key, value in state.items()
        # torch keeps step counters and other scalars on the CPU on purpose.
        if torch.is_tensor(value) and value.ndim > 0 and not _is_on(value, model.device)
    ]


def _hidden(path: str, value: object, known: set[int], device: torch.device) -> Iterator[Finding]:
    if id(value) in known or isinstance(value, _OPAQUE + _OPAQUE_SB3):
        return
    known.add(id(value))
    if isinstance(value, nn.Module):
        if tensors := [t for t in (*value.parameters(), *value.buffers()) if id(t) not in known]:
            problem = (
                f"is a hidden {type(value).__name__}: it is not moved to the device, trained or "
                "saved. Keep it in an nn.ModuleList or nn.ModuleDict."
            )
            yield Finding(path, problem, not all(_is_on(tensor, device) for tensor in tensors))
    elif isinstance(value, torch.Tensor):
        remedy = "an nn.ParameterList" if isinstance(value, nn.Parameter) else "register_buffer"
        problem = f"is a hidden tensor: it is not moved to the device or saved. Use {remedy}."
        yield Finding(path, problem, not _is_on(value, device))
    else:
        for step, part in _parts(value):
            yield from _hidden(path + step, part, known, device)


def _parts(value: object) -> list[tuple[str, object]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    return [(f".{name}", part) for name, part in getattr(value, "__dict__", {}).items()]


def _is_on(tensor: torch.Tensor, device: torch.device) -> bool:
    return tensor.device.type == device.type and (tensor.device.index or 0) == (device.index or 0)
