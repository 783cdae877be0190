"""The result of importing a model, which a front end hands to the compiler."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from tvm import ir, relax

from tessera_tvm.base.errors import Location
from tessera_tvm.ir.edits import Edits
from tessera_tvm.ir.graph import graph_functions
from tessera_tvm.ir.hints import Hint
from tessera_tvm.ir.weights import Weights
from tessera_tvm.runtime.signature import Signature


@dataclass(frozen=True)
class ImportedModel:
    """A model as a Relax module in the form that `Builder.finish` produces, with its weights.

    The inputs and results of `main` are those of `signature`, in order. Each of the signature's
    symbols is the int64 variable of the same name in the inputs' shapes.
    """

    module: ir.IRModule
    weights: Weights
    signature: Signature
    name: str = "model"
    sizes_checked: bool = True  # whether the module checks the sizes that its operators rely on
    hints: Mapping[str, Hint] = field(default_factory=dict)  # keyed by `Location.node`
    # The first operator that draws different random numbers in each call.
    random_op_location: Location | None = None
    edits: Edits = field(default_factory=Edits)  # the user's changes to later levels

    def unedited(self) -> "ImportedModel":
        """Returns the model with the compiler's own kernels, as a reference for edited ones."""
        return replace(self, edits=Edits())

    def with_constants(self) -> ir.IRModule:
        """Returns a self-contained copy of the module, in which the weights are constants."""
        return bind_weights(self.module, self.weights)


def bind_weights(module: ir.IRModule, weights: Weights) -> ir.IRModule:
    """Returns a copy of a module in which each weight parameter has become a constant."""
    functions = dict(module.functions_items())
    for name, function in graph_functions(module):
        if stored := function.params[int(function.attrs["num_input"]) :]:
            arrays = {x: np.array(weights[x.name].array(), order="C") for x in stored}
            constants = {x: relax.const(array, str(x.ty.dtype)) for x, array in arrays.items()}
            functions[name] = function.bind_params(constants)
    return ir.IRModule(functions)
