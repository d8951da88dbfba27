"""An extra loss within an update's program, where it can be recorded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor, nn
from torch.optim import Optimizer

from ..jit.optimizer import FlatOptimizer, parameters_of
from ..jit.program import Jit
from .extra_loss import ExtraLoss
from .extra_modules import modules_of, optimizer_of
from .support import Parts, distributions_in, why_not_flat

_WITH_EFFECTS = (
    "your extra loss draws or counts, and target_kl may drop the step that it has done so for"
)


@dataclass(frozen=True)
class InlineTerm:
    """An extra loss as a `Term` within an update's program."""

    extra: ExtraLoss
    read_batch: Callable[[], object]
    jit: Jit
    is_recorded: bool
    optimizer: FlatOptimizer | None  # of the extra modules, if it is
    may_be_dropped: Callable[[], bool]  # whether it is computed for steps that SB3 would not take

    def __call__(self) -> Tensor:
        samples = self.read_batch()
        if not self.is_recorded:
            return self.extra.begin(samples)
        examiner = self.jit.examiner
        with examiner.without_effects(_WITH_EFFECTS if self.may_be_dropped() else None):
            term = self.extra(samples, checks=examiner.is_tracing)
        if self.optimizer:
            self.optimizer.differentiate(term)
        return term

    def step(self) -> None:
        if not self.is_recorded:
            self.extra.finish()
            return
        if self.optimizer:
            self.optimizer.step()
        self.extra.add_to_sum()
        self.jit.on_host(self.extra.count_terms)


def training_optimizer(model: object) -> Optimizer | None:
    """Return the optimiser of a model's extra modules, unless they are all frozen."""
    optimizer = optimizer_of(model)
    if optimizer and any(each.requires_grad for each in parameters_of(optimizer)):
        return optimizer
    return None


def why_modules_in_python(model: Any, parts: Parts, losses: int) -> str | None:
    """Say why no recording can train the extra modules of a model with that many extra losses."""
    optimizer = training_optimizer(model)
    if optimizer is None:
        return None
    if losses > 1:
        return "the model has extra modules and several extra losses, which may all train those"
    own = Parts(list(modules_of(model).values()), [optimizer], parts.buffer)
    return why_not_flat(own, model.device, parts.optimizers)


def distributions_held_by(model: object) -> list[object]:
    """List those of its policy, and of any other that an extra loss may call, such as a teacher."""
    held = (
        vars(each).get("policy") if isinstance(each, BaseAlgorithm) else each
        for each in vars(model).values()
    )
    modules = (part for each in held if isinstance(each, nn.Module) for part in each.modules())
    return distributions_in(modules)
