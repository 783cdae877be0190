"""Replaces each planned kernel by the TIR that its family writes for that plan."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import ir, relax

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.target import Target
from tessera_tvm.ir.graph import Graph, callee, graph_functions, op_name
from tessera_tvm.ir.location import location
from tessera_tvm.passes.context import context
from tessera_tvm.passes.failure import internal_error
from tessera_tvm.passes.tile.limits import verify_kernel
from tessera_tvm.passes.tile.strict import made_strict
from tessera_tvm.schedules.dispatch import lower_kernel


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
                context().report_attempt("", call.span)
                renamed[old] = new = ir.GlobalVar(old.name_hint)
                functions[new] = emit_kernel(
                    old.name_hint, module[old], context().target, call.span
                )
                relax.expr._update_type(new, functions[new].ty)
            args = call.args[1] if op_name(call) == "call_tir" else ir.Tuple(call.args)
            ty = binding.var.ty
            call = ir.Call(
                ir.Op.get("relax.call_tir"), [renamed[old], args], None, [ty], call.span, ty
            )
            bindings.append(relax.VarBinding(binding.var, call))
        functions[name] = graph.with_bindings(bindings)
    return tvm.IRModule(functions)


def emit_kernel(name: str, function: Any, target: Target, span: Any = None) -> Any:
    try:
        kernel = lower_kernel(function, target)
        kernel = made_strict(kernel, target) if target.strict else kernel
        verify_kernel(kernel, target)
    except TesseraError as error:
        error.place(location(span))
        error.place(f"kernel {name}")
        raise
    except Exception as error:
        raise internal_error(f"the kernel {name}", error, span, code="E_TILE_LOWERING") from error
    return kernel
