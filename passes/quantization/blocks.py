"""Finds matmuls whose weights are dequantized in blocks along K, and keeps those weights packed.

ONNX spells them as `MatMulNBits`, or as `DequantizeLinear` with a block size before a `MatMul`.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import current, dtype, producer, rank, shape
from tessera_tvm.ir.graph import permutation
from tessera_tvm.ir.quantized import BLOCK_MATMUL
from tessera_tvm.ir.types import Value, is_empty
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
    zeros: Weight  # the same, or one number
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


def _per_block(value: Value, axis: int, sizes: tuple[int, ...]) -> tuple[Weight, int] | None:
    """Matches a table whose entries are repeated along `axis`. Returns it, and how often."""
    take = producer(_uncast(value), "take")
    if take is None or shape(take) != sizes or take.attrs.axis != axis or rank(take.args[0]) != 2:
        return None
    table, blocks = _with_k_first(take.args[0], axis), evaluate.constant_value(take.args[1])
    if table is None or blocks is None or not (size := int((blocks == 0).sum())):
        return None
    is_regular = np.array_equal(blocks, np.arange(sizes[axis]) // size)
    if size == sizes[axis]:  # a single block may be padded to any size
        size += -size % _BLOCK_MULTIPLE
    return (table, size) if is_regular and table.shape[0] == blocks[-1] + 1 else None


def _match(matrix: Value) -> _Blocks | None:
    axis = 0
    if (moved := producer(matrix, "permute_dims")) is not None:
        matrix, axis = moved.args[0], permutation(moved)[0]
    if (rounded := producer(matrix, "astype")) is not None:  # to the dtype of a 16-bit matmul
        matrix = rounded.args[0]
    if (scaled := producer(matrix, "multiply")) is None or dtype(scaled) != "float32":
        return None
    sizes, (values, scales) = shape(scaled), scaled.args
    if not (found := _per_block(scales, axis, sizes)) or found[1] % _BLOCK_MULTIPLE:
        return None
    zeros: Weight | None = Weight.of(np.zeros((), np.float32))
    if (shifted := producer(values, "subtract")) is not None:
        values, given = shifted.args
        if rank(given):
            zeros, size = _per_block(given, axis, sizes) or (None, 0)
            zeros = zeros if size == found[1] else None
        else:
            zeros = evaluate.weight(given)
    values = _uncast(values)
    if zeros is None or dtype(values) not in ("int8", "uint8") or shape(values) != sizes:
        return None
    weight = _with_k_first(values, axis)
    return None if weight is None else _Blocks(weight, found[0], zeros, found[1])


@rule("matmul")
def recognize_block_matmul(call: ir.Call) -> Value | None:
    (left, right), target = call.args, context().target
    if not isinstance(target, CpuTarget) or target.strict or not is_float_gemm(call):
        return None
    if rank(right) != 2 or any(is_empty(shape(x)) for x in call.args):
        return None
    if (blocks := _match(right)) is None:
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
