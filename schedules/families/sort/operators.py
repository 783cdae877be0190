"""The selection operators, and the integer keys that define their order.

Both operators work along the last axis, and give values and their int64 positions. Equal elements
keep their order, the two zeros are equal, and NaN is above infinity.
"""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit, scalar
from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import (
    Dim,
    Value,
    highest,
    is_float,
    lowest,
    tensor_type,
    type_shape,
    working_dtype,
)
from tessera_tvm.schedules.common import Emitter, Vector, vec

_INFINITY = {"int32": 0xFF << 23, "int64": 0x7FF << 52}  # its bits
_UNUSED_BITS = {"float16": 13, "bfloat16": 16}  # at the low end of a float32 of the same value


def _result_types(call: ir.Call, count: Dim) -> ir.TupleType:
    x = call.args[0].ty
    sizes = (*type_shape(x)[:-1], count)
    return ir.TupleType([tensor_type(sizes, str(x.dtype)), tensor_type(sizes, "int64")])


# Takes a tensor and the shape operand (k,), and gives the first k elements of each sorted row.
PARTIAL_SORT = Operator(
    "partial_sort", lambda call: _result_types(call, *dims(call.args[1].values))
)
# Takes a tensor and one int64 for each row, as (..., 1), and gives the element of that rank.
NTH_ELEMENT = Operator("nth_element", lambda call: _result_types(call, 1))


def key_dtype(of: str) -> str:
    return "int64" if of.endswith("64") else "int32"


def sort_keys(x: Value) -> Value:
    """Returns a tensor of signed integers that are ordered as the elements of `x` are."""
    x = emit(x)
    integer = key_dtype(dtype(x))
    least, most = scalar(lowest(integer), integer), scalar(highest(integer), integer)
    if not is_float(dtype(x)):
        flips = dtype(x) == f"u{integer}"
        return emit(R.bitwise_xor(R.astype(x, integer), least) if flips else R.astype(x, integer))
    bits = emit(ops.bitcast(R.astype(x, working_dtype(dtype(x))), integer))
    size = emit(R.bitwise_and(bits, most))
    ordered = R.where(R.less(bits, scalar(0, integer)), R.negative(size), size)
    return emit(R.where(R.greater(size, scalar(_INFINITY[integer], integer)), most, ordered))


def keys_of(e: Emitter, x: Vector, of: str) -> Vector:
    """Returns keys in the order of `sort_keys` for elements of dtype `of`, in a narrow range."""
    integer = key_dtype(of)
    if not is_float(of):
        keys = vec.cast(x, integer)
        return keys ^ vec.like(lowest(integer), keys) if of == f"u{integer}" else keys
    bits = e.keep(vec.reinterpret(x, integer))
    size = e.keep(bits & vec.like(highest(integer), bits))
    ordered = vec.select(bits < vec.like(0, bits), vec.like(0, bits) - size, size)
    keys = vec.select(size > vec.like(_INFINITY[integer], bits), highest(integer), ordered)
    return keys >> vec.like(_UNUSED_BITS[of], keys) if of in _UNUSED_BITS else keys
