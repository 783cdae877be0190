"""Replaces each planned kernel by the TIR that its family writes for that plan."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import ir, relax

from tessera_tvm.ir.graph import Graph, op_name
from tessera_tvm.ir.types import is_empty, type_shape
from tessera_tvm.passes.context import context
from tessera_tvm.passes.failure import internal_error
from tessera_tvm.passes.rewrite import graph_functions
from tessera_tvm.passes.schedule.plans import callee
from tessera_tvm.schedules.cpu import fallback
from tessera_tvm.schedules.cpu.families import FAMILIES
from tessera_tvm.schedules.cpu.kernel import Kernel
from tessera_tvm.schedules.family import PLAN, plan_fields

FAILURE = "tessera.failure"  # on a kernel that can fail: the code, message and hint to report


def emit_kernels(module: Any) -> Any:
    functions: dict[Any, Any] = {}
    renamed: dict[Any, Any] = {}
    for name, function in graph_functions(module):
        graph, bindings = Graph(function), []
        for binding in graph.bindings:
            call, old = binding.value, callee(binding.value)
            if old is None:
                bindings.append(binding)
                continue
            if old not in renamed:
                renamed[old] = new = ir.GlobalVar(old.name_hint)
                functions[new] = _emit(old.name_hint, module[old], call.span)
                relax.expr._update_type(new, functions[new].ty)
            args = call.args[1] if op_name(call) == "call_tir" else ir.Tuple(call.args)
            ty = binding.var.ty
            call = ir.Call(
                ir.Op.get("relax.call_tir"), [renamed[old], args], None, [ty], call.span, ty
            )
            bindings.append(relax.VarBinding(binding.var, call))
        functions[name] = graph.with_bindings(bindings)
    return tvm.IRModule(functions)


def _emit(name: str, function: Any, span: Any) -> Any:
    context().trying("", span)
    fields = plan_fields(function)
    family = fields.pop("family")
    try:
        if family == fallback.NAME:
            return fallback.emit(function, fallback.FallbackPlan(**fields))
        kernel = Kernel(function)
        if not is_empty(type_shape(kernel.output.ty)):
            FAMILIES[family].emit(kernel, FAMILIES[family].plan(**fields))
    except Exception as error:
        raise internal_error(f"the kernel {name}", error, span, code="E_TILE_LOWERING") from error
    attrs = {PLAN: function.attrs[PLAN]}
    if op_name(kernel.call) == "tessera.check":
        attrs[FAILURE] = dict(kernel.call.attrs.items())
    return kernel.finish().with_attrs(attrs)
