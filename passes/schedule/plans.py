"""Attaches a plan to every kernel: a hinted one, a tuned one, or its family's default."""

from collections.abc import Sequence

import tvm
from tvm import ir

from tessera_tvm.base.errors import CompileError
from tessera_tvm.ir.graph import Graph, callee, dims, graph_functions
from tessera_tvm.ir.hints import TILE
from tessera_tvm.ir.location import location
from tessera_tvm.passes.context import context
from tessera_tvm.passes.schedule.tuned import CHOICE, tuned_plan, warn_of_unused_database
from tessera_tvm.schedules.dispatch import subject_of
from tessera_tvm.schedules.families import FAMILIES
from tessera_tvm.schedules.family import Family
from tessera_tvm.schedules.plan import Plan, with_plan

CHOICES = (*(f"plan_{name}" for name in FAMILIES), CHOICE)
ASKED_FOR = "was asked for"  # ends the reason of a plan that the user fixed, and no record replaces


def plan_kernels(module: tvm.IRModule) -> tvm.IRModule:
    """Attaches a plan to each kernel that is called, and drops the kernels that are not."""
    functions = dict(graph_functions(module))
    for value in [v for function in functions.values() for v in Graph(function).values.values()]:
        name = callee(value)
        if name is not None and name not in functions:
            functions[name] = _planned(name.name_hint, module[name], value.span)
    warn_of_unused_database()
    return tvm.IRModule(functions)


def _hinted(tile: Sequence[int], family: Family, anchor: ir.Call, span: ir.Span) -> Plan:
    target = context().target
    space, tiling = family.space(anchor, target), family.on(target).tiling
    fields = tiling.fit(tile, space, anchor) if tiling else None
    if plan := fields and space.plan(fields, f"the tile {tile} {ASKED_FOR}"):
        return plan
    raise CompileError(
        f"no {family.name} kernel of {anchor.args[1].ty.dtype} on this target has the tile {tile}",
        code="E_TILE_LOWERING",
        where=location(span),
        hints="try smaller sizes that are powers of two, or leave the tile out",
    )


def _planned(name: str, function: ir.BaseFunc, span: ir.Span) -> ir.BaseFunc:
    context().report_attempt("", span)
    target = context().target
    family, subject = subject_of(function, target)
    if TILE in function.attrs:
        plan = _hinted(dims(function.attrs[TILE]), family, subject, span)
        return with_plan(function.without_attr(TILE), family.name, plan)
    plan = tuned_plan(name, function, family, subject) or family.on(target).choose(subject, target)
    allowed = context().opt_level > 0 and context().allows(f"plan_{family.name}", span, "plan")
    return with_plan(function, family.name, plan if allowed else plan.plain())
