"""The packed matmul of Schedule IR, and the references of the operators in `ir/weight_only.py`."""

from collections.abc import Callable

import numpy as np
from tvm import ir, relax
from tvm.relax import op as R

from tessera_tvm.ir import builder, evaluate
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Dim, Shape, Value, numel, tensor_type, type_shape
from tessera_tvm.ir.weight_only import QUANTIZED_MATMUL, matrix_of
from tessera_tvm.ir.weights import Weight
from tessera_tvm.runtime.quantized_panels import BLOCK, expand_int4


def _result_type(call: ir.Call) -> relax.TensorType:
    return tensor_type((*type_shape(call.args[0].ty)[:-1], int(call.attrs["columns"])), "float32")


# It takes `(left, panels, scales)`, the weights' `bits` and the result's `columns`. The layout is
# in `runtime/quantized_panels.py`. If `gate` names an activation f, the result is
# `f(left @ a) * (left @ b)`, and the panels and the scales of a and b alternate.
PACKED_QUANTIZED_MATMUL = Operator("packed_quantized_matmul", _result_type)


class QuantizedGemm:
    """The sizes of a packed call. Only M may be symbolic."""

    def __init__(self, call: ir.Call) -> None:
        *rows, k = type_shape(call.args[0].ty)
        self.m: Dim = numel(rows)
        self.k, self.n = int(k), int(type_shape(call.ty)[-1])
        self.panels, self.blocks = int(type_shape(call.args[1].ty)[0]), -(-self.k // BLOCK)
        self.bits = int(call.attrs["bits"])
        self.gate = str(call.attrs["gate"])
        self.matrices = 2 if self.gate else 1


def derived_weight(
    shape: Shape, dtype: str, make: Callable[..., np.ndarray], *parts: Value
) -> Value:
    """Returns a new weight, which is `make` of some parts of a quantized matrix."""
    recipes = [recipe for part in parts if (recipe := evaluate.weight(part))]
    assert len(recipes) == len(parts)
    weight = Weight.derived(tuple(shape), dtype, make, *recipes)
    return builder.current().weight(weight, parts[0].name)


def take_scales(scales: Value, indices: Value) -> Value:
    """Returns the scale of each row that a lookup takes, in a shape that broadcasts along it."""
    return R.take(R.reshape(scales, (*builder.shape(scales), 1)), indices, 0, mode="clip")


def reference(call: ir.Call) -> Value:
    """Computes a Graph IR operator in float32, from weights that are stored in 8 bits."""
    x, (integers, scales, steps, offsets) = call.args[0], matrix_of(call)
    if steps is not None:
        sizes = builder.shape(integers)
        integers = derived_weight(sizes, "int8", expand_int4, integers, steps, offsets)
    if op_name(call) == QUANTIZED_MATMUL.name:
        return R.multiply(R.matmul(x, integers, "float32"), scales)
    rows = R.take(R.permute_dims(integers, (1, 0)), x, 0, mode="clip")
    return R.multiply(R.astype(rows, "float32"), take_scales(scales, x))
