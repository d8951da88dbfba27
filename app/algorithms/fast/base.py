"""What every fast algorithm shares."""

from collections.abc import Callable
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.torch_layers import NatureCNN
from torch import Tensor

from app.algorithms.backends.program import Backend, Program
from app.algorithms.fast.optimizer import FlatOptimizer

# The hyperparameters that recorded functions read as Python values. Callbacks may change them.
_CONSTANTS = (
    "ent_coef",
    "gamma",
    "max_grad_norm",
    "normalize_advantage",
    "target_entropy",
    "target_noise_clip",
    "target_policy_noise",
    "tau",
    "vf_coef",
)


class FastAlgorithm(BaseAlgorithm):
    """Comes before an SB3 algorithm among a class's bases. Call `accelerate` before `learn`."""

    policy: Any

    def accelerate(self, backend: Backend) -> None:
        stock = set(vars(self))
        self.backend = backend
        self._programs: list[Program] = []
        self._optimizers: dict[torch.optim.Optimizer, FlatOptimizer] = {}
        self._constants: list[object] = []
        for module in self.policy.modules():
            if type(module) is NatureCNN and self.device.type == "cpu":
                module.register_forward_pre_hook(_channels_last)
        self._prepare()
        self._unsaved = {"_unsaved", *vars(self)} - stock

    def _prepare(self) -> None:
        """Make the optimisers and programs. Attributes that are set here are not saved."""

    def _program(self, function: Callable[..., Tensor]) -> Program:
        self._programs.append(Program(function, self.backend, self.device, self._written))
        return self._programs[-1]

    def _flatten(self, original: Any, *grouping: Any) -> FlatOptimizer:
        self._optimizers[original] = FlatOptimizer(original, *grouping)
        return self._optimizers[original]

    def _written(self) -> list[Tensor]:
        """Every tensor that a program may change."""
        tensors = [*self.policy.parameters(), *self.policy.buffers()]
        return tensors + [t for flat in self._optimizers.values() for t in flat.vectors]

    def _begin_training(self) -> None:
        if self.backend.name != "tape":  # what is recorded has no modes
            self.policy.set_training_mode(True)
        self._update_learning_rate(list(self._optimizers))
        for optimizer in self._optimizers.values():
            optimizer.follow_schedule()
        constants = [getattr(self, name, None) for name in _CONSTANTS]
        if constants != self._constants:
            self._constants = constants
            for program in self._programs:
                program.forget()

    def _record(self, **figures: Any) -> None:
        for name, value in figures.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *self._unsaved]


def _channels_last(_: object, inputs: tuple[Tensor]) -> Tensor:
    """The CPU's convolutions are a third faster on images in this layout."""
    return inputs[0].contiguous(memory_format=torch.channels_last)
