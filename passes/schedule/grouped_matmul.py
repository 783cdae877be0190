"""Finds grouped matmuls on a CPU, and packs their weights as the kernel reads them."""

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.frontends.ops import indexing, scatter, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir import evaluate, ops
from tessera_tvm.ir.builder import dtype, emit, producer, rank, shape
from tessera_tvm.ir.graph import permutation
from tessera_tvm.ir.types import Value, is_empty, is_float, numel, same_shape
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.families.counting_sort import counting_sort
from tessera_tvm.schedules.families.grouped_matmul import (
    GROUPED_MATMUL,
    grouped_matmul,
    is_packed,
    panel_width,
)


def _gathered_matrices(value: Value) -> tuple[Value, Value, bool] | None:
    """Matches `weights[ids]`, and returns the weights, the ids and whether it is transposed."""
    swap = producer(value, "permute_dims")
    if swap is not None:
        *batch, rows, columns = range(rank(value))
        inner = _gathered_matrices(swap.args[0])
        is_transpose = permutation(swap) == (*batch, columns, rows)
        return (inner[0], inner[1], not inner[2]) if inner and is_transpose else None
    take = producer(value, "take")
    if take is None or rank(take.args[0]) != 3 or int(take.attrs.axis or 0) % 3:
        return None
    return (take.args[0], take.args[1], False) if evaluate.literal(take.args[0]) else None


def _by_expert(x: Value, weights: Value, ids: Value) -> Value:
    """Multiplies each matrix of `x` by `weights[ids]`, which has the same batch axes."""
    (groups, depth, columns), count, height = shape(weights), numel(shape(ids)), shape(x)[-2]
    found = emit(counting_sort(shapes.flatten(ids), ops.shape_operand((groups,))))
    ends, order = P.mul(shapes.narrow(found[0], 0, 1, groups), height), emit(found[1])
    x = shapes.reshape(shapes.broadcast_to(x, (*shape(ids), height, depth)), (count, height, depth))
    rows = shapes.reshape(indexing.lookup(x, order, 0), (count * height, depth))
    results = shapes.reshape(grouped_matmul(rows, weights, ends), (count, height, columns))
    places = scatter.scatter(order, order, shapes.iota(count), 0, None)
    return shapes.reshape(indexing.lookup(results, places, 0), (*shape(ids), height, columns))


@rule("matmul")
def group_by_expert(call: ir.Call) -> Value | None:
    """Sorts the rows that are multiplied by gathered weights, instead of copying the weights."""
    if context().opt_level < 2 or not isinstance(context().target, CpuTarget):
        return None
    if GROUPED_MATMUL.switch(grouped_matmul.name) in context().disabled:
        return None  # the reference has a matmul for each group, however many there are
    if not is_float(dtype(call)) or any(is_empty(shape(x)) for x in call.args):
        return None
    for on_left, (x, gathered) in enumerate((call.args, list(call.args)[::-1])):
        if dtype(x) != dtype(call) or (found := _gathered_matrices(gathered)) is None:
            continue
        weights, ids, transposed = found
        if dtype(weights) == dtype(call) and same_shape(shape(ids), shape(call)[:-2]):
            weights = shapes.swap_axes(weights, 1, 2) if transposed != on_left else weights
            if not on_left:
                return _by_expert(x, weights, ids)
            return shapes.swap_axes(_by_expert(shapes.swap_axes(x, -1, -2), weights, ids), -1, -2)
    return None


@rule(grouped_matmul.name, required=True)
def pack_groups(call: ir.Call) -> Value | None:
    (x, weights, ends), target = call.args, context().target
    if is_packed(call) or not isinstance(target, CpuTarget):
        return None
    columns = shape(weights)[2]
    panels = movement.PACK(weights, width=panel_width(target, dtype(call), columns))
    return grouped_matmul(P.widen(x), panels, ends, columns=columns)
