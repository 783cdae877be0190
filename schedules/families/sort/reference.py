"""The references of the selection operators, which merge sort every row in full."""

from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import emit, shape, size_tensor
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.loops import Loops, Variable, custom_kernel, load
from tessera_tvm.ir.types import Dim, Value, as_expr, numel, type_shape
from tessera_tvm.schedules.families.sort.operators import NTH_ELEMENT, sort_keys


def _merge_runs(
    loops: Loops, keys: tirx.Buffer, source: tirx.Buffer, target: tirx.Buffer, row: Dim, width: Dim
) -> None:
    """Writes the loops that merge each pair of adjacent sorted runs of `width` positions."""
    size = keys.shape[1]
    with loops.range((size + 2 * width - 1) // (2 * width), "pair") as pair:
        start = loops.let(pair * 2 * width, "start")
        middle = loops.let(tirx.min(start + width, size), "middle")
        stop = loops.let(tirx.min(start + 2 * width, size), "stop")
        heads = loops.local("heads", "int64", 2)
        loops.store(heads, as_expr(start), 0)
        loops.store(heads, as_expr(middle), 1)
        with loops.range(stop - start, "k") as k:
            left, right = (loops.let(load(heads, side), "head") for side in (0, 1))
            a, b = (loops.let(load(source, row, tirx.min(i, size - 1))) for i in (left, right))
            in_order = tirx.Or(right >= stop, load(keys, row, a) <= load(keys, row, b))
            with loops.when(tirx.And(left < middle, in_order)):
                loops.store(target, a, row, start + k)
                loops.store(heads, left + 1, 0)
            with loops.otherwise():
                loops.store(target, b, row, start + k)
                loops.store(heads, right + 1, 1)


def _merge_sort(loops: Loops, keys: tirx.Buffer, order: tirx.Buffer, spare: tirx.Buffer) -> None:
    rows, size = keys.shape
    with loops.range(rows, "row", parallel=True) as row:
        with loops.range(size) as i:
            loops.store(order, as_expr(i), row, i)
        width = Variable(loops, "width", 1)
        with loops.loop_while(width.get() < size):
            for source, target in ((order, spare), (spare, order)):
                _merge_runs(loops, keys, source, target, row, loops.let(width.get(), "run"))
                width.set(width.get() * 2)


def reference(call: ir.Call) -> list[Value]:
    x, result = call.args[0], type_shape(ops.result_types(call)[0])
    table = rows, size = numel(shape(x)[:-1]), shape(x)[-1]
    keys = R.astype(sort_keys(x), "int64")
    keys = R.reshape(R.bitwise_not(keys) if call.attrs["descending"] else keys, table)
    order, _ = custom_kernel("argsort", [keys], [(table, "int64")] * 2, _merge_sort, "argsort")
    starts = R.arange(as_expr(0), as_expr(rows), as_expr(1), "int64")
    starts = emit(R.multiply(R.reshape(starts, (rows, 1)), size_tensor([size])))

    def pick(source: Value, columns: Value) -> Value:
        return R.take(R.reshape(source, [rows * size]), R.add(starts, columns), 0, mode="clip")

    if op_name(call) == NTH_ELEMENT.name:
        positions = emit(pick(order, R.reshape(call.args[1], (rows, 1))))
    else:
        bounds = [as_expr(0)], [as_expr(result[-1])]
        positions = emit(R.strided_slice(order, [1], *bounds, assume_inbound=True))
        positions = emit(R.reshape(positions, (rows, result[-1])))
    return [R.reshape(pick(x, positions), result), R.reshape(positions, result)]
