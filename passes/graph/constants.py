"""Constant folding. It writes recipes, and the arrays are computed when the artifact is."""

from __future__ import annotations

import math
from typing import Any

from tvm import ir

from tessera_tvm.ir import builder, evaluate
from tessera_tvm.ir.graph import op_name, operands
from tessera_tvm.ir.types import Value
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import ANY, rewriter, rule

_SMALL = 1 << 16  # elements; a larger result is stored only if its operands were about as large
_BY_HOST = {
    "exp",
    "log",
    "sin",
    "cos",
    "tanh",
    "sigmoid",
    "power",
    "sum",
    "mean",
}  # NumPy's bits vary


@rule(ANY)
def fold_constants(call: Any) -> Value:
    driver, inputs = rewriter(), list(operands(call))
    if not all(x in driver.weight_of or not isinstance(x, ir.Var) for x in inputs):
        return None
    if context().target.strict and op_name(call) in _BY_HOST:
        return None
    sources = [source for x in inputs if (source := evaluate.literal(x))]
    result = evaluate.fold(call, sources)
    if result is None:
        return None
    size, given = math.prod(result.shape), sum(math.prod(source.shape) for source in sources)
    # A broadcast is free where it is read, and packing is worth any padding.
    limit = given if op_name(call) == "broadcast_to" else max(_SMALL, 2 * given)
    if size > limit and op_name(call) != "tessera.pack":
        return None
    if not result.shape:
        return builder.constant(result.array())
    same = next((x for x in inputs if driver.weight_of.get(x) is result), None)
    name = next((x.name for x in inputs if x in driver.weight_of), "constant")
    return same if same is not None else driver.weight(result, name)
