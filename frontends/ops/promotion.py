"""Casts, and elementwise operators whose operands may be Python numbers or symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype, emit, scalar, size_tensor
from tessera_tvm.ir.types import Value, as_dim, working_dtype


def is_tensor(x: Any) -> bool:
    """Whether `x` is a tensor, as opposed to a number or a symbolic size."""
    return isinstance(x, ir.Expr) and not isinstance(x.ty, ir.PrimType)


def cast(x: Any, to: str) -> Value:
    """A tensor, a number or a symbolic size, as a tensor of dtype `to`."""
    x = as_dim(x)
    if not isinstance(x, ir.Expr):
        return scalar(x, to)
    x = emit(x if is_tensor(x) else R.reshape(size_tensor([x]), ()))
    return x if dtype(x) == to else emit(R.astype(x, to))


def widen(x: Value) -> Value:
    """`x`, in float32 if it is a 16-bit float."""
    x = emit(x)
    return cast(x, working_dtype(dtype(x)))


def alike(*operands: Any) -> list[Value]:
    """The operands as tensors with the dtype of the first tensor among them, or int64."""
    values = [emit(x) if is_tensor(x) else x for x in operands]
    common = next((dtype(x) for x in values if is_tensor(x)), "int64")
    return [cast(x, common) for x in values]


def _lifted(operator: Callable[..., Value]) -> Callable[[Any, Any], Value]:
    return lambda a, b: emit(operator(*alike(a, b)))


add = _lifted(R.add)
sub = _lifted(R.subtract)
mul = _lifted(R.multiply)
div = _lifted(R.divide)
floor_div = _lifted(R.floor_divide)
floor_mod = _lifted(R.floor_mod)
power = _lifted(R.power)
maximum = _lifted(R.maximum)
minimum = _lifted(R.minimum)
eq = _lifted(R.equal)
ne = _lifted(R.not_equal)
lt = _lifted(R.less)
le = _lifted(R.less_equal)
gt = _lifted(R.greater)
ge = _lifted(R.greater_equal)


def where(condition: Value, a: Any, b: Any) -> Value:
    return emit(R.where(condition, *alike(a, b)))


def clamp(x: Value, low: Any, high: Any) -> Value:
    """`x` within bounds, of which either may be None. `high` wins if they cross."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)
