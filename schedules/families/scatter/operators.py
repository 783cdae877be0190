"""The scatter operator, and its reference."""

from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.ir import combiners
from tessera_tvm.ir.builder import dtype, emit, shape, size_tensor
from tessera_tvm.ir.loops import Loops, custom_kernel, load
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Dim, Value, as_expr, is_one, numel
from tessera_tvm.schedules.common import Vector, casts, ix, vec

KINDS = ("last", "sum", "prod", "max", "min")
SHORT_ROW = 8  # elements; finding an update's task costs about as much as applying this many

# `scatter(x, positions, updates, kind=...)` returns x, of shape (outer, size, inner), after
# combining each `updates[o, k, j]` into `x[o, positions[o, k, j], j]` in the order of k. A kernel
# may regroup a long reduction. The int64 positions may broadcast along their first and last axes,
# and are clamped into range. Only the kind "last" takes bools and 16-bit floats.
scatter = Operator("scatter", lambda call: call.args[0].ty)


def combine(kind: str, total: Vector, update: Vector) -> Vector:
    """Applies one update to a scalar or a vector. NaN propagates, and a tie keeps `total`."""
    update = vec.splat(update, ix.lane_count(total))
    if kind == "last":
        return update
    if kind in ("sum", "prod"):
        return (vec.add if kind == "sum" else vec.multiply)(total, update)
    return (vec.maximum if kind == "max" else vec.minimum)(update, total)


def _along_one_axis(call: ir.Call) -> tuple[Value, Value, Value]:
    """Returns the operands, reshaped so that one list of positions serves every line."""
    x, positions, updates = call.args
    (outer, size, inner), (lines, count, columns) = shape(x), shape(positions)
    if is_one(lines) and is_one(columns):
        return x, emit(R.reshape(positions, (count,))), updates

    def iota(length: Dim) -> Value:
        return R.arange(as_expr(0), as_expr(length), as_expr(1), "int64")

    def times(value: Value, factor: Dim) -> Value:
        return R.multiply(value, size_tensor([factor]))

    zero, last = size_tensor([0]), size_tensor([size - 1])
    rows = R.maximum(R.minimum(positions, last), zero)
    rows = R.add(times(R.reshape(iota(outer), (outer, 1, 1)), size), rows)
    offsets, total = R.add(times(rows, inner), iota(inner)), numel(shape(updates))
    return (
        emit(R.reshape(x, (1, numel(shape(x)), 1))),
        emit(R.reshape(offsets, (total,))),
        emit(R.reshape(updates, (1, total, 1))),
    )


def reference(call: ir.Call) -> Value:
    x, positions, updates = _along_one_axis(call)
    (outer, size, inner), (count,) = shape(x), shape(positions)
    kind, held = str(call.attrs["kind"]), casts.register_dtype(dtype(x))

    def write(loops: Loops, *buffers: tirx.Buffer) -> None:
        source, indices, values, result = buffers
        with loops.range(outer, "o", parallel=True) as o:
            with loops.range(size) as i, loops.range(inner, "j") as j:
                loops.store(result, load(source, o, i, j), o, i, j)
            applied = ix.mul(count, ix.min(size, 1))  # an empty line has no row to clamp to
            with loops.range(applied, "k") as k, loops.range(inner, "j") as j:
                index, value = ix.clamp(load(indices, k), size), load(values, o, k, j)
                if kind != "last":
                    value = combiners.combine(kind, load(result, o, index, j), value)
                loops.store(result, value, o, index, j)

    def converted(value: Value, to: str) -> Value:
        return value if dtype(value) == to else R.astype(value, to)

    operands = [converted(x, held), positions, converted(updates, held)]
    (result,) = custom_kernel("scatter", operands, [(shape(x), held)], write, f"scatter.{kind}")
    return R.reshape(converted(result, dtype(x)), shape(call))
