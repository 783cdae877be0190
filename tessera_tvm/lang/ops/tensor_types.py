"""Implements the type `tensor[shape, dtype]`."""

from types import ModuleType

from tessera_tvm.lang import dtypes
from tessera_tvm.lang.errors import one_of, option_error, shape_error
from tessera_tvm.lang.operators import Spec
from tessera_tvm.lang.ops.creation import checked_shape
from tessera_tvm.lang.tensors import Tensor, placeholder

_USAGE = 'write tensor[(2, 3), "fp32"], with a name or "?" for a size that varies'


class TensorModule(ModuleType):
    """The class of the module `tessera_tvm.tensor`, which lets it be subscripted."""

    def __getitem__(self, key: object) -> Tensor:
        """Returns a tensor without values, for `(shape, dtype)` or `(shape, dtype, layout)`."""
        if not (isinstance(key, tuple) and len(key) in (2, 3) and isinstance(key[0], tuple | list)):
            raise option_error(f"tensor[...] needs a shape and a dtype, and got {key!r}", _USAGE)
        try:
            shape = checked_shape(key[0])
        except TypeError:
            raise shape_error(f"a tensor cannot have the shape {key[0]!r}", _USAGE) from None
        made = placeholder(Spec(dtypes.canonical(key[1]), shape))
        if len(key) == 3:
            made._node.layout = one_of("layout", key[2], ("row_major", "col_major"))
        return made
