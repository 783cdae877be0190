"""Operators written in PyTorch itself, for which PyTorch has no decomposition that we can use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.table import aten


@decomposes(aten.addbmm)
def addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    left, right = a.transpose(0, 1).flatten(1), b.flatten(0, 1)
    return torch.addmm(bias, left, right, beta=beta, alpha=alpha)


@decomposes(aten.angle)
def angle(x: Tensor) -> Tensor:
    x = x * 1.0
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@decomposes(aten.bilinear)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = ((a[..., None, None, :] @ weight).squeeze(-2) * b[..., None, :]).sum(-1)
    return product if bias is None else product + bias


@decomposes(aten.diagonal_scatter)
def diagonal_scatter(x: Tensor, source: Tensor, *diagonal: int, **named: int) -> Tensor:
    positions = torch.arange(x.numel()).reshape(x.shape).diagonal(*diagonal, **named)
    return x.put(positions, source.to(x.dtype))


@decomposes(aten._pdist_forward)
def pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


@decomposes(aten._cdist_forward)
def cdist(a: Tensor, b: Tensor, p: float, _mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@decomposes(aten.linalg_slogdet.default)
def slogdet(x: Tensor) -> Sequence[Tensor]:
    lu, pivots, _ = torch.linalg.lu_factor_ex(x)
    factors = lu.diagonal(0, -2, -1)
    swapped = pivots != torch.arange(1, x.shape[-1] + 1)
    return torch.where(swapped, -factors, factors).sign().prod(-1), factors.abs().log().sum(-1)
