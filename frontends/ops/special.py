"""Activations and other functions that are composed from elementwise operators."""

from collections.abc import Callable

from tvm.relax import op as R

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.positions import within
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit
from tessera_tvm.ir.types import Value, is_float

# The exponents for which a power is computed by multiplication.
SMALL_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: P.mul(x, x),
    3: lambda x: P.mul(P.mul(x, x), x),
}


def libm(function: str, *operands: Value) -> Value:
    """Applies a math function, by its name, to float operands of one dtype, which broadcast."""
    return emit(ops.libm(function, *shapes.broadcast(*operands)))


def softplus(x: Value) -> Value:
    """Computes `log(1 + exp(x))` without overflow."""
    return P.cast(libm("softplus", P.widen(x)), dtype(x))


def mish(x: Value) -> Value:
    """Computes `x * tanh(softplus(x))`."""
    return P.cast(libm("mish", P.widen(x)), dtype(x))


def elu(x: Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Value:
    """Computes ELU, or with other constants SELU or CELU."""
    wide = P.widen(x)
    negative = P.mul(libm("expm1", P.mul(wide, input_scale)), alpha * scale)
    return P.cast(P.where(P.gt(wide, 0), P.mul(wide, scale), negative), dtype(x))


def relu(x: Value) -> Value:
    return R.nn.relu(x) if is_float(dtype(x)) else P.maximum(x, 0)


def negate(x: Value) -> Value:
    return R.negative(x) if is_float(dtype(x)) else P.sub(0, x)


def absolute(x: Value) -> Value:
    return x if dtype(x).startswith(("u", "bool")) else R.abs(x)


def sign(x: Value) -> Value:
    """Returns -1, 0 or 1 in the dtype of `x`. The sign of NaN is 0."""
    return P.sub(P.cast(P.gt(x, 0), dtype(x)), P.cast(P.lt(x, 0), dtype(x)))


def bit_shift(x: Value, count: Value, *, left: bool) -> Value:
    """Shifts `x`. A count out of range, which hardware leaves undefined, shifts every bit out."""
    width = 8 * numpy_dtype(dtype(x)).itemsize
    valid = within(count, 0, width)
    shifted = emit((R.left_shift if left else R.right_shift)(x, P.where(valid, count, width - 1)))
    return P.where(valid, shifted, 0) if left or dtype(x).startswith("u") else shifted
