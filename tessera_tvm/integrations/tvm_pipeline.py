"""Offers Tessera's passes as a pipeline for `tvm.compile`, whose result runs on TVM's own VM."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax

from tessera_tvm.base.errors import CompileError, OptionError
from tessera_tvm.base.target import CpuTarget
from tessera_tvm.compiler import pass_context
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.frontends.relax import import_relax
from tessera_tvm.ir.graph import Graph, is_collective, is_control, make_function
from tessera_tvm.ir.workloads import with_workloads
from tessera_tvm.passes.tile.kernels import CALL_ROUTINES
from tessera_tvm.passes.tile.run_time_checks import CHECK_AT_RUN_TIME
from tessera_tvm.runtime.signature import Tree


def relax_pipeline(**options: Any) -> tvm.transform.Pass:
    """Returns a pass that lowers for TVM's current target, with the options of `Program.lower`."""

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        target = tvm.target.Target.current(allow_none=True) or "cpu"
        imported = import_relax(module)
        with pass_context.without_tvm_names():
            checked = check_options(**{"target": target, **options})
        disabled = checked.disabled | {CALL_ROUTINES, CHECK_AT_RUN_TIME}
        if not isinstance(checked.target, CpuTarget):
            message = "TVM's VM cannot launch Tessera's GPU kernels"
            raise OptionError(message, where="target", hints="use tessera_tvm.compile")
        # TVM's runtime does not ask Linux for permission to use AMX.
        checked = replace(checked, target=checked.target.without_amx())
        lowering = Lowering(imported, replace(checked, whole_model=True, disabled=disabled))
        tile = lowering.module("tile")
        graph = Graph(tile["main"])
        if any(is_control(x) or is_collective(x) for x in graph.values.values()):
            raise CompileError(
                "TVM's VM cannot run Tessera's branches, loops and collectives",
                code="E_UNSUPPORTED_OP",
                hints="compile the module with tessera_tvm.compile",
            )
        nested = _nested(imported.signature.result, iter(graph.outputs))
        nested = relax.BlockBuilder().normalize(nested)
        result = relax.Var("result", nested.ty)
        bindings = [*graph.bindings, relax.VarBinding(result, nested)]
        main = make_function(graph.function.params, bindings, result)
        arrays = {v: np.array(lowering.weights[v.name].array(), order="C") for v in graph.weights}
        main = main.bind_params({v: relax.const(x, str(x.dtype)) for v, x in arrays.items()})
        tile["main"] = main.with_attr("global_symbol", "main")
        return with_workloads(_lower_for_vm()(tile), lowering.module("schedule"))

    return tvm.transform.module_pass(run, opt_level=0, name="tessera")


def _lower_for_vm() -> tvm.transform.Pass:
    """Returns the passes of TVM's default pipeline that follow legalization.

    RewriteDataflowReshape is left out, since it fails on a scheduled kernel that has one operand.
    """
    names = """ToNonDataflow RemovePurityChecking CallTIRRewrite StaticPlanBlockMemory
        LowerAllocTensor KillAfterLastUse LowerRuntimeBuiltin ComputePrimValue VMShapeLower
        AttachGlobalSymbol"""
    return tvm.transform.Sequential([getattr(relax.transform, name)() for name in names.split()])


def _nested(tree: Tree, outputs: Iterator[ir.Expr]) -> ir.Expr:
    if tree.kind == "tensor":
        return next(outputs)
    return ir.Tuple([_nested(child, outputs) for child in tree.children])
