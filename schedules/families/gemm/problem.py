"""Describes a matmul or a convolution as a batch of (M, K) by (K, N) GEMMs.

For a convolution, M counts output pixels, N output channels, and the batch its groups. No im2col
matrix is ever stored: the kernels compute each element's place in the image.
"""

import math
from collections.abc import Sequence

from tvm import ir

from tessera_tvm.base.target import Target
from tessera_tvm.base.tuning_records import Key
from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.types import Dim, Shape, is_one, numel, type_shape
from tessera_tvm.schedules.common import Coord, Index, ix
from tessera_tvm.schedules.families.gemm import operators
from tessera_tvm.schedules.families.gemm.operators import group_of
from tessera_tvm.schedules.family import ShapeOf
from tessera_tvm.schedules.keys import make_key, shapes_text
from tessera_tvm.schedules.plan import typical


def matmul_key(
    batch: Dim, m: Dim, n: Dim, k: Dim, dtype: str, target: Target, op: str = "matmul"
) -> Key:
    """Returns the tuning key. It omits the packing, so the packing pass can look it up."""
    return make_key(op, [(batch, m, n, k)], dtype, target)


def convolution_key(
    image: Shape, result: Shape, groups: int, steps: Sequence[Shape], dtype: str, target: Target
) -> Key:
    """Returns the tuning key. `steps` holds the window's size, its strides and its dilation."""
    return make_key(f"convolution({shapes_text(steps)},{groups})", (image, result), dtype, target)


class Gemm:
    """The sizes of a GEMM, and the layout of its result. `item` is a position in the batch."""

    k: Dim
    batch_shape: Shape

    def __init__(self, call: ir.Call) -> None:
        self.left, self.right, self.result = (type_shape(x.ty) for x in (*call.args[:2], call))
        self.dtype, packed = str(call.args[1].ty.dtype), operators.is_packed(call)
        self.is_convolution = operators.is_convolution(call)
        self.right_batch = self.right[: -3 if packed else -2]
        self.m, self.n, self.batch_shape = numel(self.result[:-1]), self.result[-1], ()
        if self.is_convolution:
            self.steps = [dims(call.attrs[key]) for key in ("window", "strides", "dilation")]
            self.batch = self.right[0] if packed else int(call.attrs["groups"])
            self.n //= self.batch
            return
        if not is_one(numel(self.right_batch)):  # with one right matrix, the batch folds into M
            self.batch_shape, self.m = self.result[:-2], self.result[-2]
        self.batch = numel(self.batch_shape)

    def matrix(self, item: Dim, batch_shape: Shape) -> Dim:
        """Returns which matrix an item uses, of a matmul operand with these batch axes."""
        if not self.batch_shape:
            return 0
        return Index(self.batch_shape, flat=item).broadcast_from(batch_shape).flat

    def result_index(self, item: Dim, row: Dim, column: Coord) -> Index:
        if self.is_convolution:
            return Index.in_row(self.result, row, ix.add(column, ix.mul(item, self.n)))
        return Index.in_row(self.result, ix.add(ix.mul(item, self.m), row), column)

    def key(self, target: Target, op: str = "matmul") -> Key:
        if self.is_convolution:
            return convolution_key(
                self.left, self.result, self.batch, self.steps, self.dtype, target
            )
        return matmul_key(self.batch, self.m, self.n, self.k, self.dtype, target, op)


class PackedGemm(Gemm):
    """A GEMM on a CPU. K counts micro-kernel steps, each of which takes `group_of(call)` elements.

    A row of the left operand consists of `segments` contiguous stretches of `run` steps.
    """

    def __init__(self, call: ir.Call) -> None:
        super().__init__(call)
        self._left = (*self.left[:-1], ix.div(self.left[-1], group_of(call)))
        self.segments, self.run = 1, self._left[-1]
        if self.is_convolution:
            (window, _, dilation), self._channels = self.steps, self.run // self.batch
            # Without groups or dilation, the taps along the last axis are contiguous too.
            merged = self.batch == 1 and dilation[-1] == 1
            self._taps = (*window[:-1], 1) if merged else window
            self.segments = numel(self._taps)
            self.run = self._channels * (window[-1] if merged else 1)
        self.k = ix.mul(self.segments, self.run)

    def row_offset(self, item: Dim, row: Dim) -> Dim:
        """Returns where a row starts in the left operand."""
        if not self.is_convolution:
            return ix.mul(ix.add(ix.mul(self.matrix(item, self.left[:-2]), self.m), row), self.k)
        image, *pixel = ix.unravel(row, self.result[:-1])
        corner = map(ix.mul, pixel, self.steps[1])
        return ix.ravel((image, *corner, ix.mul(item, self._channels)), self._left)

    def segment_axes(self) -> list[tuple[Dim, Dim]]:
        """Returns the length and the stride of each axis along which a row's segments lie."""
        if not self.is_convolution:
            return []
        strides = (ix.mul(numel(self._left[n + 2 :]), x) for n, x in enumerate(self.steps[2]))
        return [axis for axis in zip(self._taps, strides, strict=True) if not is_one(axis[0])]

    def segment_offset(self, segment: Dim) -> Dim:
        axes = self.segment_axes()
        tap = ix.unravel(segment, [length for length, _ in axes])
        return sum(ix.mul(at, stride) for at, (_, stride) in zip(tap, axes, strict=True))

    def right_matrix(self, item: Dim) -> Dim:
        return item if self.is_convolution else self.matrix(item, self.right_batch)


class TiledGemm(Gemm):
    """A GEMM on a GPU. The left operand is contiguous for `run` elements along K."""

    def __init__(self, call: ir.Call) -> None:
        super().__init__(call)
        self.transposed = self.is_convolution or bool(call.attrs["transposed"])  # right is (N, K)
        self.k = self.run = self.left[-1]
        if self.is_convolution:
            self.k, self.run = self.right[1], self.right[1] // numel(self.steps[0])
            self._before, self._after = dims(call.attrs["before"]), dims(call.attrs["after"])

    def _matrix_index(self, item: Dim, shape: Shape, rows: Dim, row: Dim, column: Coord) -> Index:
        return Index.in_row(shape, ix.add(ix.mul(self.matrix(item, shape[:-2]), rows), row), column)

    def left_index(self, item: Dim, row: Dim, k: Coord) -> tuple[Index, list[ir.Expr]]:
        """Returns a left element's index, and the conditions under which it is not padding."""
        if not self.is_convolution:
            return self._matrix_index(item, self.left, self.m, row, k), []
        (window, strides, dilation), before = self.steps, self._before
        image, *pixel = ix.unravel(row, self.result[:-1])
        taps = ix.unravel(ix.div(k, self.run), window)
        coords = [
            ix.add(ix.add(ix.mul(pixel[n], strides[n]), ix.mul(taps[n], dilation[n])), -before[n])
            for n in range(len(window))
        ]
        padded = (n for n in range(len(window)) if before[n] or self._after[n])
        at = Index(self.left, (image, *coords, ix.add(ix.mod(k, self.run), ix.mul(item, self.run))))
        return at, [ix.inside(coords[n], self.left[1 + n]) for n in padded]

    def right_index(self, item: Dim, row: Dim, column: Coord) -> Index:
        """Returns a right element's index. `row` and `column` follow the stored layout."""
        if self.is_convolution:
            return Index(self.right, (ix.add(ix.mul(item, self.n), row), column))
        return self._matrix_index(item, self.right, self.right[-2], row, column)


def elements_along_k(call: ir.Call, shape_of: ShapeOf) -> Dim:
    left, right = (shape_of(x.ty) for x in call.args[:2])
    if not operators.is_convolution(call):
        return left[-1]
    return right[-2] * group_of(call) if operators.is_packed(call) else right[-1]


def typical_sizes(call: ir.Call) -> tuple[int, int, int]:
    """Returns M, N and K as users count them for a tile: in elements, with the batch in M."""
    *rows, n = map(typical, type_shape(call.ty))
    return math.prod(rows), n, typical(elements_along_k(call, type_shape))


def elements_read(call: ir.Call, tile_m: int, tile_n: int) -> int:
    m, n, k = typical_sizes(call)
    return k * (m * ix.ceil_div(n, tile_n) + n * ix.ceil_div(m, tile_m))
