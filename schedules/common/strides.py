"""Finds how a kernel's loads move through memory along each axis, and merges the axes that agree.

An emitter uses this to pick the axis along which its vectors run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tessera_tvm.ir.graph import Graph, op_name
from tessera_tvm.ir.types import (
    Dim,
    Shape,
    Value,
    is_one,
    matching_axes,
    same_dim,
    same_shape,
    type_shape,
)
from tessera_tvm.schedules.common import elementwise, movement
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common.index import Coord, Index

Stride = Dim | None  # None if the addresses do not advance evenly


def stride_of(offset: Coord) -> Stride:
    if isinstance(offset, ix.Lanes):
        return offset.stride
    return 0 if ix.lane_count(offset) == 1 else None


@dataclass
class Walk:
    """What the loads of some values do from one lane of a vector to the next."""

    graph: Graph
    strides: list[Stride] = field(default_factory=list)  # one for each load
    padded: bool = False  # whether the lanes run along a padded axis
    edges: list[Dim] = field(default_factory=list)  # the lanes at which padding starts or ends
    _seen: set[tuple[Value, Index]] = field(default_factory=set)

    def visit(self, value: Value, at: Index) -> Walk:
        """Adds the loads that computing `value` at an index takes."""
        if (value, at) in self._seen:
            return self
        self._seen.add((value, at))
        call = self.graph.values.get(value)
        name = op_name(call)
        if call is None or name in ("arange", "shape_to_tensor"):
            self.strides.append(stride_of(at.flat))
        elif name in elementwise.OPERATORS:
            for operand in call.args:
                self.visit(operand, at.broadcast_from(type_shape(operand.ty)))
        elif name in movement.SOURCES:
            self.visit(call.args[0], movement.SOURCES[name](call, at))
        elif name in ("nn.pad", movement.SHIFT.name):
            self._visit_padded(call.args[0], *movement.unpadded(call, at))
        elif name == movement.PACK.name:
            self._visit_padded(call.args[0], *movement.unpacked(call, at))
        elif name == "take":
            source, indices = call.args
            axis = int(call.attrs.axis or 0) % source.ty.ndim
            end = axis + indices.ty.ndim
            self.visit(indices, Index(type_shape(indices.ty), at.coords[axis:end]))
            coords = (*at.coords[:axis], 0, *at.coords[end:])
            self.visit(source, Index(type_shape(source.ty), coords))
        else:
            self.strides.append(None)
        return self

    def _visit_padded(self, source: Value, coords: list[Coord], axes: list[int]) -> None:
        shape = type_shape(source.ty)
        for lanes, size in ((coords[axis], shape[axis]) for axis in axes):
            self.padded |= ix.lane_count(lanes) > 1
            if isinstance(lanes, ix.Lanes) and is_one(lanes.stride):
                self.edges += 0 - lanes.base, size - lanes.base
        self.visit(source, Index(shape, coords))


@dataclass(frozen=True)
class Axis:
    """One loop of a `Nest`."""

    size: Dim
    position: int  # of the innermost of the axes that it covers
    walk: Walk


class Nest:
    """The fewest loops that cover a shape. Axes that all loads treat as one are merged.

    A merged loop runs the innermost of its axes past that axis's end, which gives every load the
    right address without a division. `walk` returns the loads that are made at some coordinates.
    """

    def __init__(self, shape: Shape, walk: Callable[[list[Coord]], Walk]) -> None:
        self._rank = len(shape)
        self.axes: list[Axis] = []
        for position, size in enumerate(shape):
            if is_one(size):
                continue
            probe: list[Coord] = [0] * len(shape)
            probe[position] = ix.Lanes(0, 2)
            axis = Axis(size, position, walk(probe))
            if self.axes and _continues(self.axes[-1], axis):
                axis = Axis(ix.mul(self.axes.pop().size, size), position, axis.walk)
            self.axes.append(axis)

    def coords(self, loops: Sequence[Coord]) -> list[Coord]:
        """Returns coordinates in the shape, given the variable of each of the first loops."""
        coords: list[Coord] = [0] * self._rank
        for axis, coord in zip(self.axes, loops, strict=False):
            coords[axis.position] = coord
        return coords


def _continues(outer: Axis, inner: Axis) -> bool:
    """Tells whether one step along `outer` moves every load as far as all of `inner` does."""
    return not (outer.walk.padded or inner.walk.padded) and all(
        a is not None and b is not None and same_dim(a, ix.mul(b, inner.size))
        for a, b in zip(outer.walk.strides, inner.walk.strides, strict=True)
    )


def unmerged_shape(graph: Graph, value: Value) -> Shape:
    """Returns a value's shape, with the axes that a fused reshape has merged split again."""
    shape, pending, seen = type_shape(value.ty), [value], {value}
    while pending:
        if (call := graph.values.get(pending.pop())) is None:
            continue
        if op_name(call) == "reshape":
            source = type_shape(call.args[0].ty)
            runs = ((shape[a], source[b]) for a, b in matching_axes(shape, source))
            return tuple(n for run in runs for n in max(run, key=_long_axes))
        if op_name(call) in elementwise.OPERATORS:
            whole = [x for x in call.args if same_shape(type_shape(x.ty), shape) and x not in seen]
            pending += whole
            seen.update(whole)
    return shape


def _long_axes(shape: Shape) -> int:
    return sum(not is_one(size) for size in shape)
