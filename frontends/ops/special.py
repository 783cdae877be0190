"""Activations and other functions that are composed from elementwise operators."""

from __future__ import annotations

from tvm.relax import op as R

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.promotion import add, cast, gt, maximum, mul, where, widen
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit
from tessera_tvm.ir.types import Value


def libm(function: str, *operands: Value) -> Value:
    """A function of C's math library, on float operands of one dtype that broadcast."""
    return emit(ops.libm(function, *shapes.broadcast(*operands)))


def softplus(x: Value) -> Value:
    """`log(1 + exp(x))`, without overflow."""
    wide = widen(x)
    return cast(add(maximum(wide, 0), libm("log1p", R.exp(R.negative(R.abs(wide))))), dtype(x))


def elu(x: Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Value:
    """ELU, and with other constants SELU and CELU."""
    wide = widen(x)
    negative = mul(libm("expm1", mul(wide, input_scale)), alpha * scale)
    return cast(where(gt(wide, 0), mul(wide, scale), negative), dtype(x))
