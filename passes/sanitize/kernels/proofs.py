"""Finds the arrays of a user's kernel whose indices can be checked only as it runs."""

from collections.abc import Sequence

import tvm
from tvm import ir, tirx

from tessera_tvm.ir.accesses import Access, Loop
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.passes.sanitize.kernels.conditions import all_of
from tessera_tvm.passes.sanitize.kernels.signature import BoundCall

MOST_VARIABLES = 5  # of one index, whose corners are all tried


def ranges(loops: Sequence[Loop]) -> tvm.sym.Analyzer:
    """Returns an analyzer that knows the range of each loop's variable."""
    analyzer = tvm.sym.Analyzer()
    for var, start, extent in {loop.var: loop for loop in loops}.values():
        analyzer.bind(var, ir.Range.from_min_extent(start, extent.astype(str(start.ty))))
    return analyzer


def is_unproved(bound: BoundCall, access: Access) -> bool:
    """Tells whether an access might leave its array in an iteration that is not a corner."""
    if access.indices is None:
        return False
    scope, sizes = access.scope, {x for v in bound.values.values() for x in nodes_in(v, ir.Var)}
    counters = {loop.var for loop in scope.loops}

    def is_known(expr: ir.Expr, variables: set[ir.Var]) -> bool:
        return not nodes_in(expr, ir.TensorLoad) and variables.issuperset(nodes_in(expr, ir.Var))

    is_box = all(is_known(x, sizes) for loop in scope.loops for x in (loop.start, loop.extent))
    corners_decide = is_box and scope.is_exact and not scope.conditions
    doubtful = [
        (index.astype("int64"), bound.size(size))
        for index, size in zip(access.indices, access.array.shape, strict=True)
        if "x" not in str(index.ty)
        and is_known(index, sizes | counters)  # a loaded index is checked in any case
        and not (corners_decide and _is_affine(index, counters))
    ]
    if not doubtful:
        return False
    analyzer = ranges(scope.loops)
    facts = [x for x in scope.conditions if is_known(x, sizes | counters)]
    with analyzer.constraint_scope(analyzer.simplify(all_of(facts))):
        return not all(
            analyzer.can_prove(x >= 0) and analyzer.can_prove(x < n) for x, n in doubtful
        )


def _is_affine(index: ir.Expr, counters: set[ir.Var]) -> bool:
    used = counters.intersection(nodes_in(index, ir.Var))
    if not used or isinstance(index, ir.Var):
        return True
    if isinstance(index, tirx.Cast):
        return _is_affine(index.value, counters)
    if len(used) > MOST_VARIABLES or not isinstance(index, tirx.Add | tirx.Sub | tirx.Mul):
        return False
    varying = [x for x in (index.a, index.b) if not used.isdisjoint(nodes_in(x, ir.Var))]
    is_product = isinstance(index, tirx.Mul) and len(varying) == 2
    return not is_product and all(_is_affine(x, counters) for x in varying)
