"""The `grid_sample` family: each result is a weighted sum of the pixels around a point.

A task first finds the offsets and weights of a block of points, which all channels then share.
Vectors run along the channels of a channels-last image, and otherwise across the points.
"""

import itertools
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from tvm import ir, relax, tirx
from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype, emit, scalar, shape, size_tensor
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Dim, Shape, Value, is_empty, numel, tensor_type, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, for_elements, with_loop_plan
from tessera_tvm.schedules.family import Family

_BLOCK_CORNERS = 512  # in a block of points, so that their offsets and weights stay in L1


class Tap(NamedTuple):
    """The pixel that each (batch, point) reads along one axis, as a float, and its weight."""

    position: Value
    weight: Value | None = None


def image_sizes(call: ir.Call) -> tuple[Dim, Dim, Shape]:
    """Returns the batch size, the channels and the spatial sizes of a call's image."""
    batch, *rest = type_shape(call.args[0].ty)
    if call.attrs["channels_last"]:
        return batch, rest[-1], tuple(rest[:-1])
    return batch, rest[0], tuple(rest[1:])


def _result_type(call: ir.Call) -> relax.TensorType:
    (batch, channels, _), points = image_sizes(call), type_shape(call.args[1].ty)[1]
    sizes = (points, channels) if call.attrs["channels_last"] else (channels, points)
    return tensor_type((batch, *sizes), str(call.args[0].ty.dtype))


OPERATOR = Operator("grid_sample", _result_type)


def sample_taps(x: Value, taps: Sequence[Sequence[Tap]]) -> Value:
    """Sums the weighted pixels at every choice of a tap for each axis, as (batch, channel, point).

    A pixel outside the image is 0. Without weights, each axis has one tap.
    """
    operands = [value for axis in taps for tap in axis for value in tap if value is not None]
    return OPERATOR(x, *operands, channels_last=False)


def _taps(call: ir.Call) -> list[list[Tap]]:
    operands, axes = list(call.args[1:]), call.args[0].ty.ndim - 2
    if len(operands) == axes:
        return [[Tap(position)] for position in operands]
    taps, count = list(map(Tap, operands[::2], operands[1::2])), len(operands) // (2 * axes)
    return [taps[n : n + count] for n in range(0, len(taps), count)]


def corner_count(call: ir.Call) -> int:
    return numel(map(len, _taps(call)))


def _drops_outside_weights(call: ir.Call) -> bool:
    """Tells whether a NaN weight outside the image is ignored, as in PyTorch's 3-D kernel alone."""
    return bool(call.args[0].ty.ndim == 5)


def _reference(call: ir.Call) -> Value:
    assert not call.attrs["channels_last"]  # only a call that has a kernel is given that layout
    x, (batch, channels, lengths) = call.args[0], image_sizes(call)
    real, line = dtype(call.args[1]), (batch, 1, shape(call.args[1])[1])
    if is_empty(shape(x)) or is_empty(line):
        return R.zeros(shape(call), dtype(x))
    flat, zero = emit(R.reshape(x, [numel(shape(x))])), scalar(0, real)
    planes = R.arange(ix.expr(0), ix.expr(batch * channels), ix.expr(1), "int64")
    terms = []
    for corner in itertools.product(*_taps(call)):
        index, tests = R.reshape(planes, (batch, channels, 1)), []
        for tap, length in zip(corner, lengths, strict=True):
            size, position = R.reshape(size_tensor([length]), ()), R.reshape(tap.position, line)
            below = R.less(position, R.astype(size, real))
            tests.append(R.logical_and(R.greater_equal(position, zero), below))
            pixel = R.astype(R.where(tests[-1], position, zero), "int64")
            index = R.add(R.multiply(index, size), pixel)
        inside = emit(reduce(R.logical_and, tests))
        term = R.where(inside, R.take(flat, index, 0, "clip"), scalar(0, dtype(x)))
        if corner[0].weight is not None:
            weight = reduce(R.multiply, (R.reshape(tap.weight, line) for tap in corner))
            weight = R.where(inside, weight, zero) if _drops_outside_weights(call) else weight
            term = R.multiply(term, weight)
        terms.append(emit(term))
    return reduce(R.add, terms)


class _Block:
    """The offset, validity and weight of each corner of a block of points, on the stack."""

    def __init__(self, kernel: CpuKernel, size: int) -> None:
        self.kernel, self.e, self.size = kernel, kernel.e, size
        self.corners, self.real = corner_count(kernel.call), str(kernel.call.args[1].ty.dtype)
        self.offsets = self.e.local("offsets", "int64", self.corners * size)
        self.inside = self.e.local("inside", "int32", self.corners * size)
        self.weights = self.e.local("weights", self.real, self.corners * size)

    def locate(self, image: Dim, point: Coord, slot: Coord) -> None:
        """Fills the slots of some points. A corner outside the image gets the offset of a pixel."""
        e, call, lanes = self.e, self.kernel.call, ix.lane_count(point)
        lengths = image_sizes(call)[2]

        def read(value: Value) -> Vector:
            return vec.splat(self.kernel.read(value, (image, point)), lanes)

        def along(axis: int, tap: Tap) -> tuple[Vector, Vector, Vector | None]:
            position = read(tap.position)
            length = vec.splat(vec.cast(ix.expr(lengths[axis]), self.real), lanes)
            inside = e.keep(vec.both(position >= vec.like(0, position), position < length))
            pixel = vec.cast(vec.cast(vec.select(inside, position, 0), "int32"), "int64")
            offset = e.keep(ix.mul(pixel, numel(lengths[axis + 1 :])))
            return offset, inside, None if tap.weight is None else read(tap.weight)

        axes = [[along(axis, tap) for tap in taps] for axis, taps in enumerate(_taps(call))]
        for number, corner in enumerate(itertools.product(*axes)):
            offsets, tests, weights = zip(*corner, strict=True)
            at, inside = ix.add(slot, number * self.size), e.keep(reduce(vec.both, tests))
            e.put(self.offsets, at, reduce(operator.add, offsets))
            e.put(self.inside, at, vec.select(inside, vec.number(-1, "int32"), 0))
            if self.corners > 1:
                weight = reduce(operator.mul, weights)
                drops = _drops_outside_weights(call)
                e.put(self.weights, at, vec.select(inside, weight, 0) if drops else weight)

    def sample(self, slot: Coord, first: Coord, stride: Dim) -> Vector:
        """Returns the results of some slots, in the planes that start at `first` in the image."""
        e, x = self.e, self.kernel.call.args[0]
        lanes = max(ix.lane_count(slot), ix.lane_count(first))

        def pixel(at: Coord) -> Vector:
            offset = ix.add(first, ix.mul(e.get(self.offsets, at), stride))
            value = self.kernel.read(x, Index(type_shape(x.ty), flat=offset))
            return e.keep(vec.select(vec.equal(e.get(self.inside, at), 0), 0, value))

        if self.corners == 1:
            return pixel(slot)
        total = e.register(vec.splat(vec.number(-0.0, self.real), lanes))
        with e.range(self.corners, "corner") as corner:
            at = ix.add(slot, ix.mul(corner, self.size))
            total.set(total.get() + pixel(at) * vec.splat(e.get(self.weights, at), lanes))
        return total.get()


def _emit_blocks(kernel: CpuKernel, plan: LoopPlan) -> None:
    e, call, lanes = kernel.e, kernel.call, plan.lanes
    (batch, channels, lengths), points = image_sizes(call), type_shape(call.args[1].ty)[1]
    size = max(min(_BLOCK_CORNERS // corner_count(call), 128), lanes)
    grid, area = (batch, ix.ceil_div(points, size)), numel(lengths)
    with e.tasks(numel(grid), ix.mul(channels, size * corner_count(call)), plan.grain) as unit:
        image, number = (e.let(coord) for coord in ix.unravel(unit, grid))
        start, block = e.let(ix.mul(number, size), "start"), _Block(kernel, size)
        count = (
            size if isinstance(points, int) and not points % size else ix.min(points - start, size)
        )
        e.for_lanes(count, lanes, lambda slot: block.locate(image, ix.add(slot, start), slot))

        def store(slot: Coord, channel: Coord) -> None:
            point = ix.add(slot, start)
            if call.attrs["channels_last"]:
                value = block.sample(slot, ix.add(channel, image * area * channels), channels)
                return kernel.write(Index(kernel.shape, (image, point, channel)), value)
            value = block.sample(slot, ix.mul(image * channels + channel, area), 1)
            kernel.write(Index(kernel.shape, (image, channel, point)), value)

        if call.attrs["channels_last"]:
            with e.range(count, "slot") as slot:
                e.for_lanes(channels, 2 * lanes, lambda channel: store(slot, channel))
        else:
            with e.range(channels, "channel") as channel:
                e.for_lanes(count, lanes, lambda slot: store(slot, channel))


def _emit_cpu(kernel: CpuKernel, plan: LoopPlan) -> None:
    area, e = numel(image_sizes(kernel.call)[2]), kernel.e
    if isinstance(area, int):
        return _emit_blocks(kernel, plan)
    with e.when(area > 0):
        _emit_blocks(kernel, plan)
    with e.otherwise():
        zero = tirx.const(0, kernel.dtype)
        for_elements(e, LoopPlan(""), kernel.shape, lambda at: kernel.write(at, zero))


GRID_SAMPLE = Family(
    "grid_sample",
    [OPERATOR.name],
    cpu=with_loop_plan(_emit_cpu),
    accepts=lambda call, target: not is_empty(type_shape(call.args[0].ty)),
    reference=_reference,
    inlined=range(1, 1 << 8),  # all but the image
    flops=lambda call, shape_of: 2 * numel(shape_of(call.ty)) * corner_count(call),
)
