"""Moves each group of fused operators into a function. Equal groups share one function."""

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import ir, relax

from tessera_tvm.ir.graph import (
    Graph,
    graph_functions,
    live_bindings,
    make_function,
    op_name,
    operands,
    substitute,
)
from tessera_tvm.ir.hints import TILE
from tessera_tvm.ir.location import join_spans
from tessera_tvm.ir.types import symbols_in
from tessera_tvm.passes.context import context
from tessera_tvm.passes.schedule import grouping
from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.common.kernel import is_pointwise
from tessera_tvm.schedules.dispatch import family_of

_Functions = dict[ir.GlobalVar, ir.BaseFunc]
_Names = dict[tvm_ffi.StructuralKey, ir.GlobalVar]


def fuse(module: tvm.IRModule) -> tvm.IRModule:
    return _outline(module, _allowed_groups)


def _allowed_groups(graph: Graph) -> grouping.Groups:
    groups = grouping.fused_operators(graph)
    return {
        root: groups[root]
        for root in graph.values
        if root in groups
        and all(context().hint(graph.values[var].span).fuse for var in groups[root])
        and (len(groups[root]) == 1 or context().allows("fuse", _span(graph, groups[root])))
    }


def _span(graph: Graph, group: list[ir.Var]) -> ir.Span:
    """Joins a group's source locations, with the anchor's first, which is the one shown."""
    return join_spans(c.span for c in sorted((graph.values[v] for v in group), key=is_pointwise))


def outline(module: tvm.IRModule) -> tvm.IRModule:
    """Makes a kernel of each operator that is not in one yet."""
    return _outline(module, grouping.single_operators)


def _outline(module: tvm.IRModule, find_groups: Callable[[Graph], grouping.Groups]) -> tvm.IRModule:
    functions = dict(module.functions_items())
    shared: _Names = {}
    for name, function in graph_functions(module):
        graph = Graph(function)
        groups, bindings = find_groups(graph), []
        for binding in graph.bindings:
            if binding.var in groups:
                call = _call(graph, groups[binding.var], functions, shared)
                binding = relax.VarBinding(binding.var, call)
            bindings.append(binding)
        functions[name] = graph.with_bindings(live_bindings(bindings, graph.outputs)[0])
    return tvm.IRModule(functions)


def _call(graph: Graph, group: list[ir.Var], functions: _Functions, shared: _Names) -> ir.Call:
    """Builds or reuses the function for a group, and returns a call of it."""
    calls, inside = [graph.values[var] for var in group], set(group)
    read = (x for call in calls for x in operands(call) if isinstance(x, ir.Var))
    inputs = list(dict.fromkeys(x for x in read if x not in inside))
    sizes = symbols_in([[x.ty for x in inputs], *([call.ty, *_sizes_of(call)] for call in calls)])

    mapped = {x: relax.Var(f"x{n}", x.ty) for n, x in enumerate(inputs)}
    parameters, bindings = [*mapped.values(), *sizes], []
    for var, call in zip(group, calls, strict=True):
        kind = relax.Var if var.same_as(group[-1]) else relax.DataflowVar
        args = [substitute(arg, mapped) for arg in call.args]
        mapped[var] = kind(_short_name(call), var.ty)
        value = ir.Call(call.op, args, call.attrs, call.ty_args, call.span, var.ty)
        bindings.append(relax.VarBinding(mapped[var], value))
    kernel = make_function(parameters, bindings, mapped[group[-1]], {"Primitive": True})
    anchor = min(calls, key=is_pointwise)
    if tile := context().hint(anchor.span).tile:
        family = family_of(anchor, context().target)
        if family and family.on(context().target).tiling:
            kernel = kernel.with_attr(TILE, list(tile))

    key = tvm_ffi.StructuralKey(kernel)
    if key not in shared:
        shared[key] = ir.GlobalVar(f"{_kernel_name(calls)}_{len(functions)}")
        relax.expr._update_type(shared[key], kernel.ty)
        functions[shared[key]] = kernel
    return ir.Call(shared[key], [*inputs, *sizes], None, [], _span(graph, group), group[-1].ty)


def _sizes_of(call: ir.Call) -> list[ir.Expr]:
    return [arg for arg in call.args if not operands(arg)]


def _short_name(call: ir.Call) -> str:
    return op_name(call).rpartition(".")[2].removeprefix("packed_").removeprefix("tiled_")


def _kernel_name(calls: list[ir.Call]) -> str:
    working = [call for call in calls if op_name(call) not in movement.VIEWS] or calls
    return "_".join(list(dict.fromkeys(map(_short_name, working)))[:4])
