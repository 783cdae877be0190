"""Lets a CPU matmul read its operands in place, where packing one beforehand would not pay.

That is so if the right operand is known only at run time, or if the result has only a few columns.
Transposes, slices and broadcasts then become strides, and a deep K is split among threads.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir import evaluate, ops
from tessera_tvm.ir.builder import dtype, emit, producer, scalar, shape
from tessera_tvm.ir.graph import dims, op_name, permutation
from tessera_tvm.ir.types import (
    Dim,
    Shape,
    Value,
    is_empty,
    is_float,
    is_one,
    matching_axes,
    numel,
    same_dim,
    simplify,
    working_dtype,
)
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.passes.schedule.dot_products import microkernel_for
from tessera_tvm.schedules.common import ix, movement
from tessera_tvm.schedules.cpu.pieces import TASKS
from tessera_tvm.schedules.families.gemm.cpu_skinny import MAX_ROWS, TERMS_PER_ROW
from tessera_tvm.schedules.families.gemm.operators import SKINNY_MATMUL, STRIDED_MATMUL
from tessera_tvm.schedules.families.gemm.strided import View
from tessera_tvm.schedules.plan import typical

# These depend on no target, since they decide the order in which terms are added.
_SHORTEST_SPLIT = 512
_SPLIT_WORK = 1 << 16  # the fewest multiply-adds in a split
_FEW_COLUMNS = 4


def _stored(value: Value) -> View:
    sizes = shape(value)
    return View(value, 0, tuple(numel(sizes[axis + 1 :]) for axis in range(len(sizes))))


def _reshaped(view: View, old: Shape, new: Shape) -> View | None:
    """Returns the view in another shape, or None if that merges axes which lie apart."""
    strides: list[Dim] = []
    for ours, theirs in matching_axes(old, new):
        axes = [x for x in zip(old[ours], view.strides[ours], strict=True) if not is_one(x[0])]
        pairs = pairwise(axes)
        if not all(same_dim(outer, size * inner) for (_, outer), (size, inner) in pairs):
            return None
        sizes, step = new[theirs], axes[-1][1] if axes else 1
        strides += [simplify(numel(sizes[n + 1 :]) * step) for n in range(len(sizes))]
    return replace(view, strides=tuple(strides))


def _broadcast(view: View, old: Shape, rank: int) -> View:
    kept = (0 if is_one(size) else x for size, x in zip(old, view.strides, strict=True))
    return replace(view, strides=(*[0] * (rank - len(old)), *kept))


def _view(value: Value) -> View:
    """Traces a value back through the operators that strides can express."""
    call = producer(value, "permute_dims", "reshape", "broadcast_to", "strided_slice")
    if call is None or not movement.is_supported(call):
        return _stored(value)
    if isinstance(call.args[0], ir.GenericConst):  # it is an immediate, and has no address
        return _stored(value)
    name, view, sizes = op_name(call), _view(call.args[0]), shape(call.args[0])
    if name == "permute_dims":
        return replace(view, strides=tuple(view.strides[axis] for axis in permutation(call)))
    if name == "reshape":
        return _reshaped(view, sizes, shape(call)) or _stored(value)
    if name == "broadcast_to":
        return _broadcast(view, sizes, len(shape(call)))
    axes, starts, _, *steps = (dims(arg) for arg in call.args[1:])
    offset, strides = view.offset, list(view.strides)
    for axis, start, step in zip(axes, starts, steps[0] if steps else [1] * len(axes), strict=True):
        offset, strides[axis] = offset + start * strides[axis], strides[axis] * step
    return View(view.source, offset, tuple(strides))


def _matrices(value: Value, rank: int, row_major: bool = False) -> View:
    """Returns a view whose rows or columns are contiguous. Failing that, the value is stored."""
    value = emit(value)
    view, (rows, columns) = _view(value), shape(value)[-2:]
    down, across = view.strides[-2:]
    # An axis of one element may have any stride, so the other axis decides the order.
    if is_one(columns) and not is_one(rows):
        down, across = (1, 0) if is_one(down) and not row_major else (down, 1)
    elif is_one(rows) and not is_one(across) and not is_one(columns):
        down = 1
    elif is_one(rows):
        across = 1
    if not (is_one(across) or (is_one(down) and not row_major)):
        view = _stored(value)
        down, across = view.strides[-2:]
    batch = _broadcast(view, shape(value), rank).strides[:-2]
    return replace(view, strides=(*batch, down, across))


def _transposed(value: Value) -> Value:
    last = len(shape(value)) - 1
    return emit(R.permute_dims(value, (*range(last - 1), last, last - 1)))


@dataclass(frozen=True)
class _Product:
    """A matmul of `left` and `right`, with a result of the shape (*batch, m, n)."""

    left: Value
    right: Value
    batch: Shape
    m: Dim
    n: Dim
    k: Dim

    def transposed(self) -> "_Product":
        operands = _transposed(self.right), _transposed(self.left)
        return _Product(*operands, self.batch, self.n, self.m, self.k)

    def view(self, operand: Value, row_major: bool = False) -> View:
        return _matrices(operand, len(self.batch) + 2, row_major)

    def is_skinny(self) -> bool:
        if not isinstance(self.m, int):
            return False
        if self.view(self.right).is_row_major:
            return self.m <= MAX_ROWS // 2 and typical(self.n) >= 16
        long = typical(self.k) >= TERMS_PER_ROW * max(self.m, 2)
        return long and self.m <= MAX_ROWS and not context().target.strict

    def split_length(self, skinny: bool) -> Dim:
        """Returns the terms in each split of K, which is all of them if the result has the work."""
        m, n, k = map(typical, (self.m, self.n, self.k))
        batch = numel(size for size in self.batch if isinstance(size, int))
        shortest = max(_SHORTEST_SPLIT, _SPLIT_WORK // (m * n))
        if not skinny:
            tasks, enough = ix.ceil_div(m, 128) * ix.ceil_div(n, 128), TASKS // 4
            shortest *= 1 if k >= 4 * shortest else 4
        elif self.view(self.right).is_row_major:
            tasks, enough, shortest = ix.ceil_div(n, 512), TASKS, max(64, _SPLIT_WORK // (m * n))
        else:
            tasks, enough = ix.ceil_div(n, 4), TASKS
        if context().target.strict or batch * tasks >= enough:
            return self.k
        if not isinstance(self.k, int):
            is_small = isinstance(self.m * self.n * numel(self.batch), int)
            return 2 * ix.ceil_div(shortest, 16) * 16 if is_small else self.k
        splits = min(k // shortest, ix.ceil_div(TASKS, batch * tasks))
        return k if splits < 2 else ix.ceil_div(k, 16 * splits) * 16

    def compute(self, skinny: bool, result_dtype: str) -> Value:
        right, wide = self.view(self.right), working_dtype(dtype(self.left))
        if skinny:
            left = self.view(self.left, row_major=not right.is_row_major)
        else:  # each element on the left is loaded many times, so it is converted beforehand
            left = self.view(self.left if wide == dtype(self.left) else R.astype(self.left, wide))
        length, sizes = self.split_length(skinny), (*self.batch, self.m, self.n)
        if is_split := not same_dim(length, self.k):
            sizes = (simplify((self.k + length - 1) // length), *sizes)
            left = replace(left, strides=(length * left.strides[-1], *left.strides))
            right = replace(right, strides=(length * right.strides[-2], *right.strides))
        lists = ops.shape_operand(sizes), ops.shape_operand((length, self.k))
        result = (SKINNY_MATMUL if skinny else STRIDED_MATMUL)(
            *(left.source, right.source, *lists, left.layout, right.layout),
            dtype=working_dtype(result_dtype) if is_split else result_dtype,
        )
        return emit(R.astype(R.sum(result, 0), result_dtype) if is_split else result)


def _product(call: ir.Call) -> _Product:
    """Describes a matmul. With one right matrix, the batch becomes part of M."""
    (left, right), (*batch, m, n), k = call.args, shape(call), shape(call.args[0])[-1]
    if batch and is_one(numel(shape(right)[:-2])):
        batch, m = [], numel((*batch, m))
        left, right = emit(R.reshape(left, (m, k))), emit(R.reshape(right, (k, n)))
    return _Product(left, right, tuple(batch), m, n, k)


@rule("matmul")
def strided_matmul(call: ir.Call) -> Value | None:
    kinds = {dtype(x) for x in call.args}
    if len(kinds) > 1 or any(is_empty(shape(x)) for x in call.args):
        return None
    if not all(is_float(x) or x in ("int32", "int64") for x in (*kinds, dtype(call))):
        return None
    product, is_weight = _product(call), evaluate.literal(call.args[1]) is not None
    is_vector = is_one(product.m) or is_one(product.n)
    needs_tiles = bool(context().hint(call.span).tile) and not is_vector
    is_outer = is_one(product.k) and not (product.batch or is_weight or needs_tiles)
    if is_outer and kinds == {dtype(call)}:
        # An outer product is elementwise. Adding zero turns -0.0 into 0.0, as a sum of terms does.
        terms = R.multiply(product.left, product.right)
        return R.reshape(R.add(terms, scalar(0, dtype(call))), shape(call))
    most_columns = _FEW_COLUMNS if is_weight else MAX_ROWS // 2
    if isinstance(product.n, int) and product.n <= min(most_columns, typical(product.m)):
        flipped = product.transposed()
        if flipped.is_skinny() and not needs_tiles:
            return R.reshape(_transposed(flipped.compute(True, dtype(call))), shape(call))
    if is_weight and is_float(dtype(call)):
        return None
    skinny = product.is_skinny() and not needs_tiles
    if not skinny and (is_vector or microkernel_for(call).k > 1):
        return None
    return R.reshape(product.compute(skinny, dtype(call)), shape(call))
