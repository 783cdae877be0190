"""Chooses how a CPU runs gathers, scatters, sums of gathered rows, and the guards on indices."""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import segments, shapes
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit, producer, rank, shape
from tessera_tvm.ir.graph import op_name, operands, reduced_axes, substitute
from tessera_tvm.ir.types import (
    WIDE_FLOATS,
    Value,
    is_empty,
    is_float,
    is_one,
    is_static,
    numel,
    same_shape,
)
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.common.kernel import is_pointwise
from tessera_tvm.schedules.families.check import check_in_place
from tessera_tvm.schedules.families.counting_sort import counting_sort
from tessera_tvm.schedules.families.gather import gather
from tessera_tvm.schedules.families.scatter.operators import SHORT_ROW, scatter
from tessera_tvm.schedules.families.segments import segment_reduce
from tessera_tvm.schedules.plan import typical

_SMALL = 1 << 13  # elements; for fewer, another kernel costs more than it saves
_LONG_BAG = 128  # terms; a longer sum needs the accuracy of the reduction kernel


def _gathers_rows(value: Value, depth: int = 6) -> bool:
    """Tells whether a gather along an axis but the last is among a value's fusible producers."""
    call = rewriter().producers.get(value)
    if not depth or not is_pointwise(call) or not rewriter().used_once(value):
        return False
    if op_name(call) == "take":
        return int(call.attrs.axis or 0) % rank(call.args[0]) < rank(call.args[0]) - 1
    return any(_gathers_rows(x, depth - 1) for x in operands(call))


@rule(scatter.name)
def scatter_as_segments(call: ir.Call) -> Value | None:
    """Groups gathered rows by destination, so that only their sources are accessed at random.

    The sort is stable, so each element still gets its updates in order.
    """
    x, positions, updates = call.args
    (outer, size, inner), (lines, count, columns) = shape(x), shape(positions)
    if not (is_one(lines) and is_one(columns)) or typical(inner) < SHORT_ROW:
        return None
    few = numel(map(typical, (outer, count, inner))) < _SMALL or typical(count) < typical(size)
    if few or not _gathers_rows(updates):
        return None
    groups = emit(counting_sort(R.reshape(positions, (count,)), ops.shape_operand([size])))
    edges = R.reshape(groups[0], (1, size + 1))
    return segment_reduce(x, edges, updates, groups[1], kind=call.attrs["kind"])


@rule("sum", "mean")
def sum_of_embeddings(call: ir.Call) -> Value | None:
    """Computes a short sum of gathered rows as an embedding bag, whose kernel prefetches them."""
    (terms,), axes = call.args, reduced_axes(call)
    if dtype(call) not in WIDE_FLOATS or list(axes) != [rank(terms) - 2]:
        return None
    *batch, length, inner = shape(terms)
    if not (isinstance(length, int) and 1 < length <= _LONG_BAG and typical(inner) >= SHORT_ROW):
        return None
    if numel(map(typical, shape(terms))) < _SMALL or not _gathers_rows(terms):
        return None
    bags = numel(batch)
    edges, rows = (
        P.mul(shapes.iota(bags + 1), length),
        shapes.reshape(terms, (bags * length, inner)),
    )
    total = segments.reduce("sum", rows, edges, 0)
    return shapes.reshape(P.div(total, length) if op_name(call) == "mean" else total, shape(call))


@rule(ops.CHECK.name)
def check_without_copy(call: ir.Call) -> Value | None:
    """Lets the readers of a large checked tensor read the original, once the check has run."""
    if isinstance(count := numel(shape(call)), int) and count < _SMALL:
        return None
    return movement.AFTER(call.args[0], check_in_place(*call.args, **dict(call.attrs.items())))


def _guards_of(value: Value, depth: int = 8) -> set[Value]:
    """Returns the checked tensors from which elementwise operators and views compute `value`."""
    call = rewriter().producers.get(value)
    if op_name(call) in (ops.CHECK.name, movement.AFTER.name):
        return {value}
    if not depth or not is_pointwise(call) or op_name(call) == "take":
        return set()
    return set().union(*(_guards_of(x, depth - 1) for x in operands(call)))


def _unguarded(value: Value, guard: Value) -> Value:
    """Computes `value` again, from the operand of `guard` in place of its result."""
    if not _guards_of(value):
        return value
    call = rewriter().producers[value]
    if value.same_as(guard):
        return call.args[0]
    return emit(substitute(call, {x: _unguarded(x, guard) for x in operands(call)}))


def _is_view(value: Value) -> bool:
    call = rewriter().producers.get(value)
    return _is_view(call.args[0]) if op_name(call) == "reshape" else op_name(call) in movement.VIEWS


@rule("take")
def gather_single_elements(call: ir.Call) -> Value | None:
    """Gives a large gather at checked indices its own kernel, which may also do the checking."""
    source, indices = call.args
    if int(call.attrs.axis or 0) % rank(source) < rank(source) - 1 or not is_float(dtype(call)):
        return None
    if not rank(indices) or typical(shape(indices)[-1]) < 4 * SHORT_ROW or _is_view(source):
        return None
    if (is_static(shape(call)) and numel(shape(call)) < _SMALL) or is_empty(shape(source)):
        return None
    guards = _guards_of(indices)
    after = producer(*guards, movement.AFTER.name) if len(guards) == 1 else None
    is_alike = (
        after is not None and dtype(after) == "int64" and same_shape(shape(after), shape(call))
    )
    if not is_alike or rank(source) > 1:
        return gather(source, indices) if guards and rank(call) > 1 else None
    check = rewriter().producers[after.args[1]]
    return gather(source, _unguarded(indices, *guards), *check.args, **dict(check.attrs.items()))
