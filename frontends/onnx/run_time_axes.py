"""Computes the sizes that an operator needs when its axes are given only at run time."""

from collections.abc import Sequence

from tessera_tvm.frontends.onnx.sizes import count, read, require
from tessera_tvm.frontends.ops import indexing, reduction, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import size_tensor
from tessera_tvm.ir.types import Dim, Value


def for_each_axis(values: Value, axes: Value, of_rank: int, default: int) -> Value:
    """Returns one entry per axis: `values` at the run-time `axes`, and `default` elsewhere."""
    named = axis_mask(axes, of_rank)
    require(P.eq(reduction.reduce("sum", named, None), count(axes)), "an axis is named twice")
    chosen = P.eq(indexing.checked(axes, of_rank), shapes.iota(of_rank, 1))
    is_named = P.gt(named, 0)
    return P.where(is_named, reduction.reduce("sum", P.where(chosen, values, 0), [1]), default)


def around_axis(sizes: Sequence[Dim], axis: Value) -> list[Dim]:
    """Computes `shapes.around` for an axis that is given at run time."""
    side = P.clamp(P.sub(shapes.iota(len(sizes)), indexing.checked(axis, len(sizes))), -1, 1)
    chosen = P.eq(side, P.sub(shapes.iota(3, 1), 1))
    return read(reduction.reduce("prod", P.where(chosen, size_tensor(sizes), 1), [1]))


def axis_mask(axes: Value, of_rank: int) -> Value:
    """Returns one entry per axis: 1 if it is among the run-time `axes`, and otherwise 0."""
    named = shapes.unsqueeze(indexing.checked(shapes.flatten(axes), of_rank), 1)
    return reduction.reduce("max", P.cast(P.eq(named, shapes.iota(of_rank)), "int64"), [0])


def without_axes(sizes: Sequence[Dim], mask: Value, removed: int) -> list[Dim]:
    """Drops the sizes whose entry in a run-time `mask` is 1. There must be `removed` of those."""
    require(P.eq(reduction.reduce("sum", mask, None), removed), "an axis is named twice")
    kept = P.sub(1, mask)
    places = P.mul(reduction.scan("sum", kept, 0), kept)
    chosen = P.eq(places, P.add(shapes.iota(len(sizes) - removed, 1), 1))
    return read(reduction.reduce("sum", P.where(chosen, size_tensor(sizes), 0), [1]))
