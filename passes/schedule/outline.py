"""Moves each group of fused operators into a function. Equal groups share one function."""

from collections.abc import Callable, Hashable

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
from tessera_tvm.ir.location import LAYOUT_CHANGE, Role, join_spans, role_of, to_span
from tessera_tvm.ir.node_table import new_call, node_table
from tessera_tvm.ir.types import symbols_in
from tessera_tvm.passes.context import context
from tessera_tvm.passes.schedule import grouping
from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.common.kernel import is_pointwise
from tessera_tvm.schedules.dispatch import family_of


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
    calls = [graph.values[var] for var in group]
    calls.sort(key=lambda call: (is_pointwise(call), op_name(call) in movement.OPERATORS))
    span = join_spans(call.span for call in calls)
    return to_span(LAYOUT_CHANGE) if span is not None and role_of(span) is Role.INSERTED else span


def outline(module: tvm.IRModule) -> tvm.IRModule:
    """Makes a kernel of each operator that is not in one yet."""
    return _outline(module, grouping.single_operators)


def _outline(module: tvm.IRModule, find_groups: Callable[[Graph], grouping.Groups]) -> tvm.IRModule:
    kernels, nodes = _Kernels(module), node_table()
    for name, function in graph_functions(module):
        graph = Graph(function)
        if groups := find_groups(graph):
            bindings = [
                nodes.bind(kernels.call(graph, groups[x.var]), x.var) if x.var in groups else x
                for x in graph.bindings
            ]
            kernels.functions[name] = graph.with_bindings(live_bindings(bindings, graph.outputs)[0])
    return tvm.IRModule(kernels.functions)


class _Kernels:
    """Adds a function to a module for each distinct group of operators."""

    def __init__(self, module: tvm.IRModule) -> None:
        self.functions: dict[ir.GlobalVar, ir.BaseFunc] = dict(module.functions_items())
        # A repeated layer is found by its pattern, with no function built. Functions that are equal
        # up to the names of their symbolic sizes are found by their structure.
        self._by_pattern: dict[Hashable, tuple[ir.GlobalVar, list[ir.Var]]] = {}
        self._by_structure: dict[tvm_ffi.StructuralKey, ir.GlobalVar] = {}

    def call(self, graph: Graph, group: list[ir.Var]) -> ir.Call:
        """Returns a call of the function that computes a group."""
        nodes, calls = node_table(), [graph.values[var] for var in group]
        keys = [nodes.key(call) for call in calls]
        numbers = {var: n for n, var in enumerate(group)}
        steps = tuple(
            (signature, *(numbers.setdefault(x, len(numbers)) for x in variables))
            for signature, variables in keys
        )
        inputs, tile = list(numbers)[len(group) :], _hinted_tile(calls)
        if (steps, tile) not in self._by_pattern:
            parts = ([call.ty, *_sizes_of(call)] for call in calls)
            sizes = symbols_in([[x.ty for x in inputs], *parts])
            kernel = _function(group, calls, inputs, sizes)
            kernel = kernel.with_attr(TILE, list(tile)) if tile else kernel
            self._by_pattern[steps, tile] = self._add(kernel, _kernel_name(calls)), sizes
        name, sizes = self._by_pattern[steps, tile]
        return ir.Call(name, [*inputs, *sizes], None, [], _span(graph, group), group[-1].ty)

    def _add(self, kernel: relax.Function, hint: str) -> ir.GlobalVar:
        if (name := self._by_structure.get(key := tvm_ffi.StructuralKey(kernel))) is None:
            name = self._by_structure[key] = ir.GlobalVar(f"{hint}_{len(self.functions)}")
            relax.expr._update_type(name, kernel.ty)
            self.functions[name] = kernel
        return name


def _hinted_tile(calls: list[ir.Call]) -> tuple[int, ...]:
    """Returns the tile that the user asked for, if the anchor's family takes one."""
    anchor, target = min(calls, key=is_pointwise), context().target
    tile = context().hint(anchor.span).tile
    family = family_of(anchor, target) if tile else None
    return tuple(tile) if tile and family and family.on(target).tiling else ()


def _function(
    group: list[ir.Var], calls: list[ir.Call], inputs: list[ir.Var], sizes: list[ir.Var]
) -> relax.Function:
    mapped = {x: relax.Var(f"x{n}", x.ty) for n, x in enumerate(inputs)}
    parameters, bindings = [*mapped.values(), *sizes], []
    for var, call in zip(group, calls, strict=True):
        kind = relax.Var if var.same_as(group[-1]) else relax.DataflowVar
        args = [substitute(arg, mapped) for arg in call.args]
        mapped[var] = kind(_short_name(call), var.ty)
        bindings.append(relax.VarBinding(mapped[var], new_call(call, args, call.span, var.ty)))
    return make_function(parameters, bindings, mapped[group[-1]], {"Primitive": True})


def _sizes_of(call: ir.Call) -> list[ir.Expr]:
    return [arg for arg in call.args if not operands(arg)]


def _short_name(call: ir.Call) -> str:
    return op_name(call).rpartition(".")[2].removeprefix("packed_").removeprefix("tiled_")


def _kernel_name(calls: list[ir.Call]) -> str:
    working = [call for call in calls if op_name(call) not in movement.VIEWS] or calls
    return "_".join(list(dict.fromkeys(map(_short_name, working)))[:4])
