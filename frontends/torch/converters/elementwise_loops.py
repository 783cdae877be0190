"""Elementwise functions that loop for each element: orthogonal polynomials and gcd."""

from collections.abc import Callable

from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.torch.table import Call, aten, converts
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.loops import Loops, custom_kernel, load
from tessera_tvm.ir.types import Value

# A three-term recurrence: (x, k, P_k(x), P_{k-1}(x)) gives P_{k+1}(x).
Recurrence = Callable[[ir.Expr, ir.Expr, ir.Expr, ir.Expr], ir.Expr]


def _map_pairs(
    name: str, a: Value, b: Value, function: Callable[..., ir.Expr], call: Call
) -> Value:
    """Emits an elementwise kernel. `function(loops, a, b)` writes the code for one element."""
    a, b = (shapes.flatten(shapes.broadcast_to(x, call.shape)) for x in (a, b))

    def write(loops: Loops, first: tirx.Buffer, second: tirx.Buffer, result: tirx.Buffer) -> None:
        with loops.range(shape(a)[0], parallel=True) as i:
            loops.store(result, function(loops, load(first, i), load(second, i)), i)

    (result,) = custom_kernel(name, [a, b], [(shape(a), dtype(a))], write)
    return P.cast(shapes.reshape(result, call.shape), call.dtype)


def _polynomial(
    name: str, first: Callable[[ir.Expr], ir.Expr], step: Recurrence, shifted: bool = False
) -> None:
    """Registers the converter of a family of polynomials, whose member of degree 0 is 1."""

    def evaluate(loops: Loops, x: ir.Expr, degree: ir.Expr) -> ir.Expr:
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
    def convert(x: P.Operand, degree: P.Operand, *, call: Call) -> Value:
        x = P.cast(P.cast(x, call.dtype), "float64")
        return _map_pairs(name, x, P.cast(degree, "int64"), evaluate, call)


# For each family of special_*_polynomial_*: the polynomial of degree 1, and the recurrence.
_FAMILIES: dict[str, tuple[Callable[[ir.Expr], ir.Expr], Recurrence]] = {
    "chebyshev_t": (lambda x: x, lambda x, k, p, q: 2 * x * p - q),
    "chebyshev_u": (lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - q),
    "chebyshev_v": (lambda x: 2 * x - 1, lambda x, k, p, q: 2 * x * p - q),
    "chebyshev_w": (lambda x: 2 * x + 1, lambda x, k, p, q: 2 * x * p - q),
    "hermite_h": (lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q)),
    "hermite_he": (lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_l": (lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)),
    "legendre_p": (lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)),
}
for _name, (_first, _step) in _FAMILIES.items():
    _name = _name.replace("_", "_polynomial_")
    _polynomial(_name, _first, _step)
    if _name.startswith("chebyshev"):
        _polynomial(f"shifted_{_name}", _first, _step, shifted=True)


def _euclid(loops: Loops, a: ir.Expr, b: ir.Expr) -> ir.Expr:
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
    return _map_pairs("gcd", a, b, _euclid, call)
