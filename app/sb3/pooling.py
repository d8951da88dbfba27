"""Pool over the ranks what one process would compute from a whole batch, or refuse the model."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import RequestError
from ..jit.transfer import as_tensor
from ..ranks.group import Ranks
from ..state.code import names_in
from ..state.users_code import home_of, is_known, users_methods
from ..trees import Tree

# The methods that pool or count, which a subclass must therefore lead to.
_POOLING = ("train", "collect_rollouts")
_BUFFERS = {"rollout_buffer", "replay_buffer"}
_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_object", "all_gather_into_tensor")


class Moments(NamedTuple):
    """The mean of some numbers, and their standard deviation as torch has it."""

    mean: float
    std: float


def cannot_pool(cause: str) -> RequestError:
    """Make the error for a model that only one process can train."""
    return RequestError(
        f"Berth cannot pool this model's updates over several ranks, since {cause}. Train it on "
        "one device."
    )


def check_poolable(model: Any, has_engine: bool) -> None:
    """Refuse a model whose updates would not be the engine's."""
    if not has_engine:
        raise cannot_pool(f"{type(model).__name__} is not built on the chosen algorithm's class")
    for base in type(model).__mro__:
        own = {} if is_known(home_of(base)) else vars(base)
        if "learn" in own:
            raise cannot_pool(f"{base.__name__} has its own `learn`")
        for name in filter(own.__contains__, _POOLING):
            code = getattr(inspect.unwrap(own[name]), "__code__", None)
            if not (code and {"super", name} <= set(code.co_names)):
                raise cannot_pool(f"{base.__name__}.{name} does not call super().{name}")
    used = _names_in_own_train(type(model))
    if (buffers := used & _BUFFERS) and used.isdisjoint(_COLLECTIVES):
        raise RequestError(
            f"{type(model).__name__}.train reads its {min(buffers)}, of which each rank has only a "
            "share, so what it computes would depend on the count of ranks. Pool that with "
            "torch.distributed.all_reduce, move it into extra_loss or extra_reward, or train on "
            "one device."
        )
    if hasattr(model, "_last_lstm_states") and batch_norms_of(model):
        raise cannot_pool("its batch normalisation would count each rank's own padding")


def _names_in_own_train(kind: type) -> set[str]:
    """List the attributes that the user's `train` names, itself or through their other methods."""
    methods = list(users_methods(kind))
    used, reached = {"train"}, set[str]()
    while reached != used:
        reached = set(used)
        called = (method for method in methods if method.__name__ in reached)
        used.update(name for method in called for name in names_in(method.__code__).attributes)
    return used


def pooled_moments(shares: Sequence[Tree], ranks: Ranks) -> list[Moments]:
    """Return the moments of each of some batches, of which every rank has a share."""
    rows = []
    for share in shares:
        numbers = as_tensor(share).double()
        count = numbers.new_full((), len(numbers))
        rows.append(torch.stack([count, numbers.sum(), numbers.square().sum()]))
    sums = torch.stack(rows).cpu()
    ranks.add_up(sums)
    counts, totals, squares = sums.unbind(1)
    means = totals / counts
    variances = (squares - totals * means).clamp(min=0) / (counts - 1)
    return list(map(Moments, means.tolist(), variances.sqrt().tolist()))


def layers_in(model: object) -> Iterator[nn.Module]:
    """Yield once each module of the networks that a model holds."""
    networks = (each for each in vars(model).values() if isinstance(each, nn.Module))
    return nn.ModuleList(networks).modules()


def batch_norms_of(model: object) -> list[nn.Module]:
    """List the model's layers that normalise by a batch's statistics: torch's and CrossQ's."""
    return [each for each in layers_in(model) if _is_batch_norm(type(each))]


def _is_batch_norm(kind: type) -> bool:
    return any(base.__name__ in ("_BatchNorm", "BatchRenorm") for base in kind.__mro__)


@contextlib.contextmanager
def pooled_batch_norms(model: object, ranks: Ranks) -> Iterator[None]:
    """Within the block, give each such layer every rank's rows, and keep this rank's results."""

    def uses_batch(layer: nn.Module) -> bool:
        return layer.training or getattr(layer, "track_running_stats", True) is False

    def gather(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
        return _AllRows.apply(inputs[0], ranks) if uses_batch(layer) else None  # type: ignore[no-untyped-call]

    def keep_own(layer: nn.Module, _: object, output: Tensor) -> Tensor | None:
        return output.chunk(ranks.count)[ranks.number].clone() if uses_batch(layer) else None

    with contextlib.ExitStack() as hooks:
        for layer in batch_norms_of(model):
            hooks.enter_context(layer.register_forward_pre_hook(gather))
            hooks.enter_context(layer.register_forward_hook(keep_own))
        yield


class _AllRows(torch.autograd.Function):
    """Joins the ranks' rows. Each rank's own rows get the gradients of all the ranks' losses."""

    @staticmethod
    def forward(context: Any, rows: Tensor, ranks: Ranks) -> Tensor:
        context.ranks = ranks
        joined = rows.new_zeros(ranks.count * len(rows), *rows.shape[1:])
        joined.chunk(ranks.count)[ranks.number].copy_(rows)
        ranks.add_up(joined)
        return joined

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        ranks = context.ranks
        summed = gradients[0].clone(memory_format=torch.contiguous_format)
        ranks.add_up(summed)
        return summed.chunk(ranks.count)[ranks.number], None
