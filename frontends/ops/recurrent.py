"""Recurrent layers: one matmul for the inputs of all steps, then a kernel that loops over time."""

from dataclasses import dataclass

from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.types import Dim, Value
from tessera_tvm.schedules.families.recurrent.operator import GATES, Options, recurrence


@dataclass(frozen=True)
class Layer:
    """One recurrent layer. The first axis of each tensor is the direction.

    The weights are (direction, gate x unit, feature). The gates come in PyTorch's order: input,
    forget, cell and output for an LSTM; reset, update and new for a GRU.
    """

    options: Options
    input_weight: Value
    hidden_weight: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None  # LSTM: (direction, output feature, unit)
    peepholes: Value | None = None  # LSTM: (direction, 3, unit), for input, output and forget
    reset_after_matmul: bool = True  # GRU


def recurrent(
    layer: Layer,
    x: Value,
    hidden: Value | None = None,
    memory: Value | None = None,
    lengths: Value | None = None,
) -> tuple[Value, Value, Value]:
    """Runs `layer` over `x`, from states of shape (direction, batch, feature) or else from zeros.

    `x` is (time, batch, feature), or (batch, time, feature) if the layer is `batch_first`. The
    results are every step's hidden states with the directions side by side, the last hidden states,
    and an LSTM's last cell states (`memory`). Steps beyond a sequence's entry in `lengths` give
    zeros and leave its states alone.
    """
    wide, options = P.widen(x), layer.options
    working, batch = dtype(wide), shape(wide)[0 if options.batch_first else 1]
    directions, rows, features = shape(layer.hidden_weight)
    gates = GATES[options.kind]
    units = rows // gates

    def reshaped(value: Value | None, *sizes: Dim) -> Value:
        if value is None:
            return shapes.full(sizes, 0, working)
        return shapes.reshape(P.cast(value, working), sizes)

    weight = reshaped(layer.input_weight, directions * rows, shape(layer.input_weight)[2])
    inputs = emit(R.matmul(wide, R.permute_dims(weight)))
    if layer.input_bias is not None:
        inputs = P.add(inputs, reshaped(layer.input_bias, directions * rows))
    weights = [reshaped(layer.hidden_weight, directions, gates, units, features)]
    if layer.projection is not None:
        weights.append(reshaped(layer.projection, directions, 1, features, units))
    if options.kind == "gru" and not layer.reset_after_matmul:
        weights = shapes.split(weights[0], 1, [2, 1])
    optional = {} if lengths is None else {"lengths": P.cast(lengths, "int64")}
    if layer.peepholes is not None:
        optional["peepholes"] = reshaped(layer.peepholes, directions, 3, units)
    hidden = reshaped(hidden, directions, batch, features)
    memory = reshaped(memory, directions, batch, units)
    bias = reshaped(layer.hidden_bias, directions, gates, units)
    results = emit(recurrence(options, inputs, hidden, memory, bias, weights, optional))
    states, hidden, memory = (P.cast(emit(results[n]), dtype(x)) for n in range(3))
    return states, hidden, memory
