"""Gives the partial tile at the end of a split loop its own code, so that no tile needs a guard.

A loop of 101 that is split by 32 guards its body with `base + i < 101`. TVM turns a guarded vector
into scalars, and guards keep accumulators out of registers. Here the code around such a loop is
copied instead: the loop runs 32 times in one copy, and 5 times in the other.
"""

import functools
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, sym, tirx

from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.ir.types import symbols_in
from tessera_tvm.schedules.common.blocks import apply

_MOST_TAILS = 6  # each one may double the code, so any further guards stay


@dataclass(frozen=True)
class _Tail:
    """The loops of `length` steps that start at `base`, a multiple of that, and stop at `end`."""

    base: ir.Expr
    length: int
    end: int
    extent: ir.Var  # stands for those loops' extent until the code is copied


def rebuilt(loop: tirx.For, **changes: object) -> tirx.For:
    names = "loop_var", "min", "extent", "kind", "body", "thread_binding", "annotations", "step"
    return tirx.For(**({name: getattr(loop, name) for name in names} | changes))


def _substituted(node: tirx.Stmt | ir.Expr, var: ir.Var, value: ir.Expr) -> tirx.Stmt | ir.Expr:
    return tvm_ffi.structural_map(node, (ir.Var, lambda x: value if x.same_as(var) else x))


def _constant(like: ir.Expr, value: int) -> ir.Expr:
    return tirx.IntImm(str(like.ty), value)


def _terms(condition: ir.Expr) -> list[ir.Expr]:
    if isinstance(condition, tirx.And):
        return [*_terms(condition.a), *_terms(condition.b)]
    return [condition]


def _is_counted(loop: tirx.For) -> bool:
    """Tells whether a loop counts from 0 to a constant, in steps of one."""
    is_static = isinstance(loop.min, tirx.IntImm) and isinstance(loop.extent, tirx.IntImm)
    return is_static and loop.min.value == 0 and loop.step is None


class _Peeler:
    def __init__(self, body: tirx.Stmt) -> None:
        self.tails: list[_Tail] = []
        self.analyzer = sym.Analyzer()
        loops = [loop for loop in nodes_in(body, tirx.For) if _is_counted(loop)]
        self.counters = {loop.loop_var for loop in loops}
        for loop in loops if len(loops) == len(self.counters) else ():
            self.analyzer.bind(loop.loop_var, ir.Range(loop.min, loop.extent))

    def absorb_guard(self, loop: tirx.For) -> tirx.Stmt:
        """Moves a guard on a loop's whole body into the loop's extent."""
        if loop.kind == tirx.ForKind.PARALLEL or not _is_counted(loop):
            return loop
        nest = [loop]
        while isinstance(nest[-1].body, tirx.For):
            nest.append(nest[-1].body)
        guard = nest[-1].body
        if not isinstance(guard, tirx.IfThenElse) or guard.else_case is not None:
            return loop
        for term in (terms := _terms(guard.condition)):
            if tail := self._tail(term, nest):
                body, rest = guard.then_case, [x for x in terms if x is not term]
                if rest:
                    body = tirx.IfThenElse(functools.reduce(tirx.And, rest), body, None)
                for inner in reversed(nest[1:]):
                    body = rebuilt(inner, body=body)
                return rebuilt(loop, extent=tail.extent, body=body)
        return loop

    def _tail(self, term: ir.Expr, nest: list[tirx.For]) -> _Tail | None:
        if not isinstance(term, tirx.LT) or not isinstance(term.b, tirx.IntImm):
            return None
        var, length, end = nest[0].loop_var, nest[0].extent.value, term.b.value
        used, inner = set(symbols_in(term.a)), {loop.loop_var for loop in nest[1:]}
        if var not in used or used & inner or used - self.counters or nodes_in(term, ir.TensorLoad):
            return None
        analyzer = self.analyzer
        base = analyzer.simplify(_substituted(term.a, var, _constant(var, 0)))
        multiple = analyzer.modular_set(base)
        if not length or multiple.coeff % length or multiple.base % length:
            return None
        if base.ty != var.ty or not analyzer.can_prove_equal(term.a, base + var):
            return None
        for tail in self.tails:
            is_alike = (tail.length, tail.end, tail.base.ty) == (length, end, base.ty)
            same_loops = set(symbols_in(tail.base)) == set(symbols_in(base))
            if is_alike and same_loops and analyzer.can_prove_equal(tail.base, base):
                return tail
        if len(self.tails) == _MOST_TAILS:
            return None
        self.tails.append(_Tail(base, length, end, tirx.Var("extent", var.ty)))
        return self.tails[-1]

    def copy_around(self, body: tirx.Stmt, tail: _Tail) -> tirx.Stmt:
        """Copies the body of the innermost loop that the tail's `base` depends on."""
        needed, base = set(symbols_in(tail.base)), tail.base

        def copies(body: tirx.Stmt) -> tirx.Stmt:
            def running(count: int) -> tirx.Stmt:
                return _substituted(body, tail.extent, _constant(base, count))

            result, rest = running(0), tail.end % tail.length
            for count in (rest, tail.length) if rest else (tail.length,):
                fits = base + count <= tail.end
                if self.analyzer.can_prove(fits):
                    result = running(count)
                elif not self.analyzer.can_prove(base + count > tail.end):
                    result = tirx.IfThenElse(fits, running(count), result)
            return result

        def visit(loop: tirx.For) -> tirx.Stmt:
            if loop.loop_var in needed and tail.extent in set(nodes_in(loop.body, ir.Var)):
                return rebuilt(loop, body=copies(loop.body))
            return loop

        return tvm_ffi.structural_map(body, (tirx.For, visit)) if needed else copies(body)


def _whole_vectors(loop: tirx.For) -> tirx.Stmt:
    """Cuts a vector into powers of two. LLVM carries any other through a loop as scalars."""
    if loop.kind != tirx.ForKind.VECTORIZED or not _is_counted(loop):
        return loop
    var, lanes = loop.loop_var, loop.extent.value
    if lanes > 1 and lanes.bit_count() == 1:
        return loop
    pieces = []
    for width in (1 << n for n in reversed(range(lanes.bit_length())) if lanes >> n & 1):
        lane, start = tirx.Var(var.name, var.ty), lanes & -2 * width
        kind = tirx.ForKind.VECTORIZED if width > 1 else tirx.ForKind.SERIAL
        body = _substituted(loop.body, var, lane + _constant(var, start))
        pieces.append(tirx.For(lane, loop.min, _constant(var, width), kind, body))
    return tirx.SeqStmt(pieces) if len(pieces) > 1 else next(iter(pieces), tirx.Evaluate(0))


def peel_tails(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Prepares the loops of a function without blocks for TVM's vectorizer."""
    body = function.body
    peeler = _Peeler(body)
    body = tvm_ffi.structural_map(body, (tirx.For, peeler.absorb_guard))
    for tail in peeler.tails:
        body = peeler.copy_around(body, tail)
    body = tvm_ffi.structural_map(body, (tirx.For, _whole_vectors))
    return apply(function.with_body(body), tirx.transform.ConvertSSA())
