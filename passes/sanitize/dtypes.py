"""Repairs for dtypes that TVM refuses or computes wrongly."""

from __future__ import annotations

from typing import Any

from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype
from tessera_tvm.ir.graph import op_name, with_args
from tessera_tvm.ir.types import Value
from tessera_tvm.ir.windows import CONVOLUTIONS
from tessera_tvm.passes.rewrite import rule

_LOGIC = {
    "add": R.logical_or,
    "maximum": R.logical_or,
    "multiply": R.logical_and,
    "minimum": R.logical_and,
    "subtract": R.logical_xor,
}
_OTHER_PAIRS = """divide floor_divide mod floor_mod power matmul equal not_equal less less_equal
    greater greater_equal bitwise_and bitwise_or bitwise_xor left_shift right_shift"""


def _on_bools(call: Any) -> bool:
    return dtype(call.args[0]) == "bool"


def _widened(call: Any, wide: str) -> Value:
    return with_args(call, *(R.astype(arg, wide) for arg in call.args))


@rule(*_LOGIC, *_OTHER_PAIRS.split(), "where", required=True)
def bool_beside_a_number(call: Any) -> Value:
    """Relax lets a bool meet any dtype, and then fails or computes in the first operand's."""
    *condition, a, b = call.args
    if dtype(a) == dtype(b) or "bool" not in (dtype(a), dtype(b)):
        return None
    pair = (R.astype(a, dtype(b)), b) if dtype(a) == "bool" else (a, R.astype(b, dtype(a)))
    return with_args(call, *condition, *pair)


@rule(*_LOGIC, required=True)
def bool_arithmetic(call: Any) -> Value:
    """One-bit arithmetic would make True + True false."""
    return _LOGIC[op_name(call)](*call.args) if _on_bools(call) else None


@rule("abs", "sign", "nn.relu", "floor", "ceil", "round", "trunc", required=True)
def bool_identity(call: Any) -> Value:
    return call.args[0] if _on_bools(call) else None


@rule("less", "less_equal", "greater", "greater_equal", "argmax", "argmin", required=True)
def bool_order(call: Any) -> Value:
    """LLVM may read a lone bit as signed, which puts True below False."""
    return _widened(call, "uint8") if _on_bools(call) else None


@rule("max", "min", "sum", "prod", required=True)
def bool_reduction(call: Any) -> Value:
    """TVM has no lowest bool. A sum of bools asks whether any is set, a product whether all are."""
    if not _on_bools(call):
        return None
    reduce = R.max if op_name(call) in ("max", "sum") else R.min
    wide = reduce(R.astype(call.args[0], "uint8"), call.attrs.axis, call.attrs.keepdims)
    return R.astype(wide, "bool")


@rule("matmul", "divide", "floor_divide", "mod", "floor_mod", "power", required=True)
def bool_as_integer(call: Any) -> Value:
    if any(dtype(x) != "bool" for x in (call, *call.args)):
        return None
    operands = [R.astype(arg, "int64") for arg in call.args]
    return R.astype(getattr(R, op_name(call))(*operands), "bool")


@rule("matmul", *CONVOLUTIONS, required=True)
def gemm_in_result_dtype(call: Any) -> Value:
    """With `out_dtype`, the operands are widened before they are multiplied."""
    same = all(dtype(arg) == dtype(call) for arg in call.args)
    return None if same else _widened(call, dtype(call))
