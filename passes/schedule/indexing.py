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
_LONG_ROW = 32  # elements; shorter rows are better left to fuse with their readers
_LONG_BAG = 128  # terms; a longer sum needs the accuracy of the reduction kernel


def _is_small(value: Value) -> bool:
    return is_static(shape(value)) and numel(shape(value)) < _SMALL


def _gathers_rows(value: Value, depth: int = 6) -> bool:
    """Tells whether a gather along an axis but the last is among a value's fusible producers."""
    call = rewriter().producers.get(value)
    if call is None or not (depth and is_pointwise(call) and rewriter().used_once(value)):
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
    (_, size, inner), (lines, count, columns) = shape(x), shape(positions)
    if not (is_one(lines) and is_one(columns)) or typical(inner) < SHORT_ROW:
        return None
    is_sparse = isinstance(count, int) and count < typical(size)
    if is_sparse or _is_small(updates) or not _gathers_rows(updates):
        return None
    groups = emit(counting_sort(R.reshape(positions, (count,)), ops.shape_operand((size,))))
    edges = R.reshape(groups[0], (1, size + 1))
    return segment_reduce(x, edges, updates, groups[1], kind=call.attrs["kind"])


@rule("sum", "mean")
def sum_of_embeddings(call: ir.Call) -> Value | None:
    """Computes a short sum of gathered rows as an embedding bag, whose kernel prefetches them."""
    (terms,), axes = call.args, reduced_axes(call)
    if dtype(call) not in WIDE_FLOATS or list(axes) != [rank(terms) - 2]:
        return None
    *batch, length, inner = shape(terms)
    if not (isinstance(length, int) and 1 < length <= _LONG_BAG and typical(inner) >= _LONG_ROW):
        return None
    if _is_small(terms) or not _gathers_rows(terms):
        return None
    bags = numel(batch)
    rows = shapes.reshape(terms, (bags * length, inner))
    total = segments.reduce("sum", rows, P.mul(shapes.iota(bags + 1), length), 0)
    return shapes.reshape(P.div(total, length) if op_name(call) == "mean" else total, shape(call))


@rule(ops.CHECK.name)
def check_without_copy(call: ir.Call) -> Value | None:
    """Lets the readers of a large checked tensor read the original, once the check has run."""
    if _is_small(call):
        return None
    return movement.AFTER(call.args[0], check_in_place(*call.args, **dict(call.attrs.items())))


def _check_of(value: Value) -> ir.Call | None:
    """Returns the call that checks `value`, if that is a tensor of checked indices."""
    after = producer(value, movement.AFTER.name)
    check = producer(value if after is None else after.args[1], ops.CHECK.name, check_in_place.name)
    return check if check is not None and check.attrs["code"] == "E_ILLEGAL_ADDRESS" else None


def _guards_of(value: Value, depth: int = 8) -> set[Value]:
    """Returns the checked indices from which elementwise operators and views compute `value`."""
    if _check_of(value) is not None:
        return {value}
    call = rewriter().producers.get(value)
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
    """Tells whether a value would have to be copied, although a `take` could read through it."""
    if (call := producer(value, "reshape")) is not None:
        return _is_view(call.args[0])
    return producer(value, *movement.VIEWS) is not None


@rule("take")
def gather_single_elements(call: ir.Call) -> Value | None:
    """Gives a large gather at checked indices its own kernel, which may also do the checking."""
    source, indices = call.args
    if int(call.attrs.axis or 0) % rank(source) < rank(source) - 1 or not is_float(dtype(call)):
        return None
    if not rank(indices) or typical(shape(indices)[-1]) < _LONG_ROW or _is_view(source):
        return None
    if _is_small(call) or is_empty(shape(source)):
        return None
    guards = _guards_of(indices)
    check = _check_of(*guards) if len(guards) == 1 and rank(source) == 1 else None
    checked = None if check is None else check.args[0]
    if check is None or dtype(checked) != "int64" or not same_shape(shape(checked), shape(call)):
        return gather(source, indices) if guards and rank(call) > 1 else None
    return gather(source, _unguarded(indices, *guards), *check.args, **dict(check.attrs.items()))
