"""Check that every rank has the same networks and hyperparameters, and stop if not."""

import functools
import zlib
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..envs.moments import moments_of
from ..errors import BerthError
from ..ranks.group import Ranks
from ..sb3.algorithm import engine_for
from ..sb3.audit import optimizers_of
from ..sb3.pooling import layers_in
from ..state.code import names_in
from ..state.keeper import names_of
from ..state.users_code import users_methods
from ..trees import tree_leaves
from .exactness import cpu_type
from .model_state import MODEL_ATTRIBUTES

_ROUNDING = 1e-4  # of a tensor's largest entry: what two kinds of processor may differ by
_OWN = "rank"  # in the name of an attribute that may differ
_SETTINGS = (
    *("batch_size", "buffer_size", "gradient_steps", "learning_starts", "n_epochs", "n_steps"),
    *("ent_coef", "gae_lambda", "gamma", "max_grad_norm", "normalize_advantage", "policy_delay"),
    *("target_entropy", "target_kl", "target_update_interval", "tau", "train_freq", "vf_coef"),
)


class Drift:
    """Every rank makes the same calls of it."""

    def __init__(self, model: Any, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        is_on_gpu = model.device.type == "cuda"
        processor = torch.cuda.get_device_name(model.device) if is_on_gpu else cpu_type()
        self._are_alike = len(set(ranks.share(processor))) == 1
        self._parameters = list(model.policy.parameters())

    def take_rank_0s(self) -> None:
        """Give every rank the weights that rank 0 starts with."""
        if self._differing():
            for tensor in self._tensors().values():
                tensor.data.copy_(self._ranks.from_rank_0(tensor))

    def check(self) -> None:
        """Raise unless the ranks agree to the bit, or on unlike processors but for rounding."""
        found = self._differing()
        if found and not self._are_alike and self._even_out():
            found = self._differing()
        if not found:
            return
        rank, names = next(iter(found.items()))
        raise BerthError(
            f"The ranks have drifted apart: at {self._model.num_timesteps:,} steps, rank {rank} "
            f"differs from rank 0 in {names_of(names)}. Have callbacks and subclasses make the "
            "same changes on every rank: from num_timesteps, from the episodes at a rollout's end, "
            "or from what they have pooled with torch.distributed.all_reduce. An attribute that is "
            f"meant to differ, such as a timer, needs `{_OWN}` in its name."
        )

    def print_of_settings(self) -> int:
        """Return a quick checksum of the hyperparameters. It alone takes no collective."""
        trained = [each.requires_grad for each in self._parameters]
        return zlib.crc32(repr([*map(vars(self._model).get, _SETTINGS), trained]).encode())

    def _differing(self) -> dict[int, list[str]]:
        """Name what differs from rank 0's, by rank."""
        prints = self._settings()  # first, since they are the likelier cause
        prints |= {name: _checksum(tensor) for name, tensor in self._tensors().items()}
        if len(set(self._ranks.share(zlib.crc32(repr(prints).encode())))) == 1:
            return {}
        first, *others = self._ranks.share(prints)
        names = ([n for n in first | own if own.get(n) != first.get(n)] for own in others)
        return {rank: each for rank, each in enumerate(names, 1) if each}

    def _even_out(self) -> bool:
        """Take rank 0's weights, and say whether every rank's were close to them."""
        are_close = True
        for tensor in self._tensors().values():
            own, first = tensor.detach().cpu().double(), self._ranks.from_rank_0(tensor)
            if own.numel():
                are_close &= bool((own - first.double()).abs().max() <= _ROUNDING * own.abs().max())
        if not all(self._ranks.share(are_close)):
            return False
        self.take_rank_0s()
        return True

    def _tensors(self) -> dict[str, Tensor]:
        found: dict[int, tuple[str, Tensor]] = {}
        for name, value in sorted(vars(self._model).items()):
            if isinstance(value, nn.Module):
                for path, tensor in (*value.named_parameters(name), *value.named_buffers(name)):
                    found.setdefault(id(tensor), (path, tensor))
            elif isinstance(value, Tensor) and value.is_leaf and value.requires_grad:
                found[id(value)] = name, value
        return dict(found.values())

    def _settings(self) -> dict[str, str]:
        model = self._model
        hyper = engine_for(model).jit.hyperparameters.values
        settings = (vars(hyper) if hyper else {}) | {n: vars(model).get(n) for n in _SETTINGS}
        for name, optimizer in optimizers_of(model).items():
            settings[f"the options of {name}"] = list(map(_numbers_in, optimizer.param_groups))
        settings["which weights are frozen"] = [t.requires_grad for t in self._tensors().values()]
        settings |= _users_numbers(model)
        return {name: repr(value) for name, value in settings.items()}


def _users_numbers(model: Any) -> dict[str, list[object]]:
    """Name the numbers that the user's subclass and networks read from themselves."""
    found: dict[str, list[object]] = {}
    for owner in (model, *layers_in(model)):
        kind: type = type(owner)
        moments = moments_of(owner)
        for name in _read_by_users_code(kind):
            value = vars(owner).get(name, getattr(kind, name, None))
            if isinstance(value, Tensor) and (owner is not model or value.requires_grad):
                continue  # a result of the latest batch, or a weight
            running = moments.get((name,))
            numbers = _numbers_in(running.mean.sum() if running else value)
            if numbers and _OWN not in name:
                found.setdefault(f"{kind.__name__}.{name}", []).append(numbers)
    return found


@functools.cache
def _read_by_users_code(kind: type) -> list[str]:
    names = {name for method in users_methods(kind) for name in names_in(method.__code__).read}
    return sorted(names.difference(MODEL_ATTRIBUTES))


def _numbers_in(value: object) -> list[float]:
    """List the single numbers in a value, a tuple or a dict. Lists and arrays may be of envs."""
    return [float(each) for each in tree_leaves(value) if _is_number(each)]


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or (isinstance(value, np.ndarray | Tensor) and not value.ndim)


def _checksum(tensor: Tensor) -> str:
    content = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    return str(zlib.crc32(content.numpy().data))
