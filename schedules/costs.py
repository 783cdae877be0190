"""The arithmetic and the memory traffic that a kernel cannot do without."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import ir, relax

from tessera_tvm.ir.graph import Graph, op_name
from tessera_tvm.ir.packed import group_of
from tessera_tvm.ir.types import Dim, Shape, nbytes, numel, type_shape
from tessera_tvm.ir.windows import CONVOLUTIONS
from tessera_tvm.schedules.common import elementwise, terms
from tessera_tvm.schedules.common.kernel import is_pointwise

_MATMULS = ("matmul", "tessera.packed_matmul", "tessera.tiled_matmul", "tessera.gemv")
PRODUCTS = (*_MATMULS, *CONVOLUTIONS, "tessera.packed_conv", "tessera.tiled_conv")


def flops(call: Any, shape_of: Callable[[Any], Shape] = type_shape) -> Dim:
    """Two for each term of a product; one for each element that anything else computes with."""
    name = op_name(call)
    if name in elementwise.OPERATORS and name != "astype":
        return numel(shape_of(call.ty))
    if is_pointwise(call) or name in ("concat", "tessera.check"):
        return 0
    result, left = shape_of(call.ty), shape_of(call.args[0].ty)
    if name in _MATMULS:
        return 2 * numel(result) * left[-1]
    if name in terms.OPERATORS:
        extents = shape_of(relax.TensorType(terms.OPERATORS[name](call).extents, "bool"))
        return (1 + (name in PRODUCTS)) * numel(result) * numel(extents)
    if name not in (*PRODUCTS, "tessera.attention"):
        return numel(left)
    right = shape_of(call.args[1].ty)
    if name == "tessera.attention":
        return 2 * numel(result[:3]) * right[1] * (right[3] + result[3])
    return 2 * numel(result) * (right[-2] * group_of(call) if "packed" in name else right[-1])


def size_of(ty: Any) -> Dim:
    if isinstance(ty, ir.TupleType):
        return sum(map(size_of, ty.fields))
    return nbytes(type_shape(ty), str(ty.dtype)) if isinstance(ty, relax.TensorType) else 0


def _is_kept_in_reserve(var: relax.Var, call: ir.Call) -> bool:
    return op_name(call) == "tessera.winograd_output" and not call.args[0].same_as(var)


def traffic(graph: Graph) -> Dim:
    """Each operand and result once. Of a table or a sliced tensor, only what is taken.

    Winograd's output transform needs the image and the filters only for a spoilt tile.
    """

    def read(var: Any) -> Dim:
        users = [graph.values[user] for user in graph.users[var] if user is not None]
        users = [x for x in users if not _is_kept_in_reserve(var, x)]
        picks = (op_name(x) in ("take", "strided_slice") and x.args[0].same_as(var) for x in users)
        return sum(size_of(x.ty) for x in users) if all(picks) else size_of(var.ty)

    tensors = (var for var in graph.inputs if isinstance(var.ty, relax.TensorType))
    return sum(map(read, tensors)) + size_of(graph.outputs[0].ty)
