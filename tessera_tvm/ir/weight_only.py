"""The Graph IR operators of weight-only quantization: a matmul, and a lookup of embeddings.

Both take a matrix of 8-bit or 4-bit integers. The `quantized_matmul` family stores it in one layout
for both, so a language model's head and its tied embedding share their memory.
"""

from typing import NamedTuple

from tvm import ir, relax

from tessera_tvm.ir import builder, evaluate
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Value, tensor_type, type_shape


class QuantizedMatrix(NamedTuple):
    """A constant (K, N) matrix, which is its integers times a float32 scale for each column.

    With 8 bits, the int8 `values` are those integers. With 4 bits, `values` is uint8 from 0 to 15,
    and the integers of row k are `values[k] * steps[k // 32] + offsets[k // 32]`, which must fit
    int8. `steps` is uint8 below 128, and `offsets` is int8.
    """

    values: Value
    scales: Value
    steps: Value | None = None
    offsets: Value | None = None


def _matmul_type(call: ir.Call) -> relax.TensorType:
    left, values = (type_shape(x.ty) for x in call.args[:2])
    return tensor_type((*left[:-1], values[1]), "float32")


def _take_type(call: ir.Call) -> relax.TensorType:
    indices, values = (type_shape(x.ty) for x in call.args[:2])
    return tensor_type((*indices, values[0]), "float32")


QUANTIZED_MATMUL = Operator("quantized_matmul", _matmul_type)
QUANTIZED_TAKE = Operator("quantized_take", _take_type)


def quantized_matmul(left: Value, matrix: QuantizedMatrix) -> Value:
    """Computes `left @ matrix` for a float32 `left`. Its kernel rounds each row to 16 bits."""
    return QUANTIZED_MATMUL(left, *_as_weights(matrix))


def quantized_take(matrix: QuantizedMatrix, indices: Value) -> Value:
    """Returns the columns of the matrix at `indices`, which are clipped, as rows of float32."""
    return QUANTIZED_TAKE(indices, *_as_weights(matrix))


def matrix_of(call: ir.Call) -> QuantizedMatrix:
    return QuantizedMatrix(*call.args[1:])


def _as_weights(matrix: QuantizedMatrix) -> list[Value]:
    """Folds the matrix's parts at every opt level, since packing needs their recipes."""

    def folded(part: Value) -> Value:
        recipe = evaluate.weight(part)
        assert recipe is not None
        return part if evaluate.literal(part) else builder.current().weight(recipe, "quantized")

    return [folded(builder.emit(part)) for part in matrix if part is not None]
