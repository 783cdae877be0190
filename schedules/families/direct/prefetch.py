"""Prefetches what a direct convolution copies and stores next, while it multiplies.

Without this, a task would wait for memory and compute in turns.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm import tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.graph import operands
from tessera_tvm.ir.types import Dim, Shape, Value, is_one, same_dim, type_shape
from tessera_tvm.schedules.common import ix
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES
from tessera_tvm.schedules.families.direct.block import Block
from tessera_tvm.schedules.families.direct.patch import is_planar

_MAX_LINES = 8  # of one tensor in one step; more would wait for the cache's miss buffers


class _Box(NamedTuple):
    """Part of a tensor, as `rows` of `length` contiguous elements. Rows lie `spacing` apart."""

    array: tirx.Buffer
    shape: Shape
    corner: Sequence[Dim]
    rows: Sequence[int]
    spacing: Sequence[int]
    length: int


def _resembles(shape: Shape, other: Shape, channel_axis: int) -> bool:
    """Tells whether two shapes differ at most by padding, and not by broadcasting."""
    same_ones = list(map(is_one, shape)) == list(map(is_one, other))
    return same_ones and same_dim(shape[channel_axis], other[channel_axis])


def _boxes(block: Block) -> Iterator[_Box]:
    """Yields the next task's inputs, and this task's results and the operands of their epilogue."""
    kernel, image = block.kernel, block.kernel.call.args[0]
    sources: list[Value] = [image]
    for value in sources:
        if value in kernel.graph.values:
            sources += [x for x in operands(kernel.graph.values[value]) if x not in set(sources)]
    spacing = [axis.residues for axis in block.axes[:-1]]
    batch, *sizes, channels = wanted = type_shape(image.ty)
    *rows, columns = (axis.reach(n) for axis, n in zip(block.axes, block.sizes, strict=True))
    item, *corner = block.following().first_inputs()
    planar = is_planar(kernel)
    for value in (x for x in sources if x in kernel.memory):
        array, shape = kernel.memory[value], type_shape(value.ty)
        if planar and _resembles(shape, (batch, channels, *sizes), 1):
            planes, apart = [rows[0], channels, *rows[1:]], [1, *spacing]
            yield _Box(array, shape, (item, 0, *corner), planes, apart, columns)
        elif not planar and _resembles(shape, wanted, -1):
            yield _Box(array, shape, (item, *corner, 0), rows, spacing, columns * channels)

    parts = list(zip(block.axes, block.starts, block.residues, block.sizes, strict=True))
    corner = [ix.add(ix.mul(start, axis.step), residue) for axis, start, residue, _ in parts]
    *rows, columns = (size * axis.phases for axis, _, _, size in parts)
    stored = [(array, x) for x, array in kernel.memory.items() if x not in set(sources)]
    for array, value in [*stored, (kernel.results[0], kernel.output)]:
        if _resembles(shape := type_shape(value.ty), kernel.shape, -1):
            yield _Box(array, shape, (*corner, 0), rows, spacing, columns * shape[-1])


class Prefetcher:
    """Spreads a block's prefetches over a number of `steps`. Zero steps turn it off."""

    def __init__(self, block: Block, steps: int) -> None:
        self.e, self.steps = block.e, steps
        self.boxes = list(_boxes(block)) if steps else []
        self.taken = self.e.register(ix.expr(0), "steps")

    def step(self) -> None:
        e = self.e
        number = e.let(self.taken.get(), "step")
        self.taken.set(number + 1)
        for box in self.boxes:
            line = LINE_BYTES // numpy_dtype(str(box.array.dtype)).itemsize
            lines, rows = ix.ceil_div(box.length, line), math.prod(box.rows)
            count = min(ix.ceil_div(lines, max(self.steps // rows, 1)), _MAX_LINES)
            pieces = ix.ceil_div(lines, count)
            with e.when(number < rows * pieces):
                *row, piece = ix.unravel(number, (*box.rows, pieces))
                place = map(ix.add, box.corner, map(ix.mul, row, box.spacing))
                start = ix.ravel((*place, *box.corner[len(row) :]), box.shape)
                start = e.let(ix.add(start, ix.mul(piece, count * line)), "start")
                for n in range(count):
                    e.prefetch(box.array, ix.add(start, n * line))
