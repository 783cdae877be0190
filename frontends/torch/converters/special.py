"""Decompositions of the zeta function and other special functions, which compute in float64."""

import math

import torch
from torch import Tensor

from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.table import aten

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_SHIFT = 12  # after this many explicit terms, the asymptotic series are exact in float64


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _steps(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.float64)


def _hurwitz(s: Tensor, q: Tensor) -> Tensor:
    """Computes the Hurwitz zeta function for a positive `q`, by the Euler-Maclaurin formula."""
    far = q + _SHIFT
    tail, term = far / (s - 1) + 0.5, s / far
    for k, number in enumerate(_BERNOULLI, 1):
        tail = tail + term * (number / math.factorial(2 * k))
        term = term * (s + (2 * k - 1)) * (s + 2 * k) / (far * far)
    scale = far**-s
    near = ((q[..., None] + _steps(_SHIFT)) ** -s[..., None]).sum(-1)
    return near + torch.where(scale == 0, 0, tail * scale)


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    s, q = torch.broadcast_tensors(s, q)
    part = q - q.floor()
    # Below zero, the terms with a negative base are the difference of two more such sums.
    ahead, low, high = _hurwitz(s, torch.stack([torch.where(q > 0, q, part), 1 - part, 1 - q]))
    behind = torch.where(s == s.floor(), (1 - 2 * (s % 2)) * (low - high), math.nan)
    value = torch.where(q > 0, ahead, torch.where(part == 0, math.inf, ahead + behind))
    return torch.where(s == 1, math.inf, torch.where(s < 1, math.nan, value))


@decomposes(aten.special_zeta)
def zeta(s: Tensor | float, q: Tensor | float) -> Tensor:
    dtype = _floating(torch.result_type(s, q))
    wide = (x.double() if isinstance(x, Tensor) else _steps(1).squeeze() + x for x in (s, q))
    return _zeta(*wide).to(dtype)


@decomposes(aten.polygamma)
def polygamma(n: int, x: Tensor) -> Tensor:
    dtype, wide = _floating(x.dtype), x.double()
    order = torch.full_like(wide, n + 1)
    if n == 0:
        return x.digamma()
    if n == 1:  # PyTorch takes this sine in the result's precision, which shows near the poles
        sine = (x.to(torch.promote_types(dtype, torch.float32)) * math.pi).sin().double()
        value = _hurwitz(order, torch.where(wide < 0.5, 1 - wide, wide))
        return torch.where(wide < 0.5, (math.pi / sine) ** 2 - value, value).to(dtype)
    return (_zeta(order, wide) * ((-1.0) ** (n + 1) * math.factorial(n))).to(dtype)


@decomposes(aten.special_spherical_bessel_j0)
def spherical_bessel_j0(x: Tensor) -> Tensor:
    wide = x.double()
    value = torch.where(wide == 0, 1, torch.where(wide.isinf(), 0, wide.sin() / wide))
    return value.to(_floating(x.dtype))
