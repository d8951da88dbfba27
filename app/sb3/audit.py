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
    policy = model.policy
    device = model.device
    registered = dict([*policy.named_parameters("policy"), *policy.named_buffers("policy")])
    own = {name: value for name, value in vars(model).items() if torch.is_tensor(value)}
    findings = [
        Finding(path, f"is on {tensor.device}, not {device}.", True)
        for path, tensor in {**registered, **own}.items()
        if not _is_on(tensor, device)
    ]
    known = {id(thing) for thing in (*policy.modules(), *registered.values())}
    for prefix, module in policy.named_modules(prefix="policy"):
        for name, value in vars(module).items():
            if name not in _MODULE_INTERNALS:
                findings += _hidden(f"{prefix}.{name}", value, known, device)
    return findings + audit_optimizers(model)


def audit_optimizers(model: BaseAlgorithm) -> list[Finding]:
    """Check the optimisers' state. They make it at their first step, so repeat this after it."""
    holders = {"model": model, **dict(model.policy.named_modules(prefix="policy"))}
    return [
        Finding(f"{prefix}.{name}'s {key}", f"is on {value.device}, not {model.device}.", True)
        for prefix, holder in holders.items()
        for name, optimizer in vars(holder).items()
        if isinstance(optimizer, torch.optim.Optimizer)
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
