"""The 8-bit floats and smaller dtypes, which the IR lacks. Each element is stored in a uint8."""

import re
from dataclasses import dataclass
from typing import TypeAlias

import ml_dtypes
import numpy as np
from tvm.relax import op as R

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.frontends.ops import indexing
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import constant, dtype, emit
from tessera_tvm.ir.types import Value, is_float

_NATIVE = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float32|float64")


def is_narrow(name: str) -> bool:
    return not _NATIVE.fullmatch(name)


@dataclass(frozen=True)
class Narrow:
    """A tensor of a narrow dtype: its bit patterns in uint8, and the dtype that they encode."""

    bits: Value
    dtype: str


Tensor: TypeAlias = Value | Narrow  # a tensor of any dtype


def tagged(stored: Value, name: str) -> Tensor:
    """Wraps stored bits in a `Narrow` if the dtype `name` is narrow. `stored` is the inverse."""
    return Narrow(emit(stored), name) if is_narrow(name) else stored


def stored(x: Tensor) -> Value:
    return x.bits if isinstance(x, Narrow) else x


def element_type(x: Tensor) -> str:
    return x.dtype if isinstance(x, Narrow) else dtype(x)


def decode(x: Tensor) -> Value:
    """Converts a narrow tensor to float32 or int8. Any other tensor is returned as it is."""
    if not isinstance(x, Narrow):
        return x
    if is_float(x.dtype):
        table = np.arange(256, dtype=np.uint8).view(numpy_dtype(x.dtype)).astype(np.float32)
        return indexing.lookup(constant(table, x.dtype), P.cast(x.bits, "int64"), 0)
    limits = ml_dtypes.iinfo(numpy_dtype(x.dtype))
    shifted = P.sub(P.cast(x.bits, "int8"), limits.min)
    return P.add(R.bitwise_and(shifted, P.cast(2**limits.bits - 1, "int8")), limits.min)


def convert(x: Tensor, to: str, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """Casts between any two dtypes, with the semantics of ONNX's Cast."""
    if element_type(x) == to:
        return x
    x = decode(x)
    if not is_narrow(to):
        return P.cast(x, to)
    if not is_float(to):
        limits = ml_dtypes.iinfo(numpy_dtype(to))
        if is_float(dtype(x)):
            # Out of range is undefined. ONNX's reference casts with ml_dtypes, of which some
            # releases keep the low bits and others give zero, so this follows the installed one.
            wraps = _bit_pattern(limits.max + 2, to) != 0
            low, high = (-(2.0**31), 2.0**31) if wraps else (limits.min - 1, limits.max + 1)
            x = P.widen(x)
            x = P.where(R.logical_and(P.gt(x, low), P.lt(x, high)), x, 0)
        encoded = R.bitwise_and(P.cast(x, "int64"), P.cast(2**limits.bits - 1, "int64"))
    elif to == "float8_e8m0fnu":
        encoded = _encode_exponent(P.cast(x, "float32"), saturate, round_mode)
    else:
        encoded = _encode_float(P.cast(x, "float64"), to, saturate)
    return Narrow(P.cast(encoded, "uint8"), to)


def _bit_pattern(number: float, narrow_dtype: str) -> int:
    return int(np.array(number, np.float32).astype(numpy_dtype(narrow_dtype)).view(np.uint8))


def _encode_float(x: Value, to: str, saturate: bool) -> Value:
    """Returns the bit patterns of float64 `x` in a narrow float dtype, rounded to nearest even.

    Bit patterns increase with the magnitude, so a mantissa that rounds up carries into the
    exponent.
    """
    limits = ml_dtypes.finfo(numpy_dtype(to))
    magnitude = P.minimum(R.abs(x), 2 * float(limits.max))
    exponent = P.sub(P.floor_div(ops.bitcast(magnitude, "int64"), 2**52), 1023)
    exponent = P.maximum(exponent, limits.minexp)
    scale = ops.bitcast(P.mul(P.sub(1023 + limits.nmant, exponent), 2**52), "float64")
    steps = P.cast(R.round(P.mul(magnitude, scale)), "int64")
    encoded = P.add(P.mul(P.sub(exponent, limits.minexp), 2**limits.nmant), steps)
    largest = _bit_pattern(float(limits.max), to)
    overflow = largest if saturate else _bit_pattern(np.inf, to)
    encoded = P.where(P.gt(encoded, largest), overflow, encoded)
    negative = P.lt(ops.bitcast(x, "int64"), 0)
    if to.endswith("uz"):  # these have no negative zero: that bit pattern is their NaN
        negative = R.logical_and(negative, P.ne(P.floor_mod(encoded, 128), 0))
    encoded = P.where(negative, P.add(encoded, 2 ** (limits.bits - 1)), encoded)
    return P.where(P.ne(x, x), _bit_pattern(np.nan, to), encoded)


def _encode_exponent(x: Value, saturate: bool, round_mode: str) -> Value:
    """Returns the bit patterns of float32 `x` in float8_e8m0fnu, which has only an exponent."""
    carry = {"up": 2**23 - 1, "nearest": 2**22, "down": 0}[round_mode]
    encoded = P.floor_div(P.add(P.cast(ops.bitcast(R.abs(x), "int32"), "int64"), carry), 2**23)
    return P.where(P.ne(x, x), 255, P.minimum(encoded, 254 if saturate else 255))
