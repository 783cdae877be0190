"""Reductions and prefix scans. A `kind` is "sum", "prod", "max", "min" or "mean"."""

from collections.abc import Sequence

from tvm.relax import op as R

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.promotion import add, cast, eq, ne, sub, where, widen
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.combiners import identity
from tessera_tvm.ir.types import Value, highest, is_empty, is_float, is_one, working_dtype
from tessera_tvm.schedules.families.scan.operator import CUMULATIVE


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


def positions_along(x: Value, axis: int) -> Value:
    """Returns each element's position along `axis`, in int32 if that is known to hold them."""
    size = shape(x)[axis]
    fits = isinstance(size, int) and size <= highest("int32")
    return cast(shapes.iota(size, rank(x) - 1 - axis), "int32" if fits else "int64")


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
    candidates = where(found, positions_along(x, axis), 0 if last else size - 1)
    return cast(reduce("max" if last else "min", candidates, [axis], keepdims), "int64")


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
    working = cast(x, loop_dtype(dtype(x)))
    return cast(CUMULATIVE(working, kind=kind, axis=axis % rank(x)), dtype(x))
