"""Counts the arithmetic and the memory traffic that a kernel needs, whatever its plan."""

from tvm import ir, relax

from tessera_tvm.ir.graph import Graph, op_name
from tessera_tvm.ir.types import Dim, nbytes, numel, type_shape
from tessera_tvm.schedules.common import elementwise, movement
from tessera_tvm.schedules.dispatch import family_of_operator
from tessera_tvm.schedules.family import ShapeOf

_SELECTING = *movement.TAKES, "strided_slice"


def flops(call: ir.Call, shape_of: ShapeOf = type_shape) -> Dim:
    """Counts two for a multiply-add, and one for each element of any other computation."""
    name = op_name(call)
    if name in elementwise.OPERATORS and name != "astype":
        return numel(shape_of(call.ty))
    family = family_of_operator(name)
    return family.flops(call, shape_of) if family else 0


def math_dtype(anchor: ir.Call) -> str:
    """Returns the dtype whose peak rate applies to a kernel."""
    family = family_of_operator(op_name(anchor))
    return family.math_dtype(anchor) if family else str(anchor.ty.dtype)


def size_of(ty: ir.Type) -> Dim:
    """Returns the bytes of a tensor or of a tuple of tensors."""
    if isinstance(ty, ir.TupleType):
        return sum(map(size_of, ty.fields))
    return nbytes(type_shape(ty), str(ty.dtype)) if isinstance(ty, relax.TensorType) else 0


def _usually_reads(call: ir.Call, var: ir.Var) -> bool:
    family = family_of_operator(op_name(call))
    return not (
        family and any(x.same_as(var) for n, x in enumerate(call.args) if n in family.rarely_read)
    )


def traffic(graph: Graph) -> Dim:
    """Counts a kernel's operands and results once each, in bytes.

    For an operand that is only gathered from or sliced, only the selected elements count.
    """

    def read(var: ir.Var) -> Dim:
        users = [graph.values[user] for user in graph.users[var] if user is not None]
        users = [x for x in users if _usually_reads(x, var)]
        picks = (op_name(x) in _SELECTING and x.args[0].same_as(var) for x in users)
        return sum(size_of(x.ty) for x in users) if all(picks) else size_of(var.ty)

    tensors = (var for var in graph.inputs if isinstance(var.ty, relax.TensorType))
    return sum(map(read, tensors)) + size_of(graph.outputs[0].ty)
