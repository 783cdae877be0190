"""Describes each kernel for profiles and the explorer, in a form that an artifact can hold."""

from collections.abc import Iterator

from tvm import ir, relax

from tessera_tvm.codegen.generate import GeneratedCode
from tessera_tvm.ir import printer
from tessera_tvm.ir.graph import Graph, kernel_calls, op_name, operands
from tessera_tvm.runtime.artifact import KernelFacts
from tessera_tvm.schedules import costs
from tessera_tvm.schedules.common.kernel import anchor_of


def kernel_facts(schedule: ir.IRModule, code: GeneratedCode | None) -> tuple[KernelFacts, ...]:
    """Describes the kernels of a Schedule IR module. `code` adds their symbols and occupancy."""
    calls = kernel_calls(schedule).items()
    return tuple(_describe(name.name_hint, schedule[name], call, code) for name, call in calls)


def _describe(
    name: str, function: ir.BaseFunc, call: ir.Call, code: GeneratedCode | None
) -> KernelFacts:
    symbols = tuple(code.symbols[name]) if code else ()
    occupancy, plan = min(_occupancies(code, symbols), default=None), printer.plan_text(function)
    if not isinstance(function, relax.Function):
        moved = printer.size_text(sum(costs.size_of(x.ty) for x in (*operands(call), call)))
        return KernelFacts(name, symbols, (), *plan, "float32", "", moved, occupancy)
    graph = Graph(function)
    dtype = costs.math_dtype(graph.values[anchor_of(graph)])
    totals = sum(map(costs.flops, graph.values.values())), costs.traffic(graph)
    flops, moved = map(printer.size_text, totals)
    names = tuple(op_name(x).removeprefix("tessera.") for x in graph.values.values())
    return KernelFacts(name, symbols, names, *plan, dtype, flops, moved, occupancy)


def _occupancies(code: GeneratedCode | None, symbols: tuple[str, ...]) -> Iterator[float]:
    if code is None or code.device is None:
        return
    for unit in code.device.units:
        for kernel in (x for x in unit.kernels if x.name in symbols):
            if used := unit.resources.get(kernel.name):
                needs = kernel.threads, used.registers, kernel.shared_bytes
                yield code.device.target.occupancy(*needs)
