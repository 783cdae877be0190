"""Describes each kernel for profiles and the explorer, in a form that an artifact can hold."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tvm import relax

from tessera_tvm.codegen.generate import Code
from tessera_tvm.ir import printer
from tessera_tvm.ir.graph import Graph, callee, graph_functions, op_name, operands
from tessera_tvm.ir.packed import group_of
from tessera_tvm.runtime.artifact import KernelFacts
from tessera_tvm.schedules import costs
from tessera_tvm.schedules.common.kernel import anchor_of


def kernel_facts(schedule: Any, code: Code | None) -> tuple[KernelFacts, ...]:
    calls: dict[Any, Any] = {}
    for _, function in graph_functions(schedule):
        for call in Graph(function).values.values():
            calls.setdefault(callee(call), call)
    calls.pop(None, None)
    return tuple(_facts(name.name_hint, schedule[name], x, code) for name, x in calls.items())


def _facts(name: str, function: Any, call: Any, code: Code | None) -> KernelFacts:
    symbols = tuple(code.symbols[name]) if code else ()
    occupancy, plan = min(_occupancies(code, symbols), default=None), printer.plan_text(function)
    if not isinstance(function, relax.Function):
        moved = printer.size_text(sum(costs.size_of(x.ty) for x in (*operands(call), call)))
        return KernelFacts(name, symbols, (), *plan, "float32", "", moved, occupancy)
    graph = Graph(function)
    anchor = graph.values[anchor_of(graph)]
    dtype = str(anchor.ty.dtype)
    widens = "packed" in op_name(anchor) and group_of(anchor) == 1
    if op_name(anchor) in costs.PRODUCTS and not widens:
        dtype = str(anchor.args[1].ty.dtype)
    totals = sum(map(costs.flops, graph.values.values())), costs.traffic(graph)
    flops, moved = map(printer.size_text, totals)
    names = tuple(op_name(x).removeprefix("tessera.") for x in graph.values.values())
    return KernelFacts(name, symbols, names, *plan, dtype, flops, moved, occupancy)


def _occupancies(code: Code | None, symbols: tuple[str, ...]) -> Iterator[float]:
    if code is None or code.device is None:
        return
    for unit in code.device.units:
        for kernel in (x for x in unit.kernels if x.name in symbols):
            if used := unit.resources.get(kernel.name):
                needs = kernel.threads, used.registers, kernel.shared_bytes
                yield code.device.target.occupancy(*needs)
