"""Replaces each planned kernel by the TIR that its family emits for that plan."""

import tvm
from tvm import ir, relax, tirx

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.ir.graph import Graph, callee, graph_functions, op_name
from tessera_tvm.ir.location import location
from tessera_tvm.passes.context import context
from tessera_tvm.passes.failure import internal_error
from tessera_tvm.passes.tile.limits import verify_kernel
from tessera_tvm.passes.tile.run_time_checks import with_run_time_checks
from tessera_tvm.passes.tile.strict import make_strict
from tessera_tvm.schedules.dispatch import lower_kernel

CALL_ROUTINES = "call_routines"  # TVM's own pipeline disables this, as it cannot compile routines


def emit_kernels(module: tvm.IRModule) -> tvm.IRModule:
    functions: dict[ir.GlobalVar, ir.BaseFunc] = {}
    renamed: dict[ir.GlobalVar, ir.GlobalVar] = {}
    routines: dict[str, tirx.PrimFunc] = {}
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
                functions[new] = _emit_kernel(old.name_hint, module[old], call.span, routines)
                relax.expr._update_type(new, functions[new].ty)
            args = call.args[1] if op_name(call) == "call_tir" else ir.Tuple(call.args)
            ty, call_tir = binding.var.ty, ir.Op.get("relax.call_tir")
            call = ir.Call(call_tir, [renamed[old], args], None, [ty], call.span, ty)
            bindings.append(relax.VarBinding(binding.var, call))
        functions[name] = graph.with_bindings(bindings)
    return tvm.IRModule(functions | {ir.GlobalVar(name): x for name, x in routines.items()})


def _emit_kernel(
    name: str, function: ir.BaseFunc, span: ir.Span, routines: dict[str, tirx.PrimFunc]
) -> tirx.PrimFunc:
    """Returns a kernel's TIR, and adds the routines that it calls to `routines`."""
    target = context().target
    try:
        kernel, called = lower_kernel(function, target, CALL_ROUTINES not in context().disabled)
        kernel = with_run_time_checks(kernel, context())
        kernel = make_strict(kernel, target) if target.strict else kernel
        verify_kernel(kernel, target)
        for symbol, routine in called.items():
            if symbol not in routines:
                routines[symbol] = make_strict(routine, target) if target.strict else routine
    except TesseraError as error:
        error.place(location(span))
        error.place(f"kernel {name}")
        raise
    except Exception as error:
        raise internal_error(f"the kernel {name}", error, span, code="E_TILE_LOWERING") from error
    return kernel
