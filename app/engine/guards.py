"""Quick checks that a model is still as the fast engine found it.

Users' code can change anything at any time, so the guards are checked before each update and, under
a user's callback, before each action. They only notice that something has changed: `obstacles.py`
then says what is possible. The shape and dtype of each input are checked by `Program`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, getitem, is_
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import (
    SquashedDiagGaussianDistribution,
    StateDependentNoiseDistribution,
)
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .obstacles import (
    GLOBAL_MODULE_HOOKS,
    HOOKS,
    Parts,
    is_from_sb3,
    own_methods,
    step_hooks,
    tensor_hooks,
)
from .optimizer import FlatOptimizer, parameters_of

_INTERNALS = frozenset(vars(nn.Module()))
_POLICY_SETTINGS = (
    *("normalize_images", "observation_space", "q_networks", "share_features_extractor"),
    "use_sde",
)
_NOISE_OPTIONS = ("bijector", "epsilon", "learn_features", "use_expln")
_METHODS = (
    *("forward", "evaluate_actions", "_get_action_dist_from_latent", "action_log_prob", "_predict"),
    *("proba_distribution", "sample", "log_prob", "entropy", "add", "get", "_get_samples"),
    "compute_returns_and_advantage",
)

_chain = itertools.chain.from_iterable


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
        hooks = [getattr(module, name) for module in modules for name in HOOKS]
        hooks += [*GLOBAL_MODULE_HOOKS, *step_hooks(optimizers)]
        return [len(each or ()) for each in (*hooks, *_chain(map(tensor_hooks, parameters)))]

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
