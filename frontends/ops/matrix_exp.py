"""The matrix exponential, by scaling and squaring around a Taylor polynomial."""

import functools
import math

from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.linalg import matmul
from tessera_tvm.frontends.ops.reduction import reduce
from tessera_tvm.ir import control
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.types import Value, is_empty

# By dtype, the powers that are stored, and the blocks of that many terms in the polynomial. The
# first term that is left out is below the dtype's precision, for a norm of up to 2.
_TERMS = {"float32": (4, 4), "float64": (5, 5)}


def _taylor(x: Value) -> Value:
    """Evaluates the polynomial as Paterson and Stockmeyer do, by Horner's rule in a power of x."""
    (count, blocks), size = _TERMS[dtype(x)], shape(x)[-1]
    powers = [P.cast(P.eq(shapes.iota(size, 1), shapes.iota(size)), dtype(x)), x]
    while len(powers) <= count:
        powers.append(matmul(powers[-1], x))

    def block(number: int) -> Value:
        terms = (P.mul(powers[k], 1 / math.factorial(number * count + k)) for k in range(count))
        return functools.reduce(P.add, reversed(list(terms)))

    total = block(blocks - 1)
    for number in reversed(range(blocks - 1)):
        total = P.add(matmul(total, powers[count]), block(number))
    return total


def matrix_exp(x: Value) -> Value:
    """Halves each matrix until its norm is at most 2, and squares its exponential as often."""
    if is_empty(shape(x := emit(x))):
        return x
    wide = P.widen(x)
    column_sums = reduce("sum", R.abs(wide), [-2])
    norm = shapes.reshape(reduce("max", column_sums, [-1]), (*shape(x)[:-2], 1, 1))
    halvings = P.maximum(R.ceil(P.div(R.log(norm), math.log(2))), 1)
    halvings = P.where(R.isfinite(norm), P.sub(halvings, 1), 0)
    scale = P.where(R.isfinite(norm), P.power(0.5, halvings), math.nan)

    def any_left(counts: Value) -> Value:
        return reduce("max", P.gt(counts, 0), None)

    def square(state: list[Value]) -> control.Iteration:
        y, counts = state[0], P.sub(state[1], 1)
        return any_left(counts), [P.where(P.ge(counts, 0), matmul(y, y), y), counts], []

    (result, _), _ = control.loop(
        any_left(halvings), [_taylor(P.mul(wide, scale)), halvings], square
    )
    return P.cast(result, dtype(x))
