"""Embedding bags, segment reductions and histograms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from tvm.relax import op as R

from tessera_tvm.frontends.ops import indexing, segments, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import along
from tessera_tvm.frontends.ops.reduction import scan
from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit, rank, shape, size_tensor
from tessera_tvm.ir.combiners import identity
from tessera_tvm.ir.types import Dim, Value, is_empty


def _bag_edges(offsets: Value, count: Dim, include_last: bool) -> Value:
    """Checks the offsets of bags among `count` indices, and appends the last bag's end."""
    offsets = P.cast(offsets, "int64")
    (length,), zero = shape(offsets), size_tensor([0])
    earlier = shapes.narrow(shapes.concat([zero, offsets], 0), 0, 0, length)
    limits = P.where(P.eq(shapes.iota(length), 0), zero, count)
    offsets = ops.check(
        offsets,
        R.logical_and(P.ge(offsets, earlier), P.le(offsets, limits)),
        code="E_ILLEGAL_ADDRESS",
        message="the offset {value} of a bag is out of range",
        hint="offsets must start at 0, never decrease, and stay within the indices",
    )
    return emit(offsets) if include_last else shapes.concat([offsets, size_tensor([count])], 0)


@converts(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    _scale_gradient: bool,
    mode: int,
    _sparse: bool,
    factors: Value | None,
    include_last_offset: bool,
    padding_index: int,
    *,
    call: Call,
) -> tuple[Value, None, None, None]:
    """Computes only the first result. The other three are used only by PyTorch's backward pass."""
    if is_empty(call.shape):
        return shapes.full(call.shape, 0, call.dtype), None, None, None
    edges = _bag_edges(offsets, shape(indices)[0], include_last_offset)
    rows = P.widen(indexing.take(weight, indices, 0, wrap=False))
    rows = rows if factors is None else P.mul(rows, shapes.align(along(factors, 0, 2), shape(rows)))
    kind, counts = "max" if mode == 2 else "sum", segments.lengths(edges)
    start = identity(kind, dtype(rows))
    if padding_index >= 0:
        kept = P.ne(P.cast(indices, "int64"), padding_index)
        rows = P.where(along(kept, 0, 2), rows, start)
        counts = segments.reduce("sum", P.cast(kept, "int64"), edges, 0)
    bags, counts = segments.reduce(kind, rows, edges, start), along(counts, 0, 2)
    if mode == 1:
        bags = P.div(bags, P.maximum(counts, 1))
    elif mode == 2:
        bags = P.where(P.gt(counts, 0), bags, 0)
    return shapes.reshape(P.cast(bags, call.dtype), call.shape), None, None, None


@decomposes(aten.embedding_renorm)
def embedding_renorm(weight: Tensor, indices: Tensor, most: float, order: float) -> Tensor:
    rows = weight[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    scaled = torch.where(norms > most, rows * (most / (norms + 1e-7)), rows)
    return weight.index_put((indices.flatten(),), scaled)


@converts(aten.segment_reduce)
def segment_reduce(
    data: Value,
    reduce: str,
    *,
    lengths: Value | None,
    offsets: Value | None,
    axis: int,
    unsafe: bool,
    initial: float | None,
    call: Call,
) -> Value:
    """Reduces along the last axis of `lengths` or `offsets`, which `axis` has to be."""
    if lengths is not None:
        ends = scan("sum", P.cast(lengths, "int64"), rank(lengths) - 1)
        offsets = shapes.concat([shapes.full((*shape(ends)[:-1], 1), 0, "int64"), ends], -1)
    edges, kind = P.cast(offsets, "int64"), "sum" if reduce == "mean" else reduce
    start = identity(kind, dtype(data)) if initial is None else initial
    totals = segments.reduce(kind, P.widen(data), edges, start)
    if reduce == "mean":
        counts = P.maximum(segments.lengths(edges), int(initial is not None))
        totals = P.div(totals, shapes.align(along(counts, 0, rank(data)), shape(totals)))
    return shapes.reshape(P.cast(totals, call.dtype), call.shape)


def _limits(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """Returns the outer bin edges: `given`, or else the data's range, widened if it is a point."""
    if given is None and x.numel():
        low, high = x.min(), x.max()
    else:
        low, high = (x.new_full((), limit) for limit in given or (0, 1))
    apart = (low == high).to(x.dtype) * margin
    return low - apart, high + apart


def _even_edges(x: Tensor, bins: int, given: Sequence[float] | None) -> Tensor:
    low, high = _limits(x, given, 0.5)
    steps, width = torch.arange(bins + 1), (high - low) / bins
    return torch.where(2 * steps < bins, low + steps * width, high - (bins - steps) * width)


def _count_bins(bins: Tensor, count: int, inside: Tensor, weights: Tensor) -> Tensor:
    bins = torch.where(inside, bins.clamp(0, count - 1), count)
    return weights.new_zeros(count + 1).index_add(0, bins, weights)[:count]


@decomposes(aten.histc)
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = x.flatten()
    low, high = _limits(x, None if min == max else (min, max), 1)
    indices = ((x - low) * bins / (high - low)).long()
    return _count_bins(indices, bins, (x >= low) & (x <= high), torch.ones_like(x))


@decomposes(aten.histogram.bin_ct)
def even_histogram(
    x: Tensor, bins: int = 100, *, range: Sequence[float] | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    return histogram(x, _even_edges(x, bins, range), **options)


@decomposes(aten.histogram.bins_tensor)
def histogram(
    x: Tensor, edges: Tensor, *, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    x = x.flatten()
    indices = torch.searchsorted(edges, x, right=True) - 1
    weight = torch.ones_like(x) if weight is None else weight.flatten()
    counts = _count_bins(indices, edges.shape[0] - 1, (x >= edges[0]) & (x <= edges[-1]), weight)
    return counts / counts.sum() / edges.diff() if density else counts, edges.clone()


@decomposes(aten.histogramdd)
def histogramdd(
    x: Tensor,
    bins: int | Sequence[Any],
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """`bins` gives each coordinate a number of bins or their edges."""
    columns = x.reshape(-1, x.shape[-1]).unbind(1)
    cells, inside, volumes = torch.tensor(0), torch.tensor(True), x.new_ones(())
    edges: list[Tensor] = []
    for n, column in enumerate(columns):
        given = bins if isinstance(bins, int) else bins[n]
        if isinstance(given, int):
            given = _even_edges(column, given, range[2 * n : 2 * n + 2] if range else None)
        count, edges = given.shape[0] - 1, [*edges, given.clone()]
        places = torch.searchsorted(given, column, right=True) - 1
        cells, volumes = (
            cells * count + places.clamp(0, count - 1),
            volumes[..., None] * given.diff(),
        )
        inside = inside & (column >= given[0]) & (column <= given[-1])
    weight = torch.ones_like(columns[0]) if weight is None else weight.flatten()
    counts = _count_bins(cells, volumes.numel(), inside, weight).reshape(volumes.shape)
    return counts / counts.sum() / volumes if density else counts, edges
