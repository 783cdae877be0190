"""Stores an embedding table only once if it is also the weight of a GEMM, as in a language model.

The GEMM reads all of the table and needs it packed. A lookup reads a few rows, so it can afford to
collect them from the panels.
"""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import emit, shape
from tessera_tvm.ir.equal_weights import EqualWeights
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Value, numel
from tessera_tvm.ir.weight_layout import weights_of
from tessera_tvm.ir.weights import Weight
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.passes.schedule.packing import in_whole_groups, packed
from tessera_tvm.runtime.weight_ops import Pack
from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.families.segments import segment_reduce

# With a smaller table there is little to save, and the GEMM is too short to hide slower lookups.
_MIN_ROWS = 256
_MIN_BYTES = 64 << 10
_GROUPS = 1, 2, 4  # how many elements along K a micro-kernel may take in one step


def _takes_rows(call: ir.Call) -> bool:
    return op_name(call) == "take" and call.attrs.axis in (0, -2) and call.attrs.mode == "clip"


def _only_looks_up(table: Value) -> bool:
    """Tells whether a table is used only to look up rows, and at most as many as it has.

    Sums of rows do not count, since their kernel prefetches each row as a whole.
    """
    graph = rewriter().graph
    calls: list[ir.Call] = [graph.values.get(user) for user in graph.users.get(table, [None])]
    if not all(map(_takes_rows, calls)):
        return False
    counts = (numel(n for n in shape(x.args[1]) if isinstance(n, int)) for x in calls)
    has_sums = any(op_name(x) == segment_reduce.name for x in graph.values.values())
    return sum(counts) <= shape(table)[0] and not has_sums


def _group_of(panels: Weight, table: Weight) -> int | None:
    """Returns the group with which packing a table's transpose gives the shape of `panels`."""
    (count, length), width = table.shape, panels.shape[-1]
    groups = (n for n in _GROUPS if panels.shape[:-1] == (-(-count * n // width), -(-length // n)))
    return next(groups, None)


def _find_panels(table: Value, weight: Weight) -> Value | None:
    """Returns the weight of a GEMM, in any function, that is the table's transpose packed."""
    driver, equal = rewriter(), EqualWeights()
    for name, panels in weights_of(driver.blocks.get(), driver.weights).items():
        is_packed = isinstance(panels.make, Pack) and panels.dtype == weight.dtype
        if is_packed and (group := _group_of(panels, weight)):
            matrix = in_whole_groups(emit(R.permute_dims(table, (1, 0))), -2, group)
            ours = evaluate.weight(packed(matrix, panels.shape[-1] // group, group))
            if ours and equal.first(ours) is equal.first(panels):
                return driver.weight(panels, name)
    return None


@rule("take")
def gather_from_panels(call: ir.Call) -> Value | None:
    driver, (table, indices) = rewriter(), call.args
    weight = evaluate.literal(table)
    if not weight or len(weight.shape) != 2 or not _takes_rows(call):
        return None
    count, length = weight.shape
    if count < _MIN_ROWS or weight.nbytes <= _MIN_BYTES:
        return None
    if (key := ("panels", table)) not in driver.notes:
        found = _find_panels(table, weight) if _only_looks_up(table) else None
        driver.notes[key] = False if found is None else found
    if (panels := driver.notes[key]) is False:
        return None
    group = _group_of(driver.weight_of[panels], weight)
    return movement.TAKE_PACKED(panels, indices, count=count, length=length, group=group)
