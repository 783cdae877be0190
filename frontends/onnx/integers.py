"""Exact products of quantized tensors, on the float kernels wherever float32 cannot round."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.evaluate import constant_value
from tessera_tvm.ir.types import Dim, Value, highest, is_static, lowest

_EXACT = 2**24  # float32 holds every whole number up to this
_MOST_PIECES = 64


@dataclass(frozen=True)
class Operand:
    """Codes and their zero point, which broadcasts to them. A product sums along `axis`."""

    codes: Value
    zero: Value | None
    axis: int

    @property
    def depth(self) -> Dim:
        return shape(self.codes)[self.axis]

    @property
    def largest(self) -> int:
        """A bound on the distance of a code from its zero point."""
        low, high = int(lowest(dtype(self.codes))), int(highest(dtype(self.codes)))
        zeros = np.zeros(1) if self.zero is None else constant_value(self.zero)
        if zeros is None or not zeros.size:
            return high - low
        return max(high - int(zeros.min()), int(zeros.max()) - low)

    def centred(self, of: str) -> Value:
        wide = P.cast(self.codes, of)
        return wide if self.zero is None else P.sub(wide, self.zero)


def product(
    function: Callable[[Value, Value], Value], a: Operand, b: Operand, taps: Dim = 1
) -> Value:
    """The int32 result of a bilinear `function`, which adds `taps` terms for each step of depth.

    A sum that is too long for float32 is cut into pieces that are not.
    """
    depth = b.depth
    most = _EXACT // (a.largest * b.largest * max(taps, 1)) if is_static((depth, taps)) else 0
    if most and depth <= most:
        return P.cast(function(a.centred("float32"), b.centred("float32")), "int32")
    if not most or not sizes.equal(a.depth, depth) or depth > most * _MOST_PIECES:
        return function(a.centred("int32"), b.centred("int32"))
    count = -(-depth // most)
    lengths = [depth * (i + 1) // count - depth * i // count for i in range(count)]
    left, right = (shapes.split(x.centred("float32"), x.axis, lengths) for x in (a, b))
    return functools.reduce(P.add, (P.cast(y, "int32") for y in map(function, left, right)))
