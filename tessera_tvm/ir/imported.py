"""The result of importing a model, which a front end hands to the compiler."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from tvm import ir, relax

from tessera_tvm.base.errors import Location
from tessera_tvm.ir.graph import Graph, with_main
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

    def with_constants(self) -> ir.IRModule:
        """Returns a self-contained copy of the module, in which the weights are constants."""
        main = self.module["main"]
        arrays = {x: np.array(self.weights[x.name].array(), order="C") for x in Graph(main).weights}
        bound = main.bind_params({x: relax.const(array) for x, array in arrays.items()})
        return with_main(self.module, bound)
