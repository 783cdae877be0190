"""Stateless random numbers: each element is a hash of a key and of its position.

A key is a 0-d integer tensor. The hash is SplitMix64; threads and target do not change it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tvm.relax import op as R

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.promotion import add, cast, mul, sub
from tessera_tvm.ir.builder import emit
from tessera_tvm.ir.types import Dim, Value, numel, working_dtype

SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def _word(value: Any) -> Value:
    """The hash shifts zeros in, so its words are unsigned."""
    return cast(value, "uint64")


def derive(key: Value, counter: Any) -> Value:
    """Independent keys, or 64 random bits, for each value of an integer `counter`."""
    x = add(_word(key), mul(add(_word(counter), 1), 0x9E3779B97F4A7C15))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = mul(R.bitwise_xor(x, R.right_shift(x, _word(shift))), factor)
    return emit(R.bitwise_xor(x, R.right_shift(x, _word(31))))


def bits(key: Value, sizes: Sequence[Dim], count: int = 63, at: Value | None = None) -> Value:
    """int64 values of `count` random bits, for the positions `at` or else the first."""
    words = derive(key, shapes.reshape(shapes.iota(numel(sizes)), sizes) if at is None else at)
    return shapes.reshape(cast(R.right_shift(words, _word(64 - count)), "int64"), sizes)


def uniform(key: Value, sizes: Sequence[Dim], of: str, at: Value | None = None) -> Value:
    """Floats in [0, 1)."""
    count = SIGNIFICANT_BITS[of]
    return cast(mul(cast(bits(key, sizes, count, at), working_dtype(of)), 2.0**-count), of)


def normal(key: Value, sizes: Sequence[Dim], of: str, at: Value | None = None) -> Value:
    """Standard normal floats, by the Box-Muller transform."""
    u, v = (uniform(derive(key, stream), sizes, working_dtype(of), at) for stream in (0, 1))
    return cast(mul(R.sqrt(mul(R.log(sub(1, u)), -2)), R.cos(mul(v, 2 * math.pi))), of)
