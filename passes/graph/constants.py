"""Constant folding. It only builds recipes: the arrays are computed as the artifact is written."""

import math

from tvm import ir

from tessera_tvm.ir import builder, evaluate
from tessera_tvm.ir.graph import op_name, operands
from tessera_tvm.ir.types import Value
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import ANY, rewriter, rule

_SMALL = 1 << 16  # elements; a larger result is stored only if its operands were about as large
# NumPy's results for these depend on the machine, so strict numerics leave them to a kernel.
_HOST_DEPENDENT = {"exp", "log", "sin", "cos", "tanh", "sigmoid", "power", "sum", "mean"}


@rule(ANY)
def fold_constants(call: ir.Call) -> Value | None:
    driver, inputs = rewriter(), list(operands(call))
    if not all(x in driver.weight_of or not isinstance(x, ir.Var) for x in inputs):
        return None
    if context().target.strict and op_name(call) in _HOST_DEPENDENT:
        return None
    sources = [source for x in inputs if (source := evaluate.literal(x))]
    result = evaluate.fold(call, sources)
    if result is None:
        return None
    size, operand_size = math.prod(result.shape), sum(math.prod(source.shape) for source in sources)
    # A broadcast costs nothing when fused into its reader, and packing is worth any padding.
    limit = operand_size if op_name(call) == "broadcast_to" else max(_SMALL, 2 * operand_size)
    if size > limit and op_name(call) != "tessera.pack":
        return None
    if not result.shape:
        return builder.constant(result.array())
    same = next((x for x in inputs if driver.weight_of.get(x) is result), None)
    name = next((x.name for x in inputs if x in driver.weight_of), "constant")
    return same if same is not None else driver.weight(result, name)
