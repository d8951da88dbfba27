"""Write one kernel in LLVM's assembly language.

Its text is made of this package's own words, and of numbers.
"""

import ctypes
import struct
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .machine import Source
from .steps import Access
from .values import KINDS, Value

_SUFFIXES = {"float": "f32", "double": "f64"}  # in the names of intrinsics


class Register(NamedTuple):
    """A variable or a constant. As text it is an operand, with its type."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


Index = Register | int
Registers = Sequence[Register]


class Assembly:
    """A function that takes an array of addresses, and returns 0 unless the replay is to stop."""

    def __init__(self) -> None:
        self.accesses: list[Access] = []  # those whose addresses it takes, in order
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._known: ChainMap[str, Register] = ChainMap()  # instructions in scope, by their text
        self._block = "entry"
        self._names = 0

    def source(self, status: Register | None = None) -> Source:
        """Return the finished kernel."""
        lines = ["entry:", *self._entry, *self._lines, f"ret {status or 'i32 0'}"]
        return Source("\n".join(lines), tuple(self._declarations))

    def compute(self, kind: str, instruction: str) -> Register:
        """Return an instruction's result. One that is in scope already is not repeated."""
        if instruction not in self._known:
            self._known[instruction] = self.fresh(kind, instruction)
        return self._known[instruction]

    def fresh(self, kind: str, instruction: str) -> Register:
        """Add an instruction, and return its result."""
        register = Register(kind, self._name())
        self._lines.append(f"{register.name} = {instruction}")
        return register

    def do(self, instruction: str) -> None:
        """Add an instruction that has no result."""
        self._lines.append(instruction)

    def call(self, kind: str, function: str, *arguments: Register) -> Register:
        """Call one of LLVM's intrinsics."""
        types = ", ".join(argument.type for argument in arguments)
        self._declarations[f"declare {kind} @{function}({types})"] = None
        instruction = f"call {kind} @{function}({', '.join(map(str, arguments))})"
        if kind != "void":
            return self.compute(kind, instruction)
        self.do(instruction)
        return Register(kind, "")

    def loop(
        self, count: int, body: Callable[[Index, Registers], Registers], carried: Registers = ()
    ) -> Registers:
        """Repeat `body`, which takes the index and what is `carried`, and returns that anew."""
        if count <= 1:
            return body(0, carried) if count else carried
        before = self._block
        start = self._open("br label %{}")
        index = Register("i64", self._name())
        variables = [Register(each.type, self._name()) for each in carried]
        place = len(self._lines)
        self._known = self._known.new_child()
        results = body(index, variables)
        self._known = self._known.parents
        following = self.fresh("i64", f"add nuw nsw {index}, 1")
        goes_on = self.fresh("i1", f"icmp ne {following}, {count}")
        columns = [index, *variables], [Register("i64", "0"), *carried], [following, *results]
        self._lines[place:place] = [
            f"{own.name} = phi {own.type} [{first.name}, %{before}], [{later.name}, %{self._block}]"
            for own, first, later in zip(*columns, strict=True)
        ]
        self._open(f"br {goes_on}, label %{start}, label %{{}}")
        return results

    def argument(self, position: int, kind: str = "ptr") -> Register:
        """Return one entry of the kernel's array."""
        register = Register(kind, f"%argument{position}")
        line = f"%cell{position} = getelementptr i64, ptr %arguments, i64 {position}"
        if line not in self._entry:
            self._entry += [line, f"{register.name} = load {kind}, ptr %cell{position}"]
        return register

    def pointer(self, access: Access, *moves: tuple[Index, int]) -> Register:
        """Return the address that an access reaches after some moves: so many times a stride."""
        if access not in self.accesses:
            self.accesses.append(access)
        start = self.argument(self.accesses.index(access))
        size = access.dtype.itemsize
        return self.moved(start, *((times, stride * size) for times, stride in moves))

    def moved(self, pointer: Register, *moves: tuple[Index, int]) -> Register:
        """Return an address after some moves: so many times a number of bytes."""
        fixed = 0
        for times, size in moves:
            if isinstance(times, int):
                fixed += times * size
            elif size:
                pointer = self.compute("ptr", f"getelementptr [{size} x i8], {pointer}, {times}")
        return (
            self.compute("ptr", f"getelementptr i8, {pointer}, i64 {fixed}") if fixed else pointer
        )

    def load(self, dtype: torch.dtype, pointer: Register, lanes: int, stride: int) -> Register:
        """Load a vector whose entries are `stride` apart."""
        stored = KINDS[dtype].memory
        kind = vector_of(stored, lanes)
        if stride == 1 or lanes == 1:
            loaded = self.compute(kind, f"load {kind}, {pointer}, align 1")
        elif stride == 0:
            one = vector_of(stored, 1)
            loaded = self.shuffle(self.compute(one, f"load {one}, {pointer}, align 1"), [0] * lanes)
        else:
            name, *arguments = self._spread("gather", stored, pointer, lanes, stride)
            loaded = self.call(kind, name, *arguments, Register(kind, "poison"))
        if dtype != torch.bool:
            return loaded
        return self.compute(vector_of("i1", lanes), f"icmp ne {loaded}, zeroinitializer")

    def store(self, dtype: torch.dtype, value: Register, pointer: Register, stride: int) -> None:
        """Store a vector with its entries `stride` apart."""
        lanes = lanes_of(value)
        if dtype == torch.bool:
            value = self.convert("zext", value, "i8")
        if stride == 1 or lanes == 1:
            self.do(f"store {value}, {pointer}, align 1")
        else:
            name, *arguments = self._spread("scatter", KINDS[dtype].memory, pointer, lanes, stride)
            self.call("void", name, value, *arguments)

    def shuffle(
        self, first: Register, picks: Sequence[int], second: Register | None = None
    ) -> Register:
        """Return the entries with these indices, where those of `second` follow the first's."""
        order = ", ".join(f"i32 {pick}" for pick in picks)
        other = second or Register(first.type, "poison")
        instruction = f"shufflevector {first}, {other}, <{len(picks)} x i32> <{order}>"
        return self.compute(vector_of(first.type.split()[2][:-1], len(picks)), instruction)

    def convert(self, instruction: str, value: Register, to: str) -> Register:
        """Convert each entry of a vector."""
        kind = vector_of(to, lanes_of(value))
        return self.compute(kind, f"{instruction} {value} to {kind}")

    def operate(self, value: Value, operands: Registers, lanes: int) -> Register:
        """Apply the operator of a value that is no load to its operands' registers."""
        entry = KINDS[value.dtype].register
        kind = vector_of(entry, lanes)
        if value.operator == "constant":
            return splat(value.number, value.dtype, lanes)
        if value.operator == "select":
            return self.compute(kind, f"select {', '.join(map(str, operands))}")
        source = value.operands[0].dtype
        if value.operator == "cast":
            return self.convert(_conversion(source, value.dtype), operands[0], entry)
        if value.operator == "bitcast":
            return self.convert("bitcast", operands[0], entry)
        instruction = KINDS[source].instructions[value.operator]
        if instruction.startswith("llvm."):
            return self.call(kind, f"{instruction}.v{lanes}{_SUFFIXES[entry]}", *operands)
        names = ", ".join(operand.name for operand in operands)
        return self.compute(kind, f"{instruction} {operands[0].type} {names}")

    def _spread(
        self, verb: str, entry: str, pointer: Register, lanes: int, stride: int
    ) -> tuple[str, Register, Register, Register]:
        """Return the name of a gather or a scatter, and its addresses, alignment and mask."""
        offsets = ", ".join(f"i64 {lane * stride}" for lane in range(lanes))
        instruction = f"getelementptr {entry}, {pointer}, <{lanes} x i64> <{offsets}>"
        pointers = self.compute(vector_of("ptr", lanes), instruction)
        name = f"llvm.masked.{verb}.v{lanes}{_SUFFIXES.get(entry, entry)}.v{lanes}p0"
        return name, pointers, Register("i32", "1"), splat(True, torch.bool, lanes)

    def _name(self) -> str:
        self._names += 1
        return f"%v{self._names}"

    def _open(self, branch: str) -> str:
        """End the block with a branch that has a place for the next block's label."""
        self._block = self._name()[1:]
        self._lines += [branch.format(self._block), f"{self._block}:"]
        return self._block


def vector_of(entry: str, lanes: int) -> str:
    """Return the name of a vector type."""
    return f"<{lanes} x {entry}>"


def lanes_of(vector: Register) -> int:
    """Count a vector's entries."""
    return int(vector.type.split()[0][1:])


def splat(number: float, dtype: torch.dtype, lanes: int) -> Register:
    """Return a vector with the same number in each lane."""
    if dtype.is_floating_point:
        rounded = ctypes.c_float(number).value if dtype == torch.float32 else number
        text = f"0x{struct.pack('>d', rounded).hex()}"
    else:
        text = str(int(number))
    entry = KINDS[dtype].register
    return Register(vector_of(entry, lanes), f"splat ({entry} {text})")


def _conversion(source: torch.dtype, to: torch.dtype) -> str:
    grows = to.itemsize > source.itemsize or source == torch.bool
    if source.is_floating_point and to.is_floating_point:
        return "fpext" if grows else "fptrunc"
    if source.is_floating_point:
        return "fptosi"
    is_signed = source not in (torch.bool, torch.uint8)
    if to.is_floating_point:
        return "sitofp" if is_signed else "uitofp"
    if not grows:
        return "trunc"
    return "sext" if is_signed else "zext"
