"""Everything that the fast engine assumes about a model, and what stands in its way.

- To run at all, the engine needs the objects that it reimplements to be SB3's own.
  `engine_obstacle` says why they are not, and then SB3's own code runs.
- To step flat vectors, and to replay a recording, it needs to know all that the networks and
  optimisers do. `flat_obstacle` says why it cannot, and then torch's optimiser steps, eagerly.
"""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, get_origin

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.distributions import (
    Distribution,
)
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ..devices.learner_setup import ACTIVATIONS
from .distributions import EPSILON
from .gradient_mask import GradientMask
from .optimizer import OPTIMIZERS, UNSUPPORTED, parameters_of
from .vectors import overlap

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_MODULE_HOOKS = [getattr(torch_module, f"_global{name}") for name in HOOKS]
_GLOBAL_OPTIMIZER_HOOKS = [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
_TAKEN_OVER = ("train", "collect_rollouts", "predict")
tensor_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_chain = itertools.chain.from_iterable
# Modules with no state, modes or randomness: their parameters and attributes say all that they do.
_LAYERS = ("Conv2d", "Flatten", "Linear", "ModuleDict", "Sequential", *ACTIVATIONS.split())
_KNOWN = {getattr(nn, name) for name in _LAYERS}
_LIBRARIES = ("stable_baselines3", "torch")


@dataclass(frozen=True)
class Parts:
    """The objects of a model that the engine depends on."""

    policy: nn.Module
    reimplemented: Sequence[object]  # the engine runs its own code in place of their methods
    buffer: BaseBuffer | None
    optimizers: Sequence[Optimizer]
    aliases: Mapping[str, nn.Module]  # the model's own names for parts of its policy
    targets: Sequence[nn.Module] = ()
    distributions: Sequence[type] = ()  # the kinds of action distribution that the engine has


def engine_obstacle(model: BaseAlgorithm, parts: Parts) -> str | None:
    """Say why the fast engine cannot run this model at all, or return None if it can."""
    if replaced := replaced_methods(type(model), _TAKEN_OVER):
        return f"SB3's {replaced[0]} is replaced"
    if hidden := next(_hidden_methods(type(model)), None):
        return f"{hidden} comes after Berth's class among the bases"
    for part in parts.reimplemented:
        if not is_from_sb3(part):
            return f"{describe_part(part)} is a class of your own"
        if replaced := replaced_methods(part):
            return f"{replaced[0]} is replaced"
        if isinstance(part, nn.Module) and _has_hooks(part):
            return f"{describe_part(part)} has a hook"
        if isinstance(part, Distribution) and type(part) not in parts.distributions:
            return f"the actions come from a {type(part).__name__}"
        if isinstance(part, Distribution) and getattr(part, "epsilon", EPSILON) != EPSILON:
            return f"{describe_part(part)} has another epsilon"
    for name, alias in parts.aliases.items():
        if alias is not getattr(parts.policy, name):
            return f"model.{name} is not model.policy.{name}"
    if model.device.type not in ("cpu", "cuda"):
        return f"the model is on {model.device}"
    if any(GLOBAL_MODULE_HOOKS):
        return "every module has a hook"
    if torch.is_autocast_enabled(model.device.type) or torch.get_default_dtype() != torch.float32:
        return "torch computes in another precision"
    return None


def _hidden_methods(kind: type) -> Iterator[str]:
    """Name the user's methods that the engine would skip, since it does not call `super()`."""
    for name in _TAKEN_OVER:
        taken_over = False
        for base in (each for each in kind.__mro__ if name in vars(each)):
            package = base.__module__.partition(".")[0]
            if taken_over and package not in ("berth", *_LIBRARIES):
                yield f"{base.__name__}.{name}"
            taken_over |= package == "berth"


def flat_obstacle(parts: Parts, device: torch.device) -> str | None:
    """Say why the model cannot be stepped as flat vectors or recorded, or return None if it can."""
    obstacles = _network_obstacles(parts, device), _optimizer_obstacles(parts, device)
    return next(_chain(obstacles), None)


def compile_obstacle(parts: Parts) -> str | None:
    """Say why the model cannot be compiled, or return None if it can.

    torch.compile guards what it has traced, but does not look for hooks that come later.
    """
    return next((f"{describe_part(m)} has a hook" for m in _hooked(parts.policy)), None)


def _network_obstacles(parts: Parts, device: torch.device) -> Iterator[str]:
    for module in parts.policy.modules():
        if type(module) not in _KNOWN and not is_from_sb3(module):
            yield f"{describe_part(module)} may not do the same thing on every call"
        yield from (f"{name} is replaced" for name in replaced_methods(module))
    yield from (f"{describe_part(module)} has a hook" for module in _hooked(parts.policy))
    stepped = {id(p) for optimizer in parts.optimizers for p in parameters_of(optimizer)}
    in_targets = {id(p) for target in parts.targets for p in target.parameters()}
    for name, parameter in parts.policy.named_parameters():
        if not _is_plain(parameter, device):
            yield f"{name} is not a contiguous float32 tensor on {device}"
        if _has_tensor_hooks(parameter):
            yield f"{name} has a hook"
        # No one clears such a gradient in SB3, and it counts when the others are clipped.
        accumulates = parameter.requires_grad and id(parameter) not in in_targets
        if id(parameter) not in stepped and (accumulates or parameter.grad is not None):
            yield f"{name} has a gradient, and no optimiser"
    if overlap(parts.policy.parameters()) or stepped & in_targets:
        yield "some parameters share their memory"


def _optimizer_obstacles(parts: Parts, device: torch.device) -> Iterator[str]:
    for optimizer in parts.optimizers:
        name, parameters = describe_part(optimizer), parameters_of(optimizer)
        if (kind := OPTIMIZERS.get(type(optimizer))) is None:
            yield f"the optimiser is {type(optimizer).__name__}"
            continue
        yield from (f"{method} is replaced" for method in replaced_methods(optimizer))
        if any(step_hooks([optimizer])):
            yield f"{name} has a hook"
        for group in optimizer.param_groups:
            yield from (f"{name} has {option}" for option in UNSUPPORTED if group.get(option))
        if not any(parameter.requires_grad for parameter in parameters):
            yield f"every parameter of {name} is frozen"
        if len(set(map(id, parameters))) < len(parameters):
            yield f"{name} lists a parameter twice"
        for parameter in parameters:
            state = optimizer.state.get(parameter)
            moments = [state.get(key) for key in kind.moments] if state else []
            fitting = (_is_plain(m, device) and m.shape == parameter.shape for m in moments)
            if not (_is_plain(parameter, device) and all(fitting)) or overlap(moments):
                yield f"{name} holds a tensor that is not a contiguous float32 one on {device}"
            if _has_tensor_hooks(parameter):
                yield f"a parameter of {name} has a hook"


def _is_plain(tensor: Tensor, device: torch.device) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    fits = tensor.dtype == torch.float32 and tensor.device.type == device.type
    return fits and tensor.is_contiguous()


def _has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in HOOKS)


def _has_tensor_hooks(parameter: Tensor) -> bool:
    hooks = (hook for kind in tensor_hooks(parameter) for hook in (kind or {}).values())
    return not all(isinstance(hook, GradientMask) for hook in hooks)


def _hooked(network: nn.Module) -> Iterator[nn.Module]:
    return filter(_has_hooks, network.modules())


def step_hooks(optimizers: Iterable[Optimizer]) -> list[Any]:
    """List the collections of hooks that these optimisers call at a step."""
    own = ((each._optimizer_step_pre_hooks, each._optimizer_step_post_hooks) for each in optimizers)
    return [*_chain(own), *_GLOBAL_OPTIMIZER_HOOKS]


def is_from_sb3(part: object) -> bool:
    """Return whether the object's class is one of SB3's own."""
    return type(part).__module__.startswith("stable_baselines3.")


def describe_part(part: object) -> str:
    """Name a part of the model, for a message."""
    return f"the model's {type(part).__name__}"


def own_methods(part: object) -> list[str]:
    """Name the methods of its class that are overridden on the object itself."""
    return [name for name, own in vars(part).items() if callable(own) and hasattr(type(part), name)]


def replaced_methods(part: object, among: Iterable[str] | None = None) -> list[str]:
    """Name the methods of SB3 or torch that were patched, on an object or in its classes."""
    kind = part if isinstance(part, type) else type(part)
    found = [] if kind is part else [f"{kind.__name__}.{name}" for name in own_methods(part)]
    for base in kind.__mro__:
        if base is not nn.Module and base.__module__.partition(".")[0] in _LIBRARIES:
            found += [
                f"{base.__name__}.{name}"
                for name, value in vars(base).items()
                if callable(value) and (among is None or name in among) and _is_foreign(value)
            ]
    return found


def _is_foreign(method: object) -> bool:
    if isinstance(method, type) or get_origin(method):  # an inner class, or a type's alias
        return False
    function = getattr(method, "__func__", method)
    # Not `__module__`, which `functools.wraps` would have copied from the original.
    home = function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""
    return home.partition(".")[0] not in (*_LIBRARIES, "contextlib", "typing_extensions")
