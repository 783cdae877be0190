"""Rewrites operators on the dtypes that TVM refuses or computes wrongly, chiefly bool."""

from tvm import ir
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
_OTHER_BINARY = """divide floor_divide mod floor_mod power matmul equal not_equal less less_equal
    greater greater_equal bitwise_and bitwise_or bitwise_xor left_shift right_shift"""


def _on_bools(call: ir.Call) -> bool:
    return dtype(call.args[0]) == "bool"


def _widened(call: ir.Call, wide: str) -> Value:
    return with_args(call, *(R.astype(arg, wide) for arg in call.args))


@rule(*_LOGIC, *_OTHER_BINARY.split(), "where", required=True)
def bool_beside_a_number(call: ir.Call) -> Value | None:
    """Promotes a bool to the other operand's dtype. TVM would fail, or use the first's dtype."""
    *condition, a, b = call.args
    if dtype(a) == dtype(b) or "bool" not in (dtype(a), dtype(b)):
        return None
    pair = (R.astype(a, dtype(b)), b) if dtype(a) == "bool" else (a, R.astype(b, dtype(a)))
    return with_args(call, *condition, *pair)


@rule(*_LOGIC, required=True)
def bool_arithmetic(call: ir.Call) -> Value | None:
    """Uses logical operators, since one-bit arithmetic would make True + True false."""
    return _LOGIC[op_name(call)](*call.args) if _on_bools(call) else None


@rule("abs", "sign", "nn.relu", "floor", "ceil", "round", "trunc", required=True)
def bool_identity(call: ir.Call) -> Value | None:
    return call.args[0] if _on_bools(call) else None


@rule("less", "less_equal", "greater", "greater_equal", "argmax", "argmin", required=True)
def bool_order(call: ir.Call) -> Value | None:
    """Compares bools as uint8, since LLVM may read one bit as signed and put True below False."""
    return _widened(call, "uint8") if _on_bools(call) else None


@rule("max", "min", "sum", "prod", required=True)
def bool_reduction(call: ir.Call) -> Value | None:
    """Reduces bools as uint8, since TVM has no lowest bool. A sum means any, and a product all."""
    if not _on_bools(call):
        return None
    reduce = R.max if op_name(call) in ("max", "sum") else R.min
    wide = reduce(R.astype(call.args[0], "uint8"), call.attrs.axis, call.attrs.keepdims)
    return R.astype(wide, "bool")


@rule("matmul", "divide", "floor_divide", "mod", "floor_mod", "power", required=True)
def bool_as_integer(call: ir.Call) -> Value | None:
    if any(dtype(x) != "bool" for x in (call, *call.args)):
        return None
    operands = [R.astype(arg, "int64") for arg in call.args]
    return R.astype(getattr(R, op_name(call))(*operands), "bool")


@rule("matmul", *CONVOLUTIONS, required=True)
def gemm_in_result_dtype(call: ir.Call) -> Value | None:
    """Widens the operands to `out_dtype` before they are multiplied."""
    same = all(dtype(arg) == dtype(call) for arg in call.args)
    return None if same else _widened(call, dtype(call))
