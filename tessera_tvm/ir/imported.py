"""What a front end hands to the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tessera_tvm.ir.weights import Weights
from tessera_tvm.runtime.signature import Signature


@dataclass(frozen=True)
class Imported:
    """A model as Relax, as `Builder.finish` makes it.

    The inputs and results of `main` are the signature's, in order. Each symbol of the signature
    is the int64 variable of that name in the inputs' shapes.
    """

    module: Any
    weights: Weights
    signature: Signature
    name: str = "model"
    sizes_checked: bool = True  # whether it checks the sizes that its operators rely on
