"""Counter-based random numbers: each element is a hash of a key and of its position.

A key is a 0-d integer tensor. The hash is SplitMix64, so the numbers do not depend on the target or
on the thread count.
"""

from collections.abc import Sequence

from tvm.relax import op as R

from tessera_tvm.frontends.ops import shapes, sorting
from tessera_tvm.frontends.ops.promotion import Operand, add, cast, lt, mul, where
from tessera_tvm.frontends.ops.reduction import reduce, scan
from tessera_tvm.frontends.ops.special import libm
from tessera_tvm.ir.builder import emit
from tessera_tvm.ir.types import Dim, Value, numel, working_dtype

SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def _word(value: Operand) -> Value:
    """Casts to uint64, because the hash needs right shifts that fill with zeros."""
    return cast(value, "uint64")


def derive(key: Value, counter: Operand) -> Value:
    """Returns an independent key, or 64 random bits, for each value of an integer `counter`."""
    x = add(_word(key), mul(add(_word(counter), 1), 0x9E3779B97F4A7C15))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = mul(R.bitwise_xor(x, R.right_shift(x, _word(shift))), factor)
    return emit(R.bitwise_xor(x, R.right_shift(x, _word(31))))


def bits(key: Value, sizes: Sequence[Dim], count: int = 63, at: Value | None = None) -> Value:
    """Draws int64 values of `count` random bits. `at` gives their positions in the key's stream."""
    words = derive(key, shapes.reshape(shapes.iota(numel(sizes)), sizes) if at is None else at)
    return shapes.reshape(cast(R.right_shift(words, _word(64 - count)), "int64"), sizes)


def uniform(key: Value, sizes: Sequence[Dim], of: str, at: Value | None = None) -> Value:
    """Draws floats that are uniform in [0, 1)."""
    count = SIGNIFICANT_BITS[of]
    draws = bits(key, sizes, count, at)
    draws = cast(draws, "int32") if count < 32 else draws  # which vector instructions can convert
    return cast(mul(cast(draws, working_dtype(of)), 2.0**-count), of)


def normal(key: Value, sizes: Sequence[Dim], of: str, at: Value | None = None) -> Value:
    """Draws standard normal floats, by inverting the distribution function.

    A signed integer gives the sign and the probability of the tail, so both tails are as precise.
    """
    wide = working_dtype(of)
    count, holder = (64, "int64") if wide == "float64" else (32, "int32")
    signed = add(cast(cast(bits(key, sizes, count, at), holder), wide), 0.5)
    size = libm("ndtri", mul(R.abs(signed), 2.0**-count))
    return cast(where(lt(signed, 0), size, R.negative(size)), of)


def categorical(key: Value, sizes: Sequence[Dim], weights: Value) -> Value:
    """Draws int64 classes with replacement, in proportion to each row of float64 `weights`."""
    ends = scan("sum", weights, -1)
    draws = mul(uniform(key, sizes, "float64"), reduce("max", ends, [-1], True))
    return sorting.search_sorted(ends, draws, True)
