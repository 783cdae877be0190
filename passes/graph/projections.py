"""Merges the query, key and value projections of one input into a single matmul."""

from functools import partial
from typing import NamedTuple

import numpy as np
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.builder import constant, dtype, emit, rank, shape
from tessera_tvm.ir.graph import Graph, op_name
from tessera_tvm.ir.location import Role, join_spans, with_role
from tessera_tvm.ir.types import Value
from tessera_tvm.ir.windows import CONVOLUTIONS
from tessera_tvm.passes.rewrite import rewriter, rule

# Reshapes, norms and rotary embeddings may lie between a projection and its attention.
_MAX_DISTANCE = 14
_ATTENTIONS = {"tessera.attention", "tessera.paged_attention"}


class _Projection(NamedTuple):
    result: ir.Var  # the result of the matmul, or of adding the bias to it
    matmul: ir.Call
    bias: ir.Var | None


def _feeds_attention(graph: Graph, var: ir.Var) -> bool:
    reached = {var}
    for _ in range(_MAX_DISTANCE):
        reached = {user for x in reached for user in graph.users[x] if user is not None}
        names = {user: op_name(graph.values[user]) for user in reached}
        if _ATTENTIONS.intersection(names.values()):
            return True
        reached = {user for user, name in names.items() if name not in ("matmul", *CONVOLUTIONS)}
    return False


def _projection(var: ir.Var, source: Value) -> _Projection | None:
    driver = rewriter()
    graph = driver.graph
    call: ir.Call = graph.values.get(var)
    if op_name(call) != "matmul" or not call.args[0].same_as(source):
        return None
    weights = call.args[1]
    if weights not in driver.weight_of or rank(weights) != 2 or not _feeds_attention(graph, var):
        return None
    users = graph.users[var]
    total: ir.Call = graph.values.get(users[0]) if len(users) == 1 else None
    for bias in total.args if op_name(total) == "add" else ():
        if bias in driver.weight_of and shape(bias) == shape(weights)[1:]:
            return _Projection(users[0], call, bias)
    return _Projection(var, call, None)


def _merge(source: Value) -> dict[ir.Var, Value]:
    """Emits one matmul for all projections of `source`, and maps their results to slices of it."""
    driver = rewriter()
    found = [p for var in driver.graph.users[source] if (p := _projection(var, source))]
    if len(found) < 2 or len({(dtype(p.matmul), dtype(p.matmul.args[1])) for p in found}) > 1:
        return {}
    widths = [shape(p.matmul)[-1] for p in found]
    with driver.at(join_spans(p.matmul.span for p in found)):
        weights = R.concat([p.matmul.args[1] for p in found], 1)
        merged = emit(R.matmul(driver.mapped.get(source, source), weights, dtype(found[0].matmul)))
        if any(p.bias is not None for p in found):
            zeros = partial(np.zeros, dtype=numpy_dtype(dtype(merged)))
            pairs = zip(found, widths, strict=True)
            biases = [constant(zeros(n)) if p.bias is None else p.bias for p, n in pairs]
            merged = emit(R.add(merged, R.concat(biases, 0)))
    axis, ends = rank(merged) - 1, np.cumsum(widths).tolist()
    return {
        p.result: R.strided_slice(merged, [axis], [end - width], [end], assume_inbound=True)
        for p, width, end in zip(found, widths, ends, strict=True)
    }


@rule("matmul", "add")
def merge_projections(call: ir.Call) -> Value | None:
    driver = rewriter()
    original = driver.graph.values[driver.origin]
    if op_name(original) == "matmul" and (source := original.args[0]) not in driver.notes:
        driver.notes[source] = True  # set first, since this rule sees the merged matmul too
        driver.notes.update({(var,): part for var, part in _merge(source).items()})
    if (part := driver.notes.pop((driver.origin,), None)) is None:
        return None
    with driver.at(with_role(driver.span, Role.INSERTED)):  # the attention's kernel reads the slice
        return emit(part)
