"""Calls of the platform's math library, which takes one element at a time."""

from tvm import tirx

from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.functions.real import Real

HARDWARE_EXP2 = "hardware_exp2"
ROUNDED = "rounded"  # on a GPU, marks a multiplication that must not become part of an FMA


def call(function: str, *operands: Real) -> Real:
    """Calls a function of C's math library on each lane."""
    x, vectors = operands[0], [operand.vector for operand in operands]
    e, count = x.e, ix.lane_count(x.vector)
    name = function + ("f" if x.dtype == "float32" else "")
    if count == 1 or e.simt:
        return x.kept(tirx.call_pure_extern(vec.with_lanes(x.dtype, count), name, *vectors))
    arrays = [e.local("lanes", x.dtype, count) for _ in operands]
    for array, vector in zip(arrays, vectors, strict=True):
        e.put(array, ix.Lanes(0, count), vector)
    with e.range(count, "lane") as lane:
        scalars = [e.get(array, lane) for array in arrays]
        e.put(arrays[0], lane, tirx.call_pure_extern(x.dtype, name, *scalars))
    return x.kept(e.get(arrays[0], ix.Lanes(0, count)))


def has_hardware_exp2(x: Real) -> bool:
    return x.e.simt and not x.e.strict and x.dtype == "float32"


def hardware_exp2(x: Real) -> Real:
    """Uses a GPU's instruction, which flushes subnormal results to zero."""
    return x.kept(tirx.call_pure_extern(str(x.vector.ty), HARDWARE_EXP2, x.vector))
