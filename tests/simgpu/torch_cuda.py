"""Present the simulated device as "cuda", over the simulated driver's cards.

A process computes on one card, and opens its context there when it first uses it. Tests read the
tallies from `torch.cuda.simulated`, which is the module device.py.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import time
import types

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

_ON_DEFAULT_STREAM = "made on the default stream"


class Driver:
    def __init__(self):
        self.current, self.used, self.on_side_stream = 0, None, False

    @functools.cached_property
    def library(self):
        return ctypes.CDLL("libcuda.so.1")

    def device_count(self):
        count = ctypes.c_int()
        failed = self.library.cuInit(0) or self.library.cuDeviceGetCount(ctypes.byref(count))
        return 0 if failed else count.value

    def use(self, device=None):
        """Open the context of a card, and return its number."""
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        index = self.current if index is None else index
        if index == self.used:
            return index
        if not self.device_count():
            raise RuntimeError("No CUDA GPUs are available")
        if self.library.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), index):
            raise RuntimeError("CUDA error: invalid device ordinal")
        if self.name(index) == "Simulated V100":
            raise RuntimeError("CUDA error: no kernel image is available for execution")
        if self.used is not None:
            raise NotImplementedError("A simulated process computes on one card only.")
        self.used = index
        return index

    def set_device(self, device):
        self.current = self.use(device)

    def name(self, index):
        text = ctypes.create_string_buffer(64)
        self.library.cuDeviceGetName(text, len(text), index)
        return text.value.decode()

    def properties(self, device=None):
        index, size = self.use(device), ctypes.c_size_t()
        self.library.cuDeviceTotalMem_v2(ctypes.byref(size), index)
        return types.SimpleNamespace(
            name=self.name(index), total_memory=size.value, major=8, minor=0
        )

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.on_side_stream = self.on_side_stream, True
        try:
            yield
        finally:
            self.on_side_stream = before


class Queue:
    """A stream or an event. Every operator has finished by the time that it returns."""

    def __init__(self, *arguments, **options):
        pass

    wait_stream = record = synchronize = __init__


class Stream(Queue):
    """As in torch, a new stream is the next of a pool."""

    pool = itertools.cycle(range(1, 33))

    def __init__(self, *arguments, **options):
        self.cuda_stream = next(self.pool)


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


class Generator(torch.Generator, metaclass=_AnyGenerator):
    """The device's kernels are the CPU's, and so are the generators that they take."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


class AsCuda(TorchFunctionMode):
    """Turns "cuda" into the simulated device on the way in, and back again on the way out."""

    def __init__(self, driver, sim):
        super().__init__()
        self.driver, self.sim = driver, sim

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, sim = dict(kwargs or {}), self.sim
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if name == "pin_memory":
            return self._pin(args[0].clone())
        if name == "is_pinned":
            return args[0].untyped_storage().data_ptr() in sim.pinned
        if name == "cuda":
            function, args = Tensor.to, (args[0], *(args[1:2] or [kwargs.pop("device", "cuda")]))
        if function is Tensor.to:
            args = tuple(map(self.translated, args))
        if "device" in kwargs and name != "_parse_to":
            kwargs["device"] = self.translated(kwargs["device"])
        if kwargs.pop("pin_memory", False):
            return self._pin(function(*args, **kwargs))
        if function is torch.autograd.grad and sim.capturing:
            self._refuse_older_nodes(args[1])
        result = function(*args, **kwargs)
        on_default_stream = not (self.driver.on_side_stream or sim.capturing)
        if on_default_stream and torch.is_grad_enabled() and getattr(result, "grad_fn", None):
            for leaf in args:
                if isinstance(leaf, Tensor) and leaf.is_leaf and leaf.requires_grad:
                    get_gradient_edge(leaf).node.metadata[_ON_DEFAULT_STREAM] = True
        return result

    def _attribute(self, getter, tensor):
        value, name = getter(tensor), getattr(getter.__self__, "__name__", "")
        if name == "device" and value == self.sim.DEVICE:
            return torch.device("cuda", self.driver.used)
        return tensor.device == self.sim.DEVICE if name == "is_cuda" else value

    def translated(self, device):
        named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
        if not named and type(device) is not int:
            return device
        self.driver.use(device)
        return self.sim.DEVICE

    def _pin(self, tensor):
        self.driver.use()
        storage = tensor.untyped_storage()
        self.sim.pinned[storage.data_ptr()] = storage
        return tensor

    def _refuse_older_nodes(self, leaves):
        if any(_ON_DEFAULT_STREAM in get_gradient_edge(leaf).node.metadata for leaf in leaves):
            raise RuntimeError(
                "operation would make the legacy stream depend on a capturing stream: an autograd "
                "node from before the capture is still alive"
            )


def install_nccl(behaviour):
    """gloo under NCCL's name. It `works`, `fails` or `hangs`, as SIMGPU_NCCL says."""
    dist = torch.distributed
    start, new_group, all_reduce = dist.init_process_group, dist.new_group, dist.all_reduce
    groups = []

    def start_as_gloo(backend, **named):
        if backend == "nccl" and behaviour == "fails":
            raise RuntimeError("NCCL error: unhandled cuda error")
        start("gloo", **named)
        groups.extend([None] * (backend == "nccl"))

    def new_gloo_group(backend, **named):
        groups.append(new_group(backend="gloo", **named))
        return groups[-1]

    def reduce_on_host(tensor, group=None, **named):
        if group not in groups:
            return all_reduce(tensor, group=group, **named)
        assert not tensor.is_cpu, "NCCL takes only tensors on a GPU"
        while behaviour == "hangs":
            time.sleep(1)
        all_reduce(on_host := tensor.cpu(), group=group)
        return tensor.copy_(on_host)

    dist.is_nccl_available = lambda: True
    dist.init_process_group, dist.new_group = start_as_gloo, new_gloo_group
    dist.all_reduce = reduce_on_host


def install(load_device):
    torch.version.cuda = "13.0"
    torch.cuda.get_arch_list = lambda: ["sm_75", "sm_80", "sm_90"]
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return
    sim, driver = load_device(), Driver()
    install_nccl(os.environ.get("SIMGPU_NCCL", "works"))

    def restore(storage, location):
        if str(location).startswith("cuda"):
            driver.use(location)
            return sim.upload(storage)
        return None

    def tag(storage):
        return f"cuda:{driver.used}" if storage.device == sim.DEVICE else None

    replacements = {
        "simulated": sim,
        "is_available": lambda: driver.device_count() > 0,
        "is_initialized": lambda: driver.used is not None,
        "init": driver.use,
        "device_count": driver.device_count,
        "current_device": lambda: driver.current,
        "set_device": driver.set_device,
        "get_device_properties": driver.properties,
        "synchronize": lambda device=None: sim.counts.update(["d2h"]),
        "manual_seed": sim.generator.manual_seed,
        "manual_seed_all": sim.generator.manual_seed,
        "get_rng_state": lambda device=None: sim.generator.get_state(),
        "set_rng_state": lambda state, device=None: sim.generator.set_state(state),
        **dict.fromkeys(("current_stream", "Event"), Queue),
        "Stream": Stream,
        "stream": driver.stream,
        "CUDAGraph": sim.Graph,
        "graph": sim.capture,
        "is_current_stream_capturing": lambda: bool(sim.capturing),
    }
    vars(torch.cuda).update(replacements)
    torch.Generator = Generator
    torch.compile = lambda function, **options: function  # there is no compiler for this device
    torch.serialization.register_package(1, tag, restore)
    as_cuda = AsCuda(driver, sim)
    set_default_device = torch.set_default_device  # its mode lies beneath ours
    torch.set_default_device = lambda device: set_default_device(as_cuda.translated(device))
    as_cuda.__enter__()
