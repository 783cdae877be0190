"""The operator `tessera.recurrent`, which runs every direction of one layer over time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Dim, Value, numel, simplify, tensor_type, type_shape
from tessera_tvm.schedules.common.movement import PACK
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES
from tessera_tvm.schedules.families.recurrent.activations import Activation
from tessera_tvm.schedules.family import ShapeOf

Kind = Literal["rnn", "gru", "lstm"]
GATES: dict[Kind, int] = {"rnn": 1, "gru": 3, "lstm": 4}
ROLES = ("gate", "candidate", "output")  # of a direction's activations; an RNN has only a candidate


@dataclass(frozen=True)
class Options:
    """Everything about a layer that is not a tensor."""

    kind: Kind
    reverse: Sequence[bool]  # for each direction
    activations: Sequence[Activation]  # for each direction, one for each of `ROLES`
    batch_first: bool = False
    clip: float = math.inf  # bounds the arguments of the gates and of the candidate
    coupled: bool = False  # LSTM: the forget gate is one minus the input gate

    @staticmethod
    def of(call: ir.Call) -> "Options":
        attrs = call.attrs
        activations = map(Activation, attrs["activations"], attrs["alphas"], attrs["betas"])
        others = bool(attrs["batch_first"]), float(attrs["clip"]), bool(attrs["coupled"])
        return Options(attrs["kind"], list(attrs["reverse"]), list(activations), *others)


def _result_types(call: ir.Call) -> ir.TupleType:
    inputs, hidden, memory = (x.ty for x in call.args[:3])
    directions, _, features = type_shape(hidden)
    states = (*type_shape(inputs)[:2], simplify(directions * features))
    return ir.TupleType([tensor_type(states, str(inputs.dtype)), hidden, memory])


OPERATOR = Operator("recurrent", _result_types)


def _panels(weight: Value) -> Value:
    """Packs (direction, gate, unit, feature) as (direction, gate, panel, feature, unit).

    A panel is a cache line of units wide on every target, so no two threads write to one line of
    the state. A lone gate gets two lines, or a single sequence would have too few accumulators.
    """
    lines = 2 if shape(weight)[1] == 1 else 1
    width = lines * LINE_BYTES // numpy_dtype(dtype(weight)).itemsize
    return PACK(R.permute_dims(weight, (0, 1, 3, 2)), width=width)


def recurrence(
    options: Options,
    inputs: Value,
    hidden: Value,
    memory: Value,
    bias: Value,
    weights: Sequence[Value],
    optional: Mapping[str, Value],
) -> Value:
    """Returns the tuple of every step's hidden states, the last `hidden` and the last `memory`.

    The gates come in PyTorch's order: input, forget, cell and output for an LSTM; reset, update and
    new for a GRU. All floats have one dtype, of 32 or 64 bits.

    Args:
        inputs: The input's term of each gate, as (time, batch, direction x gate x unit). The first
            two axes are swapped if `batch_first`, as are those of the first result.
        hidden: The initial hidden states, as (direction, batch, feature).
        memory: The initial cell states, as (direction, batch, unit). Only an LSTM uses them.
        bias: That of the hidden state's term, as (direction, gate, unit).
        weights: One (direction, gate, unit, feature) tensor for each matmul of a step. A second one
            is an LSTM's projection, or the new gate of a GRU that resets before multiplying.
        optional: May hold int64 "lengths" (batch), beyond which a sequence gives zeros and keeps
            its states, and "peepholes" (direction, 3, unit), for the input, output and forget gate.
    """
    names, alphas, betas = map(list, zip(*options.activations, strict=True))
    return OPERATOR(
        *(inputs, hidden, memory, bias, *map(_panels, weights), *optional.values()),
        optional=list(optional),
        kind=options.kind,
        reverse=list(options.reverse),
        activations=names,
        alphas=list(map(float, alphas)),
        betas=list(map(float, betas)),
        batch_first=options.batch_first,
        clip=float(options.clip),
        coupled=options.coupled,
    )


def weights_of(call: ir.Call) -> list[Value]:
    return list(call.args[4 : len(call.args) - len(call.attrs["optional"])])


def optional_operands(call: ir.Call) -> dict[str, Value]:
    names = list(call.attrs["optional"])
    return dict(zip(names, call.args[len(call.args) - len(names) :], strict=True))


def flops(call: ir.Call, shape_of: ShapeOf) -> Dim:
    weights = sum(numel(shape_of(x.ty)) for x in weights_of(call))
    return 2 * numel(shape_of(call.args[0].ty)[:2]) * weights
