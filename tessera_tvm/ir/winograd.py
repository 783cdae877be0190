"""Schedule IR's operators for Winograd's 3x3 convolution, which needs fewer multiplications.

Tiles of the image and the filters are each transformed, multiplied as one matmul for each place in
a tile, and transformed back to `tile` by `tile` results.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from tvm import relax

from tessera_tvm.ir.ops import define
from tessera_tvm.ir.types import Shape, Value, as_expr
from tessera_tvm.ir.weights import Weight
from tessera_tvm.runtime import weight_ops

# Where the polynomials are evaluated, beside infinity. These round less than 1 and 2 would.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
TILES = tuple(_POINTS)


@cache
def matrices(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Those that take a line of the image, of a filter and of the products to the next stage."""
    points = np.array(_POINTS[tile], float)
    others = [np.delete(points, n) for n in range(len(points))]
    image = np.array([*(np.append(np.poly(x)[::-1], 0) for x in others), np.poly(points)[::-1]])
    spans = np.array([np.prod(point - x) for point, x in zip(points, others, strict=True)])
    filters = np.vstack([np.vander(points, 3, increasing=True) / spans[:, None], [0, 0, 1]])
    return image, filters, np.vstack([np.vander(points, tile, increasing=True), np.eye(tile)[-1]]).T


def _type(call: Any) -> Any:
    return relax.TensorType(call.args[1], "float32")


_spread, _gather = define("winograd_input", _type), define("winograd_output", _type)


def _sizes(shape: Shape) -> Any:
    return relax.ShapeExpr([as_expr(size) for size in shape])


def spread(
    image: Value, tile: int, counts: Sequence[int], before: Sequence[int], shape: Shape
) -> Value:
    """A channels-last image as (place, tile, channel), with `counts` tiles down and across."""
    return _spread(image, _sizes(shape), tile=tile, counts=counts, before=before)


def gather(
    products: Value, image: Value, filters: Value, tile: int, before: Sequence[int], shape: Shape
) -> Value:
    """(place, tile, channel) as a channels-last result.

    The image and its HWIO filters are read only for a tile that has to be convolved directly.
    """
    return _gather(products, _sizes(shape), image, filters, tile=tile, before=before)


def transformed(filters: Weight, tile: int) -> Weight:
    """HWIO filters as (place, input channel, output channel)."""
    shape = ((tile + 2) ** 2, *filters.shape[2:])
    return Weight.derived(
        shape, "float32", partial(weight_ops.transform_filters, matrices(tile)[1]), filters
    )
