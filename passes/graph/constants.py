"""Constant folding. It only builds recipes: the arrays are computed as the artifact is written."""

import math

from tvm import ir

from tessera_tvm.ir import builder, evaluate
from tessera_tvm.ir.graph import op_name, operands
from tessera_tvm.ir.nodes import CachedType, CachedVar
from tessera_tvm.ir.types import Value, is_static
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import ANY, rewriter, rule

_SMALL = 1 << 16  # elements; a larger result is stored only if its operands were about as large
# NumPy's results for these depend on the machine, so strict numerics leave them to a kernel.
_HOST_DEPENDENT = {"exp", "log", "sin", "cos", "tanh", "sigmoid", "power", "sum", "mean"}


def _is_worth_storing(call: ir.Call) -> bool:
    """A broadcast costs nothing when fused into its reader, and packing is worth any padding."""
    if type(call.ty) is not CachedType or not is_static(call.ty.sizes):
        return False
    operand_size = sum(math.prod(builder.shape(x)) for x in operands(call))
    limit = operand_size if op_name(call) == "broadcast_to" else max(_SMALL, 2 * operand_size)
    return math.prod(call.ty.sizes) <= limit or op_name(call) == "tessera.pack"


@rule(ANY)
def fold_constants(call: ir.Call) -> Value | None:
    driver, inputs = rewriter(), operands(call)
    for x in inputs:
        if type(x) is CachedVar and x not in driver.weight_of:
            return None
    if not _is_worth_storing(call) or (
        context().target.strict and op_name(call) in _HOST_DEPENDENT
    ):
        return None
    result = evaluate.fold(call, [source for x in inputs if (source := evaluate.literal(x))])
    if result is None:
        return None
    if not result.shape:
        return builder.constant(result.array())
    same = next((x for x in inputs if driver.weight_of.get(x) is result), None)
    name = next((x.name for x in inputs if x in driver.weight_of), "constant")
    return same if same is not None else driver.weight(result, name)
