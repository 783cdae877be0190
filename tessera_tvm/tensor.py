"""The tensor language's `Tensor`, and the functions that make one.

`tensor[(2, 3), "fp32"]` is a type, which serves as an example input and as an annotation.
"""

import sys

from tessera_tvm.lang.dims import dim
from tessera_tvm.lang.ops.calculus import coordinate
from tessera_tvm.lang.ops.creation import (
    arange,
    from_dlpack,
    from_numpy,
    full,
    ones,
    parameter,
    zeros,
)
from tessera_tvm.lang.ops.tensor_types import TensorModule
from tessera_tvm.lang.tensors import Tensor

__all__ = [
    "Tensor",
    "arange",
    "coordinate",
    "dim",
    "from_dlpack",
    "from_numpy",
    "full",
    "ones",
    "parameter",
    "zeros",
]

sys.modules[__name__].__class__ = TensorModule
