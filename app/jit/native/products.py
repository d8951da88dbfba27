"""The kernels of matrix products, each made for its shapes and strides."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch

from .assembly import Assembly, Index, Register, Registers, splat
from .machine import Source, tile_width, vector_lanes, vector_registers
from .steps import Access, Product, Shape, Transposition

_Moves = Sequence[tuple[int, Index, int]]  # each an axis, an index, and the points in a step
_MOST_ROWS = 8
_FLOAT = torch.float32


def product_kernel(product: Product) -> tuple[Source, list[Access]]:
    """Return a product's kernel, and the accesses whose addresses it takes."""
    accesses = [product.out, *product.reads()]
    source, order = _kernel_for(product.shape, product.depth, *(a.strides for a in accesses))
    return source, [accesses[index] for index in order]


@cache
def _kernel_for(shape: Shape, depth: int, *strides: Shape) -> tuple[Source, list[int]]:
    """Networks repeat their shapes, and writing a product's kernel takes milliseconds."""
    out, left, right, *bias = (Access(at, 0, 0, _FLOAT, own) for at, own in enumerate(strides))
    code = Assembly()
    _write_product(code, Product(shape, depth, out, left, right, bias[0] if bias else None))
    return code.source(), [access.storage for access in code.accesses]


def _write_product(code: Assembly, product: Product) -> None:
    """Compute the result in tiles that fill the registers.

    Each entry is summed in order from its bias, so its bits do not depend on the tiles.
    """
    *batch, rows, columns = product.shape
    width = tile_width()
    totals = 16 if vector_registers() >= 32 else 12

    def strip(moves: _Moves, columns: int) -> None:
        vectors = [min(vector_lanes(), columns - at) for at in range(0, columns, vector_lanes())]
        height = min(_MOST_ROWS, totals // len(vectors))
        _in_blocks(code, -2, rows, height, moves, partial(_tile, code, product, vectors))

    _for_each(code, batch, [], lambda moves: _in_blocks(code, -1, columns, width, moves, strip))


def write_transposition(code: Assembly, step: Transposition) -> None:
    """Transpose each block in registers, by interleaving its halves again and again."""
    *batch, rows, columns = step.shape
    lanes = vector_lanes()
    half = lanes // 2
    weaves = [
        [start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)
    ]

    def block(moves: _Moves, _: int) -> None:
        sources = (_pointer(code, step.source, [*moves, (-1, at, 1)]) for at in range(lanes))
        vectors = [code.load(_FLOAT, pointer, lanes, 1) for pointer in sources]
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [code.shuffle(low, weave, high) for low, high in pairs for weave in weaves]
        for at, vector in enumerate(vectors):
            code.store(_FLOAT, vector, _pointer(code, step.out, [*moves, (-2, at, 1)]), 1)

    def strip(moves: _Moves, _: int) -> None:
        _in_blocks(code, -1, columns, lanes, moves, block)

    _for_each(code, batch, [], lambda moves: _in_blocks(code, -2, rows, lanes, moves, strip))


def _tile(
    code: Assembly, product: Product, vectors: Sequence[int], moves: _Moves, rows: int
) -> None:
    """`vectors` has the lanes of each vector in a row of the tile."""
    cells = [
        (row, number * vector_lanes(), lanes)
        for row in range(rows)
        for number, lanes in enumerate(vectors)
    ]
    of_left = [move for move in moves if move[0] != -1]
    of_right = [move for move in moves if move[0] != -2]

    def start(row: int, column: int, lanes: int) -> Register:
        if product.bias is None:
            return splat(0, _FLOAT, lanes)
        pointer = _pointer(code, product.bias, [*moves, (-2, row, 1), (-1, column, 1)])
        return code.load(_FLOAT, pointer, lanes, product.bias.strides[-1])

    def add_terms(index: Index, totals: Registers) -> Registers:
        sums = []
        for (row, column, lanes), total in zip(cells, totals, strict=True):
            left = _pointer(code, product.left, [*of_left, (-1, index, 1), (-2, row, 1)])
            right = _pointer(code, product.right, [*of_right, (-2, index, 1), (-1, column, 1)])
            factors = code.load(_FLOAT, left, lanes, 0), code.load(_FLOAT, right, lanes, 1)
            sums.append(code.call(total.type, f"llvm.fmuladd.v{lanes}f32", *factors, total))
        return sums

    totals = code.loop(product.depth, add_terms, [start(*cell) for cell in cells])
    for (row, column, _), total in zip(cells, totals, strict=True):
        pointer = _pointer(code, product.out, [*moves, (-2, row, 1), (-1, column, 1)])
        code.store(_FLOAT, total, pointer, product.out.strides[-1])


def _in_blocks(
    code: Assembly,
    axis: int,
    size: int,
    block: int,
    moves: _Moves,
    body: Callable[[_Moves, int], None],
) -> None:
    """Run `body` at the start of each block along an axis, with the block's size."""

    def whole(index: Index, _: Registers) -> Registers:
        body([*moves, (axis, index, block)], block)
        return ()

    code.loop(size // block, whole)
    if size % block:
        body([*moves, (axis, size // block, block)], size % block)


def _for_each(
    code: Assembly, batch: Sequence[int], moves: _Moves, body: Callable[[_Moves], None]
) -> None:
    """Run `body` for each matrix."""
    axis = len(moves)
    if axis == len(batch):
        body(moves)
    else:
        _in_blocks(
            code, axis, batch[axis], 1, moves, lambda at, _: _for_each(code, batch, at, body)
        )


def _pointer(code: Assembly, access: Access, moves: _Moves) -> Register:
    return code.pointer(
        access, *((index, step * access.strides[axis]) for axis, index, step in moves)
    )
