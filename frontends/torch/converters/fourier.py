"""Discrete Fourier transforms, as matrix products. Cooley and Tukey's rule splits long ones."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tessera_tvm.frontends.torch.complex import Complex, on_parts
from tessera_tvm.frontends.torch.converters.complex import bilinear
from tessera_tvm.frontends.torch.table import aten

_ONE_PRODUCT = 512  # up to this length, splitting saves no time
_LONGEST_PRIME = 8192  # its matrix takes half a gigabyte


def _roots(rows: Any, columns: Any, length: Any, forward: bool, like: Any) -> Complex:
    """The root of unity to the power row * column."""
    turns = (torch.arange(rows)[:, None] * torch.arange(columns) % length).double() / length
    angles = turns * (-math.tau if forward else math.tau)
    sines = torch.where(turns == 0.5, 0, angles.sin())
    return Complex(angles.cos(), sines).map(lambda part: part.to(like.real.dtype))


def _transform(x: Any, forward: bool, kept: Any = None) -> Complex:
    """The first `kept` frequencies along the last axis of a real or `Complex` tensor."""
    length, inner = x.real.shape[-1], 1
    kept = length if kept is None else kept
    if isinstance(length, int) and length > _ONE_PRODUCT:
        inner = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        if inner == 1 and length > _LONGEST_PRIME:
            raise NotImplementedError
    if inner == 1:
        return bilinear(torch.matmul, x, _roots(length, kept, length, forward, x))
    y = _transform(_each(x, lambda part: part.unflatten(-1, (-1, inner)).mT), forward)
    y = bilinear(operator.mul, y, _roots(inner, length // inner, length, forward, x))
    y = _transform(y.map(lambda part: part.mT), forward)
    return y.map(lambda part: part.mT.flatten(-2)[..., :kept])


def _each(x: Any, function: Any) -> Any:
    return x.map(function) if isinstance(x, Complex) else function(x)


def _along(x: Any, axes: Sequence[int], forward: bool, kept: Any = None) -> Any:
    for axis in axes:
        swap = partial(torch.transpose, dim0=axis, dim1=-1)
        x = _transform(_each(x, swap), forward, kept).map(swap)
    return x


def _normalized(x: Any, lengths: Sequence[Any], mode: int) -> Any:
    """`mode` is 0 for no scaling, 1 for the root of the length, and 2 for the length."""
    count = math.prod(lengths)
    return _each(x, lambda part: part / (count if mode == 2 else count**0.5)) if mode else x


@on_parts(aten._fft_c2c)
def complex_to_complex(x: Complex, axes: Sequence[int], mode: int, forward: bool) -> Complex:
    return _normalized(_along(x, axes, forward), [x.real.shape[a] for a in axes], mode)


@on_parts(aten._fft_r2c)
def real_to_complex(x: Tensor, axes: Sequence[int], mode: int, onesided: bool) -> Complex:
    y = _along(x, axes[-1:], True, x.shape[axes[-1]] // 2 + 1 if onesided else None)
    return _normalized(_along(y, axes[:-1], True), [x.shape[a] for a in axes], mode)


@on_parts(aten._fft_c2r)
def complex_to_real(x: Complex, axes: Sequence[int], mode: int, length: Any) -> Tensor:
    half = _along(x, axes[:-1], False).map(lambda part: part.transpose(axes[-1], -1))
    steps = torch.arange(length)
    whole = half.map(lambda part: part.index_select(-1, torch.minimum(steps, length - steps)))
    whole = Complex(whole.real, torch.where(2 * steps > length, -whole.imag, whole.imag))
    y = _transform(whole, False).real.transpose(axes[-1], -1)
    return _normalized(y, [y.shape[a] for a in axes], mode)
