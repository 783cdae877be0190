"""How a packed product reads and multiplies its operands, for each way to store them.

Offsets count steps of the depth: one term, or as many as a dot product takes at once.
"""

from __future__ import annotations

from typing import Any

from tvm import tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir import loops
from tessera_tvm.ir.packed import group_of
from tessera_tvm.ir.quantized import INT4_GROUP
from tessera_tvm.ir.types import Dim, as_expr
from tessera_tvm.schedules.common import casts
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.index import Coord
from tessera_tvm.schedules.common.vector import Vector
from tessera_tvm.schedules.cpu import dots
from tessera_tvm.schedules.cpu.emitter import CpuKernel


def step_bytes(call: Any) -> float:
    """Of the panels, for one column and one step."""
    return (
        0.5 if call.args[3:] else group_of(call) * numpy_dtype(str(call.args[1].ty.dtype)).itemsize
    )


class Operands:
    """Numbers that are converted to the sums' dtype as they are read."""

    def __init__(self, kernel: CpuKernel, width: int) -> None:
        self.kernel, self.e, self.width = kernel, kernel.e, width
        self.rows, self.panels = (kernel.memory[x] for x in kernel.call.args[:2])

    def _read(self, position: int, at: Coord) -> Vector:
        tensor = self.kernel.call.args[position]
        stored = self.e.get(self.kernel.memory[tensor], at)
        return vec.cast(casts.from_storage(stored, str(tensor.ty.dtype)), self.kernel.dtype)

    def left(self, at: Dim) -> Vector:
        return self._read(0, at)

    def right(self, start: Dim, k: Dim, column: Coord) -> Vector:
        """`start` is a multiple of four rows of a panel."""
        return self._read(1, ix.add(column, ix.add(start, ix.mul(k, self.width))))

    def prefetch(self, at: Dim) -> None:
        self.e.prefetch(self.panels, at)

    def multiply_add(self, left: Vector, right: Vector, total: Vector) -> Vector:
        if "int" in self.kernel.dtype:
            return vec.add(vec.multiply(right, vec.splat(left, ix.lane_count(right))), total)
        return right * left + total


class Words(Operands):
    """Several terms to a lane, for a dot product."""

    def __init__(self, kernel: CpuKernel, width: int, dot: str, lanes: int) -> None:
        super().__init__(kernel, width)
        self.rows, self.panels = map(self._as_words, (self.rows, self.panels))
        self._dot = dots.imported(self.e, dot, lanes)

    def _as_words(self, array: Any) -> Any:
        size = ix.div(array.shape[0], group_of(self.kernel.call))
        words = loops.buffer(f"{array.name}_words", (size,), "int32")
        self.e.add(tirx.DeclBuffer(words, data=array.data))
        return words

    def _read(self, position: int, at: Coord) -> Vector:
        return self.e.get((self.rows, self.panels)[position], at)

    def multiply_add(self, left: Vector, right: Vector, total: Vector) -> Vector:
        return self._dot(left, right, total)


class Nibbles(Operands):
    """Weights of four bits, two rows to a byte, with a scale for each group of rows."""

    def right(self, start: Dim, k: Dim, column: Coord) -> Vector:
        # In this form LLVM sees, in an unrolled loop, which half each step takes.
        row = as_expr(ix.add(ix.mul(ix.div(start, 4 * self.width), 4), k))
        pair = self.e.get(self.panels, ix.add(column, (row >> as_expr(1)) * self.width))
        pair = vec.cast(pair, "int32")
        shift = vec.splat(vec.cast((row & as_expr(1)) * 4, "int32"), ix.lane_count(pair))
        code = self.e.keep(vec.cast((pair >> shift) & vec.like(15, pair), self.kernel.dtype))
        group = row >> as_expr(INT4_GROUP.bit_length() - 1)
        scale = self.e.keep(self._read(3, ix.add(column, group * self.width)))
        return code * scale + self.e.keep(scale * -8.0)

    def prefetch(self, at: Dim) -> None:
        self.e.prefetch(self.panels, ix.div(at, 2))


def operands_of(kernel: CpuKernel, width: int, dot: str, lanes: int) -> Operands:
    if dot:
        return Words(kernel, width, dot, lanes)
    return (Nibbles if kernel.call.args[3:] else Operands)(kernel, width)
