"""Casts, and elementwise operators whose operands may be Python numbers or symbolic sizes."""

from collections.abc import Callable
from typing import TypeAlias

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype, emit, scalar, size_tensor
from tessera_tvm.ir.types import Value, as_dim, is_float, working_dtype

Operand: TypeAlias = ir.Expr | float  # a tensor, a symbolic size or a Python number


def is_tensor(x: object) -> bool:
    """Tests whether `x` is a tensor, as opposed to a number or a symbolic size."""
    return isinstance(x, ir.Expr) and not isinstance(x.ty, ir.PrimType)


def cast(x: Operand, to: str) -> Value:
    """Converts a tensor, a number or a symbolic size to a tensor of dtype `to`."""
    x = as_dim(x)
    if not isinstance(x, ir.Expr):
        return scalar(x, to)
    x = emit(x if is_tensor(x) else R.reshape(size_tensor([x]), ()))
    return x if dtype(x) == to else emit(R.astype(x, to))


def widen(x: Value) -> Value:
    """Casts a 16-bit float to float32, and returns any other tensor as it is."""
    x = emit(x)
    return cast(x, working_dtype(dtype(x)))


def to_float(x: Value) -> Value:
    """Casts to the dtype that float functions compute in: float64 for integers, else `widen`'s."""
    return widen(x) if is_float(dtype(x)) else cast(x, "float64")


def alike(*operands: Operand) -> list[Value]:
    """Casts all the operands to the dtype of the first tensor among them, or else to int64."""
    values = [emit(x) if is_tensor(x) else x for x in operands]
    common = next((dtype(x) for x in values if is_tensor(x)), "int64")
    return [cast(x, common) for x in values]


def _promoting(operator: Callable[..., Value]) -> Callable[[Operand, Operand], Value]:
    return lambda a, b: emit(operator(*alike(a, b)))


add = _promoting(R.add)
sub = _promoting(R.subtract)
mul = _promoting(R.multiply)
div = _promoting(R.divide)
floor_div = _promoting(R.floor_divide)
floor_mod = _promoting(R.floor_mod)
power = _promoting(R.power)
maximum = _promoting(R.maximum)
minimum = _promoting(R.minimum)
eq = _promoting(R.equal)
ne = _promoting(R.not_equal)
lt = _promoting(R.less)
le = _promoting(R.less_equal)
gt = _promoting(R.greater)
ge = _promoting(R.greater_equal)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return emit(R.where(condition, *alike(a, b)))


def clamp(x: Value, low: Operand | None, high: Operand | None) -> Value:
    """Clamps `x` between bounds, of which either may be None. `high` wins if they cross."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)
