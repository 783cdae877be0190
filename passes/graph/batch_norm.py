"""Folds a batch norm's per-channel scale and shift into the convolution or matmul before it."""

import numpy as np
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import dtype, emit, producer, rank, scalar, shape, shape_at_rank
from tessera_tvm.ir.graph import op_name, operand_orders, with_args
from tessera_tvm.ir.types import WIDE_FLOATS, Value, is_one, same_dim
from tessera_tvm.ir.windows import CONVOLUTIONS, Window
from tessera_tvm.passes.rewrite import rewriter, rule


def _match_gemm(value: Value) -> ir.Call | None:
    """Returns the convolution or matmul with constant weights behind `value`, if used only once."""
    call = producer(value, "matmul", *CONVOLUTIONS)
    if call is None or dtype(call) not in WIDE_FLOATS or not rewriter().used_once(value):
        return None
    return call if evaluate.literal(call.args[1]) else None


def _is_per_channel(term: Value, gemm: ir.Call) -> bool:
    """Returns whether `term` holds one finite constant for each output channel of `gemm`."""
    axis = rank(gemm) - 1 if op_name(gemm) == "matmul" else Window.of(gemm).channel_axis
    sizes, weight = shape_at_rank(term, rank(gemm)), evaluate.literal(term)
    if weight is None or not weight.shape or len(sizes) != rank(gemm):
        return False
    others = all(is_one(size) for n, size in enumerate(sizes) if n != axis)
    fits = others and same_dim(sizes[axis], shape(gemm)[axis])
    return fits and bool(np.isfinite(weight.array()).all())


def _match_biased_gemm(value: Value) -> tuple[Value, ir.Call, Value | None] | None:
    """Returns (GEMM result, GEMM call, bias) if `value` is a GEMM with an optional bias."""
    if (gemm := _match_gemm(value)) is not None:
        return value, gemm, None
    total = producer(value, "add") if rewriter().used_once(value) else None
    for result, bias in () if total is None else operand_orders(total):
        if (gemm := _match_gemm(result)) is not None and _is_per_channel(bias, gemm):
            return result, gemm, bias
    return None


def _match_gemm_and_term(call: ir.Call) -> tuple[Value, ir.Call, Value | None, Value] | None:
    """Returns (GEMM result, GEMM call, bias, term) if the call applies a per-channel term."""
    for x, term in operand_orders(call):
        if (found := _match_biased_gemm(x)) and _is_per_channel(term, found[1]):
            return *found, term
    return None


@rule("multiply", "divide")
def fold_channel_scale(call: ir.Call) -> Value | None:
    if (found := _match_gemm_and_term(call)) is None:
        return None
    _, gemm, bias, scale = found
    if op_name(call) == "divide":
        scale = emit(R.divide(scalar(1, dtype(call)), scale))
        if not _is_per_channel(scale, gemm):
            return None
    x, weights = gemm.args
    is_matmul = op_name(gemm) == "matmul"
    axis = rank(weights) - 1 if is_matmul else gemm.attrs.kernel_layout.index("O")
    sizes = [size if n == axis else 1 for n, size in enumerate(shape(weights))]
    with rewriter().at(gemm.span):
        result = emit(with_args(gemm, x, R.multiply(weights, R.reshape(scale, sizes))))
    return result if bias is None else R.add(result, R.multiply(bias, scale))


@rule("add", "subtract")
def fold_channel_shift(call: ir.Call) -> Value | None:
    if (found := _match_gemm_and_term(call)) is None:
        return None
    result, _, bias, shift = found
    if bias is None:
        return R.add(result, R.negative(shift)) if op_name(call) == "subtract" else None
    return R.add(result, with_args(call, bias, shift))
