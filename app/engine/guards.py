"""Everything that the fast engine assumes about a model, and quick checks that it still holds.

Users' code can change any of it at any time, so it is checked before each update and, under a
user's callback, before each action. There are two sets of assumptions:

- To run at all, the engine needs the objects that it reimplements to be SB3's own.
  `engine_obstacle` says why they are not, and then SB3's own code runs.
- To step flat vectors, and to replay a recording, it needs to know all that the networks and
  optimisers do. `flat_obstacle` says why it cannot, and then torch's optimiser steps, eagerly.

`Guards` only notices that something has changed. Those two functions then say what is possible.
The shape and dtype of each input are checked by `Program`, on every call.
"""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, getitem, is_
from typing import Any, get_origin

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.distributions import (
    Distribution,
    SquashedDiagGaussianDistribution,
    StateDependentNoiseDistribution,
)
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.hooks import RemovableHandle

from ..devices.learner_setup import ACTIVATIONS
from .distributions import EPSILON
from .gradient_mask import GradientMask
from .optimizer import OPTIMIZERS, UNSUPPORTED, FlatOptimizer, overlap, parameters_of

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_MODULE_HOOKS = [getattr(torch_module, f"_global{name}") for name in _HOOKS]
_GLOBAL_OPTIMIZER_HOOKS = [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
_INTERNALS = frozenset(vars(nn.Module()))
_POLICY_SETTINGS = (
    *("normalize_images", "observation_space", "q_networks", "share_features_extractor"),
    "use_sde",
)
_NOISE_OPTIONS = ("bijector", "epsilon", "learn_features", "use_expln")
_TAKEN_OVER = ("train", "collect_rollouts", "predict")
_METHODS = (
    *("forward", "evaluate_actions", "_get_action_dist_from_latent", "action_log_prob", "_predict"),
    *("proba_distribution", "sample", "log_prob", "entropy", "add", "get", "_get_samples"),
    "compute_returns_and_advantage",
)

_tensor_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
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
    if any(_GLOBAL_MODULE_HOOKS):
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
        if any(_step_hooks([optimizer])):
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


@dataclass(frozen=True)
class Guard:
    """A quick check that one thing about the model has not changed."""

    change: str  # what has happened, if it no longer holds
    holds: Callable[[], bool]
    # Where `holds` also fails on harmless changes, a slower check that does not.
    holds_exactly: Callable[[], bool] | None = None


class Guards:
    """A snapshot of the model, as the guards to check before `acting` and before `updating`.

    `flat` is None if torch's own optimisers step. The guards run with a cold cache, so each
    touches as few objects as it can, and loops in C.
    """

    def __init__(self, model: Any, flat: Sequence[FlatOptimizer] | None, compiles: bool) -> None:
        parts: Parts = model.parts()
        objects = [*parts.reimplemented, parts.buffer]
        if flat is not None:
            objects += [*parts.policy.modules(), *parts.optimizers]
        objects = list({id(each): each for each in objects}.values())
        hooked = [*objects, *(parts.policy.modules() if compiles else ())]
        self.acting = [*_object_guards(model, objects), _hook_guard(hooked)]
        training = list(_library_guards(model, [*parts.reimplemented, parts.buffer]))
        if flat is not None:
            self.acting += _network_guards(parts)
            training += _optimizer_guards(parts, flat)
        self.updating = self.acting + training


def first_broken(guards: Sequence[Guard]) -> tuple[str | None, bool]:
    """Return the change that broke a guard, if any, and whether the guards are out of date."""
    stale = False
    for guard in guards:
        try:
            if guard.holds():
                continue
            stale = True
            if guard.holds_exactly and guard.holds_exactly():
                continue
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            pass  # what has taken a value's place cannot even be compared with it
        return guard.change, True
    return None, stale


def _object_guards(model: Any, objects: Sequence[object]) -> Iterator[Guard]:
    same_parts = _same_objects(model.read_parts)
    yield Guard("the policy, a part of it, an optimiser or the buffer was replaced", same_parts)
    namespaces = list(map(vars, objects))
    yield Guard(
        "a method was replaced",
        _same(lambda: [*map(len, namespaces), *map(type, objects)]),
        _same(lambda: [*map(own_methods, objects), *map(type, objects)]),
    )
    for part in objects:
        if isinstance(part, StateDependentNoiseDistribution | SquashedDiagGaussianDistribution):
            options = attrgetter(*filter(vars(part).__contains__, _NOISE_OPTIONS))
            yield Guard("the action distribution was changed", _same(partial(options, part)))


def _hook_guard(objects: Sequence[object]) -> Guard:
    modules = [each for each in objects if isinstance(each, nn.Module)]
    optimizers = [each for each in objects if isinstance(each, Optimizer)]
    parameters = list(_chain(map(parameters_of, optimizers)))

    def counts() -> list[int]:
        hooks = [getattr(module, name) for module in modules for name in _HOOKS]
        hooks += [*_GLOBAL_MODULE_HOOKS, *_step_hooks(optimizers)]
        return [len(each or ()) for each in (*hooks, *_chain(map(_tensor_hooks, parameters)))]

    # torch numbers every hook that is registered, of whatever kind.
    return Guard("a hook was added", _same(lambda: RemovableHandle.next_id), _same(counts))


def _network_guards(parts: Parts) -> Iterator[Guard]:
    modules = list(parts.policy.modules())
    containers = [m for m in modules if m._modules or isinstance(m, nn.Sequential | nn.ModuleDict)]
    settings = [(vars(module), name) for module in modules for name in _settings(module)]
    namespaces, names = zip(*settings, strict=True)
    lists = [value for value in map(getitem, namespaces, names) if type(value) is list]
    children: list[Any] = [*(container._modules for container in containers), *lists]
    copies = [each.copy() for each in children]
    yield Guard("a module was replaced", lambda: children == copies)
    yield Guard("a module was changed", _same(lambda: [*map(getitem, namespaces, names)]))
    holders = [m._parameters.values() for m in modules if m._parameters]
    yield Guard("a parameter was replaced", _same_objects(partial(_chain, holders)))
    parameters = list(parts.policy.parameters())
    yield Guard("a parameter's memory was replaced", _same_memory(parameters))
    yield Guard("a parameter was frozen, thawed or reshaped", _same_kind(parameters))


def _library_guards(model: BaseAlgorithm, objects: Sequence[object]) -> Iterator[Guard]:
    # The methods that the engine reimplements. `engine_obstacle` looks at all the others too.
    places = [(kind, n) for kind in map(type, objects) for n in _METHODS if hasattr(kind, n)]
    classes, names = zip(*places, strict=True)
    yield Guard("a method was replaced", _same(lambda: [*map(getattr, classes, names)]))
    kind = model.device.type
    same_precision = _same(lambda: (torch.is_autocast_enabled(kind), torch.get_default_dtype()))
    yield Guard("torch's precision was changed", same_precision)


def _optimizer_guards(parts: Parts, flat: Sequence[FlatOptimizer]) -> Iterator[Guard]:
    optimizers = parts.optimizers
    stepped = {id(p): p for optimizer in optimizers for p in parameters_of(optimizer)}
    in_policy = {id(parameter): parameter for parameter in parts.policy.parameters()}
    # Only where SB3 clips them all together, which is where there is one optimiser.
    if len(optimizers) == 1 and (outside := [p for i, p in in_policy.items() if i not in stepped]):
        grad = attrgetter("grad")
        yield Guard("a parameter got a gradient", _same_objects(partial(map, grad, outside)))
    if loose := [parameter for i, parameter in stepped.items() if i not in in_policy]:
        yield Guard("a parameter's memory was replaced", _same_memory(loose))
        yield Guard("a parameter was frozen, thawed or reshaped", _same_kind(loose))

    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    inputs = [
        dict.fromkeys(["params", *each.inputs_of(number)])
        for each in flat
        for number in range(len(each.original.param_groups))
    ]
    same_options = _same(lambda: [*map(dict.__or__, groups, inputs)])
    yield Guard("an optimiser's options were changed", same_options)

    def contents() -> list[object]:
        found: list[object] = []
        for optimizer in optimizers:
            found += optimizer.param_groups
            for group in optimizer.param_groups:
                found += group["params"]
            found += _chain(map(dict.values, optimizer.state.values()))
        return found

    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    tensors = [value for state in states for value in state.values() if isinstance(value, Tensor)]
    yield Guard("an optimiser's state was replaced", _same_objects(contents))
    yield Guard("an optimiser's state was replaced", _same_memory(tensors))
    for each in flat:
        yield Guard("an optimiser's step count was changed", each.counts_agree)


def _same(read: Callable[[], object]) -> Callable[[], bool]:
    kept = read()
    return lambda: bool(read() == kept)


def _same_objects(read: Callable[[], Iterable[object]]) -> Callable[[], bool]:
    kept = [*read(), ...]  # the last one shows where the lengths differ
    return lambda: all(map(is_, kept, itertools.chain(read(), (...,))))


def _same_memory(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    addresses = list(map(Tensor.data_ptr, tensors))
    alive = [tensor.data for tensor in tensors]  # or other memory could get the same address
    return lambda: alive is not None and [*map(Tensor.data_ptr, tensors)] == addresses


def _same_kind(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """Guard type, dtype, device, shape, strides and `requires_grad`, with torch.compile's check."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    kinds = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return partial(kinds.check, *tensors)


def _settings(module: nn.Module) -> list[str]:
    """Name the plain attributes that the module's forward pass may read."""
    if is_from_sb3(module):
        return [name for name in _POLICY_SETTINGS if name in vars(module)]
    return [] if type(module) is nn.Linear else [n for n in vars(module) if n not in _INTERNALS]


def _is_plain(tensor: Tensor, device: torch.device) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    fits = tensor.dtype == torch.float32 and tensor.device.type == device.type
    return fits and tensor.is_contiguous()


def _has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in _HOOKS)


def _has_tensor_hooks(parameter: Tensor) -> bool:
    hooks = (hook for kind in _tensor_hooks(parameter) for hook in (kind or {}).values())
    return not all(isinstance(hook, GradientMask) for hook in hooks)


def _hooked(network: nn.Module) -> Iterator[nn.Module]:
    return filter(_has_hooks, network.modules())


def _step_hooks(optimizers: Iterable[Optimizer]) -> list[Any]:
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
