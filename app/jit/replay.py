"""Turn a tape's operations into calls with every argument, and the output's memory, bound."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import LibController, ThreadpoolController
from torch import Tensor

from ..trees import Array
from .lowering import PRODUCTS, SUMS, Instruction, lower_to_numpy
from .tape import CHECK, CheckFailed, Operation, address, tensors_in

# Up to these sizes OpenBLAS uses one thread, whatever its pool: multiply-adds of two matrices, and
# the numbers of a matrix that it multiplies by a vector.
_UNTHREADED_PRODUCT = 64**3
_UNTHREADED_MATRIX = 9000
# torch's Python functions cost a third of its operators. These take the same arguments.
_BINDINGS: dict[str, Callable[..., object]] = {
    **{name: getattr(torch, name) for name in ("_fused_adam_", "_fused_adamw_")},
    **{name: getattr(torch, name) for name in ("_softmax", "logsumexp")},
    **{name: getattr(torch, name) for name in ("addmm", "baddbmm", "bmm", "mm")},
    **{name: getattr(Tensor, name) for name in ("exponential_", "lerp_", "mul_", "normal_")},
}


def replayer(operations: Sequence[Operation]) -> Instruction:
    """Return one call that replays all the operations.

    NumPy is held to one thread meanwhile. Its pool and torch's both spin as they wait, so taking
    turns on the same cores makes them twenty times slower.
    """
    instructions = [instruction for operation in operations for instruction in lower(operation)]

    def replay() -> None:
        for instruction in instructions:
            instruction()

    small = not any(map(_may_use_blas_threads, operations))
    pools = [] if small else [pool for pool in _numpys_pools() if pool.get_num_threads() > 1]

    def replay_on_one_thread() -> None:
        with _on_one_thread(pools):
            replay()

    return replay_on_one_thread if pools else replay


@contextlib.contextmanager
def _on_one_thread(pools: Sequence[LibController]) -> Iterator[None]:
    counts = [pool.get_num_threads() for pool in pools]
    try:
        for pool in pools:
            pool.set_num_threads(1)
        yield
    finally:
        for pool, count in zip(pools, counts, strict=True):
            pool.set_num_threads(count)


def _may_use_blas_threads(operation: Operation) -> bool:
    largest = max((tensor.numel() for tensor in operation.inputs()), default=0)
    if operation.name in PRODUCTS:
        work = operation.result.numel() * operation.args[-1].shape[-2]
        is_by_vector = 1 in operation.result.shape[-2:]
        return bool(work > _UNTHREADED_PRODUCT or (is_by_vector and largest > _UNTHREADED_MATRIX))
    return operation.name in SUMS and largest > _UNTHREADED_MATRIX


@cache
def blas_pools() -> list[LibController]:
    """List the BLAS libraries that have threads of their own, as NumPy's does."""
    return list(ThreadpoolController().select(threading_layer="pthreads").lib_controllers)


def _numpys_pools() -> list[LibController]:
    """NumPy's wheels bring a BLAS of their own. Any other build may use any that is loaded."""
    own = [pool for pool in blas_pools() if Path(pool.filepath).parent.name == "numpy.libs"]
    return own or blas_pools()


def lower(operation: Operation) -> list[Instruction]:
    """Return the calls, with no arguments left to pass, that replay one recorded operation."""
    name = operation.name
    if name.startswith("empty"):
        return []
    if name == CHECK:
        array = operation.args[0].numpy()
        return [_truth_check(array) if array.dtype == bool else _nan_check(array)]
    in_numpy = lower_to_numpy(operation)
    return [_in_torch(operation)] if in_numpy is None else in_numpy


def _truth_check(array: Array) -> Instruction:
    all_true = np.ones(array.shape, bool).tobytes()

    def check() -> None:
        if array.tobytes() != all_true:
            raise CheckFailed

    return check


def _nan_check(array: Array) -> Instruction:
    """A sum of squares is NaN only if one of the numbers is."""
    flat = array.reshape(-1) if array.flags.c_contiguous or array.ndim == 1 else None

    def check() -> None:
        total = np.vdot(array, array) if flat is None else flat.dot(flat)
        if total != total:
            raise CheckFailed

    def check_one() -> None:
        if math.isnan(array.item()):
            raise CheckFailed

    return check_one if array.size == 1 else check


def _in_torch(operation: Operation) -> Instruction:
    op = operation.op
    args = operation.args
    kwargs = operation.kwargs
    if bound := _BINDINGS.get(op.overloadpacket.__name__):
        out = {} if operation.writes else {"out": operation.result}
        return partial(bound, *args, **kwargs, **out)
    sources = set(map(address, operation.inputs()))
    if operation.writes and sources.issuperset(map(address, tensors_in(operation.result))):
        return partial(op._op, *args, **kwargs)
    if operation.result is None:  # an assertion
        return partial(op._op, *args, **kwargs)
    is_single = isinstance(operation.result, Tensor)
    results = [operation.result] if is_single else operation.result
    # Some losses use a scalar output as scratch space, and would resize it.
    takes_outs = all(result is not None and result.ndim for result in results)
    signature = [(a.name, str(a.type)) for a in op._schema.arguments]
    for overload in op.overloadpacket.overloads():
        variant = getattr(op.overloadpacket, overload)
        outs = [a.name for a in variant._schema.arguments if a.is_out]
        others = [(a.name, str(a.type)) for a in variant._schema.arguments if not a.is_out]
        if takes_outs and len(outs) == len(results) and others == signature:
            return partial(variant._op, *args, **kwargs, **dict(zip(outs, results, strict=True)))

    def compute_and_copy() -> None:
        fresh = op(*args, **kwargs)
        for kept, value in zip(results, [fresh] if is_single else fresh, strict=True):
            if kept is not None:  # an LSTM's workspace is made only where gradients are on
                kept.copy_(value)

    return compute_and_copy
