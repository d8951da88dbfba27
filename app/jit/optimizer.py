"""Gradient steps: on flat vectors where the model allows it, or else by its own optimiser.

`FlatOptimizer` works on the memory that the parameters and the torch optimiser's state have, and
never moves either. Saving, loading and callbacks therefore see what they would in stock SB3.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from .guards import Guards, same_memory, same_objects, same_value
from .program import Jit
from .vectors import joined, split_like


class _Kind(NamedTuple):
    moments: tuple[str, ...]  # the tensors in each parameter's state
    options: tuple[str, ...]  # the hyperparameters, apart from the learning rate


_ADAM = _Kind(("exp_avg", "exp_avg_sq"), ("betas", "eps", "weight_decay"))
_RMSPROP = _Kind(("square_avg",), ("alpha", "eps", "weight_decay"))
# The optimisers that `FlatOptimizer` stands in for, by their classes' full names.
_KINDS = {
    "torch.optim.adam.Adam": _ADAM,
    "torch.optim.adamw.AdamW": _ADAM,
    "torch.optim.rmsprop.RMSprop": _RMSPROP,
    "stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike": _RMSPROP,
}
# Their options that it does not have.
UNSUPPORTED = (
    *("amsgrad", "capturable", "centered", "differentiable"),
    *("fused", "maximize", "momentum"),
)

_STEPS_BETWEEN_FLUSHES = 64
_Settings = dict[str, Any]  # as torch has them in a group of parameters
_STEPS = itertools.count(1)
_first = itemgetter(0)
_parameters = itemgetter("params")
# Changes the gradients just before a step. It is given a way to find each parameter's.
Edit = Callable[[Callable[[Tensor], Tensor | None]], None] | None


def kind_of(optimizer: Optimizer) -> _Kind | None:
    """Return what `FlatOptimizer` knows of an optimiser, or None if it cannot stand in for it."""
    return _KINDS.get(f"{type(optimizer).__module__}.{type(optimizer).__qualname__}")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """List the parameters of all the optimiser's groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class GradientMask:
    """A hook that keeps some of a weight's entries at zero. `FlatOptimizer` masks by itself."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def __call__(self, gradient: Tensor) -> Tensor:
        return gradient * self.mask


def _mask_of(parameter: Tensor) -> Tensor | None:
    """Return the mask on a parameter's gradient, if it has one."""
    hooks: Iterable[object] = (parameter._backward_hooks or {}).values()
    return next((hook.mask for hook in hooks if isinstance(hook, GradientMask)), None)


class Term(Protocol):
    """What is added to each loss of an optimiser. It may have parameters of its own."""

    def __call__(self) -> Tensor:
        """Compute it."""

    def step(self) -> None:
        """Step its own parameters, after the optimiser's."""


class TorchOptimizer:
    """Steps with the model's own optimiser as SB3 does, which works for any network."""

    term: Term | None = None
    pools_metrics = False

    def __init__(self, original: Optimizer, clipped: nn.Module, jit: Jit) -> None:
        self.original = original
        self._clipped = clipped
        self._jit = jit

    def pool_with(self, metrics: Tensor) -> Tensor:
        """Return the metrics as they are, since there is no gradient yet to pool them with."""
        return metrics

    def differentiate(self, loss: Tensor, also: object = None) -> None:
        """Keep the loss for `step`: a gradient that is never applied would show in `.grad`."""
        self._loss = loss if self.term is None else loss + self.term()

    def step(
        self, max_norm: float | None = None, extra: Tensor | None = None, edit: Edit = None
    ) -> None:
        """Backpropagate the kept loss and any `extra` term, clip to `max_norm`, and step."""
        self.original.zero_grad()
        (self._loss if extra is None else self._loss + extra).backward()  # type: ignore[no-untyped-call]
        del self._loss
        if self._jit.ranks:
            clipped = () if max_norm is None else self._clipped.parameters()
            pool_gradients([*parameters_of(self.original), *clipped], self._jit)
        if edit:
            edit(lambda parameter: parameter.grad)
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._clipped.parameters(), max_norm)
        self.original.step()
        if self.term:
            self.term.step()


class FlatOptimizer:
    """Takes the steps of `original` on a few flat vectors."""

    term: Term | None = None
    pools_metrics = False  # whether `pool_with` pools the gradient, and not `step`

    def __init__(self, original: Optimizer, clipped: nn.Module, jit: Jit) -> None:
        kind = kind_of(original)
        assert kind is not None
        self.original = original
        self.keeps_graph = False  # for a later loss that shares a part of the first one's
        self.may_be_idle = False  # whether a loss may be a constant, which moves nothing
        self._jit = jit
        self._kind = kind
        self._adam = isinstance(original, Adam)
        self._like_tensorflow = type(original).__name__ == "RMSpropTFLike"
        # Only that module's gradients are clipped, so any others go last.
        is_clipped = set(map(id, clipped.parameters()))
        self._members = [p for p in parameters_of(original) if p.requires_grad]
        self._members.sort(key=lambda parameter: id(parameter) not in is_clipped)

        self._gradient = self._members[0].new_zeros(sum(m.numel() for m in self._members))
        self._gradients = split_like(self._gradient, self._members)
        self._clipped = self._gradient[
            : sum(p.numel() for p in self._members if id(p) in is_clipped)
        ]
        pairs = list(zip(self._members, self._gradients, strict=True))
        self._gradient_of = {id(member): gradient for member, gradient in pairs}
        masks = ((gradient, _mask_of(member)) for member, gradient in pairs)
        self._masks = [(gradient, mask) for gradient, mask in masks if mask is not None]
        self._states = self._find_states()
        # torch counts steps on the host. These are views of its counts, and what they should say.
        self._counters = [state["step"].view(1).numpy().data for state in self._states]
        self._counts = [counter[0] for counter in self._counters]
        self._steps = self._gradient.new_tensor(self._counts)
        self._options = [self._read_options(group) for group in original.param_groups]

        # Whether each member gets a gradient from the loss, and whether it gets one at all.
        self._reached: list[bool] = []
        self._used: list[bool] = []
        self._arrange([False] * len(self._members))
        self.stepped_at = 0  # its last step since `expose_gradients`, counted over all optimisers
        moments = [state[name] for state in self._states for name in kind.moments]
        jit.state += [*self._members, *moments, self._gradient, self._steps]
        self._state_holds: Callable[[], bool] = self._same_state()

    def guard(self, guards: Guards) -> None:
        """Add what it assumes of the original: its groups, their options, and its state."""
        groups = list(self.original.param_groups)
        inputs = [
            dict.fromkeys(["params", "lr", *(() if options["fixed"] else self._kind.options)])
            for options in self._options
        ]

        def contents() -> list[object]:
            now = self.original.param_groups
            return [*now, *itertools.chain.from_iterable(map(_parameters, now))]

        same_options = same_value(lambda: [*map(dict.__or__, groups, inputs)])
        guards.require(same_options, "an optimiser's options were changed")
        guards.require(same_objects(contents), "an optimiser's parameters were changed")
        guards.require(lambda: self._state_holds(), "an optimiser's state was replaced")
        guards.require(self._counts_agree, "an optimiser's step count was changed")
        guards.watch_tensors(parameters_of(self.original))

    def _same_state(self) -> Callable[[], bool]:
        def values() -> list[object]:
            return [*itertools.chain.from_iterable(map(dict.values, self.original.state.values()))]

        same_values = same_objects(values)
        same_places = same_memory([value for value in values() if isinstance(value, Tensor)])
        return lambda: same_values() and same_places()

    def _counts_agree(self) -> bool:
        return [*map(_first, self._counters)] == self._counts

    def differentiate(self, loss: Tensor, also: "AnyOptimizer | None" = None) -> None:
        """Compute the loss's gradient, for the next `step`.

        Its gradient by the parameters of `also` is added to theirs, as `backward` would.
        """
        assert not isinstance(also, TorchOptimizer)
        if self.term:
            loss = loss + self.term()
        self._jit.examiner.check_gradients(loss)
        leaves = [*map(self._jit.leaf, [*self._members, *(also._members if also else ())])]
        gradients: Sequence[Tensor | None] = [None] * len(leaves)
        if loss.requires_grad or not self.may_be_idle:
            gradients = torch.autograd.grad(loss, leaves, None, self.keeps_graph, allow_unused=True)
        own = gradients[: len(self._members)]
        others = gradients[len(self._members) :]
        if (used := [gradient is not None for gradient in own]) != self._reached:
            if self._reached:
                self._jit.refuse_recording("which parameters get a gradient varies by the batch")
                self._gradient.zero_()
            self._reached = used
            self._arrange(used)
        if any(used):
            destinations = list(itertools.compress(self._gradients, used))
            torch._foreach_copy_(destinations, [each for each in own if each is not None])
        for kept, gradient in zip(also._gradients if also else (), others, strict=True):
            if gradient is not None:
                kept += gradient

    def pool_with(self, metrics: Tensor) -> Tensor:
        """If the gradient is whole, average it and the metrics over the ranks at once."""
        if self._jit.ranks is None or self.keeps_graph:
            return metrics
        self.pools_metrics = True
        gradient, metrics = self._jit.averaged(self._gradient, metrics)
        self._gradient.copy_(gradient)
        return metrics

    def step(
        self, max_norm: float | Tensor | None = None, extra: Tensor | None = None, edit: Edit = None
    ) -> None:
        """Add the gradient of any `extra` term, clip to `max_norm`, and update the parameters.

        A step with an `extra` term cannot be recorded.
        """
        if extra is not None:
            self._add_gradient(extra)
        elif self._jit.ranks and not self.pools_metrics:
            self._gradient.copy_(self._jit.averaged(self._gradient)[0])
        for gradient, mask in self._masks:
            gradient *= mask
        if edit:
            edit(lambda parameter: self._gradient_of.get(id(parameter)))
        if self._adam:
            self._steps += self._increments
        if max_norm is not None:
            norm = torch.linalg.vector_norm(self._clipped)
            self._clipped *= (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for options, step, runs in self._runs:
            if self._adam and options["fixed"]:
                _fused_adam(options, step, runs)
            else:
                for run in runs:
                    (_adam if self._adam else _rmsprop)(options, step, *run)
        if self._jit.device.type == "cpu" and self._is_time_to_flush():
            for _, _, runs in self._runs:
                for _, _, *means, squares in runs:
                    _avoid_denormals(means, squares)
        self._jit.on_host(self._count_steps)
        if self.term:
            self.term.step()

    def expose_gradients(self) -> None:
        """Put in `.grad` what SB3's last step would have, as new tensors that a user may keep."""
        gradients = split_like(self._gradient.clone(), self._members)
        for index in self._stepping:
            self._members[index].grad = gradients[index]
        for parameter in self._idle:
            parameter.grad = None
        self.stepped_at = 0

    def _add_gradient(self, term: Tensor) -> None:
        """By `backward`, so that what no optimiser here holds gets its gradient as in SB3."""
        for member in self._members:
            member.grad = None
        if term.requires_grad:
            term.backward()  # type: ignore[no-untyped-call]
        used = list(self._reached)
        for index, view in enumerate(self._gradients):
            gradient = self._members[index].grad
            if not used[index]:
                used[index] = gradient is not None
                view.zero_()
            if gradient is not None:
                view += gradient.to_dense()
        if self._jit.ranks:  # the term may reach a parameter on some of them only
            pooled, shares = self._jit.averaged(self._gradient, self._gradient.new_tensor(used))
            self._gradient.copy_(pooled)
            used = (shares > 0).tolist()
        if used != self._used:
            self._arrange(used)

    def _find_states(self) -> list[dict[str, Tensor]]:
        """Return each parameter's state, making what torch would at a first step if it has none."""
        start = 1.0 if self._like_tensorflow else 0.0
        states = [self.original.state.get(member) or {} for member in self._members]
        for name in self._kind.moments:
            if not all(name in state for state in states):
                views = split_like(torch.full_like(self._gradient, start), self._members)
                for state, view in zip(states, views, strict=True):
                    state.setdefault(name, view)
        for state in states:
            step = state.get("step", 0)
            if not (torch.is_tensor(step) and step.is_cpu and step.dtype == torch.float32):
                state["step"] = torch.tensor(float(step), device="cpu")
        return states

    def _read_options(self, group: _Settings) -> _Settings:
        """Read a group's options. If none has changed they are constants, as a fused step needs."""
        as_input = self._jit.hyperparameters.input
        names = self._kind.options
        options = {name: group[name] for name in names}
        fixed = all(options[name] == self.original.defaults[name] for name in names)
        for name in () if fixed else names:
            if name == "betas":
                options[name] = [as_input(partial(_beta, group, index)) for index in (0, 1)]
            else:
                options[name] = as_input(partial(group.__getitem__, name))
        return options | {
            "lr": as_input(partial(group.__getitem__, "lr")),
            "fixed": fixed,
            "decoupled": group.get("decoupled_weight_decay", False),
            "like_tensorflow": self._like_tensorflow,
        }

    def _arrange(self, used: list[bool]) -> None:
        """Join the members that get a gradient into runs, each of which steps as one vector."""
        self._used = used
        self._state_unshared = True
        self._stepping = [index for index, is_used in enumerate(used) if is_used]
        stepping = {id(self._members[index]) for index in self._stepping}
        self._idle = [p for p in parameters_of(self.original) if id(p) not in stepping]
        self._increments = self._gradient.new_tensor(used)
        groups = self.original.param_groups
        group_of = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
        alike: dict[tuple[int, float], list[int]] = {}
        for index in self._stepping:
            key = group_of[id(self._members[index])], self._counts[index]
            alike.setdefault(key, []).append(index)

        def row(index: int) -> list[Tensor]:
            moments = (self._states[index][name] for name in self._kind.moments)
            return [self._members[index], self._gradients[index], *moments]

        self._runs = [
            (self._options[group], self._steps[indices[0]], joined(list(map(row, indices))))
            for (group, _), indices in alike.items()
        ]

    def _is_time_to_flush(self) -> bool:
        """In a tape it costs next to nothing, since it joins the step's own loop."""
        if self._jit.recorder.effects is not None:
            return True
        return (
            bool(self._stepping)
            and (self._counts[self._stepping[0]] + 1) % _STEPS_BETWEEN_FLUSHES == 0
        )

    def _count_steps(self, steps: int) -> None:
        if self._state_unshared:
            self._state_unshared = False
            for index in self._stepping:
                self.original.state[self._members[index]] = self._states[index]
            self._state_holds = self._same_state()
        counters = self._counters
        counts = self._counts
        for index in self._stepping:
            counters[index][0] += steps
            counts[index] = counters[index][0]
        self.stepped_at = next(_STEPS)


AnyOptimizer = FlatOptimizer | TorchOptimizer


def pool_gradients(parameters: Iterable[Tensor], jit: Jit) -> None:
    """Average their `.grad` over the ranks. It stays None only where every rank's is."""
    trained = [each for each in dict.fromkeys(parameters) if each.requires_grad]
    if not trained:
        return
    own = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trained]
    used = [each.grad is not None for each in trained]
    *pooled, shares = jit.averaged(*own, own[0].new_tensor(used))
    if not all(used):  # reading them waits for a device
        used = (shares > 0).tolist()
    for parameter, gradient in itertools.compress(zip(trained, pooled, strict=True), used):
        is_sparse = parameter.grad is not None and parameter.grad.is_sparse
        gradient = gradient.to(parameter.dtype)
        parameter.grad = gradient.to_sparse(1) if is_sparse else gradient


def _beta(group: _Settings, index: int) -> float:
    return float(group["betas"][index])


def _avoid_denormals(means: Iterable[Tensor], squares: Tensor) -> None:
    """A dead unit's moments decay into denormal numbers, which make a CPU's step four times slower.

    They are far too small to move a weight. A square is never made 0, since `eps` may be 0 too.
    """
    for mean in means:
        mean.masked_fill_(mean.abs() < 1e-30, 0)
    squares.masked_fill_((squares > 0) & (squares < 1e-37), 1e-37)


def _fused_adam(options: _Settings, step: Tensor, runs: Iterable[list[Tensor]]) -> None:
    fused: Callable[..., None] = torch._fused_adamw_ if options["decoupled"] else torch._fused_adam_
    columns = [list(column) for column in zip(*runs, strict=True)]
    fused(
        *columns,
        [],
        [step] * len(columns[0]),
        lr=options["lr"],
        beta1=options["betas"][0],
        beta2=options["betas"][1],
        weight_decay=options["weight_decay"],
        eps=options["eps"],
        amsgrad=False,
        maximize=False,
    )


def _adam(options: _Settings, step: Tensor, *run: Tensor) -> None:
    weights, gradient, mean, square = run
    rate = options["lr"]
    (beta1, beta2) = options["betas"]
    decay = options["weight_decay"]
    if options["decoupled"]:
        weights *= 1 - rate * decay
    else:
        gradient = gradient + decay * weights
    mean += (1 - beta1) * (gradient - mean)
    square += (1 - beta2) * (gradient * gradient - square)
    scale = (square / (1 - beta2**step)).sqrt() + options["eps"]
    weights -= rate / (1 - beta1**step) * mean / scale


def _rmsprop(options: _Settings, step: Tensor, *run: Tensor) -> None:
    weights, gradient, average = run
    alpha = options["alpha"]
    eps = options["eps"]
    if not options["fixed"] or options["weight_decay"]:
        gradient = gradient + options["weight_decay"] * weights
    average.mul_(alpha).add_((1 - alpha) * gradient * gradient)
    scale = (average + eps).sqrt() if options["like_tensorflow"] else average.sqrt() + eps
    weights -= options["lr"] * gradient / scale
