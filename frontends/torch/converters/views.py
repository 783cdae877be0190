"""Reshaping, slicing, joining and padding. In Graph IR, a view is a value like any other."""

from collections.abc import Sequence

import torch
from tvm import tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import frames, indexing, linalg, padding, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import within
from tessera_tvm.frontends.ops.reduction import reduce
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.operators import aten, prims
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir.builder import emit, rank, shape
from tessera_tvm.ir.types import Dim, Value, as_expr, is_one, is_static, numel

_PADDING_MODES: dict[str, padding.Mode] = {"replicate": "edge", "circular": "wrap"}
_PADDING_MODES |= {"constant": "constant", "reflect": "reflect"}


@converts(aten.view.default, aten.view_copy.default, aten._unsafe_view, aten.reshape)
@converts(aten.view_as, aten.reshape_as, aten._reshape_alias, aten.ravel)
@converts(aten.flatten.using_ints, aten.unflatten.int, aten.unsqueeze)
@converts(prims.reshape, prims.squeeze, prims.collapse_view, prims.split_dim)
def reshape(x: Value, *_shape: object, call: Call) -> Value:
    return shapes.reshape(x, call.shape)


@converts(aten.squeeze)
def squeeze(x: Value, axes: Sequence[int] | int | None = None, *, call: Call) -> Value:
    """Checks that no symbolic axis is 1: export keeps such an axis, and eager PyTorch drops it."""
    for axis in range(rank(x)) if axes is None else [axes] if isinstance(axes, int) else axes:
        if rank(x) and not isinstance(size := shape(x)[axis], int):
            call.sizes.require(tirx.NE(size, as_expr(1)), f"squeeze keeps an axis of size {size}")
    return shapes.reshape(x, call.shape)


@converts(aten.expand, aten.expand_as, aten.broadcast_to)
def expand(x: Value, _shape: object, *, call: Call) -> Value:
    return shapes.broadcast_to(x, call.shape)


@converts(prims.broadcast_in_dim)
def broadcast_in_dim(x: Value, _shape: object, axes: Sequence[int], *, call: Call) -> Value:
    placed = dict(zip(axes, shape(x), strict=True))
    x = shapes.reshape(x, [placed.get(axis, 1) for axis in range(len(call.shape))])
    return shapes.broadcast_to(x, call.shape)


converts(aten.permute, prims.transpose)(shapes.permute)
converts(aten.transpose.int)(shapes.swap_axes)
converts(aten.t)(lambda x: shapes.swap_axes(x, 0, -1))
converts(aten.repeat)(shapes.tile)
converts(aten.diagonal.default)(linalg.diagonal)


@converts(aten.flip, prims.rev)
def flip(x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if rank(x) else ():
        x = emit(R.flip(x, axis % rank(x)))
    return x


@converts(aten.roll)
def roll(x: Value, shifts: Sequence[Dim], axes: Sequence[int], *, call: Call) -> Value:
    x = x if axes and rank(x) else shapes.flatten(x)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        x = padding.roll(x, axis % rank(x), shift)
    return shapes.reshape(x, call.shape)


def _from_start(position: Dim, size: Dim, call: Call) -> Dim:
    if call.sizes.proves(position >= 0):
        return position
    if call.sizes.proves(position < 0):
        return position + size
    return tirx.Select(position < 0, position + size, position)


def _slice_bounds(
    size: Dim, start: Dim | None, end: Dim | None, step: Dim, call: Call
) -> tuple[Dim, Dim]:
    """Returns the first position and the length of a Python slice."""

    def bound(position: Dim | None, default: Dim) -> Dim:
        if position is None:
            return default
        if isinstance(position, int) and abs(position) >= 1 << 62:
            return size if position > 0 else 0
        inside = shapes.min_dim(shapes.max_dim(_from_start(position, size, call), 0), size)
        return call.sizes.simplify(inside)

    if not isinstance(step, int):
        raise Unsupported("with a symbolic step")
    first = bound(start, 0)
    length = shapes.max_dim(bound(end, size) - first + step - 1, 0) // step
    return first, call.sizes.simplify(length)


@converts(aten.slice.Tensor)
def slice_(
    x: Value, dim: int, start: Dim | None, end: Dim | None, step: Dim, *, call: Call
) -> Value:
    start, length = _slice_bounds(shape(x)[dim], start, end, step, call)
    return shapes.narrow(x, dim, start, call.sizes.unify(length, call.result.shape[dim]), step)


def _position(index: Dim, size: Dim, call: Call) -> Dim:
    position = call.sizes.simplify(_from_start(index, size, call))
    if not (call.sizes.proves(position >= 0) and call.sizes.proves(position < size)):
        return call.sizes.read(indexing.checked(P.cast(index, "int64"), size))
    return position


@converts(aten.select.int)
def select(x: Value, dim: int, index: Dim, *, call: Call) -> Value:
    return shapes.select(x, dim, _position(index, shape(x)[dim], call))


@converts(aten.slice_scatter)
def slice_scatter(
    x: Value, source: Value, dim: int, start: Dim | None, end: Dim | None, step: Dim, *, call: Call
) -> Value:
    dim %= rank(x)
    size, source = shape(x)[dim], P.cast(source, call.dtype)
    start, length = _slice_bounds(size, start, end, step, call)
    call.sizes.unify(length, call.examples[1].shape[dim])
    if step == 1 and is_one(numel(shape(x)[dim + 1 :])):  # a lookup would load lane by lane
        stop = call.sizes.simplify(start + length)
        after = shapes.narrow(x, dim, stop, call.sizes.simplify(size - stop))
        parts = shapes.narrow(x, dim, 0, start), source, after
        return shapes.reshape(shapes.concat(parts, dim), shape(x))
    offset = P.sub(shapes.iota(size), start)
    inside = within(offset, 0, length * step)
    if step > 1:
        inside = R.logical_and(inside, P.eq(P.floor_mod(offset, step), 0))
    spread = indexing.lookup(source, P.clamp(P.floor_div(offset, step), 0, length - 1), dim)
    inside = shapes.reshape(inside, (size, *[1] * (rank(x) - 1 - dim)))
    return P.where(inside, shapes.align(spread, shape(x)), x)


@converts(aten.select_scatter)
def select_scatter(x: Value, source: Value, dim: int, index: Dim, *, call: Call) -> Value:
    dim %= rank(x)
    size = shape(x)[dim]
    chosen = P.eq(shapes.iota(size, rank(x) - 1 - dim), _position(index, size, call))
    source = shapes.unsqueeze(P.cast(source, call.dtype), dim)
    return P.where(chosen, shapes.align(source, shape(x)), x)


@converts(aten.split.Tensor, aten.split.sizes, aten.split_with_sizes, aten.chunk)
@converts(aten.unsafe_split, aten.unsafe_split_with_sizes, aten.unsafe_chunk)
def split(x: Value, _sizes: object, dim: int, *, call: Call) -> list[Value]:
    lengths = [call.sizes.shape(part)[dim] for part in call.result]
    call.sizes.unify(sum(lengths), call.examples[0].shape[dim])
    for length in lengths:
        call.sizes.require(length >= 0, f"{length} is not negative")
    return shapes.split(x, dim, lengths)


@converts(aten.unbind.int)
def unbind(x: Value, dim: int, *, call: Call) -> list[Value]:
    return [shapes.select(x, dim, i) for i in range(len(call.result))]


@converts(aten.cat.default, aten.concat.default, aten.concatenate.default, prims.cat)
def cat(tensors: Sequence[Value], dim: int, *, call: Call) -> Value:
    # An empty vector may be joined to a tensor of any rank.
    parts = [P.cast(x, call.dtype) for x in tensors if rank(x) == call.result.ndim]
    return shapes.concat(parts, dim)


@converts(aten.stack)
def stack(tensors: Sequence[Value], dim: int, *, call: Call) -> Value:
    return shapes.stack([P.cast(x, call.dtype) for x in tensors], dim)


@converts(aten.pad)
def pad(x: Value, widths: Sequence[Dim], mode: str, value: P.Operand | None) -> Value:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return padding.pad(x, pairs, _PADDING_MODES[mode], 0 if value is None else value)


@converts(aten.constant_pad_nd)
def constant_pad(x: Value, widths: Sequence[Dim], value: P.Operand) -> Value:
    return pad(x, widths, "constant", value)


@converts(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(x: Value, widths: Sequence[Dim]) -> Value:
    return pad(x, widths, "reflect", None)


@converts(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(x: Value, widths: Sequence[Dim]) -> Value:
    return pad(x, widths, "replicate", None)


@converts(aten.unfold)
def unfold(x: Value, dim: int, size: int, step: int, *, call: Call) -> Value:
    if rank(x) == 0:
        return shapes.reshape(x, call.shape)
    dim %= rank(x)
    return shapes.move_axis(frames.frames(x, dim, call.shape[dim], size, step), dim + 1, -1)


@converts(aten.unfold_backward)
def unfold_backward(x: Value, sizes: Sequence[Dim], dim: int, size: int, step: int) -> Value:
    if not sizes:
        return shapes.reshape(reduce("sum", x, None), ())
    dim %= len(sizes)
    signal = frames.overlap_add(shapes.move_axis(x, dim, -2), step, sizes[dim])
    return shapes.broadcast_to(shapes.move_axis(signal, -1, dim), sizes)


def storage_positions(
    example: torch.Tensor,
    sizes: Sequence[Dim],
    strides: Sequence[Dim],
    offset: Dim | None,
    call: Call,
) -> Value:
    """Returns the offsets of a strided view's elements in a contiguous tensor like `example`."""
    if not example.is_contiguous():
        raise Unsupported("on a tensor that is not contiguous")
    first = 0 if offset is None else offset - call.sizes.dim(example.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    inside = [first >= 0, last < numel(call.sizes.shape(example))]
    if any(condition is False for condition in inside):
        raise Unsupported("when it reaches outside its operand")
    for condition in inside:
        call.sizes.require(condition, "a strided view stays inside its operand")
    positions = P.cast(first, "int64")
    for size, stride in zip(sizes, strides, strict=True):
        positions = P.add(shapes.unsqueeze(positions, -1), P.mul(shapes.iota(size), stride))
    return positions


@converts(aten.as_strided, aten.as_strided_copy, prims.as_strided)
def as_strided(
    x: Value, sizes: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None, *, call: Call
) -> Value:
    example = call.examples[0]
    if not example.is_contiguous() and is_static(example.stride()):
        order = sorted(range(example.ndim), key=example.stride, reverse=True)
        x, example = shapes.permute(x, order), example.permute(order)
    flat = shapes.flatten(x)
    return indexing.lookup(flat, storage_positions(example, sizes, strides, offset, call), 0)
