"""Describes reductions, pools, and unpacked GEMMs uniformly, as terms that are combined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import ir, tirx

from tessera_tvm.ir.graph import op_name, reduced_axes
from tessera_tvm.ir.types import (
    Dim,
    Shape,
    as_expr,
    highest,
    is_float,
    is_one,
    lowest,
    numel,
    type_shape,
    working_dtype,
)
from tessera_tvm.ir.windows import CONVOLUTIONS, POOLS, Window
from tessera_tvm.schedules.common import Combine, Coord, Index, Vector, ix, movement, vec
from tessera_tvm.schedules.common.kernel import E, Kernel, Reader

Coords = Sequence[Coord]

REDUCTIONS = ("sum", "mean", "prod", "max", "min")
LONGEST_FLOAT32_SUM = 1024  # with more terms in one accumulator, rounding errors show


@dataclass(frozen=True)
class Terms:
    """`result[at]` combines `term(read, at, step)` for each step in `extents`, over `divisor`."""

    extents: Shape
    term: Callable[[Reader, Coords, Coords], Vector]
    combine: Combine = vec.add
    identity: float = 0
    divisor: Dim = 1
    contiguous: bool = False  # whether the last of `extents` is contiguous in memory


def combiner(kind: str, dtype: str) -> tuple[Combine, float]:
    """Returns the function that combines the terms of one of `REDUCTIONS`, and its identity."""
    kinds: dict[str, tuple[Combine, float]] = {
        "prod": (vec.multiply, 1),
        "max": (vec.maximum, lowest(dtype)),
        "min": (vec.minimum, highest(dtype)),
    }
    return kinds.get(kind, (vec.add, 0))


def _reduction(call: ir.Call) -> Terms:
    source, name, dtype = call.args[0], op_name(call), str(call.ty.dtype)
    shape, axes = type_shape(source.ty), reduced_axes(call)
    # Reduced axes at the end are contiguous, so they are merged into one.
    split = len(shape)
    while split and (split - 1 in axes or is_one(shape[split - 1])):
        split -= 1
    outer = [axis for axis in axes if axis < split]
    kept = [axis for axis in range(len(shape)) if call.attrs.keepdims or axis not in axes]

    def term(read: Reader, at: Coords, step: Coords) -> Vector:
        coords = dict(zip(kept, at, strict=True)) | dict(zip(outer, step, strict=False))
        lead = [coords[axis] for axis in range(split)]
        if split == len(shape):
            return read.at(source, lead)
        row = ix.ravel(lead, shape[:split])
        place = Index.in_row(shape, row, step[-1], len(shape) - split)
        place.coords = (*lead, *place.coords[split:])
        return read(source, place)

    length = numel(shape[split:])
    extents = (*(shape[axis] for axis in outer), length)
    combine, identity = combiner(name, dtype)
    divisor = numel(extents) if name == "mean" else 1
    return Terms(extents, term, combine, identity, divisor, contiguous=not is_one(length))


def _product(call: ir.Call, a: Vector, b: Vector) -> Vector:
    """Multiplies in the accumulator's dtype, which may be wider than the operands'."""
    dtype = working_dtype(str(call.ty.dtype))
    return vec.multiply(vec.cast(a, dtype), vec.cast(b, dtype))


def _matmul(call: ir.Call) -> Terms:
    left, right = call.args[:2]
    a, b = type_shape(left.ty), type_shape(right.ty)
    batch, transposed = type_shape(call.ty)[:-2], op_name(call) != "matmul"

    def term(read: Reader, at: Coords, step: Coords) -> Vector:
        outer = Index(batch, at[:-2])
        x = read.at(left, (*outer.broadcast_from(a[:-2]).coords, at[-2], step[0]))
        place = (at[-1], step[0]) if transposed else (step[0], at[-1])
        y = read.at(right, (*outer.broadcast_from(b[:-2]).coords, *place))
        return _product(call, x, y)

    return Terms((a[-1],), term, contiguous=transposed or is_one(b[-1]))


def _windowed(
    read: Reader, call: ir.Call, at: Coords, taps: Coords, channel: Coord, fill: float
) -> Vector:
    """Reads the input element under one tap of a window, or `fill` if that is padding."""
    window = Window.of(call)
    coords, padded_axes = list(at), []
    coords[window.channel_axis] = channel
    for n, axis in enumerate(window.spatial_axes):
        start = ix.add(ix.mul(at[axis], window.strides[n]), -window.before[n])
        coords[axis] = ix.add(start, ix.mul(taps[n], window.dilation[n]))
        if window.before[n] or window.after[n]:
            padded_axes.append(axis)
    return movement.padded(read, call.args[0], coords, padded_axes, fill)


def _pool(call: ir.Call) -> Terms:
    window, is_max = Window.of(call), "max" in op_name(call)
    fill = lowest(str(call.ty.dtype)) if is_max else 0

    def term(read: Reader, at: Coords, step: Coords) -> Vector:
        return _windowed(read, call, at, step, at[window.channel_axis], fill)

    if is_max:
        return Terms(window.size, term, vec.maximum, fill)
    return Terms(window.size, term, divisor=numel(window.size))


def _convolution(call: ir.Call) -> Terms:
    window, filters, groups = Window.of(call), call.args[1], int(call.attrs.groups)
    layout = str(call.attrs.kernel_layout)
    sizes = dict(zip(layout, type_shape(filters.ty), strict=True))

    def term(read: Reader, at: Coords, step: Coords) -> Vector:
        inner, *taps = step
        out = at[window.channel_axis]
        group = 0 if groups == 1 else ix.div(out, sizes["O"] // groups)
        pixel = _windowed(read, call, at, taps, ix.add(ix.mul(group, sizes["I"]), inner), 0)
        coords = {"O": out, "I": inner} | dict(zip(window.names, taps, strict=True))
        return _product(call, pixel, read.at(filters, [coords[name] for name in layout]))

    return Terms((sizes["I"], *window.size), term)


def of(call: ir.Call) -> Terms:
    name = op_name(call)
    if name in REDUCTIONS:
        return _reduction(call)
    return (_pool if name in POOLS else _convolution if name in CONVOLUTIONS else _matmul)(call)


def accumulator(
    kernel: Kernel[E], spec: Terms, chains: int, longest: int = LONGEST_FLOAT32_SUM
) -> str:
    """Returns the accumulator's dtype: float64 if each of `chains` sums over `longest` floats."""
    if not is_float(kernel.dtype) and not is_one(spec.divisor):  # a mean must not wrap around
        return "uint64" if kernel.dtype == "uint64" else "int64"
    count = numel(spec.extents)
    long = not isinstance(count, int) or count > longest * chains
    sums = op_name(kernel.call) in ("sum", "mean")
    return "float64" if long and sums and is_float(kernel.dtype) else kernel.dtype


def result(kernel: Kernel[E], spec: Terms, total: Vector) -> Vector:
    return divided(kernel, total, spec.divisor)


def divided(kernel: Kernel[E], total: Vector, divisor: Dim) -> Vector:
    """Returns a total over its divisor, in the kernel's dtype."""
    if not is_one(divisor):
        count = as_expr(divisor if is_float(kernel.dtype) else ix.max(divisor, 1))
        held = kernel.e.register(vec.cast(count, vec.element(total))).get()
        total = tirx.Div(total, vec.splat(held, ix.lane_count(total)))
    return vec.cast(total, kernel.dtype)
