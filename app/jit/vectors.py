"""Keep many tensors in one flat vector, and view those that lie in a row as one."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor


def pack(tensors: Iterable[Tensor]) -> None:
    """Move the tensors into one vector. Nothing else may refer to their old memory."""
    members = list({id(tensor): tensor for tensor in tensors}.values())
    if all(map(_adjacent, members, members[1:])):
        return
    vector = torch.cat([member.detach().reshape(-1) for member in members])
    for member, view in zip(members, split_like(vector, members), strict=True):
        member.data = view


def split_like(vector: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Split a flat vector into views with the shapes of `tensors`."""
    # A loop over `view` takes far longer.
    unflatten: Callable[..., Iterable[Tensor]] = torch._utils._unflatten_dense_tensors
    return list(unflatten(vector, tensors))


def joined(rows: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """Flatten each row's tensors, merging rows that are adjacent in memory in every column."""
    runs: list[list[Sequence[Tensor]]] = []
    for row in rows:
        if runs and all(map(_adjacent, runs[-1][-1], row)):
            runs[-1].append(row)
        else:
            runs.append([row])
    sizes = [sum(row[0].numel() for row in run) for run in runs]
    return [[_vector(t, size) for t in run[0]] for run, size in zip(runs, sizes, strict=True)]


def overlap(tensors: Iterable[Tensor]) -> bool:
    """Return whether any two of the tensors share memory."""
    spans = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors if t.numel())
    return any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans))


def _adjacent(first: Tensor, second: Tensor) -> bool:
    same_storage = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    return same_storage and first.data_ptr() + first.nbytes == second.data_ptr()


def _vector(first: Tensor, size: int) -> Tensor:
    return first.data.as_strided((size,), (1,))


def are_only_views(tensors: Iterable[Tensor]) -> bool:
    """Say whether no other tensor is on the memory of these."""
    storages = [tensor.untyped_storage() for tensor in {id(t): t for t in tensors}.values()]
    views = Counter(storage._cdata for storage in storages)
    # One more use is that of the storage's own object.
    return all(torch._C._storage_Use_Count(key) <= count + 1 for key, count in views.items())
