"""Runs float32 products on 16-bit operands, if `precision` asks for it.

Sums are still kept in float32, and so is everything between the products. Attention's result, an
average of its values, is rounded as they are.
"""

from __future__ import annotations

from typing import Any

from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype
from tessera_tvm.ir.graph import op_name, with_args
from tessera_tvm.ir.types import Value
from tessera_tvm.ir.windows import CONVOLUTIONS
from tessera_tvm.passes.context import context
from tessera_tvm.passes.graph.constants import fold_constants
from tessera_tvm.passes.rewrite import rewrite, rule

PRECISIONS = {"tf32": None, "fp16": "float16", "bf16": "bfloat16"}  # and their operands' dtype


def _narrow() -> str | None:
    return PRECISIONS.get(context().precision or "")


@rule("matmul", *CONVOLUTIONS, "tessera.attention", required=True)
def narrow_product(call: Any) -> Value:
    if any(dtype(x) != "float32" for x in (call, call.args[0])):
        return None
    operands = [R.astype(x, _narrow()) for x in call.args[:3]]  # a mask keeps its range
    if op_name(call) == "matmul":
        return R.matmul(*operands, out_dtype="float32")
    if op_name(call) in CONVOLUTIONS:
        names = "strides padding dilation groups data_layout kernel_layout out_layout"
        attrs = {name: getattr(call.attrs, name) for name in names.split()}
        return getattr(R.nn, op_name(call)[3:])(*operands, **attrs, out_dtype="float32")
    return R.astype(with_args(call, *operands, *call.args[3:]), "float32")


def lower_precision(module: Any) -> Any:
    folds = [fold_constants] if context().opt_level else []
    return rewrite(module, [*folds, narrow_product]) if _narrow() else module
