"""Gives every remaining operator a kernel, and every result and operand its own memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import ir, relax
from tvm.relax import op as R

from tessera_tvm.base.errors import CompileError
from tessera_tvm.ir import builder
from tessera_tvm.ir.graph import COLLECTIVES, op_name, operands, substitute
from tessera_tvm.ir.quantized import INT4_GROUP
from tessera_tvm.ir.types import HALF_FLOATS, Value
from tessera_tvm.ir.weights import Weight
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import ANY, rewrite, rewriter, rule
from tessera_tvm.passes.schedule.decompose import reference_for
from tessera_tvm.schedules.dispatch import family_of

_ON_MEMORY = (
    "call_tir",
    "reshape",
    "tensor_to_shape",
    "tessera.cond",
    "tessera.loop",
    *COLLECTIVES,
)


def _widened(call: Any) -> Value | None:
    """TVM's definitions accumulate in their operands' dtype, so 16-bit floats go in as float32."""
    if not isinstance(call.ty, relax.TensorType) or str(call.ty.dtype) not in HALF_FLOATS:
        return None
    half = str(call.ty.dtype)
    wide = {
        x: builder.emit(R.astype(x, "float32")) for x in operands(call) if builder.dtype(x) == half
    }
    return R.astype(substitute(call, wide), half) if wide else None


@rule("tessera.int4_matmul", required=True)
def dequantize_int4(call: Any) -> Value:
    left, codes, scales = call.args
    groups, columns = builder.shape(scales)
    shifts = builder.constant(np.array([[0], [4]], np.uint8))
    halves = R.right_shift(R.reshape(codes, (groups, INT4_GROUP // 2, 1, columns)), shifts)
    numbers = R.astype(R.bitwise_and(halves, builder.scalar(15, "uint8")), builder.dtype(call))
    centred = R.subtract(numbers, builder.scalar(8, builder.dtype(call)))
    weights = R.multiply(centred, R.reshape(scales, (groups, 1, 1, columns)))
    return R.matmul(left, R.reshape(weights, (groups * INT4_GROUP, columns)))


@rule(ANY, required=True)
def use_tvm_definition(call: Any) -> Value:
    """An operator outside our families takes TVM's own definition, and keeps its location."""
    if op_name(call) in _ON_MEMORY or family_of(call, context().target) is not None:
        return None
    if (reference := reference_for(call)) is not None:
        return reference
    if (wide := _widened(call)) is not None:
        return wide
    legalize = call.op.get_attr("FLegalize")
    result = None if legalize is None else legalize(rewriter().blocks, call)
    if result is None or result.same_as(call):
        raise CompileError(
            f"{call.op.name} has no kernel for these operands",
            code="E_UNSUPPORTED_OP",
            hints=["write it with other Relax operators, or as a TIR function under call_tir"],
        )
    return result


@rule(*_ON_MEMORY, required=True)
def constant_in_memory(call: Any) -> Value:
    """Only our own kernels take a number as an immediate."""
    numbers = [x for x in operands(call) if isinstance(x, ir.GenericConst)]
    stored = {x: rewriter().weight(Weight.of(x.value.numpy())) for x in numbers}
    return substitute(call, stored) if stored else None


def _own_outputs(outputs: list[Value]) -> list[Value]:
    """Copy each result that is an input, a weight or another result: callers own what they get."""
    driver, taken, owned = rewriter(), set(), []
    for output in outputs:
        root = output
        while (view := builder.producer(root, "reshape")) is not None:
            root = view.args[0]
        if root in taken or root not in driver.producers:
            copy = driver.blocks.normalize(R.broadcast_to(output, builder.shape(output)))
            output = builder.Builder.bind(driver, copy)  # past the driver, which would share it
        taken.add(root)
        owned.append(output)
    return owned


def legalize(module: Any) -> Any:
    return rewrite(module, (dequantize_int4, use_tvm_definition, constant_in_memory), _own_outputs)
