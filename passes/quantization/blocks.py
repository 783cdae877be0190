"""Finds matmuls whose weights are dequantized in blocks along K, and keeps those weights packed.

ONNX spells them as `MatMulNBits`, or as `DequantizeLinear` before a `MatMul`, and torchao by
giving the blocks an axis of their own. A scale for each column makes a single block.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.frontends.ops.shapes import replaced
from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import (
    current,
    dtype,
    emit,
    producer,
    rank,
    scalar,
    shape,
    shape_at_rank,
)
from tessera_tvm.ir.graph import permutation
from tessera_tvm.ir.quantized import BLOCK_MATMUL
from tessera_tvm.ir.types import Shape, Value, is_empty, numel
from tessera_tvm.ir.weights import Weight
from tessera_tvm.passes.context import context
from tessera_tvm.passes.quantization.layers import is_float_gemm
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.runtime.block_panels import WIDTH, WORD_BITS, pack_grids, pack_words
from tessera_tvm.runtime.weight_ops import Transpose

_BITS = 2, 4, 8
_BLOCK_MULTIPLE = WORD_BITS // min(_BITS)  # a block is then whole words


class _Blocks(NamedTuple):
    """The matrix `(values - zeros) * scales`, with K as the first axis of each."""

    values: Weight
    scales: Weight  # a row for each block
    zeros: Weight  # the same, or one row for all
    size: int


def _uncast(value: Value) -> Value:
    """Looks through conversions to float32."""
    step = producer(value, "astype")
    return _uncast(step.args[0]) if step is not None and dtype(value) == "float32" else value


def _with_k_first(value: Value, axis: int) -> Weight | None:
    weight = evaluate.weight(value)
    if weight is None or axis == 0:
        return weight
    return Weight.derived(weight.shape[::-1], weight.dtype, Transpose((1, 0)), weight)


def _repeated(value: Value, axis: int, sizes: Shape) -> tuple[Value, int] | None:
    """Matches a table whose entries a `take` repeats along `axis`. Returns it, and how often."""
    take = producer(_uncast(value), "take")
    if take is None or shape(take) != sizes or take.attrs.axis != axis or rank(take.args[0]) != 2:
        return None
    blocks = evaluate.constant_value(take.args[1])
    if blocks is None or not (size := int((blocks == 0).sum())):
        return None
    is_regular = np.array_equal(blocks, np.arange(sizes[axis]) // size)
    return (
        (take.args[0], size) if is_regular and shape(take.args[0])[axis] == blocks[-1] + 1 else None
    )


def _per_block(value: Value, axis: int, sizes: Shape) -> tuple[Weight, int] | None:
    """Returns a scale or zero point as a table with a row for each block, and a block's size.

    `sizes` are those of the dequantized tensor. With three of them, K is split into (block, place).
    """
    found, place = _repeated(value, axis, sizes), axis + len(sizes) - 2
    if found is None and shape_at_rank(value, len(sizes))[place] == 1:
        one_each = R.broadcast_to(value, replaced(sizes, place, 1))
        found = emit(one_each if len(sizes) == 2 else R.squeeze(one_each, place)), sizes[place]
    if found is None or (table := _with_k_first(found[0], axis)) is None:
        return None
    padding = -found[1] % _BLOCK_MULTIPLE if table.shape[0] == 1 else 0
    return table, found[1] + padding


def _match(matrix: Value) -> _Blocks | None:
    axis = 0
    if (moved := producer(matrix, "permute_dims")) is not None:
        matrix, axis = moved.args[0], permutation(moved)[0]
    whole = shape(matrix)
    while (step := producer(matrix, "astype", "reshape")) is not None:
        if dtype(step.args[0]) != "float32":
            break
        matrix = step.args[0]  # rounded to the dtype of a 16-bit matmul, or with its blocks joined
    sizes = shape(matrix)
    joined = (*sizes[:axis], numel(sizes[axis : axis + 2]), *sizes[axis + 2 :])
    if dtype(matrix) != "float32" or whole != (joined if len(sizes) == 3 else sizes):
        return None
    values, scales, zeros = matrix, scalar(1, "float32"), scalar(0, "float32")
    if (scaled := producer(values, "multiply")) is not None:
        values, scales = scaled.args
    if (shifted := producer(_uncast(values), "subtract")) is not None:
        values, zeros = shifted.args
    is_exact = dtype(values) in ("float32", "int32")  # so that the subtraction cannot wrap or round
    if (cast := producer(values, "astype")) is None or not is_exact:
        return None
    values = _uncast(cast.args[0])
    if dtype(values) not in ("int8", "uint8") or shape(values) != sizes:
        return None
    weight = _with_k_first(emit(R.reshape(values, whole)), axis)
    if weight is None or not (found := _per_block(scales, axis, sizes)):
        return None
    table, size = _per_block(zeros, axis, sizes) or (None, 0)
    if table is None or found[1] % _BLOCK_MULTIPLE or (size != found[1] and table.shape[0] > 1):
        return None
    return _Blocks(weight, found[0], table, found[1])


@rule("matmul")
def recognize_block_matmul(call: ir.Call) -> Value | None:
    (left, right), target = call.args, context().target
    if not isinstance(target, CpuTarget) or target.strict or not is_float_gemm(call):
        return None
    if rank(right) != 2 or any(is_empty(shape(x)) for x in call.args):
        return None
    if evaluate.weight(right) is None or (blocks := _match(right)) is None:
        return None
    (k, n), values = blocks.values.shape, blocks.values.array()
    lowest, highest = int(values.min()), int(values.max())
    bits = next(bits for bits in _BITS if highest - lowest < 1 << bits)
    panels, count = -(-n // WIDTH), blocks.scales.shape[0]
    length = count * blocks.size
    pack, sizes = (
        partial(pack_words, bits, length, lowest),
        (panels, length * bits // WORD_BITS, WIDTH),
    )
    words = Weight.derived(sizes, "uint32", pack, blocks.values)
    pack, tables = partial(pack_grids, lowest), (blocks.scales, blocks.zeros)
    grids = Weight.derived((panels, count, 2, WIDTH), "float32", pack, *tables)
    left = cast(left, "float32")
    if length > k:
        left = R.nn.pad(left, [0] * (2 * rank(left) - 1) + [length - k])
    operands = left, current().weight(words, "quantized"), current().weight(grids, "scales")
    return cast(BLOCK_MATMUL(*operands, columns=n, bits=bits), dtype(call))
