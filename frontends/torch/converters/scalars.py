"""Operators that read a Python number from a tensor, and assertions."""

from tessera_tvm.frontends.ops import indexing
from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import converts
from tessera_tvm.ir.types import Value


@converts(aten.item, aten._local_scalar_dense, aten.is_nonzero)
def item(x: Value) -> Value:
    """Passes the tensor on. The graph walker turns it into a number where PyTorch has one."""
    return x


@converts(aten._assert_async)
def assert_true(x: Value, message: str = "an assertion in the model failed") -> None:
    hint = "the model itself rejects these inputs"
    indexing.require(cast(x, "bool"), message, code="E_ASSERTION_FAILED", hint=hint)


@converts(aten._assert_tensor_metadata, aten.sym_constrain_range, aten.sym_constrain_range_for_size)
def known_at_export(
    *_: object, dtype: object = None, min: object = None, max: object = None
) -> None:
    """Emits nothing: types are checked at import, and export asserts each range separately."""
