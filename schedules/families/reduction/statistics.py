"""The operators that reduce a tensor in two ways at once. Their results keep the reduced axes."""

from collections.abc import Sequence

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype, emit
from tessera_tvm.ir.graph import op_name, reduced_axes
from tessera_tvm.ir.ops import Operator, result_dtype
from tessera_tvm.ir.types import Value, tensor_type, type_shape, working_dtype


def _result_types(call: ir.Call) -> ir.TupleType:
    x, axes = call.args[0].ty, reduced_axes(call)
    sizes = [1 if axis in axes else size for axis, size in enumerate(type_shape(x))]
    widens = op_name(call) == MOMENTS.name
    return ir.TupleType(
        [tensor_type(sizes, working_dtype(str(x.dtype)) if widens else str(x.dtype))] * 2
    )


# Each reduces its operand along the axes in its attribute `axis`.
MOMENTS = Operator("moments", _result_types)  # the mean and the biased variance
EXTREMA = Operator("extrema", _result_types)  # the minimum and the maximum


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Returns the mean and the biased variance of floats, in at least float32."""
    both = emit(MOMENTS(x, axis=list(axes)))
    return emit(both[0]), emit(both[1])


def reference(call: ir.Call) -> list[Value]:
    (x,), axes, wide = call.args, list(reduced_axes(call)), result_dtype(call)
    if op_name(call) == EXTREMA.name:
        return [R.min(x, axes, keepdims=True), R.max(x, axes, keepdims=True)]
    x = x if dtype(x) == wide else emit(R.astype(x, wide))
    mean = emit(R.mean(x, axes, keepdims=True))
    centred = emit(R.subtract(x, mean))
    return [mean, R.mean(R.multiply(centred, centred), axes, keepdims=True)]
