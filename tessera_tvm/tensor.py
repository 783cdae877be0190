"""The tensor language's `Tensor`, and the functions that make one."""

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
