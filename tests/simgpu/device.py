"""A torch device, "sim", that keeps a GPU's rules and computes on the CPU.

Its tensors are plain tensors whose storage is host memory under another device's name. Each
operator views that memory as CPU tensors and calls the CPU's kernel. Mixing its tensors with the
CPU's raises, and so does `.numpy()`. It draws from a generator of its own.

It uses torch's private APIs and changes the whole process. torch_cuda.py presents it as "cuda".
"""

import contextlib
import functools
import weakref
from collections import Counter

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
torch.autograd.set_multithreading_enabled(False)

DEVICE, HOST = torch.device("sim:0"), torch.device("cpu")
# "launch": operators. "h2d": copies to the device, of which "unpinned" wait for it. "d2h": reads,
# which wait too. "graph": replays. "triton": operators that torch on CUDA would have to compile.
counts = Counter()
generator = torch.Generator()
pinned = weakref.WeakValueDictionary()  # storages, by address
graphs = weakref.WeakSet()
capturing = []
# By stream: how often its cuBLAS workspace has been freed, as it is when any graph of its dies.
workspaces = Counter()

_aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = _aten.set_.source_Storage_storage_offset
_library = torch.library.Library("aten", "IMPL")
_ALLOCATE = {"empty", "empty_strided", "resize_"}
_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "is_set_to"}
_COMPOSITE = ("_foreach_", "convolution.", "convolution_backward.", "copy_.")
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_CUBLAS = {"mm", "addmm", "bmm", "baddbmm", "addmv", "mv"}
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _renamed(storage, device):
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )
    alias.owner = storage  # the alias does not own its memory
    return alias


def _point(tensor, storage, like):
    _SET.redispatch(_CPU, tensor, storage, like.storage_offset(), like.shape, like.stride())
    return tensor


def _to_host(tensor):
    if tensor.device != DEVICE:
        return tensor.clone() if capturing else tensor  # a graph keeps a scalar's value
    return _point(torch.empty(0, dtype=tensor.dtype), tensor.untyped_storage().owner, tensor)


def _to_device(tensor, target=None):
    if target is None:
        target = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _point(target, _renamed(tensor.untyped_storage(), DEVICE), tensor)


def _tensors(nested):
    if isinstance(nested, list | tuple):
        return [tensor for part in nested for tensor in _tensors(part)]
    return [nested] if isinstance(nested, Tensor) else []


def _map(function, nested):
    if isinstance(nested, list | tuple):
        return type(nested)([_map(function, part) for part in nested])
    return function(nested) if isinstance(nested, Tensor) else nested


def _classify(op, name, args, given, written):
    """What to count the operator as. It raises where a GPU would."""
    strays = [t for t in given if t.device != DEVICE]
    if name == "copy_" and strays:
        if args[0].device != DEVICE:
            return ["d2h"]
        return ["h2d"] if args[1].untyped_storage().data_ptr() in pinned else ["h2d", "unpinned"]
    indices = _tensors(args[1]) if name in _INDEXING else []
    for stray in strays:
        allowed = stray.ndim == 0 or any(stray is index for index in indices)
        if not allowed or name.startswith("_fused_") or any(stray is t for t in written):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:0 and {stray.device}! (in {op})"
            )
    if name in _INDEXING:
        if any(index.device != DEVICE for index in indices):
            return ["h2d", "unpinned"]
        return ["d2h"] if any(index.dtype == torch.bool for index in indices) else ["launch"]
    if name == "bmm" and args[0].shape[2] == 1:
        return ["launch", "triton"]
    return ["d2h"] if _READS & set(op.tags) else [] if name in _ALLOCATE else ["launch"]


def _drawing(call):
    """Call it with the device's generator in place of the host's."""
    host = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return call()
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


def _run(op, name, *args, **kwargs):
    schema = op._schema.arguments
    named = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    written = _tensors([named.get(each.name) for each in schema if each.is_write])
    given = _tensors(list(named.values()))
    kinds = _classify(op, name, args, given, written)
    if capturing and {"h2d", "d2h"} & set(kinds):
        raise RuntimeError(f"operation not permitted when stream is capturing ({kinds[0]} in {op})")
    random = torch.Tag.nondeterministic_seeded in op.tags
    if any(isinstance(named.get(a.name), int | float) and str(a.type) == "Tensor" for a in schema):
        op = op.overloadpacket  # a wrapped number arrives unwrapped, and needs another overload
    views = {id(tensor): _to_host(tensor) for tensor in given}
    args, values = _map(lambda tensor: views[id(tensor)], (args, list(kwargs.values())))
    kwargs = {k: HOST if k == "device" else v for k, v in zip(kwargs, values, strict=True)}
    call = functools.partial(op, *args, **kwargs)
    call = functools.partial(_drawing, call) if random else call
    if capturing:
        capturing[0].undo += [(views[id(t)], views[id(t)].clone()) for t in written if t.numel()]
    result = call()
    if capturing and kinds:
        capturing[0].steps.append((call, _tensors(result)))
        capturing[0].uses_cublas |= name in _CUBLAS
    else:
        counts.update(kinds)
    for tensor in written:
        view = views[id(tensor)]
        if (view.shape, view.data_ptr()) != (tensor.shape, tensor.data_ptr()):
            _to_device(view, tensor)  # the operator has resized it
    sources = {id(views[id(tensor)]): tensor for tensor in written}
    return _map(lambda t: sources[id(t)] if id(t) in sources else _to_device(t), result)


def _kernel(op, name, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        return _run(op, name, *args, **kwargs)


def _register():
    for full in torch._C._dispatch_get_all_op_names():
        space, _, short = full.partition("::")
        name, _, overload = short.partition(".")
        on_cpu = torch._C._dispatch_has_kernel_for_dispatch_key(full, "CPU")
        if space != "aten" or not (on_cpu or f"{name}.".startswith(_COMPOSITE)):
            continue
        op = getattr(getattr(_aten, name), overload or "default")
        if name in _METADATA or name == "set_":
            _library.impl(op, functools.partial(op.redispatch, _CPU), "PrivateUse1")
        else:
            _library.impl(op, functools.partial(_kernel, op, name), "PrivateUse1")


def upload(storage):
    counts.update(["h2d", "unpinned"])
    return _renamed(storage, DEVICE)


def _clone(storage, plain=torch.UntypedStorage.clone):
    """The device has no allocator, so `deepcopy` must not ask it for a storage."""
    return _renamed(plain(storage.owner), DEVICE) if storage.device == DEVICE else plain(storage)


def _lstm_cell(from_input, from_hidden, cell, *biases):
    gates = sum((bias for bias in biases if bias is not None), from_input + from_hidden)
    enter, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    from_input = from_input if input_bias is None else from_input + input_bias
    from_hidden = from_hidden if hidden_bias is None else from_hidden + hidden_bias
    (*gates, new), (*more, remembered) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    reset, keep = ((one + other).sigmoid() for one, other in zip(gates, more, strict=True))
    return keep * hidden + (1 - keep) * (new + reset * remembered).tanh(), from_input


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`: the same operators again, on the same memory."""

    def __init__(self):
        self.steps, self.undo, self.spoilt = [], [], False
        self.stream, self.workspace, self.uses_cublas = None, 0, False
        graphs.add(self)

    def replay(self):
        if self.uses_cublas and workspaces[self.stream] != self.workspace:
            raise RuntimeError(
                "CUDA error: an illegal memory access was encountered (another graph of this "
                "one's stream was destroyed, and with it their cuBLAS workspace)"
            )
        counts["graph"] += 1
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for call, kept in self.steps:
                for old, new in zip(kept, _tensors(call()), strict=True):
                    old.copy_(new)

    def __del__(self, under_way=capturing, freed=workspaces):
        freed[self.stream] += 1
        for other in under_way:
            other.spoilt = True


@contextlib.contextmanager
def capture(graph, stream=None, **options):
    """Stands in for `torch.cuda.graph`. As there, what is captured has no effect until a replay."""
    state = generator.get_state()
    graph.stream = stream.cuda_stream if stream else "torch's own for captures"
    graph.workspace = workspaces[graph.stream]
    capturing.append(graph)
    try:
        yield
    finally:
        capturing.clear()
        generator.set_state(state)
        for view, value in reversed(graph.undo):
            view.copy_(value)
        graph.undo.clear()
    if graph.spoilt:
        raise RuntimeError("operation failed: a graph was destroyed during this capture")


_register()
# Without this, `module.to` makes new parameters, and an optimiser made earlier keeps the old ones.
_library.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")
_library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")  # it has no CPU kernel
_library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
torch.UntypedStorage.clone = _clone
