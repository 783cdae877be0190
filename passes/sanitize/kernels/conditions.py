"""Decides conditions on symbolic sizes while compiling, or else checks them at run time."""

from collections.abc import Iterable
from functools import reduce

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import indexing
from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.ir.builder import emit
from tessera_tvm.ir.tir_nodes import DIVISIONS
from tessera_tvm.ir.types import Value, simplify, symbols_in

_COMPARISONS = {
    tirx.EQ: R.equal,
    tirx.NE: R.not_equal,
    tirx.LT: R.less,
    tirx.LE: R.less_equal,
    tirx.GT: R.greater,
    tirx.GE: R.greater_equal,
}
_CONNECTIVES = {tirx.And: R.logical_and, tirx.Or: R.logical_or}


def all_of(conditions: Iterable[ir.Expr]) -> ir.Expr:
    return reduce(tirx.And, conditions, tirx.const(True, "bool"))


def decided(condition: ir.Expr, assumed: Iterable[ir.Expr] = ()) -> bool | ir.Expr:
    """Returns the truth of a condition on sizes or, if that depends on them, a simpler form."""
    analyzer, condition = tvm.sym.Analyzer(), without_zero_divisors(condition)
    facts = [*(size >= 0 for size in symbols_in(condition)), *map(without_zero_divisors, assumed)]
    with analyzer.constraint_scope(all_of(facts)):
        simple = analyzer.simplify(condition)
        if isinstance(simple, tirx.IntImm):
            return bool(simple.value)
        for truth, claim in ((False, tirx.Not(simple)), (True, simple)):
            if analyzer.can_prove(claim, tvm.sym.ProofStrength.SYMBOLIC_BOUND):  # this asks Z3
                return truth
    return simple


def without_zero_divisors(expr: ir.Expr) -> ir.Expr:
    """Divides by one in place of zero, since every part of a condition is evaluated."""

    def change(division: ir.Expr) -> ir.Expr:
        divisor = tvm.sym.Analyzer().simplify(division.b)
        if isinstance(divisor, tirx.IntImm) and divisor.value:
            return division
        zero, one = (tirx.const(n, str(divisor.ty)) for n in (0, 1))
        return type(division)(division.a, tirx.Select(tirx.EQ(divisor, zero), one, divisor))

    return tvm_ffi.structural_map(expr, (DIVISIONS, change))


def fail_when(condition: ir.Expr, message: str, *, code: str, hint: str) -> None:
    """Emits a check that fails the model's call, before the kernel runs, if `condition` holds."""
    ok = R.logical_not(_as_tensor(without_zero_divisors(condition)))
    indexing.require(emit(ok), message, code=code, hint=hint)


def _as_tensor(condition: ir.Expr) -> Value:
    kind = type(condition)
    if kind in _CONNECTIVES:
        return _CONNECTIVES[kind](_as_tensor(condition.a), _as_tensor(condition.b))
    if kind is tirx.Not:
        return R.logical_not(_as_tensor(condition.a))
    if kind not in _COMPARISONS:
        return _as_tensor(tirx.NE(condition.astype("int64"), tirx.const(0, "int64")))
    sides = (cast(simplify(x.astype("int64")), "int64") for x in (condition.a, condition.b))
    return _COMPARISONS[kind](*sides)
