"""Reads a kernel's tensors at coordinates that may lie outside them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial, reduce

from tvm import tirx

from tessera_tvm.ir.types import (
    Value,
    as_expr,
    is_static,
    numel,
    type_shape,
)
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


def clamped(read: Reader, source: Value, coords: list[Coord], axes: list[int]) -> Vector:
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


def _kept(e: Emitter, coord: ix.C) -> ix.C:
    """Computes a coordinate once. A chain of pads would otherwise repeat it exponentially often."""
    return coord if isinstance(coord, int | ix.Lanes) else e.keep(coord, "place")


def padded_lanes(
    read: Reader,
    source: Value,
    coords: list[Coord],
    axes: list[int],
    fill: float,
    mode: str = "constant",
    reach: int = 0,
) -> Vector:
    """Does what `padded` does, with a coordinate of its own for each lane."""
    shape, inner = type_shape(source.ty), list(coords)
    for axis in axes:
        place = _kept(read.e, coords[axis]) if mode in ("circular", "reflect") else coords[axis]
        inner[axis] = borders.repeated(mode, place, shape[axis], reach)
    value = clamped(read, source, inner, axes)
    if mode != "constant" or not axes:
        return value
    valid = reduce(vec.both, (ix.inside(coords[axis], shape[axis]) for axis in axes))
    return read.e.keep(vec.select(valid, value, fill))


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

    at_edge = partial(padded_lanes, fill=fill, mode=mode, reach=reach)
    along = next((axis for axis in axes if isinstance(coords[axis], ix.Lanes)), None)
    lanes = None if along is None else coords[along]
    if e.simt or along is None or not isinstance(lanes, ix.Lanes) or not is_static([lanes.stride]):
        return at_edge(read, source, coords, axes)

    # A vector that lies wholly inside its axis is loaded whole, and any other lane by lane.
    size, span = shape[along], (lanes.count - 1) * lanes.stride
    if mode == "circular":
        base = borders.wrapped_once(_kept(e, lanes.base), size)
        lanes = ix.Lanes(base, lanes.count, lanes.stride)
    low, high = (ix.add(lanes.base, end) for end in sorted((0, span)))
    whole = [*coords[:along], lanes, *coords[along + 1 :]], [n for n in axes if n != along]
    if is_static((low, high, size)):
        return at_edge(read, source, *(whole if low >= 0 and high < size else (coords, axes)))
    low, high, size = map(as_expr, (low, high, size))
    dtype = str(source.ty.dtype)
    held = casts.register_dtype(dtype)
    value = e.register(vec.splat(vec.number(fill, held), lanes.count))
    with e.when(tirx.And(low >= 0, high < size)):
        value.set(vec.cast(at_edge(read.for_branch(), source, *whole), held))
    with (
        e.otherwise(),
        e.when(tirx.And(high >= 0, low < size)) if mode == "constant" else nullcontext(),
    ):
        value.set(vec.cast(at_edge(read.for_branch(), source, coords, axes), held))
    return casts.convert(value.get(), dtype)
