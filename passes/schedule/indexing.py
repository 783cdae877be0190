"""Chooses how a CPU runs scatters and the guards on their indices."""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import emit, shape
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Value, is_one, numel
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.common.kernel import is_pointwise
from tessera_tvm.schedules.families.check import check_in_place
from tessera_tvm.schedules.families.counting_sort import counting_sort
from tessera_tvm.schedules.families.scatter.operators import scatter
from tessera_tvm.schedules.families.segments import segment_reduce
from tessera_tvm.schedules.plan import typical

_SMALL = 1 << 13  # elements; for fewer, another kernel costs more than it saves
_SHORT_ROW = 8  # elements; sorting an update costs about as much as applying this many


@rule(scatter.name)
def scatter_as_segments(call: ir.Call) -> Value | None:
    """Groups many rows of updates by destination, so that threads can share the destinations.

    The sort is stable, so each element still gets its updates in order.
    """
    x, positions, updates = call.args
    (outer, size, inner), (lines, count, columns) = shape(x), shape(positions)
    if not (is_one(lines) and is_one(columns)) or typical(inner) < _SHORT_ROW:
        return None
    elements = numel(map(typical, (outer, count, inner)))
    if elements < _SMALL or 8 * typical(count) < typical(size):
        return None
    groups = emit(counting_sort(R.reshape(positions, (count,)), ops.shape_operand([size])))
    edges = R.reshape(groups[0], (1, size + 1))
    return segment_reduce(x, edges, updates, groups[1], kind=call.attrs["kind"])


def _is_stored(value: Value) -> bool:
    """Tells whether a value is a view of a tensor that is in memory anyway."""
    call = rewriter().producers.get(value)
    return _is_stored(call.args[0]) if op_name(call) in movement.SOURCES else not is_pointwise(call)


@rule(ops.CHECK.name)
def check_without_copy(call: ir.Call) -> Value | None:
    """Lets the readers of a large checked tensor read the original, once the check has run."""
    value, count = call.args[0], numel(shape(call))
    if (isinstance(count, int) and count < _SMALL) or not _is_stored(value):
        return None
    return movement.AFTER(value, check_in_place(*call.args, **dict(call.attrs.items())))
