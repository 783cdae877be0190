"""The functions of `torch.special` that need more than one math function of their own dtype."""

import math
from functools import partial
from types import NotImplementedType

import torch
from torch import Tensor
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.promotion import Operand
from tessera_tvm.frontends.ops.special import libm
from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir.types import Value

_MOST_UNROLLED = 8  # terms of the multivariate gamma function


def _double(x: Operand) -> Value:
    return P.cast(x, "float64")


@converts(aten.special_zeta)
def zeta(s: Operand, q: Operand, *, call: Call) -> Value:
    return P.cast(libm("zeta", _double(s), _double(q)), call.dtype)


def _incomplete_gamma(name: str, a: Value, x: Value, *, call: Call) -> Value:
    return P.cast(libm(name, _double(a), _double(x)), call.dtype)


converts(aten.igamma)(partial(_incomplete_gamma, "igamma"))
converts(aten.igammac)(partial(_incomplete_gamma, "igammac"))


@converts(aten.polygamma)
def polygamma(n: int, x: Value, *, call: Call) -> Value:
    x = P.widen(P.cast(x, call.dtype))
    wide = _double(x)
    if n == 0:
        value = libm("digamma", x)
    elif n == 1:  # PyTorch takes this sine in the result's precision, which shows near the poles
        pole, is_reflected = P.div(math.pi, _double(R.sin(P.mul(x, math.pi)))), P.lt(wide, 0.5)
        value = libm("positive_trigamma", P.where(is_reflected, P.sub(1, wide), wide))
        value = P.where(is_reflected, P.sub(P.mul(pole, pole), value), value)
    else:
        value = P.mul(libm("zeta", _double(n + 1), wide), (-1.0) ** (n + 1) * math.factorial(n))
    return P.cast(value, call.dtype)


@converts(aten.special_spherical_bessel_j0)
def spherical_bessel_j0(x: Value, *, call: Call) -> Value:
    x = P.widen(P.cast(x, call.dtype))
    return P.cast(P.where(P.eq(x, 0), 1, P.where(R.isinf(x), 0, P.div(R.sin(x), x))), call.dtype)


@decomposes(aten.mvlgamma)
def mvlgamma(x: Tensor, p: int) -> Tensor | NotImplementedType:
    """Adds the terms one by one, so that they fuse into one elementwise kernel."""
    if p > _MOST_UNROLLED or x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    terms = [(x - n / 2).lgamma() for n in range(p)]
    return sum(terms[1:], terms[0]) + p * (p - 1) / 4 * math.log(math.pi)


def _polynomial(family: str, shifted: bool, x: Operand, degree: Operand, *, call: Call) -> Value:
    x = _double(P.cast(x, call.dtype))
    x = P.sub(P.mul(x, 2), 1) if shifted else x
    return P.cast(libm(family, x, _double(P.cast(degree, "int64"))), call.dtype)


_CHEBYSHEV = [f"chebyshev_{kind}" for kind in "tuvw"]
for _family in [*_CHEBYSHEV, "hermite_h", "hermite_he", "laguerre_l", "legendre_p"]:
    _name = _family.replace("_", "_polynomial_")
    converts(getattr(aten, f"special_{_name}"))(partial(_polynomial, _family, False))
    if _family in _CHEBYSHEV:
        converts(getattr(aten, f"special_shifted_{_name}"))(partial(_polynomial, _family, True))
