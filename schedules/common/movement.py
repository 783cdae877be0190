"""Data movement operators. Each maps an index in its result to an index in an operand."""

from __future__ import annotations

from collections.abc import Callable

from tvm import ir, relax

from tessera_tvm.ir import ops
from tessera_tvm.ir.evaluate import EVALUATORS
from tessera_tvm.ir.graph import dims, op_name, permutation
from tessera_tvm.ir.types import (
    as_expr,
    is_one,
    same_dim,
    simplify,
    tensor_type,
    type_shape,
    working_dtype,
)
from tessera_tvm.runtime import weight_ops
from tessera_tvm.schedules.common import casts
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.index import Coord, Index
from tessera_tvm.schedules.common.reading import Reader, clamped, padded, padded_lanes
from tessera_tvm.schedules.common.vector import Vector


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


def _take_packed_type(call: ir.Call) -> relax.TensorType:
    panels, indices = (x.ty for x in call.args)
    return tensor_type((*type_shape(indices), int(call.attrs["length"])), str(panels.dtype))


# Lays (..., rows, columns) out as (..., panels, rows, `width`). The last panel is zero-padded.
PACK = ops.Operator("pack", _pack_type)
EVALUATORS[PACK.name] = lambda call: weight_ops.Pack(int(call.attrs["width"]))
# `TAKE_PACKED(panels, indices, count=, length=, group=)` takes rows of a (count, length) table from
# the panels of its transpose, in which `group` elements of a row lie together. Indices are clipped.
TAKE_PACKED = ops.Operator("take_packed", _take_packed_type)
# Concatenates two tensors along `axis`. Unlike `concat`, it is fused into its consumer.
JOIN = ops.Operator("join", _join_type)
# Replaces `axis` by two: windows that start `step` apart, and their `size` elements, which lie
# `dilation` apart.
WINDOWS = ops.Operator("sliding_windows", _windows_type)
# `SHIFT(x, shape, before, fill=)` pads or crops `x` to a shape, like `nn.pad` with symbolic widths.
SHIFT = ops.Operator(
    "shift", lambda call: tensor_type(dims(call.args[1].values), str(call.args[0].ty.dtype))
)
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
    return clamped(read, source, [*at.coords[:axis], place, *at.coords[end:]], [axis])


def _take_packed(read: Reader, call: ir.Call, at: Index) -> Vector:
    (panels, indices), (*position, element) = call.args, at.coords
    group = int(call.attrs["group"])
    width = type_shape(panels.ty)[-1] // group
    chosen = vec.cast(read.at(indices, position), "int64")
    row = read.e.keep(ix.clamp(chosen, int(call.attrs["count"])), "place")
    lane = ix.add(ix.mul(ix.mod(row, width), group), ix.mod(element, group))
    return read.at(panels, [ix.div(row, width), ix.div(element, group), lane])


def unpadded(call: ir.Call, at: Index) -> tuple[list[Coord], list[int]]:
    """Returns the coordinates of an index in the operand of a pad, and the axes that it pads."""
    if op_name(call) == SHIFT.name:
        sizes = zip(type_shape(call.args[0].ty), at.shape, dims(call.args[2].values), strict=True)
        moved = [not (same_dim(old, new) and same_dim(before, 0)) for old, new, before in sizes]
        coords = [
            ix.add(c, 0 - n) for c, n in zip(at.coords, dims(call.args[2].values), strict=True)
        ]
        return coords, [axis for axis, is_moved in enumerate(moved) if is_moved]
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


def _shift(read: Reader, call: ir.Call, at: Index) -> Vector:
    return padded(read, call.args[0], *unpadded(call, at), float(call.attrs["fill"]))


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
    size, place = type_shape(call.args[0].ty)[axis], at.coords[axis]
    sides = [
        (part, [*at.coords[:axis], x, *at.coords[axis + 1 :]])
        for part, x in zip(call.args, (place, ix.add(place, 0 - size)), strict=True)
    ]

    def lane_by_lane(read: Reader) -> Vector:
        values = (padded_lanes(read, x, coords, [axis], 0) for x, coords in sides)
        return e.keep(vec.select(ix.expr(place) < as_expr(size), *values))

    lanes = ix.lane_count(place)
    if lanes > 1 and not (isinstance(place, ix.Lanes) and is_one(place.stride)):
        return lane_by_lane(read)
    count, first = max(map(ix.lane_count, at.coords)), as_expr(ix.first(place))
    value = e.register(vec.splat(vec.number(0, working_dtype(dtype)), count))
    with e.when(first + lanes <= size):
        value.set(read.for_branch().at(*sides[0]))
    with e.otherwise():
        aligned = isinstance(place, ix.Lanes) and place.aligned
        if lanes == 1 or (aligned and isinstance(size, int) and size % lanes == 0):
            value.set(read.for_branch().at(*sides[1]))
        else:
            with e.when(first >= size):
                value.set(read.for_branch().at(*sides[1]))
            with e.otherwise():
                value.set(lane_by_lane(read.for_branch()))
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
    TAKE_PACKED.name: _take_packed,
    "nn.pad": _pad,
    SHIFT.name: _shift,
    PACK.name: _pack,
    JOIN.name: _join,
    "arange": _arange,
    "shape_to_tensor": _sizes,
}

TAKES = "take", TAKE_PACKED.name  # these read their first operand at the indices in their second
# These cost only index arithmetic, so they are fused into every kernel that reads them.
VIEWS = frozenset(OPERATORS) - {*TAKES, "nn.pad", SHIFT.name, PACK.name, JOIN.name}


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
