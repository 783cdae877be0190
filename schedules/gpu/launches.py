"""Queries on the TIR of a finished GPU kernel, for its verifier and the code generator."""

from tvm import ir, tirx

from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.ir.types import Dim, as_dim, nbytes
from tessera_tvm.schedules.gpu.emitter import OFFSET


def is_launch(statement: tirx.Stmt) -> bool:
    bound = isinstance(statement, tirx.For) and statement.thread_binding is not None
    return bound and statement.thread_binding.thread_tag == "blockIdx.x"


def extern_name(node: ir.Expr) -> str:
    """Returns the name of the external function that a node calls, or an empty string."""
    is_extern = op_name(node) in ("tirx.call_extern", "tirx.call_pure_extern")
    return str(node.args[0].value) if is_extern and isinstance(node, ir.Call) else ""


def array_bytes(array: tirx.Buffer) -> Dim:
    lanes = int(str(array.dtype).partition("x")[2] or 1)
    shape = [as_dim(size) for size in array.shape]
    extent = [shape[0], as_dim(array.strides[0])] if array.strides else shape
    return nbytes([*extent, lanes], str(array.dtype).partition("x")[0])


def shared_bytes(launch: tirx.Stmt) -> int:
    arrays = (x for x in nodes_in(launch, tirx.AllocBuffer) if OFFSET in x.annotations)
    return max((int(x.annotations[OFFSET]) + array_bytes(x.buffer) for x in arrays), default=0)
