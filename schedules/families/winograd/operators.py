"""The matrices of Winograd's transforms, and the Schedule IR operators that apply them."""

from functools import cache, partial, reduce

import numpy as np
from tvm import ir, relax
from tvm.relax import op as R

from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import constant, current, emit, shape
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Value
from tessera_tvm.ir.weights import Weight
from tessera_tvm.runtime import weight_ops

# By the size of a tile of inputs, the interpolation points other than infinity. They were chosen
# for a small rounding error, among those whose input and output transforms are exact in float32.
_POINTS = {
    4: (0, 1, -1),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.375, -0.375, 0.875, -0.875, 1.625, -1.625),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}
TILES = (2, 4)  # the sizes of a tile of results, for a 3x3 window


@cache
def matrices(tile: int, taps: int = 3) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the input, filter and output transforms: B^T, G and A^T in the literature."""
    points = np.array(_POINTS[tile + taps - 1], float)
    others = [np.delete(points, n) for n in range(len(points))]
    image = np.array([*(np.append(np.poly(x)[::-1], 0) for x in others), np.poly(points)[::-1]])
    spans = np.array([np.prod(point - x) for point, x in zip(points, others, strict=True)])

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    return image, evaluation(taps) / np.append(spans, 1)[:, None], evaluation(tile).T


def _result_type(call: ir.Call) -> relax.TensorType:
    return relax.TensorType(call.args[1], "float32")


# Transforms a channels-last image to (position, tile, channel). Its operands are the image, the
# result's shape, and the number of tiles along the batch, down and across. `tile` is the size of an
# output tile, and `before` the padding at the top and the left.
INPUT = Operator("winograd_input", _result_type)
# Transforms the GEMMs' results back. Its operands are those, the result's shape, the image and the
# HWIO filters. The last two are read only for a tile that must be convolved directly.
OUTPUT = Operator("winograd_output", _result_type)
# The whole convolution in one kernel. It is called like a direct one, with transformed filters: a
# `PACK` of (position, phase, K, output channel). The plain filters, (phase, *window, input channel,
# output channel), follow the result's shape, for tiles that must be convolved directly.
FUSED = Operator("winograd_conv", lambda call: relax.TensorType(call.args[2], "float32"))


def transformed(filters: Value, tile: int, axes: int = 2, taps: int = 3) -> Value:
    """Transforms HWIO filters along their last spatial `axes`, to (position, K, output channel).

    A last axis of more than `taps` is cut into pieces. K has the other axes, those, and the inputs.
    """
    matrix = reduce(np.kron, [matrices(tile, taps)[1]] * axes)
    *window, inputs, outputs = shape(filters)
    widths = [*[0, 0] * (len(window) - 1), 0, -window[-1] % taps, 0, 0, 0, 0]
    padded = emit(R.nn.pad(filters, widths)) if any(widths) else filters
    runs = emit(R.reshape(padded, (-1, matrix.shape[1], inputs * outputs)))
    if known := evaluate.weight(runs):
        sizes = known.shape[0], len(matrix), inputs * outputs
        product = Weight.derived(sizes, "float32", partial(weight_ops.wide_matmul, matrix), known)
        result = current().weight(product, filters.name)
    else:
        result = R.matmul(constant(matrix.astype(np.float32)), runs)
    return emit(R.reshape(emit(R.permute_dims(result, (1, 0, 2))), (len(matrix), -1, outputs)))
