"""The matrices of Winograd's transforms, and the Schedule IR operators that apply them."""

from functools import cache, partial

import numpy as np
from tvm import ir, relax

from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.weights import Weight
from tessera_tvm.runtime import weight_ops

# By output tile size, the interpolation points other than infinity. These give less rounding error
# than the usual 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
TILES = tuple(_POINTS)


@cache
def matrices(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the input, filter and output transforms: B^T, G and A^T in the literature."""
    points = np.array(_POINTS[tile], float)
    others = [np.delete(points, n) for n in range(len(points))]
    image = np.array([*(np.append(np.poly(x)[::-1], 0) for x in others), np.poly(points)[::-1]])
    spans = np.array([np.prod(point - x) for point, x in zip(points, others, strict=True)])
    filters = np.vstack([np.vander(points, 3, increasing=True) / spans[:, None], [0, 0, 1]])
    return image, filters, np.vstack([np.vander(points, tile, increasing=True), np.eye(tile)[-1]]).T


def _result_type(call: ir.Call) -> relax.TensorType:
    return relax.TensorType(call.args[1], "float32")


# Transforms a channels-last image to (position, tile, channel). Its operands are the image and the
# result's shape. `tile` is the size of an output tile, `counts` the number of tiles down and
# across, and `before` the padding at the top and the left.
INPUT = Operator("winograd_input", _result_type)
# Transforms the GEMMs' results back. Its operands are those, the result's shape, the image and the
# HWIO filters. The last two are read only for a tile that must be convolved directly.
OUTPUT = Operator("winograd_output", _result_type)


def transformed(filters: Weight, tile: int) -> Weight:
    """Transforms HWIO filters to (position, input channel, output channel)."""
    transform = partial(weight_ops.transform_filters, matrices(tile)[1])
    return Weight.derived(((tile + 2) ** 2, *filters.shape[2:]), "float32", transform, filters)
