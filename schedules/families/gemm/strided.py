"""Describes a matmul whose operands are read in place, whatever their strides.

After `(left, right, result shape)`, its operator takes three lists of sizes: the terms of one split
of K and those of all K, and then each operand's offset and strides. If K is split, the result's
first axis counts the splits, and a later kernel adds them up.
"""

from dataclasses import dataclass

from tvm import ir

from tessera_tvm.base.target import Target
from tessera_tvm.base.tuning_records import Key
from tessera_tvm.ir import ops
from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.types import Dim, Shape, Value, is_one, numel, same_dim, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, casts, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.panel_sweep import Operand
from tessera_tvm.schedules.families.gemm.problem import matmul_key


@dataclass(frozen=True)
class View:
    """A batch of matrices within a stored tensor. Strides count elements."""

    source: Value
    offset: Dim
    strides: Shape

    @property
    def layout(self) -> Value:
        return ops.shape_operand((self.offset, *self.strides))

    @property
    def is_row_major(self) -> bool:
        return is_one(self.strides[-1])

    def transposed(self) -> "View":
        return View(self.source, self.offset, (*self.strides[:-2], *self.strides[:-3:-1]))


class Matrix:
    """Loads from one matrix of a view, within a kernel."""

    def __init__(self, kernel: CpuKernel, view: View, batch: tuple[Coord, ...]) -> None:
        self.kernel, self.view, start = kernel, view, view.offset
        for coord, stride in zip(batch, view.strides[:-2], strict=True):
            start = ix.add(start, ix.mul(coord, stride))
        self.start = kernel.e.let(start, "matrix")
        self.operand = Operand(kernel.memory[view.source], str(view.source.ty.dtype))

    def offset(self, row: Coord, column: Coord) -> Coord:
        down, across = map(ix.mul, (row, column), self.view.strides[-2:])
        return ix.add(ix.add(down, self.start), across)

    def get(self, row: Coord, column: Coord) -> Vector:
        stored = self.kernel.e.get(self.operand.array, self.offset(row, column))
        return vec.cast(casts.from_storage(stored, self.operand.dtype), self.kernel.dtype)


class StridedGemm:
    """The sizes and the operands of a strided matmul. `item` is a position in the batch."""

    def __init__(self, call: ir.Call) -> None:
        self.result, self.dtype = type_shape(call.ty), str(call.args[1].ty.dtype)
        (self.k, self._all_k), *layouts = (dims(x.values) for x in call.args[3:])
        pairs = zip(call.args, layouts, strict=False)
        self.left, self.right = (View(x, layout[0], tuple(layout[1:])) for x, layout in pairs)
        self.batch, self.m, self.n = numel(self.result[:-2]), *self.result[-2:]

    def matrices(self, kernel: CpuKernel, item: Dim) -> tuple[Matrix, Matrix]:
        batch = ix.unravel(item, self.result[:-2])
        return Matrix(kernel, self.left, batch), Matrix(kernel, self.right, batch)

    def terms(self, item: Dim) -> Dim:
        """Returns an item's length along K, which may be less than `k` in the last split."""
        if same_dim(self._all_k, self.k * self.result[0]) or same_dim(self._all_k, self.k):
            return self.k
        split = ix.div(item, numel(self.result[1:-2]))
        return ix.min(self._all_k - ix.mul(split, self.k), self.k)

    def result_index(self, item: Dim, row: Dim, column: Coord) -> Index:
        return Index.in_row(self.result, ix.add(ix.mul(item, self.m), row), column)

    def key(self, target: Target, op: str = "matmul") -> Key:
        orders = "".join("n" if x.is_row_major else "t" for x in (self.left, self.right))
        return matmul_key(self.batch, self.m, self.n, self.k, self.dtype, target, f"{op}({orders})")
