"""Decompositions of the special functions, which are computed in float64."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.table import aten

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_SHIFT = 12  # after this many explicit terms, the asymptotic series are exact in float64


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _unary(function: Callable[[Tensor], Tensor], *operators: object) -> None:
    decomposes(*operators)(lambda x: function(x.double()).to(_floating(x.dtype)))


def _steps(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.float64)


def _polynomial(x: Tensor, coefficients: list[float]) -> Tensor:
    """Evaluates a polynomial of degree 1 or more by Horner's rule. The lowest power comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def _digamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    far, series = y + _SHIFT, [0.0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
    value = far.log() - 0.5 / far - _polynomial(far**-2, series)
    value = value - (y[..., None] + _steps(_SHIFT)).reciprocal().sum(-1)
    reflected = torch.where(x == x.floor(), math.nan, value - math.pi / (math.pi * x.frac()).tan())
    return torch.where(x == 0, -1 / x, torch.where(x < 0, reflected, value))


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
        return _digamma(wide).to(dtype)
    if n == 1:  # PyTorch takes this sine in the result's precision, which shows near the poles
        sine = (x.to(torch.promote_types(dtype, torch.float32)) * math.pi).sin().double()
        value = _hurwitz(order, torch.where(wide < 0.5, 1 - wide, wide))
        return torch.where(wide < 0.5, (math.pi / sine) ** 2 - value, value).to(dtype)
    return (_zeta(order, wide) * ((-1.0) ** (n + 1) * math.factorial(n))).to(dtype)


def _scaled_bessel_i(order: int, x: Tensor) -> Tensor:
    """Uses Poisson's integral by the midpoint rule, or Hankel's expansion for large arguments."""
    size, angles = x.abs(), (_steps(32) + 0.5) * (math.pi / 32)
    samples = (size[..., None] * (angles.cos() - 1)).exp()
    near = size * (samples * angles.sin() ** 2).mean(-1) if order else samples.mean(-1)
    series = [1.0]
    for k in range(1, 14):
        series.append(series[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    value = torch.where(size < 40, near, _polynomial(1 / size, series) / (math.tau * size).sqrt())
    return value.copysign(x) if order else value


def _scaled_bessel_k(order: int, x: Tensor) -> Tensor:
    """Integrates exp(x - x cosh t) cosh(order t) up to where the integrand is negligible."""
    reach = 2 * (22.5 / x).sqrt().asinh()
    t = reach[..., None] * ((_steps(96) + 0.5) / 96)
    samples = (-2 * x[..., None] * (t / 2).sinh() ** 2).exp()
    value = reach * (samples * t.cosh() if order else samples).mean(-1)
    return torch.where(x == 0, math.inf, torch.where(x == math.inf, 0, value))


def _bessel_i(order: int, x: Tensor) -> Tensor:
    return _scaled_bessel_i(order, x) * x.abs().exp()


def _bessel_k(order: int, x: Tensor) -> Tensor:
    return _scaled_bessel_k(order, x) * (-x).exp()


def _erfcx(x: Tensor) -> Tensor:
    series = [math.prod(-(j + 0.5) for j in range(k)) for k in range(8)]
    far = _polynomial(x**-2, series) / (x * math.sqrt(math.pi))
    return torch.where(x < 25, (x * x).exp() * x.erfc(), far)


def _log_ndtr(x: Tensor) -> Tensor:
    t = x * math.sqrt(0.5)
    return torch.where(x < -1, (_erfcx(-t) / 2).log() - t * t, (t.erfc() / -2).log1p())


def _erfc_inverse(y: Tensor) -> Tensor:
    """Inverts erfc for `y` up to 1, with Winitzki's estimate refined by Halley's method."""
    log = (y * (2 - y)).log().clamp(max=0)
    middle = 2 / (math.pi * 0.147) + log / 2
    x = ((middle * middle - log / 0.147).sqrt() - middle).clamp(min=0).sqrt()
    for _ in range(4):
        step = (x.erfc() - y) / (-x * x).exp() * (math.sqrt(math.pi) / 2)
        x = x + step / (1 - x * step)
    return torch.where(y == 0, math.inf, x)


def _erfinv(y: Tensor) -> Tensor:
    size = y.abs()
    x = _erfc_inverse(1 - size)
    refined = x - (x.erf() - size) * (x * x).exp() * (math.sqrt(math.pi) / 2)  # 1 - y lost digits
    return torch.where(size < 0.5, refined, x).copysign(y)


def _ndtri(p: Tensor) -> Tensor:
    return (_erfc_inverse(2 * torch.minimum(p, 1 - p)) * math.sqrt(2)).copysign(p - 0.5)


_unary(_digamma, aten.digamma)
_unary(_erfcx, aten.special_erfcx)
_unary(_erfinv, aten.erfinv)
_unary(_log_ndtr, aten.special_log_ndtr)
_unary(_ndtri, aten.special_ndtri)
_unary(partial(_bessel_i, 0), aten.i0, aten.special_modified_bessel_i0)
_unary(partial(_bessel_i, 1), aten.special_i1, aten.special_modified_bessel_i1)
_unary(partial(_scaled_bessel_i, 0), aten.special_i0e)
_unary(partial(_scaled_bessel_i, 1), aten.special_i1e)
_unary(partial(_bessel_k, 0), aten.special_modified_bessel_k0)
_unary(partial(_bessel_k, 1), aten.special_modified_bessel_k1)
_unary(partial(_scaled_bessel_k, 0), aten.special_scaled_modified_bessel_k0)
_unary(partial(_scaled_bessel_k, 1), aten.special_scaled_modified_bessel_k1)
_unary(
    lambda x: torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x)),
    aten.special_spherical_bessel_j0,
)
