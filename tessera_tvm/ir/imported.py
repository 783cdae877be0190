"""What a front end hands to the compiler."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tessera_tvm.base.errors import Location
from tessera_tvm.ir.graph import Graph
from tessera_tvm.ir.hints import Hint
from tessera_tvm.ir.weights import Weights
from tessera_tvm.runtime.signature import Signature


@dataclass(frozen=True)
class ImportedModel:
    """A model as Relax, as `Builder.finish` makes it.

    The inputs and results of `main` are the signature's, in order. Each symbol of the signature
    is the int64 variable of that name in the inputs' shapes.
    """

    module: Any
    weights: Weights
    signature: Signature
    name: str = "model"
    sizes_checked: bool = True  # whether it checks the sizes that its operators rely on
    hints: Mapping[str, Hint] = field(default_factory=dict)  # by the node of a location
    random_op_location: Location | None = (
        None  # the first operator whose random numbers change between calls
    )

    def with_constants(self) -> Any:
        """A module that stands alone, since its weights are constants within it."""
        main = self.module["main"]
        arrays = {x: np.array(self.weights[x.name].array(), order="C") for x in Graph(main).weights}
        bound = main.bind_params({x: relax.const(array) for x, array in arrays.items()})
        module = tvm.IRModule(dict(self.module.functions_items()))
        module["main"] = bound
        return module
