"""Finds the accesses of a user's kernel that would crash, give garbage or damage its operands.

A fault is reported only with a witness: the first or last iteration of each loop, at which it
happens. What cannot be decided that way is left to `passes/tile/run_time_checks.py`.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import ir, tirx

from tessera_tvm.ir.accesses import Access, Loop, accesses, with_values
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.location import location
from tessera_tvm.ir.printer import size_text
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.ir.types import as_dim, as_expr, is_empty, numel, simplify, symbols_in
from tessera_tvm.passes.rewrite import rewriter
from tessera_tvm.passes.sanitize.kernels.conditions import (
    all_of,
    decided,
    fail_when,
    without_zero_divisors,
)
from tessera_tvm.passes.sanitize.kernels.proofs import MOST_VARIABLES, is_unproved, ranges
from tessera_tvm.passes.sanitize.kernels.signature import BoundCall


class _Fault(NamedTuple):
    """Something that goes wrong whenever its loops all run and its condition on sizes holds."""

    runs: list[ir.Expr]
    condition: ir.Expr
    problem: str
    hint: str
    code: str


def check_body(bound: BoundCall) -> set[str]:
    """Refuses a kernel with a fault at every size, and guards the sizes at which it has one.

    Returns the names of the arrays whose indices must be checked as the kernel runs.
    """
    _check_calls(bound)
    found = accesses(bound.function, bound.values)
    for access in found:
        array = access.array
        if access.kind == "write" and _among(array, bound.inputs) > _among(array, bound.outputs):
            hint = "write to a result or a buffer that it allocates, or use call_tir_inplace"
            bound.refuse(f"writes to its operand {array.name}{_line(access)}", hint)
    faults = [x for access in found for x in _out_of_bounds(bound, access)]
    for array in _wanted_results(bound):
        faults += _uninitialized(bound, array, [x for x in found if x.array.same_as(array)])

    sizes, guarded = set(symbols_in(list(bound.values.values()))), set()
    for runs, condition, problem, hint, code in faults:
        whole = all_of([*runs, condition])
        if not _depends_only_on(whole, sizes) or (happens := decided(whole)) is False:
            continue
        if happens is True or decided(condition, runs) is True:
            bound.refuse(problem, hint, code)
        if (
            not nodes_in(happens, ir.Call)
            and (key := tvm_ffi.StructuralKey(happens)) not in guarded
        ):
            guarded.add(key)
            fail_when(
                happens, f"{bound.name} {problem}, when {size_text(happens)}", code=code, hint=hint
            )
    return {access.array.name for access in found if is_unproved(bound, access)}


def _check_calls(bound: BoundCall) -> None:
    for call in nodes_in(bound.function.body, ir.Call):
        if not (name := op_name(call)) or "packed" in name:
            called = call.args[0] if name else call.op
            hint = "write the computation in the kernel, or give it a call_tir of its own"
            bound.refuse(f"calls another function, {called}", hint, "E_UNSUPPORTED_OP")


def _among(array: ir.Var, parameters: Sequence[ir.Var]) -> bool:
    return any(map(array.same_as, parameters))


def _line(access: Access) -> str:
    return f" at {location(access.scope.span)}" if access.scope.span else ""


def _depends_only_on(expr: ir.Expr, sizes: set[ir.Var]) -> bool:
    is_integral = all("float" not in str(x.ty) for x in nodes_in(expr, ir.Expr))
    return is_integral and sizes.issuperset(nodes_in(expr, ir.Var))


def _corners(loops: Sequence[Loop], index: ir.Expr) -> Iterator[dict[ir.Var, ir.Expr]]:
    """Yields iterations in which each loop is at one of its ends, the last ones first."""
    used = set(symbols_in(index))
    own = [loop.var for loop in loops if loop.var in used][:MOST_VARIABLES]
    for others, *ends in itertools.product((True, False), repeat=len(own) + 1):
        is_last, corner = dict(zip(own, ends, strict=True)), dict[ir.Var, ir.Expr]()
        for var, start, extent in loops:
            value = start + extent - 1 if is_last.get(var, others) else start
            corner[var] = with_values(value, corner).astype(str(var.ty))
        yield corner


def _out_of_bounds(bound: BoundCall, access: Access) -> Iterator[_Fault]:
    array, scope = access.array, access.scope
    if (
        access.indices is None
        or not scope.is_exact
        or any("x" in str(x.ty) for x in access.indices)
    ):
        return
    shape = [bound.size(size) for size in array.shape]
    indices, analyzer = [x.astype("int64") for x in access.indices], ranges(scope.loops)
    offset = sum((x * numel(shape[n + 1 :]) for n, x in enumerate(indices)), as_expr(0))
    outside = tirx.Or(offset < 0, offset >= numel(shape))
    for axis, (index, size) in enumerate(zip(indices, shape, strict=True)):
        if analyzer.can_prove(index >= 0) and analyzer.can_prove(index < size):
            continue
        wrong = tirx.Or(index < 0, index >= size)
        if _follows_literal(access, axis):
            wrong = tirx.And(wrong, outside)
        for corner in _corners(scope.loops, index):
            at = size_text(simplify(without_zero_divisors(with_values(index, corner))))
            yield _Fault(
                [with_values(loop.extent, corner) > 0 for loop in scope.loops],
                with_values(all_of([*scope.conditions, wrong]), corner),
                f"{access.kind}s {array.name} out of bounds{_line(access)}:"
                f" axis {axis} has size {size_text(size)}, and its index reaches {at}",
                "shorten the loop, or guard the access with T.if_then_else",
                "E_ILLEGAL_ADDRESS",
            )


def _wanted_results(bound: BoundCall) -> list[tirx.Buffer]:
    """Returns the results that start uninitialized and are used. The others are scratch memory."""
    driver, wanted = rewriter(), set(range(len(bound.outputs)))
    uses = [driver.graph.values.get(user) for user in driver.graph.users[driver.origin]]
    if all(isinstance(use, ir.TupleGetItem) for use in uses):
        wanted = {use.index for use in uses if use is not None}
    return [x for n, x in enumerate(bound.outputs) if n in wanted and not _among(x, bound.inputs)]


def _uninitialized(bound: BoundCall, array: tirx.Buffer, own: list[Access]) -> Iterator[_Fault]:
    """Yields the faults of a result that is read too early, or is left unwritten at an edge."""
    shape, code = [bound.size(size) for size in array.shape], "E_GRAPH_INVALID"
    if is_empty(map(as_dim, shape)) or any(x.indices is None for x in own):
        return
    has_elements, hint = (
        [size > 0 for size in shape],
        "results start uninitialized: set every element",
    )
    writes = [x for x in own if x.kind == "write"]
    if not writes:
        yield _Fault(has_elements, all_of(()), f"never writes its result {array.name}", hint, code)
        return
    if (first := own[0]).kind == "read" and first.scope.is_exact:
        *_, start = _corners(first.scope.loops, as_expr(0))
        yield _Fault(
            [with_values(loop.extent, start) > 0 for loop in first.scope.loops],
            with_values(all_of(first.scope.conditions), start),
            f"reads its result {array.name} before writing it{_line(first)}",
            hint,
            code,
        )
    if any(_may_cross_axes(write, shape) for write in writes):
        return
    for axis, size in enumerate(shape):
        if None in (reached := [_interval(write, axis) for write in writes]):
            continue
        intervals = list(filter(None, reached))
        for end, missed in (
            ("start", [low > 0 for low, _ in intervals]),
            ("end", [high < size - 1 for _, high in intervals]),
        ):
            problem = f"does not write the {end} of axis {axis} of its result {array.name}"
            yield _Fault(has_elements, all_of(missed), problem, hint, code)


def _follows_literal(access: Access, axis: int) -> bool:
    """After a literal index, as in a[0, i], one may run past its axis and stay in the buffer."""
    return any(isinstance(x, tirx.IntImm) for x in (access.indices or ())[:axis])


def _may_cross_axes(access: Access, shape: Sequence[ir.Expr]) -> bool:
    later = (axis for axis in range(len(shape)) if _follows_literal(access, axis))
    reached = ((_interval(access, axis), shape[axis]) for axis in later)
    return any(ends is None or decided(ends[1] < size) is not True for ends, size in reached)


def _interval(access: Access, axis: int) -> tuple[ir.Expr, ir.Expr] | None:
    """Returns bounds that hold every value of one index, if they can be found."""
    assert access.indices is not None
    if "x" in str((index := access.indices[axis]).ty):
        return None
    sets = {var: tvm.sym.IntervalSet(low, low + n - 1) for var, low, n in access.scope.loops}
    reach = tvm.sym.Analyzer().int_set(index, sets)
    ends = reach.min_value, reach.max_value
    if access.scope.conditions and all(isinstance(x, tirx.IntImm) for x in ends):
        analyzer = ranges(access.scope.loops)
        with analyzer.constraint_scope(all_of(access.scope.conditions)):
            known = analyzer.const_int_bound(index)
        low, high = max(ends[0].value, known.min_value), min(ends[1].value, known.max_value)
        return as_expr(low), as_expr(high)
    is_bounded = all("int" in str(x.ty) for x in ends)
    return (ends[0].astype("int64"), ends[1].astype("int64")) if is_bounded else None
