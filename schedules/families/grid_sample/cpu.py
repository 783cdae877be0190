"""Grid sampling on a CPU.

A task first finds the offsets and weights of a block of points, which all channels then share.
Vectors run along the channels of a channels-last image, and otherwise across the points.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from tvm import tirx

from tessera_tvm.ir.types import (
    Dim,
    Value,
    highest,
    numel,
    type_shape,
)
from tessera_tvm.schedules.common import Coord, Index, Vector, casts, ix, vec
from tessera_tvm.schedules.common.kernel import Reader
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, for_elements, with_loop_plan
from tessera_tvm.schedules.families.grid_sample.operator import (
    Tap,
    corner_count,
    drops_outside_weights,
    image_sizes,
    taps_of,
)

_BLOCK_CORNERS = 512  # in a block of points, so that their offsets and weights stay in L1


class _Corner(NamedTuple):
    """A pixel for each lane, or its part along one axis. One outside has a harmless offset."""

    offset: Vector
    inside: Vector
    weight: Vector


class _Block:
    """The offset, validity and weight of each corner of a block of points, on the stack."""

    def __init__(self, kernel: CpuKernel, size: int, paired: bool) -> None:
        self.kernel, self.e, self.size = kernel, kernel.e, size
        self.group = 2 if paired else 1  # the neighbouring corners that one load takes
        self.corners, self.real = corner_count(kernel.call), str(kernel.call.args[1].ty.dtype)
        area = numel(image_sizes(kernel.call)[2])
        self.whole = "int32" if isinstance(area, int) and area <= highest("int32") else "int64"
        self.offsets = self.e.local("offsets", self.whole, self.corners * size)
        self.inside = self.e.local("inside", "int32", self.corners * size)
        self.weights = self.e.local("weights", self.real, self.corners * size)

    def locate(self, image: Dim, point: Coord, slot: Coord) -> None:
        """Fills the slots of some points."""
        e, call, lanes = self.e, self.kernel.call, ix.lane_count(point)
        lengths, reader = image_sizes(call)[2], Reader(self.kernel)
        at = Index(type_shape(call.args[1].ty), (image, point))

        def read(value: Value) -> Vector:
            return vec.splat(reader(value, at), lanes)

        def along(axis: int, tap: Tap) -> _Corner:
            position = read(tap.position)
            length = vec.splat(vec.cast(ix.expr(lengths[axis]), self.real), lanes)
            inside = e.keep(vec.both(position >= vec.like(0, position), position < length))
            pixel = vec.cast(vec.cast(vec.select(inside, position, 0), "int32"), self.whole)
            stride = vec.cast(ix.expr(numel(lengths[axis + 1 :])), self.whole)
            offset = e.keep(pixel * vec.splat(stride, lanes))
            weight = vec.like(1, position) if tap.weight is None else read(tap.weight)
            return _Corner(offset, inside, weight)

        axes = [[along(axis, tap) for tap in taps] for axis, taps in enumerate(taps_of(call))]
        corners = [self._corner(taps) for taps in itertools.product(*axes)]
        if self.group == 2:
            corners = [
                x
                for pair in zip(corners[::2], corners[1::2], strict=True)
                for x in self._paired(*pair)
            ]
        for number, corner in enumerate(corners):
            place = ix.add(slot, number * self.size)
            if number % self.group == 0:
                e.put(self.offsets, place, corner.offset)
            e.put(self.inside, place, vec.select(corner.inside, vec.number(-1, "int32"), 0))
            e.put(self.weights, place, corner.weight)

    def _corner(self, taps: Sequence[_Corner]) -> _Corner:
        offsets, tests, weights = zip(*taps, strict=True)
        inside, weight = self.e.keep(reduce(vec.both, tests)), reduce(operator.mul, weights)
        if drops_outside_weights(self.kernel.call):
            weight = vec.select(inside, weight, 0)
        return _Corner(reduce(operator.add, offsets), inside, self.e.keep(weight))

    def _paired(self, left: _Corner, right: _Corner) -> list[_Corner]:
        """Makes two corners the halves of one load. At an end of the image, they change places."""
        e, area = self.e, numel(image_sizes(self.kernel.call)[2])
        wanted = e.keep(
            vec.select(left.inside, left.offset, right.offset - vec.like(1, right.offset))
        )
        last = vec.splat(vec.cast(ix.expr(area - 2), self.whole), ix.lane_count(wanted))
        offset = e.keep(vec.larger(vec.smaller(wanted, last), vec.like(0, wanted)))
        stays = e.keep(vec.equal(offset, wanted))
        return [
            _Corner(
                offset, vec.select(stays, a.inside, b.inside), vec.select(stays, a.weight, b.weight)
            )
            for a, b in ((left, right), (right, left))
        ]

    def sample(self, slot: Coord, first: Coord, stride: Dim) -> Vector:
        """Returns the results of some slots, in the planes that start at `first` in the image."""
        e, x = self.e, self.kernel.call.args[0]
        lanes = max(ix.lane_count(slot), ix.lane_count(first))

        def load(at: Dim) -> Vector:
            offset = ix.add(first, ix.mul(vec.cast(e.get(self.offsets, at), "int64"), stride))
            return e.get(self.kernel.memory[x], offset if self.group == 1 else ix.Lanes(offset, 2))

        def pixels(at: Coord) -> Iterator[tuple[Coord, Vector]]:
            # Offsets are loaded one by one, which costs less than extracting a vector's lanes.
            loads = [e.keep(load(ix.add(ix.first(at), n))) for n in range(ix.lane_count(at))]
            for n in range(self.group):
                picked = list(range(n, lanes * self.group, self.group))
                stored = vec.shuffle(loads, picked) if len(loads) * self.group > 1 else loads[0]
                place, value = (
                    ix.add(at, n * self.size),
                    casts.from_storage(stored, str(x.ty.dtype)),
                )
                yield place, e.keep(vec.select(vec.equal(e.get(self.inside, place), 0), 0, value))

        if self.corners == 1:
            return next(pixels(slot))[1]
        total = e.register(vec.splat(vec.number(-0.0, self.real), lanes))
        with e.range(self.corners // self.group, "corner") as corner:
            for at, pixel in pixels(ix.add(slot, ix.mul(corner, self.group * self.size))):
                total.set(total.get() + pixel * vec.splat(e.get(self.weights, at), lanes))
        return total.get()


def _emit_blocks(kernel: CpuKernel, plan: LoopPlan, paired: bool) -> None:
    e, call, lanes = kernel.e, kernel.call, plan.lanes
    (batch, channels, lengths), points = image_sizes(call), type_shape(call.args[1].ty)[1]
    size = max(min(_BLOCK_CORNERS // corner_count(call), 128), lanes)
    grid, area = (batch, ix.ceil_div(points, size)), numel(lengths)
    with e.tasks(numel(grid), ix.mul(channels, size * corner_count(call)), plan.grain) as unit:
        image, number = (e.let(coord) for coord in ix.unravel(unit, grid))
        start, block = e.let(ix.mul(number, size), "start"), _Block(kernel, size, paired)
        count = (
            size if isinstance(points, int) and not points % size else ix.min(points - start, size)
        )
        e.for_lanes(count, lanes, lambda slot: block.locate(image, ix.add(slot, start), slot))

        def store(slot: Coord, channel: Coord) -> None:
            point = ix.add(slot, start)
            if call.attrs["channels_last"]:
                value = block.sample(slot, ix.add(channel, image * area * channels), channels)
                return kernel.write(Index(kernel.shape, (image, point, channel)), value)
            value = block.sample(slot, ix.mul(ix.add(channel, image * channels), area), 1)
            kernel.write(Index(kernel.shape, (image, channel, point)), value)

        if call.attrs["channels_last"]:
            with e.range(count, "slot") as slot:
                e.for_lanes(channels, 2 * lanes, lambda channel: store(slot, channel))
        else:
            with e.range(channels, "channel") as channel:
                e.for_lanes(count, lanes, lambda slot: store(slot, channel))


def emit(kernel: CpuKernel, plan: LoopPlan) -> None:
    area, e = numel(image_sizes(kernel.call)[2]), kernel.e
    paired = len(taps_of(kernel.call)[-1]) == 2 and not kernel.call.attrs["channels_last"]
    if isinstance(area, int):
        return _emit_blocks(kernel, plan, paired and area > 1)
    with e.when(area > 1):
        _emit_blocks(kernel, plan, paired)
    with e.otherwise():
        with e.when(area > 0):
            _emit_blocks(kernel, plan.plain(), paired=False)
        with e.otherwise():
            zero = tirx.const(0, kernel.dtype)
            for_elements(e, plan.plain(), kernel.shape, lambda at: kernel.write(at, zero))


IMPLEMENTATION = with_loop_plan(emit)
