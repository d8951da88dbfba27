"""Compile a whole tape."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from ..rewriting import made_by, rewritten, with_tensors
from ..tape import CheckFailed, Operation, address
from .arena import Arena
from .assembly import Assembly
from .calls import Call, Calls, compile_together
from .fusion import fused
from .in_torch import Instruction, in_torch
from .loops import write_loop
from .lowering import lower
from .products import product_kernel, write_transposition
from .steps import InTorch, Loop, Product, Step, Transposition


class Executable:
    """Replays a tape on the memory that it was recorded on.

    Of what the tape makes, only `results` are sure to hold their values afterwards.
    """

    def __init__(self, operations: Sequence[Operation], results: Sequence[Tensor]) -> None:
        made = made_by(operations).keys() - set(map(address, results))
        operations = rewritten(operations, results)
        made &= made_by(operations).keys()  # the others are constants now
        lowered = list(map(lower, operations))
        tensors = [tensor for operation in operations for tensor in operation.tensors()]
        temporaries = [tensor for tensor in tensors if address(tensor) in made]
        temporaries += [tensor for code in lowered for tensor in code.temporaries]
        sizes = {address(t): t.untyped_storage().nbytes() for t in temporaries if t.numel()}
        steps = fused([step for code in lowered for step in code.steps], sizes)
        self._arena = Arena(steps, sizes)
        # Kernels have bare addresses, so this keeps their memory alive.
        self._lasting = [tensor for tensor in tensors if address(tensor) not in sizes]
        self._lasting += [tensor for code in lowered for tensor in code.constants]
        parts = [self._part_for(step) for step in steps]
        compile_together([part for part in parts if isinstance(part, Call)])
        self._instructions: list[Instruction] = []
        for is_native, group in itertools.groupby(parts, lambda part: isinstance(part, Call)):
            if is_native:
                self._instructions.append(_checked(Calls(list(group))))  # type: ignore[arg-type]
            else:
                self._instructions += group  # type: ignore[arg-type]
        self.steps = steps
        calls = [part for part in parts if isinstance(part, Call)]
        self.calls = calls if len(calls) == len(parts) else None  # None if torch has a part in it

    def __call__(self) -> None:
        for instruction in self._instructions:
            instruction()

    def _part_for(self, step: Step) -> Call | Instruction:
        if isinstance(step, InTorch):
            return in_torch(with_tensors(step.operation, self._arena.moved))
        if isinstance(step, Product):
            source, accesses = product_kernel(step)
            return Call(source, list(map(self._arena.address_of, accesses)))
        code = Assembly()
        status = None
        if isinstance(step, Loop):
            write_loop(code, step)
        elif isinstance(step, Transposition):
            write_transposition(code, step)
        else:
            flag = code.fresh("i8", f"load i8, {code.pointer(step.flag)}")
            status = code.fresh("i32", f"zext {flag} to i32")
        return Call(code.source(status), list(map(self._arena.address_of, code.accesses)))


def _checked(calls: Calls) -> Instruction:
    def run() -> None:
        if calls.run():
            raise CheckFailed

    return run
