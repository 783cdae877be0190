"""Reductions into bags, segments and bins, written in PyTorch."""

from __future__ import annotations

import math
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
) -> Any:
    """The other three results serve only PyTorch's own gradient."""
    count = offsets.shape[0] - include_last_offset
    bags = torch.searchsorted(offsets.long(), torch.arange(indices.shape[0]), right=True) - 1
    bags = torch.where(indices == padding_index, count, bags)  # a spare bag takes what is left out
    rows = F.embedding(indices, weight).to(torch.promote_types(weight.dtype, torch.float32))
    rows = rows if factors is None else rows * factors[:, None]
    empty = rows.new_zeros(count + 1, rows.shape[1])
    if mode == 0:
        reduced = empty.index_add(0, bags, rows)
    else:
        reduced = aten.index_reduce(
            empty, 0, bags, rows, ("mean", "amax")[mode - 1], include_self=False
        )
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
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    axis %= data.ndim
    edges = (offsets if lengths is None else F.pad(lengths.cumsum(-1), (1, 0))).long()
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


def _limits(x: Tensor, given: Any, margin: float) -> tuple[Tensor, Tensor]:
    """The outer edges of the bins: those given, or else the data's, moved apart if equal."""
    if given is None and x.numel():
        low, high = x.min(), x.max()
    else:
        low, high = (x.new_full((), limit) for limit in given or (0, 1))
    apart = (low == high).to(x.dtype) * margin
    return low - apart, high + apart


def _tally(bins: Tensor, count: int, inside: Tensor, weights: Tensor) -> Tensor:
    bins = torch.where(inside, bins.clamp(0, count - 1), count)
    return weights.new_zeros(count + 1).index_add(0, bins, weights)[:count]


@decomposes(aten.histc)
def histc(x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    x = x.flatten()
    low, high = _limits(x, None if min == max else (min, max), 1)
    places = ((x - low) * bins / (high - low)).long()
    return _tally(places, bins, (x >= low) & (x <= high), torch.ones_like(x))


@decomposes(aten.histogram.bin_ct)
def even_histogram(x: Tensor, bins: int = 100, *, range: Any = None, **options: Any) -> Any:
    low, high = _limits(x, range, 0.5)
    steps, width = torch.arange(bins + 1), (high - low) / bins
    edges = torch.where(2 * steps < bins, low + steps * width, high - (bins - steps) * width)
    return histogram(x, edges, **options)


@decomposes(aten.histogram.bins_tensor)
def histogram(x: Tensor, edges: Tensor, *, weight: Any = None, density: bool = False) -> Any:
    x = x.flatten()
    places = torch.searchsorted(edges, x, right=True) - 1
    weight = torch.ones_like(x) if weight is None else weight.flatten()
    counts = _tally(places, edges.shape[0] - 1, (x >= edges[0]) & (x <= edges[-1]), weight)
    return counts / counts.sum() / edges.diff() if density else counts, edges.clone()
