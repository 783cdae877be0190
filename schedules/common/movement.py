"""Data movement operators. Each maps an index in its result to an index in an operand."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial, reduce

from tvm import ir, relax, tirx

from tessera_tvm.ir import ops
from tessera_tvm.ir.evaluate import EVALUATORS
from tessera_tvm.ir.graph import dims, op_name, permutation
from tessera_tvm.ir.types import (
    Value,
    as_expr,
    is_static,
    numel,
    simplify,
    tensor_type,
    type_shape,
    working_dtype,
)
from tessera_tvm.runtime import weight_ops
from tessera_tvm.schedules.common import borders, casts
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Emitter
from tessera_tvm.schedules.common.index import Coord, Index
from tessera_tvm.schedules.common.vector import Vector


class Reader(ABC):
    """Evaluates the operands of a movement operator. `Kernel` supplies the implementation."""

    e: Emitter

    @abstractmethod
    def __call__(self, value: Value, at: Index) -> Vector: ...

    @abstractmethod
    def for_branch(self) -> Reader:
        """Returns a reader for use inside a branch, whose values later code must not reuse."""

    def at(self, value: Value, coords: Sequence[Coord]) -> Vector:
        return self(value, Index(type_shape(value.ty), coords))


def _pack_type(call: ir.Call) -> relax.TensorType:
    (*batch, rows, columns), width = type_shape(call.args[0].ty), call.attrs["width"]
    panels = simplify((columns + width - 1) // width)
    return tensor_type((*batch, panels, rows, width), str(call.args[0].ty.dtype))


def _join_type(call: ir.Call) -> relax.TensorType:
    (first, second), axis = (list(type_shape(x.ty)) for x in call.args), int(call.attrs["axis"])
    first[axis] = simplify(first[axis] + second[axis])
    return tensor_type(first, str(call.args[0].ty.dtype))


def _windows_type(call: ir.Call) -> relax.TensorType:
    sizes = list(type_shape(call.args[0].ty))
    axis, size, step, dilation = (int(call.attrs[x]) for x in ("axis", "size", "step", "dilation"))
    sizes[axis : axis + 1] = simplify((sizes[axis] - (size - 1) * dilation - 1) // step + 1), size
    return tensor_type(sizes, str(call.args[0].ty.dtype))


# Lays (..., rows, columns) out as (..., panels, rows, `width`). The last panel is zero-padded.
PACK = ops.Operator("pack", _pack_type)
EVALUATORS[PACK.name] = lambda call: partial(weight_ops.pack, int(call.attrs["width"]))
# Concatenates two tensors along `axis`. Unlike `concat`, it is fused into its consumer.
JOIN = ops.Operator("join", _join_type)
# Replaces `axis` by two: windows that start `step` apart, and their `size` elements, which lie
# `dilation` apart.
WINDOWS = ops.Operator("sliding_windows", _windows_type)
# Gives its first operand, which may be read only after the kernel that computes its second.
AFTER = ops.Operator("after", lambda call: call.args[0].ty)


def _reshape(call: ir.Call, at: Index) -> Index:
    return at.reshaped(type_shape(call.args[0].ty))


def _broadcast(call: ir.Call, at: Index) -> Index:
    return at.broadcast_from(type_shape(call.args[0].ty))


def _permute(call: ir.Call, at: Index) -> Index:
    axes = permutation(call)
    coords = [at.coords[axes.index(axis)] for axis in range(len(axes))]
    return Index(type_shape(call.args[0].ty), coords)


def _slice(call: ir.Call, at: Index) -> Index:
    coords = list(at.coords)
    axes, starts, _, *steps = (dims(arg) for arg in call.args[1:])
    for axis, start, step in zip(axes, starts, steps[0] if steps else [1] * len(axes), strict=True):
        coords[axis] = ix.add(ix.mul(coords[axis], step), start)
    return Index(type_shape(call.args[0].ty), coords)


def _flip(call: ir.Call, at: Index) -> Index:
    coords, axis = list(at.coords), int(call.attrs.axis)
    coords[axis] = ix.add(ix.mul(coords[axis], -1), at.shape[axis] - 1)
    return Index(at.shape, coords)


def _windows(call: ir.Call, at: Index) -> Index:
    coords = list(at.coords)
    axis, step, dilation = (int(call.attrs[name]) for name in ("axis", "step", "dilation"))
    start, offset = ix.mul(coords[axis], step), ix.mul(coords[axis + 1], dilation)
    coords[axis : axis + 2] = [ix.add(offset, start)]
    return Index(type_shape(call.args[0].ty), coords)


# The views of a single operand. Each function maps an index in the view to one in the operand.
SOURCES: dict[str, Callable[[ir.Call, Index], Index]] = {
    "reshape": _reshape,
    "broadcast_to": _broadcast,
    "permute_dims": _permute,
    "strided_slice": _slice,
    "flip": _flip,
    WINDOWS.name: _windows,
    AFTER.name: lambda call, at: at,
}


def _view(read: Reader, call: ir.Call, at: Index) -> Vector:
    return read(call.args[0], SOURCES[op_name(call)](call, at))


def _take(read: Reader, call: ir.Call, at: Index) -> Vector:
    source, indices = call.args
    axis = int(call.attrs.axis or 0) % source.ty.ndim
    end = axis + indices.ty.ndim
    chosen = vec.cast(read.at(indices, at.coords[axis:end]), "int64")
    place = read.e.keep(ix.clamp(chosen, type_shape(source.ty)[axis]), "place")
    return _clamped(read, source, [*at.coords[:axis], place, *at.coords[end:]], [axis])


def _clamped(read: Reader, source: Value, coords: list[Coord], axes: list[int]) -> Vector:
    """Reads at coordinates that were clamped on `axes`, or gives 0 if such an axis is empty."""
    count = numel(type_shape(source.ty)[axis] for axis in axes)
    if isinstance(count, int) and count:
        return read.at(source, coords)
    dtype = str(source.ty.dtype)
    held = casts.register_dtype(dtype)
    value = read.e.register(vec.splat(vec.number(0, held), max(map(ix.lane_count, coords))))
    if not isinstance(count, int):
        with read.e.when(count > 0):
            value.set(vec.cast(read.for_branch().at(source, coords), held))
    return casts.convert(value.get(), dtype)


def padded(
    read: Reader,
    source: Value,
    coords: list[Coord],
    axes: list[int],
    fill: float,
    mode: str = "constant",
    reach: int = 0,
) -> Vector:
    """Reads `source` at coordinates that may be out of bounds on `axes`, as `nn.pad` does.

    In the constant mode those give `fill`. In the others, they are at most `reach` outside.
    """
    shape, e = type_shape(source.ty), read.e

    def at_edge(read: Reader, coords: list[Coord], axes: list[int]) -> Vector:
        inner = list(coords)
        for axis in axes:
            inner[axis] = borders.repeated(mode, coords[axis], shape[axis], reach)
        value = _clamped(read, source, inner, axes)
        if mode != "constant" or not axes:
            return value
        valid = reduce(vec.both, (ix.inside(coords[axis], shape[axis]) for axis in axes))
        return e.keep(vec.select(valid, value, fill))

    along = next((axis for axis in axes if isinstance(coords[axis], ix.Lanes)), None)
    lanes = None if along is None else coords[along]
    if e.simt or along is None or not isinstance(lanes, ix.Lanes) or not is_static([lanes.stride]):
        return at_edge(read, coords, axes)

    # A vector that lies wholly inside its axis is loaded whole, and any other lane by lane.
    size, span = shape[along], (lanes.count - 1) * lanes.stride
    if mode == "circular":
        lanes = ix.Lanes(borders.wrapped_once(lanes.base, size), lanes.count, lanes.stride)
    low, high = (ix.add(lanes.base, end) for end in sorted((0, span)))
    whole = [*coords[:along], lanes, *coords[along + 1 :]], [n for n in axes if n != along]
    if is_static((low, high, size)):
        return at_edge(read, *(whole if low >= 0 and high < size else (coords, axes)))
    low, high, size = map(as_expr, (low, high, size))
    dtype = str(source.ty.dtype)
    held = casts.register_dtype(dtype)
    value = e.register(vec.splat(vec.number(fill, held), lanes.count))
    with e.when(tirx.And(low >= 0, high < size)):
        value.set(vec.cast(at_edge(read.for_branch(), *whole), held))
    with (
        e.otherwise(),
        e.when(tirx.And(high >= 0, low < size)) if mode == "constant" else nullcontext(),
    ):
        value.set(vec.cast(at_edge(read.for_branch(), coords, axes), held))
    return casts.convert(value.get(), dtype)


def unpadded(call: ir.Call, at: Index) -> tuple[list[Coord], list[int]]:
    """Returns the coordinates of an index in the operand of a pad, and the axes that it pads."""
    widths = dims(call.attrs.pad_width)
    coords = [ix.add(c, -before) for c, before in zip(at.coords, widths[::2], strict=True)]
    return coords, [axis for axis in range(len(coords)) if any(widths[2 * axis : 2 * axis + 2])]


def _pad(read: Reader, call: ir.Call, at: Index) -> Vector:
    fill, mode, reach = (
        call.attrs.pad_value,
        call.attrs.pad_mode,
        max((0, *dims(call.attrs.pad_width))),
    )
    value = padded(read, call.args[0], *unpadded(call, at), fill, str(mode), reach)
    return casts.rounded(read.e, value, str(call.ty.dtype)) if fill else value


def unpacked(call: ir.Call, at: Index) -> tuple[list[Coord], list[int]]:
    """Returns the coordinates of an index in the operand of `PACK`, and the axes that it pads."""
    *batch, panel, row, lane = at.coords
    width, columns = call.attrs["width"], type_shape(call.args[0].ty)[-1]
    coords = [*batch, row, ix.add(lane, ix.mul(panel, width))]
    return coords, [] if isinstance(columns, int) and columns % width == 0 else [len(coords) - 1]


def _pack(read: Reader, call: ir.Call, at: Index) -> Vector:
    return padded(read, call.args[0], *unpacked(call, at), 0)


def _join(read: Reader, call: ir.Call, at: Index) -> Vector:
    axis, dtype, e = int(call.attrs["axis"]), str(call.ty.dtype), read.e
    sizes, place = [type_shape(part.ty)[axis] for part in call.args], at.coords[axis]
    is_first = ix.expr(place) < as_expr(sizes[0])
    sides = [
        [*at.coords[:axis], x, *at.coords[axis + 1 :]] for x in (place, ix.add(place, 0 - sizes[0]))
    ]
    if ix.lane_count(place) > 1:
        pairs = zip(call.args, sides, strict=True)
        return e.keep(vec.select(is_first, *(padded(read, x, c, [axis], 0) for x, c in pairs)))
    count = max(map(ix.lane_count, at.coords))
    value = e.register(vec.splat(vec.number(0, working_dtype(dtype)), count))
    with e.when(is_first):
        value.set(read.for_branch().at(call.args[0], sides[0]))
    with e.otherwise():
        value.set(read.for_branch().at(call.args[1], sides[1]))
    return value.get()


def _arange(read: Reader, call: ir.Call, at: Index) -> Vector:
    start, _, step = call.args
    dtype = str(call.ty.dtype)
    wide = "float64" if "float" in str(start.ty) + str(step.ty) else "int64"
    value = vec.cast(ix.expr(at.flat), wide) * vec.cast(step, wide) + vec.cast(start, wide)
    return casts.rounded(read.e, casts.convert(read.e.keep(value), dtype), dtype)


def _sizes(read: Reader, call: ir.Call, at: Index) -> Vector:
    *others, value = (as_expr(size) for size in dims(call.args[0].values))
    for position, size in enumerate(others):
        value = vec.select(vec.equal(ix.expr(at.flat), position), size, value)
    return read.e.keep(value)


OPERATORS: dict[str, Callable[[Reader, ir.Call, Index], Vector]] = {
    **dict.fromkeys(SOURCES, _view),
    "take": _take,
    "nn.pad": _pad,
    PACK.name: _pack,
    JOIN.name: _join,
    "arange": _arange,
    "shape_to_tensor": _sizes,
}

# These cost only index arithmetic, so they are fused into every kernel that reads them.
VIEWS = frozenset(OPERATORS) - {"take", "nn.pad", PACK.name, JOIN.name}


def is_supported(call: ir.Call) -> bool:
    """Returns False for the variants of a movement operator that have no emitter here."""
    match op_name(call):
        case "strided_slice":
            steps = dims(call.args[4]) if len(call.args) > 4 else ()
            return call.attrs.assume_inbound and all(n >= 0 for n in steps if isinstance(n, int))
        case "take":
            return call.attrs.mode == "clip"
        case "shape_to_tensor":
            return isinstance(call.args[0], relax.ShapeExpr)
    return True
