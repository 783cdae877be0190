"""Adds run-time checks to the operators that could otherwise read out of bounds or trap."""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir import evaluate, ops
from tessera_tvm.ir.builder import dtype, emit, producer, scalar, shape, size_tensor
from tessera_tvm.ir.graph import with_args
from tessera_tvm.ir.types import Value, is_empty, is_integer
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule

_ZERO_DIVISOR = "E_DIVISION_BY_ZERO"


@rule("take", required=True)
def guard_take(call: ir.Call) -> Value | None:
    """Checks or wraps the indices, since Relax's default mode trusts them."""
    source, indices = call.args
    if call.attrs.mode not in ("fast", "wrap"):
        return None
    indices = emit(R.astype(indices, "int64"))
    size = emit(R.reshape(size_tensor([shape(source)[call.attrs.axis]]), ()))
    if call.attrs.mode == "wrap":
        return R.take(source, R.floor_mod(indices, size), call.attrs.axis, "clip")
    checked = ops.check(
        indices,
        R.logical_and(R.greater_equal(indices, scalar(0, "int64")), R.less(indices, size)),
        code="E_ILLEGAL_ADDRESS",
        message=f"index {{value}} is out of range for a tensor of shape {shape(source)}",
        hint="check the indices that the model is given",
    )
    return R.take(source, checked, call.attrs.axis, "clip")


@rule("divide", "floor_divide", "mod", "floor_mod", required=True)
def guard_division(call: ir.Call) -> Value | None:
    dividend, divisor = call.args
    guard = producer(divisor, "tessera.check")
    if not is_integer(dtype(call)) or (guard is not None and guard.attrs["code"] == _ZERO_DIVISOR):
        return None
    known = evaluate.constant_value(divisor)
    if (known is not None and known.all()) or is_empty(shape(call)) or not context().guards:
        return None
    checked = ops.check(
        divisor,
        R.not_equal(divisor, scalar(0, dtype(call))),
        code=_ZERO_DIVISOR,
        message="an integer was divided by zero",
        hint="keep the divisor away from zero, or divide as floats",
    )
    return with_args(call, dividend, checked)


@rule("tessera.check", required=True)
def without_guards(call: ir.Call) -> Value | None:
    return None if context().guards else call.args[0]
