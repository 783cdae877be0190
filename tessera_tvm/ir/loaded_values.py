"""Finds the values in a TIR function that come from memory, and so are not known when compiling."""

from collections.abc import Callable, Iterable

from tvm import ir, s_tir, tirx

from tessera_tvm.ir.tir_nodes import DIVISIONS, nodes_in

# Marks a user's kernel whose loaded indices and divisors are checked as it runs. The value names
# the arrays of which every index is checked.
RUN_TIME_CHECKS = "tessera.run_time_checks"


def loaded_test(body: tirx.Stmt) -> Callable[[ir.Expr], bool]:
    """Returns a test for expressions that read memory, or use a variable that depends on it."""
    sources = [(x.var, x.value) for x in nodes_in(body, (tirx.Bind, tirx.Let))]
    sources += [(x.loop_var, end) for x in nodes_in(body, tirx.For) for end in (x.min, x.extent)]
    for realize in nodes_in(body, s_tir.SBlockRealize):
        sources += zip((x.var for x in realize.block.iter_vars), realize.iter_values, strict=True)
    loaded: set[ir.Var] = set()

    def is_loaded(expr: ir.Expr) -> bool:
        return bool(nodes_in(expr, ir.TensorLoad)) or not loaded.isdisjoint(nodes_in(expr, ir.Var))

    while new := {var for var, value in sources if var not in loaded and is_loaded(value)}:
        loaded |= new
    return is_loaded


def with_check_mark(function: tirx.PrimFunc, unproved: Iterable[str]) -> tirx.PrimFunc:
    """Marks a kernel that has `unproved` arrays, or an index or integer divisor from memory."""
    body, names = function.body, sorted({*unproved, *checked_arrays(function)})
    risky = [x for node in nodes_in(body, (ir.TensorLoad, tirx.BufferStore)) for x in node.indices]
    risky += [x.b for x in nodes_in(body, DIVISIONS) if "int" in str(x.ty)]
    needs_checks = names or any(map(loaded_test(body), risky))
    return function.with_attr(RUN_TIME_CHECKS, names) if needs_checks else function


def checked_arrays(function: tirx.PrimFunc) -> set[str]:
    return set(map(str, function.attrs.get(RUN_TIME_CHECKS, ())))
