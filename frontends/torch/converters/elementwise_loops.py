"""Elementwise functions that loop for each element: orthogonal polynomials and gcd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.torch.table import Call, aten, converts
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.loops import Loops, custom_kernel, load
from tessera_tvm.ir.types import Value

Step = Callable[[Any, Any, Any, Any], Any]  # (x, k, degree k, degree k - 1) gives degree k + 1


def _each_pair(name: str, a: Value, b: Value, function: Callable[..., Any], call: Call) -> Value:
    """`function(loops, a, b)` writes the code for one element, and returns its value."""
    a, b = (shapes.flatten(shapes.broadcast_to(x, call.shape)) for x in (a, b))

    def write(loops: Loops, first: Any, second: Any, result: Any) -> None:
        with loops.range(shape(a)[0], parallel=True) as i:
            loops.store(result, function(loops, load(first, i), load(second, i)), i)

    (result,) = custom_kernel(name, [a, b], [(shape(a), dtype(a))], write)
    return P.cast(shapes.reshape(result, call.shape), call.dtype)


def _polynomials(name: str, first: Callable[[Any], Any], step: Step, shifted: bool = False) -> None:
    def evaluate(loops: Loops, x: Any, degree: Any) -> Any:
        x, terms = loops.let(2 * x - 1 if shifted else x), loops.local("terms", "float64", 3)
        loops.store(terms, tirx.const(1, "float64"), 0)
        loops.store(terms, first(x), 1)
        with loops.range(tirx.max(degree, 0), "k") as k:
            following = step(x, tirx.Cast("float64", k + 1), load(terms, 1), load(terms, 0))
            loops.store(terms, following, 2)
            loops.store(terms, load(terms, 1), 0)
            loops.store(terms, load(terms, 2), 1)
        return tirx.Select(degree < 0, tirx.const(0, "float64"), load(terms, 0))

    @converts(getattr(aten, f"special_{name}"))
    def convert(x: Any, degree: Any, *, call: Call) -> Value:
        x = P.cast(P.cast(x, call.dtype), "float64")
        return _each_pair(name, x, P.cast(degree, "int64"), evaluate, call)


def _chebyshev(x: Any, _: Any, p: Any, q: Any) -> Any:
    return 2 * x * p - q


for _kind, _first in {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}.items():
    _polynomials(f"chebyshev_polynomial_{_kind}", _first, _chebyshev)
    _polynomials(f"shifted_chebyshev_polynomial_{_kind}", _first, _chebyshev, shifted=True)
_polynomials("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q))
_polynomials("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q)
_polynomials(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
)
_polynomials(
    "legendre_polynomial_p",
    lambda x: x,
    lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1),
)


def _euclid(loops: Loops, a: Any, b: Any) -> Any:
    terms = loops.local("terms", "uint64", 3)
    loops.store(terms, a, 0)
    loops.store(terms, b, 1)
    with loops.loop_while(load(terms, 1) > tirx.const(0, "uint64")):
        loops.store(terms, tirx.truncmod(load(terms, 0), load(terms, 1)), 2)
        loops.store(terms, load(terms, 1), 0)
        loops.store(terms, load(terms, 2), 1)
    return load(terms, 0)


@converts(aten.gcd.default)
def gcd(a: Value, b: Value, *, call: Call) -> Value:
    a, b = (P.cast(R.abs(P.cast(P.cast(x, call.dtype), "int64")), "uint64") for x in (a, b))
    return _each_pair("gcd", a, b, _euclid, call)
