"""Loads the operands of a CPU GEMM's inner loop, for each way in which they may be stored.

Offsets count steps along K. A step is one element, or as many as the micro-kernel takes at once.
"""

from tvm import ir, tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir import loops
from tessera_tvm.ir.quantized import INT4_GROUP
from tessera_tvm.ir.types import Dim, as_expr
from tessera_tvm.schedules.common import Coord, Vector, casts, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.microkernels import word_bits
from tessera_tvm.schedules.families.gemm.operators import group_of


def step_bytes(call: ir.Call) -> float:
    """Returns the bytes of packed weights for one column and one step along K."""
    itemsize = numpy_dtype(str(call.args[1].ty.dtype)).itemsize
    return 0.5 if call.args[3:] else group_of(call) * itemsize


class Operands:
    """Loads plain elements, and converts them to the accumulator's dtype."""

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
        """Loads from row `k` after the offset `start`, which is a multiple of four panel rows."""
        return self._read(1, ix.add(column, ix.add(start, ix.mul(k, self.width))))

    def prefetch(self, at: Dim) -> None:
        self.e.prefetch(self.panels, at)


class DotOperands(Operands):
    """Loads several elements in each word, for a dot product micro-kernel."""

    def __init__(self, kernel: CpuKernel, width: int) -> None:
        super().__init__(kernel, width)
        self.rows, self.panels = map(self._as_words, kernel.call.args[:2])

    def _as_words(self, operand: ir.Var) -> tirx.Buffer:
        array, group = self.kernel.memory[operand], group_of(self.kernel.call)
        dtype = f"int{word_bits(str(operand.ty.dtype), group)}"
        words = loops.buffer(f"{array.name}_words", (ix.div(array.shape[0], group),), dtype)
        self.e.add(tirx.DeclBuffer(words, data=array.data))
        return words

    def _read(self, position: int, at: Coord) -> Vector:
        return self.e.get((self.rows, self.panels)[position], at)


class Int4Operands(Operands):
    """Loads 4-bit weights, stored with two rows in each byte and a scale for each group of rows."""

    def right(self, start: Dim, k: Dim, column: Coord) -> Vector:
        # Written this way, LLVM can tell which half of a byte each unrolled step takes.
        row = as_expr(ix.add(ix.mul(ix.div(start, 4 * self.width), 4), k))
        pair = self.e.get(self.panels, ix.add(column, (row >> as_expr(1)) * self.width))
        pair = vec.cast(pair, "int32")
        shift = vec.splat(vec.cast((row & as_expr(1)) * 4, "int32"), ix.lane_count(pair))
        quantized = self.e.keep(vec.cast((pair >> shift) & vec.like(15, pair), self.kernel.dtype))
        group = row >> as_expr(INT4_GROUP.bit_length() - 1)
        scale = self.e.keep(self._read(3, ix.add(column, group * self.width)))
        return quantized * scale + self.e.keep(scale * -8.0)

    def prefetch(self, at: Dim) -> None:
        self.e.prefetch(self.panels, ix.div(at, 2))


def operands_of(kernel: CpuKernel, width: int) -> Operands:
    if group_of(kernel.call) > 1:
        return DotOperands(kernel, width)
    return (Int4Operands if kernel.call.args[3:] else Operands)(kernel, width)
