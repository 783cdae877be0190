"""Places a module's weights in the artifact's one block of them. Equal weights share a place."""

from collections import Counter
from dataclasses import dataclass, field

from tvm import ir

from tessera_tvm.ir.equal_weights import EqualWeights
from tessera_tvm.ir.graph import graph_functions
from tessera_tvm.ir.memory import aligned
from tessera_tvm.ir.weights import Weight, Weights

# Smaller weights, such as biases of zeros, are often equal only until the model is trained.
# Sharing them would save little, and give each checkpoint a host function of its own.
_SHARED_BYTES = 16 << 10


@dataclass
class WeightLayout:
    offsets: dict[str, int] = field(default_factory=dict)  # by the name of each weight parameter
    stored: dict[Weight, int] = field(default_factory=dict)  # the weight that fills each place
    nbytes: int = 0


def weights_of(module: ir.IRModule, weights: Weights) -> dict[str, Weight]:
    """Returns the weights that a module's functions take, in the order of their parameters."""
    return {
        var.name: weights[var.name]
        for _, function in graph_functions(module)
        for var in list(function.params)[int(function.attrs["num_input"]) :]
    }


def lay_out_weights(module: ir.IRModule, weights: Weights) -> WeightLayout:
    used, equal, layout = weights_of(module, weights), EqualWeights(), WeightLayout()
    types = Counter((weight.shape, weight.dtype) for weight in set(used.values()))
    places: dict[Weight, int] = {}
    for name, weight in used.items():
        may_repeat = types[weight.shape, weight.dtype] > 1 and weight.nbytes > _SHARED_BYTES
        first = equal.first(weight) if may_repeat else weight
        if first not in places:
            places[first] = layout.stored[weight] = layout.nbytes
            layout.nbytes += aligned(weight.nbytes)
        layout.offsets[name] = places[first]
    return layout
