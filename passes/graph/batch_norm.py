"""Folds the per-channel scale and shift of a batch norm into the product before it."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm.relax import op as R

from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import dtype, emit, producer, rank, scalar, shape
from tessera_tvm.ir.graph import op_name, with_args
from tessera_tvm.ir.types import Value, is_one, same_dim
from tessera_tvm.ir.windows import CONVOLUTIONS, Window
from tessera_tvm.passes.rewrite import rewriter, rule


def _product(value: Value) -> Any:
    """The convolution or matmul with constant weights whose only use is `value`."""
    call = producer(value, "matmul", *CONVOLUTIONS)
    usable = call is not None and dtype(call) in ("float32", "float64")
    return (
        call if usable and rewriter().used_once(value) and evaluate.literal(call.args[1]) else None
    )


def _per_channel(term: Value, product: Any) -> bool:
    """Whether `term` is one finite constant for each output channel."""
    axis = rank(product) - 1 if op_name(product) == "matmul" else Window.of(product).channel_axis
    sizes, weight = (*(1,) * (rank(product) - rank(term)), *shape(term)), evaluate.literal(term)
    if weight is None or not weight.shape or len(sizes) != rank(product):
        return False
    others = all(is_one(size) for n, size in enumerate(sizes) if n != axis)
    fits = others and same_dim(sizes[axis], shape(product)[axis])
    return fits and bool(np.isfinite(weight.array()).all())


def _biased(value: Value) -> tuple[Value, Any, Value] | None:
    """(its result, the product, the bias or None), if `value` is a product plus a bias."""
    if (product := _product(value)) is not None:
        return value, product, None
    total = producer(value, "add") if rewriter().used_once(value) else None
    for result, bias in () if total is None else (total.args, total.args[::-1]):
        if (product := _product(result)) is not None and _per_channel(bias, product):
            return result, product, bias
    return None


def _match(call: Any) -> tuple[Value, Any, Value, Value] | None:
    swaps = op_name(call) in ("add", "multiply")
    for x, term in (call.args, call.args[::-1]) if swaps else (call.args,):
        if (found := _biased(x)) and _per_channel(term, found[1]):
            return *found, term
    return None


@rule("multiply", "divide")
def fold_channel_scale(call: Any) -> Value:
    if (found := _match(call)) is None:
        return None
    _, product, bias, scale = found
    if op_name(call) == "divide":
        scale = emit(R.divide(scalar(1, dtype(call)), scale))
        if not _per_channel(scale, product):
            return None
    x, weights = product.args
    axis = (
        rank(weights) - 1
        if op_name(product) == "matmul"
        else product.attrs.kernel_layout.index("O")
    )
    sizes = [size if n == axis else 1 for n, size in enumerate(shape(weights))]
    with rewriter().at(product.span):
        result = emit(with_args(product, x, R.multiply(weights, R.reshape(scale, sizes))))
    return result if bias is None else R.add(result, R.multiply(bias, scale))


@rule("add", "subtract")
def fold_channel_shift(call: Any) -> Value:
    if (found := _match(call)) is None:
        return None
    result, _, bias, shift = found
    if bias is None:
        return R.add(result, R.negative(shift)) if op_name(call) == "subtract" else None
    return R.add(result, with_args(call, bias, shift))
