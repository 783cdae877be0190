"""Packs quantized weights for the `quantized_matmul` family, and looks up rows in that layout.

The layout depends on the matrix alone. A table that is both looked up and multiplied therefore
gives equal weights, which the artifact stores once.
"""

import numpy as np
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir.builder import constant, dtype, emit, producer, scalar, shape
from tessera_tvm.ir.graph import op_name, operand_orders
from tessera_tvm.ir.types import Value, numel
from tessera_tvm.ir.weight_only import QUANTIZED_MATMUL, QUANTIZED_TAKE, QuantizedMatrix, matrix_of
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.runtime.quantized_panels import (
    BIAS,
    BLOCK,
    BLOCK_LINES,
    PANEL,
    alternate,
    pack_int4,
    pack_int8,
    panels_shape,
)
from tessera_tvm.schedules.common.movement import TAKE_PACKED
from tessera_tvm.schedules.families.weight_only.operators import (
    PACKED_QUANTIZED_MATMUL,
    derived_weight,
    take_scales,
)

_GATES = "nn.silu", "nn.gelu", "nn.gelu_tanh", "sigmoid"


def _packed(matrix: QuantizedMatrix) -> tuple[Value, int]:
    """Returns a matrix's panels, and the bits of its weights."""
    values, _, steps, offsets = matrix
    k, n = shape(values)
    if steps is None:
        return derived_weight(panels_shape(k, n, 8), "int32", pack_int8, values), 8
    return derived_weight(panels_shape(k, n, 4), "int32", pack_int4, values, steps, offsets), 4


@rule(QUANTIZED_MATMUL.name, required=True)
def pack_quantized_matmul(call: ir.Call) -> Value | None:
    panels, bits = _packed(matrix := matrix_of(call))
    operands = call.args[0], panels, matrix.scales
    return PACKED_QUANTIZED_MATMUL(*operands, bits=bits, columns=shape(call)[-1], gate="")


def _only_use(value: Value, *names: str) -> ir.Call | None:
    """Returns a value's producer, if nothing else uses the value and no hint keeps it apart."""
    call = producer(value, *names) if rewriter().used_once(value) else None
    return call if call is not None and context().hint(call.span).fuse else None


def _plain_matmul(value: Value) -> ir.Call | None:
    call = _only_use(value, PACKED_QUANTIZED_MATMUL.name)
    return call if call is not None and not call.attrs["gate"] else None


@rule("multiply")
def fuse_quantized_gate(call: ir.Call) -> Value | None:
    """Computes a gated linear unit, f(x @ a) * (x @ b), in one kernel."""
    for activated, linear in operand_orders(call):
        activation = _only_use(activated, *_GATES)
        a, b = (
            None if activation is None else _plain_matmul(activation.args[0]),
            _plain_matmul(linear),
        )
        if a is None or b is None or not a.args[0].same_as(b.args[0]):
            continue
        columns, bits = shape(call)[-1], a.attrs["bits"]
        if columns % PANEL or any(a.attrs[x] != b.attrs[x] for x in ("bits", "columns")):
            continue
        panels, scales = (
            derived_weight((2 * shape(x)[0], *shape(x)[1:]), dtype(x), alternate, x, y)
            for x, y in zip(a.args[1:], b.args[1:], strict=True)
        )
        gate = op_name(activation).removeprefix("nn.")
        return PACKED_QUANTIZED_MATMUL(
            a.args[0], panels, scales, bits=bits, columns=columns, gate=gate
        )
    return None


def _fields(words: Value, shifts: list[int], bits: int) -> Value:
    """Extracts the bit fields that start at `shifts`, along the words' last axis of length one."""
    shifted = R.right_shift(words, constant(np.array(shifts, np.int32)))
    return R.bitwise_and(shifted, scalar((1 << bits) - 1, "int32"))


@rule(QUANTIZED_TAKE.name, required=True)
def take_from_quantized_panels(call: ir.Call) -> Value | None:
    panels, bits = _packed(matrix := matrix_of(call))
    (k, n), lines = shape(matrix.values), shape(panels)[1]
    count, blocks = numel(shape(call.args[0])), lines // BLOCK_LINES[bits]
    indices = emit(R.reshape(call.args[0], (count,)))
    words = emit(TAKE_PACKED(panels, indices, count=n, length=lines, group=1))
    if bits == 8:
        stored = _fields(R.reshape(words, (count, lines, 1)), [0, 8, 16, 24], 8)
    else:
        words = emit(R.reshape(words, (count, blocks, BLOCK_LINES[4])))
        halves, groups = (
            R.strided_slice(words, [2], [start], [stop], assume_inbound=True)
            for start, stop in ((0, 8), (8, 9))
        )
        values = _fields(R.reshape(halves, (count, blocks, 8, 1)), [0, 8, 16, 24, 4, 12, 20, 28], 4)
        steps, offsets = (
            R.reshape(_fields(groups, shifts, 8), (count, blocks, 2, 1))
            for shifts in ([0, 16], [8, 24])
        )
        stored = R.add(
            R.multiply(R.reshape(values, (count, blocks, 2, BLOCK // 2)), steps), offsets
        )
    padded = R.reshape(stored, (count, blocks * BLOCK))
    stored = R.strided_slice(padded, [1], [0], [k], assume_inbound=True)
    integers = R.astype(R.subtract(stored, scalar(BIAS, "int32")), "float32")
    return R.reshape(R.multiply(integers, take_scales(matrix.scales, indices)), shape(call))
