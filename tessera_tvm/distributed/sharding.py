"""How a tensor lies across a mesh: as the user says it, and as the planner holds it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.distributed.tensor import Partial, Replicate, Shard

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.distributed.mesh import Mesh, Point
from tessera_tvm.lang.operators import Spec
from tessera_tvm.lang.scope import choice, mistake, wrong_option
from tessera_tvm.schedules.plan import typical

_NAMED_AXES = {"batch": 0, "head": -3, "row": -2, "seq": -2, "col": -1, "feature": -1}


class Cut(NamedTuple):
    axis: int  # of the mesh
    length: int  # of each rank's run of elements; the last ranks get what remains, if any does


class Sharding(NamedTuple):
    """Along a mesh axis that it does not mention, every rank has the same."""

    mesh: Mesh
    cuts: tuple[tuple[Cut, ...], ...]  # for each axis of the tensor, from the coarsest
    owners: tuple[tuple[int, int], ...] = ()  # along these mesh axes, it lies only at this index
    terms: tuple[int, ...] = ()  # along these, each rank has a term of it
    combine: str = "sum"

    @property
    def used(self) -> set[int]:
        cut = (cut.axis for cuts in self.cuts for cut in cuts)
        return {*cut, *(axis for axis, _ in self.owners), *self.terms}

    @property
    def summed(self) -> Sharding:
        return self._replace(terms=(), combine="sum")

    def with_cuts(self, dim: int, *cuts: Cut) -> Sharding:
        return self._replace(cuts=(*self.cuts[:dim], cuts, *self.cuts[dim + 1 :]))

    def with_owner(self, axis: int, index: int | None) -> Sharding:
        owners = dict(self.owners) | {axis: index}
        return self._replace(owners=tuple(sorted(x for x in owners.items() if x[1] is not None)))  # type: ignore[misc]

    def without(self, axis: int) -> Sharding:
        """Finer cuts of the same tensor axis go too."""
        ends = ([x.axis for x in (*cuts, Cut(axis, 0))].index(axis) for cuts in self.cuts)
        kept = tuple(cuts[:end] for cuts, end in zip(self.cuts, ends, strict=True))
        return self._replace(cuts=kept).with_owner(axis, None)

    def cut_evenly(self, shape: tuple[Any, ...], dim: int, axis: int, block: int = 1) -> Sharding:
        """As `torch.chunk` would cut it, in whole blocks."""
        count, cuts = self.mesh._sizes[axis], self.cuts[dim]
        if count == 1:
            return self
        if type(shape[dim]) is not int:
            raise mistake(f"the symbolic size {shape[dim]} cannot be sharded", "give it a number")
        size = cuts[-1].length if cuts else shape[dim]
        return self.with_cuts(dim, *cuts, Cut(axis, max(-(-size // (block * count)), 1) * block))

    def holds(self, point: Point) -> bool:
        return all(point[axis] == index for axis, index in self.owners)

    def spans(self, shape: tuple[Any, ...], point: Point) -> Iterator[slice]:
        for stop, cuts in zip(shape, self.cuts, strict=True):
            start = 0
            for axis, length in cuts:
                start = min(start + point[axis] * length, stop)
                stop = min(start + length, stop)
            yield slice(start, stop)

    def part(self, spec: Spec, point: Point) -> Spec:
        """A rank that holds none of it has an extra axis, of no length.

        A term of an fp16 sum is held in fp32, since it may overflow where the sum does not.
        """
        is_widened = spec.dtype == "float16" and self.terms and self.combine == "sum"
        dtype = "float32" if is_widened else spec.dtype
        if not self.holds(point):
            return Spec(dtype, (0, *spec.shape))
        return Spec(dtype, tuple(x.stop - x.start for x in self.spans(spec.shape, point)))

    def placements(self) -> dict[str, str]:
        """By mesh axis, in DTensor's words."""
        found: dict[int, Any] = {x.axis: Shard(n) for n, cuts in enumerate(self.cuts) for x in cuts}
        found |= {axis: Partial(self.combine) for axis in self.terms}
        words = {axis: repr(x) for axis, x in found.items()}
        words |= {axis: f"Stage({index})" for axis, index in self.owners}
        return {name: words.get(n, repr(Replicate())) for n, name in enumerate(self.mesh.axes)}

    def __str__(self) -> str:
        used = (x for n, x in enumerate(self.placements().items()) if n in self.used)
        return ", ".join(f"{name}: {word}" for name, word in used) or "replicated"


def whole(mesh: Mesh, spec: Spec) -> Sharding:
    return Sharding(mesh, ((),) * len(spec.shape))


def size_of(spec: Spec) -> int:
    """In bytes."""
    sizes = (n if type(n) is int else typical(n) for n in spec.shape)
    return math.prod(sizes) * numpy_dtype(spec.dtype).itemsize


def _listed(given: Any) -> tuple[Any, ...]:
    return tuple(map(_frozen, given)) if isinstance(given, tuple | list) else (given,)


def _frozen(given: Any) -> Any:
    return tuple(given) if isinstance(given, list) else given


@dataclass(frozen=True, init=False)
class ShardSpec:
    """Divides each tensor axis of `partition` along the mesh axis, or axes, beside it.

    A tensor axis is a number, or "batch" (0), "head" (-3), "row" or "seq" (-2), "col" or "feature"
    (-1). A rank gets one run of each, in whole multiples of its `block`. With no arguments, every
    rank has the whole tensor.
    """

    partition: tuple[Any, ...]
    mesh_axes: tuple[Any, ...]
    block: tuple[int, ...]

    def __init__(self, partition: Any = (), mesh_axes: Any = (), block: Any = None) -> None:
        dims, axes = _listed(partition), _listed(mesh_axes)
        blocks = block if isinstance(block, tuple | list) else [block] * len(axes)
        blocks = [1 if n is None else n for n in blocks]
        if not len(dims) == len(axes) == len(blocks):
            message = f"{partition!r} cannot be sharded along {mesh_axes!r} in blocks of {blocks}"
            raise wrong_option(message, "give one entry of each for every sharded axis")
        if not all(isinstance(n, numbers.Integral) and int(n) > 0 for n in blocks):
            raise wrong_option(f"{block!r} is not a block", "use positive whole numbers")
        vars(self).update(partition=dims, mesh_axes=axes, block=tuple(map(int, blocks)))


def _tensor_axis(given: Any, spec: Spec) -> int:
    count = len(spec.shape)
    axis = _NAMED_AXES[choice("tensor axis", given, _NAMED_AXES)] if type(given) is str else given
    axis = 0 if count == 1 and given in ("row", "seq") else axis
    if not isinstance(axis, numbers.Integral) or not -count <= int(axis) < count:
        raise mistake(f"{spec} has no axis {given!r} to shard", "axes count from 0, or from -1")
    return int(axis) % count


def _from_placements(layout: Any, mesh: Mesh) -> ShardSpec:
    is_list = isinstance(layout, tuple | list) and len(layout) == len(mesh.axes)
    if not is_list or not all(type(x) in (Shard, Replicate) for x in layout):
        hint = "give a dist.ShardSpec, or DTensor's Shard or Replicate for each mesh axis"
        raise wrong_option(f"{layout!r} is not a layout on {mesh}", hint)
    cut = {name: x.dim for name, x in zip(mesh.axes, layout, strict=True) if type(x) is Shard}
    return ShardSpec(tuple(cut.values()), tuple(cut))


def resolved(layout: Any, mesh: Mesh, spec: Spec) -> Sharding:
    layout = ShardSpec() if layout is None else layout
    layout = layout if isinstance(layout, ShardSpec) else _from_placements(layout, mesh)
    entries = zip(layout.partition, layout.mesh_axes, layout.block, strict=True)
    cuts = [(dim, x, n) for dim, axes, n in entries if axes is not None for x in _listed(axes)]
    sharding = whole(mesh, spec)
    for (dim, _, block), axis in zip(cuts, mesh._axes([x for _, x, _ in cuts]), strict=True):
        sharding = sharding.cut_evenly(spec.shape, _tensor_axis(dim, spec), axis, block)
    return sharding
