"""Reductions and prefix scans. A `kind` is "sum", "prod", "max", "min" or "mean"."""

from collections.abc import Sequence

from tvm import tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.promotion import add, cast, eq, ne, sub, where, widen
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.combiners import combine, identity
from tessera_tvm.ir.loops import Loops, Variable, custom_kernel, load
from tessera_tvm.ir.types import Value, is_empty, is_float, is_one, working_dtype


def reduce(kind: str, x: Value, axes: Sequence[int] | None, keepdims: bool = False) -> Value:
    """Reduces over `axes`: all of them if None, and none if it is empty."""
    x = emit(x)
    sizes = shape(x)
    chosen = range(len(sizes)) if axes is None else sorted({a % len(sizes) for a in axes if sizes})
    kept = [1 if a in chosen else n for a, n in enumerate(sizes) if keepdims or a not in chosen]
    if is_empty(sizes):
        return shapes.full(kept, identity(kind, dtype(x)), dtype(x))
    if all(is_one(sizes[axis]) for axis in chosen):
        return shapes.reshape(x, kept)
    return emit(getattr(R, kind)(x, list(chosen), keepdims))


def arg_reduce(
    kind: str, x: Value, axis: int, keepdims: bool = False, *, last: bool = False
) -> Value:
    """Returns the int64 position of the first (or `last`) "max" or "min". NaN counts as both."""
    x = emit(x)
    axis %= rank(x)
    size = shape(x)[axis]
    found = eq(x, reduce(kind, x, [axis], True))
    if is_float(dtype(x)):
        found = R.logical_or(found, ne(x, x))
    candidates = where(found, shapes.iota(size, rank(x) - 1 - axis), 0 if last else size - 1)
    return reduce("max" if last else "min", candidates, [axis], keepdims)


def log_sum_exp(x: Value, axes: Sequence[int] | None, keepdims: bool = False) -> Value:
    wide = widen(x)
    peak = reduce("max", wide, axes, True)
    peak = where(R.isinf(peak), 0, peak)
    total = reduce("sum", R.exp(sub(wide, peak)), axes, keepdims)
    return cast(add(R.log(total), shapes.reshape(peak, shape(total))), dtype(x))


def loop_dtype(of: str) -> str:
    """Returns the dtype in which a `custom_kernel` computes on tensors of dtype `of`."""
    return "int32" if of == "bool" else working_dtype(of)


def scan(kind: str, x: Value, axis: int) -> Value:
    """Computes the inclusive prefix scan along `axis`. `kind` may also be "logaddexp"."""
    x = emit(x)
    if rank(x) == 0 or is_empty(shape(x)):
        return x
    sizes = outer, size, inner = shapes.around(shape(x), axis % rank(x))
    working = loop_dtype(dtype(x))
    # A long float32 sum drifts; PyTorch too keeps the running value in float64.
    accumulator = "float64" if is_float(working) else working

    def write(loops: Loops, source: tirx.Buffer, result: tirx.Buffer) -> None:
        with loops.range(outer, "o", parallel=True) as o, loops.range(inner, "j") as j:
            total = Variable(loops, "total", tirx.const(identity(kind, accumulator), accumulator))
            with loops.range(size) as i:
                value = tirx.Cast(accumulator, load(source, o, i, j))
                total.set(combine(kind, total.get(), value))
                loops.store(result, tirx.Cast(working, total.get()), o, i, j)

    operand = shapes.reshape(cast(x, working), sizes)
    name = f"running_{kind}"
    (result,) = custom_kernel(name, [operand], [(sizes, working)], write, f"scan.{kind}")
    return cast(shapes.reshape(result, shape(x)), dtype(x))
