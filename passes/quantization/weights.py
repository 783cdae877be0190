"""Quantizes the weights of a GEMM or an embedding, and for "int8" a GEMM's activations too.

Operands of any dtype are widened to float32 before they are quantized, and the result is float32.
"""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.ir.builder import current, emit, producer, scalar
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Value
from tessera_tvm.ir.weight_only import QuantizedMatrix, quantized_matmul, quantized_take
from tessera_tvm.ir.windows import POOLS, Window
from tessera_tvm.passes.quantization.integers import Quantized, integer_gemm, reduction_axes
from tessera_tvm.passes.quantization.layers import can_quantize
from tessera_tvm.passes.quantization.survey import Matrix, survey

_TINY = 1e-30  # replaces a range of zero, to avoid dividing by it


def _float32(value: float) -> Value:
    return scalar(value, "float32")


def _weights(call: ir.Call) -> Quantized:
    """Quantizes the weights to int8 symmetrically, with a scale for each output channel."""
    weights = cast(call.args[1], "float32")
    largest = R.max(R.abs(weights), reduction_axes(call)[1], keepdims=True)
    scale = emit(R.divide(R.maximum(largest, _float32(_TINY)), _float32(127)))
    return Quantized(emit(R.astype(R.round(R.divide(weights, scale)), "int8")), None, scale)


def is_never_negative(value: Value) -> bool:
    if (step := producer(value, "permute_dims", "reshape", "mean", *POOLS)) is not None:
        return is_never_negative(step.args[0])
    return producer(value, "nn.relu") is not None


def _quantize_activations(call: ir.Call) -> Quantized:
    """Quantizes the input to uint8 at run time, with a scale for each row or image."""
    x, axes = cast(call.args[0], "float32"), reduction_axes(call)[0]
    unsigned = is_never_negative(call.args[0])
    largest = x if unsigned else R.abs(x)
    if op_name(call) != "matmul":  # reduce each image row first, so threads can share the work
        first = Window.of(call).spatial_axes[0]
        largest = R.max(largest, [axis for axis in axes if axis != first], keepdims=True)
    largest = emit(R.maximum(R.max(largest, axes, keepdims=True), _float32(_TINY)))
    factor = emit(R.divide(_float32(255 if unsigned else 127), largest))
    # The cast truncates, so adding one half makes it round.
    values = R.astype(R.add(R.multiply(x, factor), _float32(0.5 if unsigned else 128.5)), "uint8")
    zero = None if unsigned else scalar(128, "int32")
    return Quantized(emit(values), zero, emit(R.divide(_float32(1), factor)))


def int8(call: ir.Call) -> Value | None:
    if not can_quantize(call):
        return None
    return integer_gemm(call, _quantize_activations(call), _weights(call), "float32")


def weights_only(call: ir.Call) -> Value | None:
    """Rounds a matmul's weights as the survey has decided. A stack of matrices gets 8 bits."""
    if op_name(call) != "matmul" or not can_quantize(call):
        return None
    x = cast(call.args[0], "float32")
    if matrix := survey().matrix_of(call):
        return quantized_matmul(x, _stored(matrix, call.args[1]))
    weights = _weights(call)
    return R.multiply(R.matmul(x, weights.values, "float32"), weights.scale)


def embedding(call: ir.Call) -> Value | None:
    matrix = survey().embedding_of(call)
    return matrix and quantized_take(_stored(matrix, call.args[0]), call.args[1])


def _stored(matrix: Matrix, original: Value) -> QuantizedMatrix:
    name = getattr(original, "name", "quantized")
    return QuantizedMatrix(*(current().weight(recipe, name) for recipe in matrix.recipes))
