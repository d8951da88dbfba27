"""Have LLVM compile kernels for this CPU. A process compiles each kernel once, and keeps it."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

LANES = 16  # of a fused loop on any CPU, so that the order of a sum does not depend on the CPU

_lock = threading.Lock()
_kernels: dict["Source", int] = {}


class Source(NamedTuple):
    """A kernel in LLVM's assembly language."""

    body: str  # of a function from `ptr %arguments` to i32
    declarations: tuple[str, ...] = ()


def vector_lanes() -> int:
    """Count the float32 numbers in one of this CPU's vectors."""
    features = _features()
    if features.get("avx512f"):
        return 16
    return 8 if features.get("avx") else 4


def vector_registers() -> int:
    """Count this CPU's vector registers."""
    features = _features()
    return 16 if features.get("sse2") and not features.get("avx512f") else 32


def tile_width() -> int:
    """Count the columns of a product that its kernel computes at once."""
    return vector_lanes() * (4 if vector_registers() >= 32 else 2)


def compiled(sources: Sequence[Source]) -> list[int]:
    """Return the address of each kernel's machine code."""
    with _lock:
        new = [source for source in dict.fromkeys(sources) if source not in _kernels]
        names = [f"kernel{len(_kernels) + number}" for number in range(len(new))]
        if new:
            engine = _engine()
            module = _llvm().parse_assembly(_module_of(new, names))
            module.verify()
            engine.add_module(module)
            engine.finalize_object()
            _kernels.update(zip(new, map(engine.get_function_address, names), strict=True))
        return [_kernels[source] for source in sources]


def _module_of(sources: Sequence[Source], names: Sequence[str]) -> str:
    declarations = dict.fromkeys(line for source in sources for line in source.declarations)
    functions = (
        f"define i32 @{name}(ptr %arguments) nounwind {{\n{source.body}\n}}"
        for name, source in zip(names, sources, strict=True)
    )
    return "\n".join([*declarations, *functions])


@cache
def _llvm() -> Any:
    """Load LLVM, which a process that never records does without."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@cache
def _features() -> Any:
    return _llvm().get_host_cpu_features()


@cache
def _engine() -> Any:
    llvm = _llvm()
    llvm.check_jit_execution()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(
        llvm.get_host_cpu_name(), _features().flatten(), opt=2, jit=True
    )
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
