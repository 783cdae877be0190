"""Helpers for tensors of positions along one axis."""

from tvm.relax import op as R

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.promotion import Operand, add, ge, lt, sub, where
from tessera_tvm.ir.builder import emit, rank, shape
from tessera_tvm.ir.types import Dim, Value


def within(x: Value, start: Operand, stop: Operand) -> Value:
    """Tests `start <= x < stop` for each element."""
    x = emit(x)
    return emit(R.logical_and(ge(x, start), lt(x, stop)))


def along(x: Value, axis: int, full_rank: int) -> Value:
    """Appends unit axes to `x`, so that it lines up with `axis` of a tensor of `full_rank`."""
    x = emit(x)
    return shapes.reshape(x, (*shape(x), *[1] * (full_rank - axis - rank(x)))) if rank(x) else x


def wrap_negative(index: Value, size: Operand) -> Value:
    """Adds `size` to each negative index, which counts from the end of its axis."""
    return where(lt(index, 0), add(index, size), index)


def diagonal_numbers(rows: Dim, columns: Dim) -> Value:
    """Returns the matrix of column minus row: 0 on the main diagonal, and positive above it."""
    return sub(shapes.iota(columns), shapes.iota(rows, 1))
