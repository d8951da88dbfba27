"""A network's parameters as one vector, so that clipping and a step are a few operations.

The modules' parameters and the torch optimiser's state become views of these vectors. Saving,
loading and callbacks therefore see what they would in stock SB3.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import Tensor

# Parameters of one shape, such as the same layer of each critic, that are used as one tensor.
Stack = Sequence[Tensor]


def pack(stacks: Sequence[Stack]) -> tuple[Tensor, list[Tensor]]:
    """Move the parameters into one vector. Returns it, and a view of it for each stack."""
    members = [member for stack in stacks for member in stack]
    vector = torch.cat([member.detach().reshape(-1) for member in members])
    for member, view in zip(members, _split(vector, [m.shape for m in members]), strict=True):
        member.data = view
    views = _split(vector, [(len(stack), *stack[0].shape) for stack in stacks])
    return vector, [view.data for view in views]  # `data`: autograd need not track the vector


def _split(vector: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    parts = torch.split(vector, [torch.Size(shape).numel() for shape in shapes])
    return [part.view(tuple(shape)) for part, shape in zip(parts, shapes, strict=True)]


class FlatOptimizer:
    """Takes over the steps of `original`: an Adam, AdamW, RMSprop or RMSpropTFLike."""

    def __init__(
        self,
        original: torch.optim.Optimizer,
        stacks: Sequence[Stack] = (),
        others: Iterable[Tensor] = (),
    ) -> None:
        """`others` are parameters that it lists, but that only another optimiser trains."""
        self._original = original
        apart = {id(member) for stack in (*stacks, others) for member in stack}
        alone = [p for p in self._options["params"] if p.requires_grad and id(p) not in apart]
        self._members = [*alone, *(member for stack in stacks for member in stack)]
        self._weights, views = pack([*([p] for p in alone), *stacks])
        self.stacked = [view.requires_grad_() for view in views[len(alone) :]]
        self._leaves = [*alone, *self.stacked]
        self._gradient = torch.zeros_like(self._weights)
        self._gradients = _split(self._gradient, [leaf.shape for leaf in self._leaves])
        self._rate = self._weights.new_zeros(())
        self._rate_value: float | None = None

        self._adam = isinstance(original, torch.optim.Adam | torch.optim.AdamW)
        names = ("exp_avg", "exp_avg_sq") if self._adam else ("square_avg",)
        self._state = {name: torch.zeros_like(self._weights) for name in names}
        self._state["step"] = self._weights.new_zeros(len(self._members))
        self._adopt_state()
        original.register_load_state_dict_post_hook(lambda _: self._adopt_state())

    @property
    def _options(self) -> dict[str, Any]:
        return self._original.param_groups[0]

    @property
    def vectors(self) -> list[Tensor]:
        return [self._weights, self._gradient, *self._state.values()]

    def follow_schedule(self) -> None:
        """Take the learning rate that SB3 has written into the original."""
        if self._rate_value != self._options["lr"]:
            self._rate_value = self._options["lr"]
            self._rate.fill_(self._options["lr"])

    def differentiate(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self._leaves, materialize_grads=True)
        torch._foreach_copy_(self._gradients, gradients)

    def step(self, max_norm: float | None = None) -> None:
        gradient, state, options = self._gradient, self._state, self._options
        if max_norm is not None:
            norm = torch.linalg.vector_norm(gradient)
            gradient *= (max_norm / (norm + 1e-6)).clamp(max=1.0)
        state["step"] += 1
        if self._adam:
            decoupled = options.get("decoupled_weight_decay")
            fused: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
            fused(
                *([x] for x in (self._weights, gradient, state["exp_avg"], state["exp_avg_sq"])),
                [],
                [state["step"][0]],
                lr=self._rate,
                beta1=options["betas"][0],
                beta2=options["betas"][1],
                weight_decay=options["weight_decay"],
                eps=options["eps"],
                amsgrad=False,
                maximize=False,
            )
            return
        if options["weight_decay"]:
            gradient += options["weight_decay"] * self._weights
        average, eps = state["square_avg"], options["eps"]
        average.mul_(options["alpha"]).add_((1 - options["alpha"]) * gradient * gradient)
        like_tensorflow = isinstance(self._original, RMSpropTFLike)
        scale = (average + eps).sqrt() if like_tensorflow else average.sqrt() + eps
        self._weights -= self._rate * gradient / scale

    def minimise(self, loss: Tensor, max_norm: float | None = None) -> None:
        self.differentiate(loss)
        self.step(max_norm)

    def _adopt_state(self) -> None:
        """Copy in the original's state, if it has any, and leave views of ours in its place."""
        for name, vector in self._state.items():
            shapes = [() if name == "step" else member.shape for member in self._members]
            start = float(name == "square_avg" and isinstance(self._original, RMSpropTFLike))
            for member, view in zip(self._members, _split(vector, shapes), strict=True):
                state = self._original.state[member]
                state[name] = view.copy_(torch.as_tensor(state.get(name, start)))
