"""How a tensor is laid out on a mesh: the user's `ShardSpec`, and the planner's `Sharding`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.distributed.grid import Grid, MeshAxes, Point
from tessera_tvm.lang.dims import Shape
from tessera_tvm.lang.errors import one_of, option_error, shape_error
from tessera_tvm.lang.operators import Spec
from tessera_tvm.schedules.plan import typical

_NAMED_AXES = {"batch": 0, "head": -3, "row": -2, "seq": -2, "col": -1, "feature": -1}


class Split(NamedTuple):
    """The division of a tensor's axis along one axis of the mesh."""

    axis: int
    length: int  # of each rank's chunk; the last ranks get what remains, which may be nothing


class Sharding(NamedTuple):
    """A tensor's layout. The tensor is replicated along any mesh axis that is not mentioned."""

    mesh: Grid
    splits: tuple[tuple[Split, ...], ...]  # for each axis of the tensor, the coarsest first
    stages: tuple[tuple[int, int], ...] = ()  # (mesh axis, the only index that holds the tensor)
    partial: tuple[int, ...] = ()  # the mesh axes along which each rank has a partial result
    reduce_op: str = "sum"

    @property
    def used(self) -> set[int]:
        """Returns the mesh axes along which the tensor is not replicated."""
        split = (split.axis for splits in self.splits for split in splits)
        return {*split, *(axis for axis, _ in self.stages), *self.partial}

    @property
    def reduced(self) -> Sharding:
        return self._replace(partial=(), reduce_op="sum")

    def dims_split_along(self, *axes: int) -> list[int]:
        return [n for n, splits in enumerate(self.splits) if any(x.axis in axes for x in splits)]

    def with_splits(self, dim: int, *splits: Split) -> Sharding:
        return self._replace(splits=(*self.splits[:dim], splits, *self.splits[dim + 1 :]))

    def with_stage(self, axis: int, index: int | None) -> Sharding:
        others = [x for x in self.stages if x[0] != axis]
        own = [] if index is None else [(axis, index)]
        return self._replace(stages=tuple(sorted(others + own)))

    def without(self, axis: int) -> Sharding:
        """Replicates along a mesh axis, which also undoes finer splits of the same tensor axis."""
        ends = ([x.axis for x in (*splits, Split(axis, 0))].index(axis) for splits in self.splits)
        kept = tuple(splits[:end] for splits, end in zip(self.splits, ends, strict=True))
        return self._replace(splits=kept).with_stage(axis, None)

    def split_evenly(self, shape: Shape, dim: int, axis: int, block: int = 1) -> Sharding:
        """Splits the tensor axis `dim` as `torch.chunk` would, but in whole blocks."""
        count, splits = self.mesh._sizes[axis], self.splits[dim]
        if count == 1:
            return self
        if type(shape[dim]) is not int:
            message = f"the symbolic size {shape[dim]} cannot be sharded"
            raise shape_error(message, "give it a number")
        blocks = -(-(splits[-1].length if splits else shape[dim]) // (block * count))
        return self.with_splits(dim, *splits, Split(axis, max(blocks, 1) * block))

    def holds(self, point: Point) -> bool:
        return all(point[axis] == index for axis, index in self.stages)

    def spans(self, shape: Shape, point: Point) -> Iterator[slice]:
        """Yields, for each tensor axis, the indices that belong to the rank at `point`."""
        for stop, splits in zip(shape, self.splits, strict=True):
            start = 0
            for axis, length in splits:
                start = min(start + point[axis] * length, stop)
                stop = min(start + length, stop)
            yield slice(start, stop)

    def shard_spec(self, spec: Spec, point: Point) -> Spec:
        """Returns the type of a rank's shard. In another stage, it has an extra axis of length 0.

        A partial sum of fp16 is held in fp32, since it may overflow where the whole sum does not.
        """
        is_widened = spec.dtype == "float16" and self.partial and self.reduce_op == "sum"
        dtype = "float32" if is_widened else spec.dtype
        if not self.holds(point):
            return Spec(dtype, (0, *spec.shape))
        return Spec(dtype, tuple(x.stop - x.start for x in self.spans(spec.shape, point)))

    def placements(self) -> dict[str, str]:
        """Describes each mesh axis in DTensor's notation."""
        words = {x.axis: repr(Shard(n)) for n, splits in enumerate(self.splits) for x in splits}
        words |= {axis: repr(Partial(self.reduce_op)) for axis in self.partial}
        words |= {axis: f"Stage({index})" for axis, index in self.stages}
        return {name: words.get(n, repr(Replicate())) for n, name in enumerate(self.mesh.axes)}

    def __str__(self) -> str:
        used = (x for n, x in enumerate(self.placements().items()) if n in self.used)
        return ", ".join(f"{name}: {word}" for name, word in used) or "replicated"


def replicated(mesh: Grid, spec: Spec) -> Sharding:
    return Sharding(mesh, ((),) * len(spec.shape))


def nbytes(spec: Spec) -> int:
    """Returns a tensor's size, with a typical value for each symbolic dimension."""
    sizes = (n if type(n) is int else typical(n) for n in spec.shape)
    return math.prod(sizes) * numpy_dtype(spec.dtype).itemsize


def _as_tuple(given: object) -> tuple[Any, ...]:
    if not isinstance(given, tuple | list):
        return (given,)
    return tuple(tuple(x) if isinstance(x, list) else x for x in given)


@dataclass(frozen=True, init=False)
class ShardSpec:
    """Splits each tensor axis in `partition` along the corresponding entry of `mesh_axes`.

    A tensor axis is a number, or "batch" (0), "head" (-3), "row" or "seq" (-2), "col" or "feature"
    (-1). An entry of `mesh_axes` names one axis or several. A rank gets one contiguous chunk of
    each tensor axis, in multiples of its `block`. With no arguments, the tensor is replicated.
    """

    partition: tuple[int | str, ...]
    mesh_axes: tuple[MeshAxes, ...]
    block: tuple[int, ...]

    def __init__(
        self,
        partition: int | str | Sequence[int | str] = (),
        mesh_axes: str | Sequence[MeshAxes] = (),
        block: int | Sequence[int | None] | None = None,
    ) -> None:
        dims, axes = _as_tuple(partition), _as_tuple(mesh_axes)
        listed = block if isinstance(block, tuple | list) else _as_tuple(block) * len(axes)
        blocks = [1 if n is None else n for n in listed]
        if not len(dims) == len(axes) == len(blocks):
            message = f"{partition!r} cannot be sharded along {mesh_axes!r} in blocks of {blocks}"
            raise option_error(message, "give one entry of each for every sharded axis")
        if not all(isinstance(n, numbers.Integral) and int(n) > 0 for n in blocks):
            raise option_error(f"{block!r} is not a block", "use positive whole numbers")
        vars(self).update(partition=dims, mesh_axes=axes, block=tuple(map(int, blocks)))


Layout = ShardSpec | Sequence[Placement] | None  # None replicates


def _tensor_axis(given: int | str, spec: Spec) -> int:
    count = len(spec.shape)
    axis = _NAMED_AXES[one_of("tensor axis", given, _NAMED_AXES)] if type(given) is str else given
    axis = 0 if count == 1 and given in ("row", "seq") else axis
    if not isinstance(axis, numbers.Integral) or not -count <= int(axis) < count:
        raise shape_error(f"{spec} has no axis {given!r} to shard", "axes count from 0, or from -1")
    return int(axis) % count


def _from_placements(layout: Sequence[Placement], mesh: Grid) -> ShardSpec:
    is_list = isinstance(layout, tuple | list) and len(layout) == len(mesh.axes)
    if not is_list or not all(type(x) in (Shard, Replicate) for x in layout):
        hint = "give a dist.ShardSpec, or DTensor's Shard or Replicate for each mesh axis"
        raise option_error(f"{layout!r} is not a layout on {mesh}", hint)
    dims = {name: x.dim for name, x in zip(mesh.axes, layout, strict=True) if type(x) is Shard}
    return ShardSpec(tuple(dims.values()), tuple(dims))


def from_layout(layout: Layout, mesh: Grid, spec: Spec) -> Sharding:
    """Checks the user's layout against a tensor and a mesh, and works out the chunk lengths."""
    layout = ShardSpec() if layout is None else layout
    layout = layout if isinstance(layout, ShardSpec) else _from_placements(layout, mesh)
    entries = zip(layout.partition, layout.mesh_axes, layout.block, strict=True)
    splits = [(dim, x, n) for dim, axes, n in entries if axes is not None for x in _as_tuple(axes)]
    sharding = replicated(mesh, spec)
    for (dim, _, block), axis in zip(splits, mesh._axes([x for _, x, _ in splits]), strict=True):
        sharding = sharding.split_evenly(spec.shape, _tensor_axis(dim, spec), axis, block)
    return sharding
