"""Emits Intel AMX instructions, which multiply matrices in eight *tile* registers.

Every tile has 16 rows of 64 bytes. A row of a left tile runs along K. A row of a right tile has one
32-bit word for each of 16 columns, and a word holds four int8 or two bfloat16 elements along K.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import product
from typing import NamedTuple

from tvm import ir, tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.loops import USES_AMX, load
from tessera_tvm.ir.types import Dim, as_expr
from tessera_tvm.schedules.common import ix
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuEmitter, CpuKernel

ROWS = 16  # of a tile, and also the columns of an accumulator
# A 2x2 block of accumulators, in row-major order, leaves two registers for each operand.
SUMS, LEFT, RIGHT = (0, 1, 2, 3), (4, 5), (6, 7)

# Palette 1, the bytes in a row of each tile, and the rows of each tile.
_SHAPES = [1, *[0] * 15, *[LINE_BYTES, 0] * 8, *[0] * 16, *[ROWS] * 8, *[0] * 8]
_CONFIGURE = f"""declare void @llvm.x86.ldtilecfg(ptr)
@tile_shapes = private constant [64 x i8] [{", ".join(f"i8 {x}" for x in _SHAPES)}]
define void @tessera_configure_tiles() {{
call void @llvm.x86.ldtilecfg(ptr @tile_shapes)
ret void
}}"""
_PAUSE = """define void @tessera_pause_tiles() {
call void asm sideeffect ".rept 12; nop; .endr", ""()
ret void
}"""


class TileAt(NamedTuple):
    """A tile in memory. `start` and the `stride` of its rows count elements of the array."""

    array: tirx.Buffer
    start: Dim
    stride: Dim

    def row(self, number: int) -> Dim:
        return ix.add(self.start, ix.mul(number, self.stride))


@contextmanager
def configured(kernel: CpuKernel, needed: ir.Expr | None = None) -> Iterator[None]:
    """Lets the current thread use tiles within the block, which must lie inside one task.

    The configuration never outlives a task, since another library may use the same thread, and
    since live tiles make every context switch save 8 KB. Where the condition `needed` is false,
    the block must not use tiles.
    """
    e, kernel.attrs[USES_AMX] = kernel.e, True
    e.import_llvm(_CONFIGURE)
    with nullcontext() if needed is None else e.when(needed):
        e.add(tirx.Evaluate(tirx.call_extern("void", "tessera_configure_tiles")))
    yield
    with nullcontext() if needed is None else e.when(needed):
        _instruction(e, "tilerelease")


def clear(e: CpuEmitter, tile: int) -> None:
    _instruction(e, "tilezero", tile)


def load_tile(e: CpuEmitter, tile: int, at: TileAt) -> None:
    _instruction(e, "tileloadd64", tile, *_address(at))


def load_tiles(e: CpuEmitter, tiles: Sequence[int], places: Sequence[TileAt]) -> None:
    for tile, at in zip(tiles, places, strict=True):
        load_tile(e, tile, at)


def store_tile(e: CpuEmitter, tile: int, at: TileAt) -> None:
    _instruction(e, "tilestored64", tile, *_address(at))


def multiply(
    e: CpuEmitter, name: str, sums: int, left: int, right: int, upcoming: TileAt | None = None
) -> None:
    """Adds a product of tiles with the instruction `name`, and prefetches a tile into L1.

    On a core whose other hardware thread is busy, multiplications with nothing between them run at
    half their speed. Without an `upcoming` tile to prefetch, no-ops therefore follow.
    """
    _instruction(e, name, sums, left, right)
    if upcoming is None:
        e.import_llvm(_PAUSE)
        e.add(tirx.Evaluate(tirx.call_extern("void", "tessera_pause_tiles")))
        return
    for row in range(ROWS):
        e.prefetch(upcoming.array, upcoming.row(row), level=1)


def multiply_block(e: CpuEmitter, name: str, upcoming: Sequence[TileAt | None]) -> None:
    """Adds the four products of `LEFT` and `RIGHT` to `SUMS`, with a tile to prefetch for each."""
    for sums, operands, tile in zip(SUMS, product(LEFT, RIGHT), upcoming, strict=True):
        multiply(e, name, sums, *operands, tile)


def _address(at: TileAt) -> tuple[ir.Expr, ir.Expr]:
    stride = ix.mul(at.stride, numpy_dtype(str(at.array.dtype)).itemsize)
    return tirx.address_of(load(at.array, at.start)), as_expr(stride)


def _instruction(e: CpuEmitter, name: str, *operands: int | ir.Expr) -> None:
    """Emits an instruction. An int among its operands is the number of a tile register."""
    args = (tirx.const(x, "int8") if isinstance(x, int) else x for x in operands)
    e.add(tirx.Evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *args)))
