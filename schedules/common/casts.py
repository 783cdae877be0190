"""Converts values between dtypes, and between their forms in memory and in registers.

In a register, a 16-bit float is held as the float32 of the same value.
"""

from tvm import tirx

from tessera_tvm.ir.types import HALF_FLOATS, is_float, lowest, working_dtype
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Emitter
from tessera_tvm.schedules.common.vector import Vector


def register_dtype(dtype: str) -> str:
    """Returns the dtype of a `Register` that holds elements of a tensor of `dtype`."""
    return "uint8" if dtype == "bool" else working_dtype(dtype)


def from_storage(stored: Vector, dtype: str) -> Vector:
    if dtype == "bool":
        return tirx.Not(vec.equal(stored, 0))
    if dtype == "bfloat16":
        bits = vec.cast(stored, "uint32")
        return vec.reinterpret(bits << vec.like(16, bits), "float32")
    return vec.cast(stored, working_dtype(dtype))


def _nearest_bfloat16(e: Emitter, value: Vector) -> Vector:
    """Returns 32 bits whose upper half is a float32 rounded to bfloat16, with ties to even."""
    value = e.keep(value)
    bits = vec.reinterpret(value, "uint32")
    odd = (bits >> vec.like(16, bits)) & vec.like(1, bits)
    return vec.select(tirx.isnan(value), 0x7FC0 << 16, bits + odd + vec.like(0x7FFF, bits))


def to_storage(e: Emitter, value: Vector, dtype: str) -> Vector:
    if dtype != "bfloat16":
        return vec.cast(value, vec.storage_dtype(dtype))
    bits = _nearest_bfloat16(e, value)
    return vec.cast(bits >> vec.like(16, bits), "uint16")


def rounded(e: Emitter, value: Vector, dtype: str) -> Vector:
    """Rounds a computed value to the precision of `dtype`, as storing and loading it would."""
    if dtype == "bfloat16":
        bits = _nearest_bfloat16(e, value)
        return vec.reinterpret(bits & vec.like(0xFFFF << 16, bits), "float32")
    if dtype not in HALF_FLOATS:
        return value
    return from_storage(e.keep(to_storage(e, value, dtype)), dtype)


def convert(value: Vector, dtype: str) -> Vector:
    if dtype == "bool":
        return value if vec.element(value) == "bool" else tirx.Not(vec.equal(value, 0))
    if is_float(vec.element(value)) and not is_float(dtype):
        return _truncate(value, dtype)
    if vec.element(value) == "bool":
        value = vec.cast(value, "uint8")
    return vec.cast(value, working_dtype(dtype))


def _truncate(value: Vector, dtype: str) -> Vector:
    """Converts a float to an integer. LLVM leaves overflow undefined; this gives x86's result."""
    wide = "int32" if dtype in ("int8", "uint8", "int16", "uint16", "int32") else "int64"
    limit = vec.like(-float(lowest(wide)), value)
    whole = vec.select(tirx.abs(value) < limit, vec.cast(value, wide), lowest(wide))
    if dtype != "uint64":
        return vec.cast(whole, dtype)
    upper_half = vec.both(value >= limit, value < limit + limit)
    return vec.select(upper_half, vec.cast(value, dtype), vec.cast(whole, dtype))


def bitcast(e: Emitter, value: Vector, source: str, dtype: str) -> Vector:
    stored = to_storage(e, value, source)
    return from_storage(vec.reinterpret(stored, vec.storage_dtype(dtype)), dtype)
