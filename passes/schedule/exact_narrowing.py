"""Stores float32 weights in 16 bits where that changes none of their values.

Most checkpoints are published in bfloat16 or float16, and only loaded as float32. Kernels widen
the weights as they load them, and compute in float32 as before. That halves the bytes which a step
of generation waits for. It also adds instructions to a GEMM that is bound by arithmetic, so other
models are left alone.
"""

import numpy as np
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import dtype, emit, rank
from tessera_tvm.ir.graph import op_name, with_args
from tessera_tvm.ir.types import Value
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.families.paged_attention.operator import OPERATOR as PAGED_ATTENTION

_MIN_BYTES = 64 << 10  # a smaller weight is likely to stay in a cache


def _is_step() -> bool:
    driver = rewriter()
    if "is_step" not in driver.notes:
        names = map(op_name, driver.graph.values.values())
        driver.notes["is_step"] = PAGED_ATTENTION.name in names
    return bool(driver.notes["is_step"])


def _exact_dtype(array: np.ndarray) -> str | None:
    """Returns a 16-bit dtype that has all of an array's values, and is cheap to widen."""
    target = context().target
    assert isinstance(target, CpuTarget)
    used_bits = int(np.bitwise_or.reduce(array.view(np.uint32), None))
    if not used_bits & 0xFFFF:
        return "bfloat16"
    if used_bits & 0x1FFF or not {"f16c", "neon"} & set(target.features):
        return None
    with np.errstate(over="ignore"):
        return "float16" if (array.astype(np.float16) == array).all() else None


def _narrow_dtype(matrix: Value) -> str | None:
    if dtype(matrix) != "float32" or rank(matrix) != 2 or not _is_step():
        return None
    if (weight := evaluate.weight(matrix)) is None or weight.nbytes < _MIN_BYTES:
        return None
    return None if 1 in weight.shape else _exact_dtype(weight.array())


@rule("matmul")
def narrow_exact_weights(call: ir.Call) -> Value | None:
    left, right = call.args
    if dtype(left) != "float32" or (narrow := _narrow_dtype(right)) is None:
        return None
    # A tied table is the transpose of the weights. Casting that gives the two one recipe.
    rows = emit(R.astype(R.permute_dims(right, (1, 0)), narrow))
    return R.matmul(left, R.permute_dims(rows, (1, 0)), "float32")


@rule("take")
def narrow_exact_table(call: ir.Call) -> Value | None:
    """An embedding table may be tied to a GEMM's weights, and must stay equal to those."""
    table, indices = call.args
    if (narrow := _narrow_dtype(table)) is None:
        return None
    return R.astype(with_args(call, emit(R.astype(table, narrow)), indices), "float32")
