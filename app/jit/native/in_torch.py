"""Have torch replay an operation, with every argument, and the result's memory, bound."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..tape import CHECK, CheckFailed, Exchange, Operation, address, tensors_in

Instruction = Callable[[], object]

# torch's Python functions cost a third of its operators. These take the same arguments.
_BINDINGS: dict[str, Callable[..., object]] = {
    **{name: getattr(torch, name) for name in ("addmm", "baddbmm", "bmm", "mm")},
    **{name: getattr(Tensor, name) for name in ("exponential_", "normal_")},
}


def in_torch(operation: Operation) -> Instruction:
    """Return a call, with no arguments left to pass, that replays one recorded operation."""
    if operation.name == CHECK:
        return partial(_check_not_nan, operation.args[0])
    if isinstance(operation, Exchange):
        return partial(operation.op, *operation.args)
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


def _check_not_nan(tensor: Tensor) -> None:
    if tensor.isnan().any():
        raise CheckFailed
