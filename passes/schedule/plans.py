"""Puts a plan on every kernel."""

from __future__ import annotations

import dataclasses
from typing import Any

import tvm
from tvm import ir, tirx

from tessera_tvm.ir.graph import Graph, is_control
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import graph_functions
from tessera_tvm.schedules.cpu import fallback
from tessera_tvm.schedules.cpu.families import family_of
from tessera_tvm.schedules.cpu.kernel import anchor_of
from tessera_tvm.schedules.family import Plan, with_plan

_PLAIN = {"lanes": 1, "grain": 0, "rows": 1, "unroll": False, "parallel": False}


def plan_kernels(module: Any) -> Any:
    """Functions that nothing calls are dropped on the way."""
    functions = dict(graph_functions(module))
    for value in [v for function in functions.values() for v in Graph(function).values.values()]:
        name = callee(value)
        if name is not None and name not in functions:
            functions[name] = _planned(module[name])
    return tvm.IRModule(functions)


def callee(value: Any) -> Any:
    """The global name of the kernel that a binding runs, if it runs one."""
    if not isinstance(value, ir.Call) or is_control(value):
        return None
    names = (x for x in (value.op, *value.args[:1]) if isinstance(x, ir.GlobalVar))
    return next(names, None)


def _planned(function: Any) -> Any:
    target = context().target
    if isinstance(function, tirx.PrimFunc):
        return with_plan(function, fallback.NAME, _for_level(fallback.choose(function, target)))
    graph = Graph(function)
    anchor = graph.values[anchor_of(graph)]
    family = family_of(anchor)
    assert family is not None
    return with_plan(function, family.name, _for_level(family.choose(anchor, target)))


def _for_level(plan: Plan) -> Plan:
    if context().opt_level > 0:
        return plan
    plain: dict[str, Any] = {name: value for name, value in _PLAIN.items() if hasattr(plan, name)}
    return dataclasses.replace(plan, reason="opt level 0 runs plain loops", **plain)
