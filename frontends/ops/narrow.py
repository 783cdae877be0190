"""8-bit floats and smaller types. The IR holds their bits in uint8, one element a byte."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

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
    """Whether this is one of the types of 8 bits or fewer that the IR lacks."""
    return not _NATIVE.fullmatch(name)


@dataclass(frozen=True)
class Narrow:
    """A tensor of a type that the IR lacks."""

    bits: Value
    dtype: str


def tagged(stored: Value, name: str) -> Any:
    return Narrow(emit(stored), name) if is_narrow(name) else stored


def stored(x: Any) -> Value:
    return x.bits if isinstance(x, Narrow) else x


def element_type(x: Any) -> str:
    return x.dtype if isinstance(x, Narrow) else dtype(x)


def decode(x: Any) -> Value:
    """The values, in float32 or int8 if their type is narrow."""
    if not isinstance(x, Narrow):
        return x
    if is_float(x.dtype):
        table = np.arange(256, dtype=np.uint8).view(numpy_dtype(x.dtype)).astype(np.float32)
        return indexing.lookup(constant(table, x.dtype), P.cast(x.bits, "int64"), 0)
    limits = ml_dtypes.iinfo(numpy_dtype(x.dtype))
    shifted = P.sub(P.cast(x.bits, "int8"), limits.min)
    return P.add(R.bitwise_and(shifted, P.cast(2**limits.bits - 1, "int8")), limits.min)


def convert(x: Any, to: str, saturate: bool = True, round_mode: str = "up") -> Any:
    """ONNX's Cast, between any two types."""
    if element_type(x) == to:
        return x
    x = decode(x)
    if not is_narrow(to):
        return P.cast(x, to)
    if not is_float(to):
        limits = ml_dtypes.iinfo(numpy_dtype(to))
        if is_float(dtype(x)):  # out of range is undefined, and ONNX's reference gives zero
            x = P.where(R.logical_and(P.gt(x, limits.min - 1), P.lt(x, limits.max + 1)), x, 0)
        codes = R.bitwise_and(P.cast(x, "int64"), P.cast(2**limits.bits - 1, "int64"))
    elif to == "float8_e8m0fnu":
        codes = _encode_exponent(P.cast(x, "float32"), saturate, round_mode)
    else:
        codes = _encode_float(P.cast(x, "float64"), to, saturate)
    return Narrow(P.cast(codes, "uint8"), to)


def _code(number: float, of: str) -> int:
    return int(np.array(number, np.float32).astype(numpy_dtype(of)).view(np.uint8))


def _encode_float(x: Value, to: str, saturate: bool) -> Value:
    """Round to nearest even. Codes count up with the magnitude, so a carry needs no care."""
    limits = ml_dtypes.finfo(numpy_dtype(to))
    magnitude = P.minimum(R.abs(x), 2 * float(limits.max))
    exponent = P.sub(P.floor_div(ops.bitcast(magnitude, "int64"), 2**52), 1023)
    exponent = P.maximum(exponent, limits.minexp)
    scale = ops.bitcast(P.mul(P.sub(1023 + limits.nmant, exponent), 2**52), "float64")
    steps = P.cast(R.round(P.mul(magnitude, scale)), "int64")
    codes = P.add(P.mul(P.sub(exponent, limits.minexp), 2**limits.nmant), steps)
    largest = _code(float(limits.max), to)
    codes = P.where(P.gt(codes, largest), largest if saturate else _code(np.inf, to), codes)
    negative = P.lt(ops.bitcast(x, "int64"), 0)
    if to.endswith("uz"):  # no negative zero: its code is the NaN
        negative = R.logical_and(negative, P.ne(P.floor_mod(codes, 128), 0))
    codes = P.where(negative, P.add(codes, 2 ** (limits.bits - 1)), codes)
    return P.where(P.ne(x, x), _code(np.nan, to), codes)


def _encode_exponent(x: Value, saturate: bool, round_mode: str) -> Value:
    carry = {"up": 2**23 - 1, "nearest": 2**22, "down": 0}[round_mode]
    codes = P.floor_div(P.add(P.cast(ops.bitcast(R.abs(x), "int32"), "int64"), carry), 2**23)
    return P.where(P.ne(x, x), 255, P.minimum(codes, 254 if saturate else 255))
