"""How much of a model's work the fast engine can take over, and why not more.

- The networks' own code always runs, as Python or as a recording of it.
- The engine's losses and loops stand in for SB3's only while all of that is stock.
- Flat vectors stand in for the optimisers only while the networks' code is stock, or is recorded.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from operator import attrgetter
from typing import Any

import torch
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer
from torch.utils.hooks import RemovableHandle

from ..jit.guards import Guards, same_objects, same_value
from ..jit.optimizer import UNSUPPORTED, GradientMask, kind_of, parameters_of
from ..jit.patches import Name, first_patch, names_behind
from ..jit.tracing import Trace
from ..jit.vectors import overlap
from ..state.users_code import SB3, find_users_code, home_of, is_known, own_methods, package_of
from .lazy import stock_class_of

_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", *_BACKWARD_HOOKS)
GLOBAL_MODULE_HOOKS = [getattr(torch_module, f"_global{name}") for name in _HOOKS]
_GLOBAL_STEP_HOOKS = [
    torch_optimizer._global_optimizer_pre_hooks,
    torch_optimizer._global_optimizer_post_hooks,
]
_TAKEN_OVER = ("train", "collect_rollouts", "predict")
_OF_DUMMY = ("step", "step_async", "step_wait", "_save_obs", "_obs_from_buf")
_OF_OPTIMIZERS = ("step", "zero_grad", "_init_group")
_OF_BUFFERS = (
    *("add", "compute_returns_and_advantage", "get", "sample"),
    *("_get_samples", "_normalize_obs", "_normalize_reward", "swap_and_flatten", "to_torch"),
)
# What runs whenever a network is called.
_CALLING = (nn.Module._wrapped_call_impl, nn.Module._call_impl, nn.Module.__getattr__)

_tensor_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_chain = itertools.chain.from_iterable


@dataclass(frozen=True)
class Parts:
    """The objects of a model that its update works on."""

    networks: Sequence[nn.Module]  # the policy, and the model's own names for parts of it
    optimizers: Sequence[Optimizer]
    buffer: BaseBuffer
    targets: Sequence[nn.Module] = ()
    tensors: Sequence[Tensor] = ()  # any others that it reads


@dataclass(frozen=True)
class StandIns:
    """What an engine's own code does in SB3's place."""

    acting: Sequence[str]  # the methods of the model that it replaces, beside `train`
    numbers: Sequence[str]  # the model's attributes that it reads as plain numbers
    of_policy: Sequence[str] = ()  # the methods that lead from observations to `_predict` and back
    of_steps: Sequence[str] = ("_update_info_buffer",)  # the model's, which a step may leave out


@dataclass(frozen=True)
class Support:
    """Each `why` is None where nothing stands in the way."""

    why_not_engine: str | None
    why_not_flat: str | None  # nor recorded
    users_code: str | None  # the first of it in the networks, by name
    why_not_compiled: str | None
    why_not_own_steps: str | None  # with the model's methods for a step left uncalled
    has_stock_buffer: bool
    has_stock_predict: bool
    has_stock_distributions: bool
    quick_env: VecEnv | None  # the model's, if it is a stock `DummyVecEnv` of one array
    names: Sequence[Name]  # the stock code that all this rests on
    names_for_acting: Sequence[Name]  # the part of it that is stood in for at every step

    @classmethod
    def of(cls, model: Any, parts: Parts, stand_ins: StandIns) -> "Support":
        """Inspect a model."""
        of_acting = names_behind(type(model), stand_ins.acting)
        of_model = [*names_behind(type(model), ["train"]), *of_acting]
        of_buffer = names_behind(parts.buffer, _OF_BUFFERS)
        of_steps = names_behind(model, stand_ins.of_steps)
        of_policy = names_behind(model.policy, stand_ins.of_policy)
        of_optimizers = [*_chain(names_behind(each, _OF_OPTIMIZERS) for each in parts.optimizers)]
        patch = first_patch(of_model)
        why_not_engine = patch and f"SB3 calls {patch.replace(' is ', ', which is ')}"
        stock: set[type] = set()
        hooked = next(filter(has_hooks, _modules(parts)), None)
        is_from_sb3 = package_of(stock_class_of(parts.buffer).__module__) in (*SB3, "berth")
        makers: list[object] = [each for each in _modules(parts) if hasattr(each, "action_dist")]
        makers += distributions_of(parts)
        is_dummy = type(model.env) is DummyVecEnv and model.env.keys == [None]
        of_env = names_behind(model.env, _OF_DUMMY) if is_dummy else []
        return cls(
            why_not_engine=why_not_engine or next(_model_reasons(model, stand_ins), None),
            why_not_flat=why_not_flat(parts, model.device) or first_patch(of_optimizers),
            users_code=next(_users_code(parts, stock), None),
            why_not_compiled=hooked and f"{_described(hooked)} has a hook",  # type: ignore[arg-type]
            why_not_own_steps=first_patch(of_steps),
            has_stock_buffer=is_from_sb3 and not first_patch(of_buffer),
            has_stock_predict=not first_patch(of_policy),
            has_stock_distributions=not any(_own_code(each, stock) for each in makers),
            quick_env=model.env if is_dummy and not first_patch(of_env) else None,
            names=[*of_model, *of_steps, *of_buffer, *of_policy, *of_optimizers],
            names_for_acting=[
                *of_acting,
                *of_steps,
                *of_policy,
                *of_env,
                *names_behind(parts.buffer, ["add"]),
            ],
        )


def why_not_flat(
    parts: Parts, device: torch.device, others: Sequence[Optimizer] = ()
) -> str | None:
    """Say why flat vectors cannot stand in for optimisers. The `others` train some parameters."""
    of_networks = _network_reasons(parts, device, [*parts.optimizers, *others])
    return next(itertools.chain(of_networks, _optimizer_reasons(parts, device)), None)


def guard_networks(guards: Guards, parts: Parts) -> None:
    """Notice a new module, parameter, hook or `forward`, whichever back end runs them."""
    functions = {each.__code__: each.__globals__ for each in _CALLING}
    guards.follow(parts.networks, Trace(functions, set(_modules(parts))))


def guard_update(guards: Guards, model: Any, stand_ins: StandIns, support: Support) -> None:
    """Notice a change in what decides whether the engine can run at all."""
    for name in support.names:
        guards.watch(name.namespace, name.name, name.owner)
    kind = model.device.type
    precision = same_value(lambda: (torch.is_autocast_enabled(kind), torch.get_default_dtype()))
    guards.require(precision, "torch's precision was changed")
    guards.require(lambda: not _not_a_number(model, stand_ins), "a hyperparameter is no number")


def guard_gradients(guards: Guards, parts: Parts) -> None:
    """Notice a hook on a gradient or a step, and a gradient that no optimiser clears."""
    stepped = [*_chain(map(parameters_of, parts.optimizers))]
    latest_hook = RemovableHandle.next_id  # torch numbers every hook, of whatever kind

    def has_no_new_hook() -> bool:
        nonlocal latest_hook
        if latest_hook == RemovableHandle.next_id:
            return True
        latest_hook = RemovableHandle.next_id
        return not (any(_step_hooks(parts.optimizers)) or any(map(_has_tensor_hooks, stepped)))

    guards.require(has_no_new_hook, "a hook was added")
    guards.watch_tensors(parts.tensors)
    # Only where SB3 clips them all together, which is where there is one optimiser.
    if len(parts.optimizers) == 1:
        known = set(map(id, stepped))
        others = [each for each in parts.networks[0].parameters() if id(each) not in known]
        gradients = same_objects(lambda: [each.grad for each in others])
        guards.require(gradients, "a parameter got a gradient")


def _model_reasons(model: Any, stand_ins: StandIns) -> Iterator[str]:
    for hidden in _hidden_methods(type(model)):
        yield f"{hidden} comes after Berth's class among the bases"
    if model.device.type not in ("cpu", "cuda"):
        yield f"the model is on {model.device}"
    if torch.is_autocast_enabled(model.device.type) or torch.get_default_dtype() != torch.float32:
        yield "torch computes in another precision"
    if name := _not_a_number(model, stand_ins):
        yield f"{name} is not a plain number"


def _not_a_number(model: object, stand_ins: StandIns) -> str | None:
    for name in stand_ins.numbers:
        value = getattr(model, name)
        if type(value) is not float and not isinstance(value, Real):
            return name
    return None


def _hidden_methods(kind: type) -> Iterator[str]:
    """Name the user's methods that the engine would skip, since it does not call `super()`."""
    for name in _TAKEN_OVER:
        taken_over = False
        for base in (each for each in kind.__mro__ if name in vars(each)):
            if taken_over and not is_known(base.__module__):
                yield f"{base.__name__}.{name}"
            taken_over |= package_of(base.__module__) == "berth"


def _users_code(parts: Parts, stock: set[type]) -> Iterator[str]:
    for part in (*_modules(parts), *distributions_of(parts)):
        if name := _own_code(part, stock):
            yield name
        if isinstance(part, nn.Module) and has_hooks(part):
            yield f"hook on a {type(part).__name__}"


def _network_reasons(
    parts: Parts, device: torch.device, optimizers: Sequence[Optimizer]
) -> Iterator[str]:
    if any(GLOBAL_MODULE_HOOKS):
        yield "every module has a hook"
    for part in _modules(parts):
        if any(getattr(part, name) for name in _BACKWARD_HOOKS):
            yield f"{_described(part)} has a hook on its gradient"
        if getattr(part, "sparse", False) is True:
            yield f"{_described(part)} has sparse gradients"
    stepped = {id(p) for optimizer in optimizers for p in parameters_of(optimizer)}
    in_targets = {id(p) for target in parts.targets for p in target.parameters()}
    parameters = {
        id(p): (name, p) for net in parts.networks[::-1] for name, p in net.named_parameters()
    }
    for name, parameter in parameters.values():
        if not _is_plain(parameter, device):
            yield f"{name} is not a contiguous float32 tensor on {device}"
        if _has_tensor_hooks(parameter):
            yield f"{name} has a hook"
        # No one clears such a gradient in SB3, and it counts when the others are clipped.
        accumulates = parameter.requires_grad and id(parameter) not in in_targets
        if id(parameter) not in stepped and (accumulates or parameter.grad is not None):
            yield f"{name} has a gradient, and no optimiser"
    if overlap(parameter for _, parameter in parameters.values()) or stepped & in_targets:
        yield "some parameters share their memory"


def _own_code(part: object, stock: set[type]) -> str | None:
    """Name a module's or a distribution's code that is the user's. `stock` gains its classes."""
    if not is_known(home_of(part)):
        return type(part).__name__
    for name in own_methods(part):
        return f"{type(part).__name__}.{name}"
    for base in type(part).__mro__[:-1]:
        if base not in stock and base is not nn.Module:
            for name, member in vars(base).items():
                if callable(member) and not isinstance(member, type) and _is_users(member):
                    return f"{base.__name__}.{name}"
            stock.add(base)
    return None


def _is_users(member: object) -> bool:
    cells = getattr(member, "__closure__", None) or ()
    names = getattr(getattr(member, "__code__", None), "co_freevars", None)
    is_wrapped = names is None or (cells and names != ("__class__",))
    return find_users_code([member]) is not None if is_wrapped else not is_known(home_of(member))


def _optimizer_reasons(parts: Parts, device: torch.device) -> Iterator[str]:
    for optimizer in parts.optimizers:
        name = _described(optimizer)
        parameters = parameters_of(optimizer)
        kind = kind_of(optimizer)
        if kind is None:
            yield f"the optimiser is {type(optimizer).__name__}"
            continue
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


def _modules(parts: Parts) -> Iterable[nn.Module]:
    return {id(each): each for network in parts.networks for each in network.modules()}.values()


def distributions_of(parts: Parts) -> list[Distribution]:
    """List the objects in which the networks keep their latest distributions."""
    return distributions_in(_modules(parts))


def distributions_in(modules: Iterable[nn.Module]) -> list[Any]:
    """Do so for some modules."""
    return [vars(each)["action_dist"] for each in modules if "action_dist" in vars(each)]


def _is_plain(tensor: Tensor, device: torch.device) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    fits = tensor.dtype == torch.float32 and tensor.device.type == device.type
    return fits and tensor.is_contiguous()


def has_hooks(module: nn.Module) -> bool:
    """Say whether a module has a hook of its own, on its calls or its gradients."""
    return any(getattr(module, name) for name in _HOOKS)


def _has_tensor_hooks(parameter: Tensor) -> bool:
    hooks = (hook for kind in _tensor_hooks(parameter) for hook in (kind or {}).values())
    return not all(isinstance(hook, GradientMask) for hook in hooks)


def _step_hooks(optimizers: Iterable[Optimizer]) -> list[object]:
    """List the collections of hooks that these optimisers call at a step."""
    own = ((each._optimizer_step_pre_hooks, each._optimizer_step_post_hooks) for each in optimizers)
    return [*_chain(own), *_GLOBAL_STEP_HOOKS]


def _described(part: object) -> str:
    return f"the model's {type(part).__name__}"
