"""Decompositions of embedding bags, segment reductions and histograms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.table import aten


@decomposes(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scale_gradient: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    factors: Tensor | None = None,
    include_last_offset: bool = False,
    padding_index: int = -1,
) -> tuple[Tensor, None, None, None]:
    """Computes only the first result. The other three are used only by PyTorch's backward pass."""
    count = offsets.shape[0] - include_last_offset
    bags = torch.searchsorted(offsets.long(), torch.arange(indices.shape[0]), right=True) - 1
    bags = torch.where(indices == padding_index, count, bags)  # padding goes to a spare bag
    rows = F.embedding(indices, weight).to(torch.promote_types(weight.dtype, torch.float32))
    rows = rows if factors is None else rows * factors[:, None]
    empty = rows.new_zeros(count + 1, rows.shape[1])
    if mode == 0:
        reduced = empty.index_add(0, bags, rows)
    else:
        kind = ("mean", "amax")[mode - 1]
        reduced = aten.index_reduce(empty, 0, bags, rows, kind, include_self=False)
    return reduced[:count].to(weight.dtype), None, None, None


@decomposes(aten.embedding_renorm)
def embedding_renorm(weight: Tensor, indices: Tensor, most: float, order: float) -> Tensor:
    rows = weight[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    scaled = torch.where(norms > most, rows * (most / (norms + 1e-7)), rows)
    return weight.index_put((indices.flatten(),), scaled)


@decomposes(aten.segment_reduce)
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    axis %= data.ndim
    offsets = offsets if lengths is None else F.pad(lengths.cumsum(-1), (1, 0))
    assert offsets is not None  # PyTorch needs either lengths or offsets
    edges = offsets.long()
    positions = torch.arange(data.shape[axis]).expand(data.shape[: axis + 1])
    trailing = (..., *[None] * (data.ndim - 1 - axis))
    # The first and the last slot take whatever lies outside every segment.
    slots = torch.searchsorted(edges, positions.contiguous(), right=True)[trailing]
    start = {"max": -math.inf, "min": math.inf, "prod": 1}.get(reduce, 0)
    sizes = (*data.shape[:axis], edges.shape[-1] + 1, *data.shape[axis + 1 :])
    kind = {"max": "amax", "min": "amin", "mean": "sum"}.get(reduce, reduce)
    totals = data.new_full(sizes, start if initial is None else initial)
    totals = totals.scatter_reduce(axis, slots.expand(data.shape), data, kind)
    totals = totals.narrow(axis, 1, edges.shape[-1] - 1)
    if reduce != "mean":
        return totals
    return totals / edges.diff()[trailing].clamp(min=int(initial is not None))


def _limits(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """Returns the outer bin edges: `given`, or else the data's range, widened if it is a point."""
    if given is None and x.numel():
        low, high = x.min(), x.max()
    else:
        low, high = (x.new_full((), limit) for limit in given or (0, 1))
    apart = (low == high).to(x.dtype) * margin
    return low - apart, high + apart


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
    low, high = _limits(x, range, 0.5)
    steps, width = torch.arange(bins + 1), (high - low) / bins
    edges = torch.where(2 * steps < bins, low + steps * width, high - (bins - steps) * width)
    return histogram(x, edges, **options)


@decomposes(aten.histogram.bins_tensor)
def histogram(
    x: Tensor, edges: Tensor, *, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    x = x.flatten()
    indices = torch.searchsorted(edges, x, right=True) - 1
    weight = torch.ones_like(x) if weight is None else weight.flatten()
    counts = _count_bins(indices, edges.shape[0] - 1, (x >= edges[0]) & (x <= edges[-1]), weight)
    return counts / counts.sum() / edges.diff() if density else counts, edges.clone()
