"""Lowers nested floor divisions, which TVM cannot compile.

TVM lowers a floor division by a variable with a `let`. A division around that one copies the `let`
with its operand, and code generation then fails since one variable is bound twice.
"""

import tvm_ffi
from tvm import ir, tirx

_FLOORED = tirx.FloorDiv, tirx.FloorMod


def _divisions(node: object) -> list[ir.Expr]:
    found: list[ir.Expr] = []
    tvm_ffi.structural_walk(node, [(kind, found.append) for kind in _FLOORED])
    return found


def _needs_let(division: ir.Expr) -> bool:
    return str(division.ty) == "int64" and not isinstance(division.b, tirx.IntImm)


def _truncated(division: ir.Expr) -> ir.Expr:
    if not _needs_let(division):
        return division
    a, b, zero = division.a, division.b, tirx.const(0, "int64")
    rest = tirx.Mod(a, b)
    is_over = tirx.And(tirx.NE(rest, zero), tirx.LT(rest ^ b, zero))  # the signs differ
    if isinstance(division, tirx.FloorMod):
        return tirx.Add(rest, tirx.Select(is_over, b, zero))
    return tirx.Sub(tirx.Div(a, b), tirx.Cast("int64", is_over))


def without_nested_lets(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Spells floor divisions by variables as truncating ones, if any lies inside another."""
    found = _divisions(function)
    if any(map(_needs_let, found)):
        inner = (x for outer in found for x in _divisions([outer.a, outer.b]))
        if any(map(_needs_let, inner)):
            return tvm_ffi.structural_map(function, (_FLOORED, _truncated))
    return function
