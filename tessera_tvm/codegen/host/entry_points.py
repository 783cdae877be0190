"""Generates the function that runs a model: it places tensors and calls one kernel after another.

This takes the place of the Relax VM. A call costs nanoseconds a kernel, and the library that
results needs no part of TVM. Addresses are int64 throughout.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tessera_tvm.base.target import GpuTarget, Target
from tessera_tvm.codegen.cpu.kernels import c_function
from tessera_tvm.codegen.host.functions import Calls, Layout
from tessera_tvm.ir import loops
from tessera_tvm.ir.graph import Graph
from tessera_tvm.ir.types import Dim, as_dim, as_expr, symbols_in, type_shape
from tessera_tvm.ir.weights import Weights
from tessera_tvm.runtime.library import DATA_DEPENDENT


class _Entry:
    """A C function whose parameters are arrays of int64, then plain int64."""

    def __init__(self, name: str, arrays: Sequence[str], numbers: Sequence[str] = ()) -> None:
        self.name, self.loops = name, loops.Loops()
        self.arrays = {array: loops.buffer(array, (1 << 30,), "int64") for array in arrays}
        self.numbers = {number: tirx.Var(number, "int64") for number in numbers}
        self.pointers = [tirx.Var(name, array.data.ty) for name, array in self.arrays.items()]
        for array, pointer in zip(self.arrays.values(), self.pointers, strict=True):
            self.loops.add(tirx.DeclBuffer(array, data=pointer))

    def bind_sizes(self, symbols: Sequence[Any]) -> None:
        for n, symbol in enumerate(symbols):
            if symbol is not None:
                self.loops.add(tirx.Bind(symbol, loops.load(self.arrays["sizes"], n)))

    def finish(self, target: Any) -> Any:
        parameters = [*self.pointers, *self.numbers.values()]
        return c_function(self.name, parameters, [self.loops.body()], target)


def host_functions(
    module: Any, weights: Weights, symbol_names: Sequence[str], target: Target
) -> tuple[list[Any], Layout]:
    """`tessera_main` and `tessera_output_dims`, which the runtime's header describes."""
    graph = Graph(module["main"])
    by_name = {symbol.name: symbol for symbol in symbols_in([x.ty for x in graph.inputs])}
    symbols = [by_name.get(name) for name in symbol_names]
    shapes = [type_shape(output.ty) for output in graph.outputs]
    dims = [size for shape in shapes for size in shape]

    def known(size: Dim) -> bool:
        return set(symbols_in(as_expr(size))) <= set(by_name.values())

    sizing = _Entry("tessera_output_dims", ("sizes", "dims"))
    sizing.bind_sizes(symbols)
    for n, size in enumerate(dims):
        sizing.loops.store(
            sizing.arrays["dims"], as_expr(size if known(size) else DATA_DEPENDENT), n
        )

    main = _Entry("tessera_main", ("inputs", "outputs", "sizes", "dims"), ("weights", "arena"))
    main.bind_sizes(symbols)
    layout, arrays = Layout(), main.arrays
    inputs = [loops.load(arrays["inputs"], n) for n in range(len(graph.inputs))]
    slots = [
        loops.load(arrays["outputs"], n) if all(map(known, shape)) else None
        for n, shape in enumerate(shapes)
    ]
    bases = main.numbers["weights"], main.numbers["arena"]
    calls = Calls(
        main.loops,
        module,
        weights,
        layout,
        *bases,
        set(by_name.values()),
        isinstance(target, GpuTarget),
        isinstance(target, GpuTarget) and target.emulated,
    )
    results = calls.run(graph.function, inputs, slots)
    for n, (slot, result) in enumerate(zip(slots, results, strict=True)):
        if slot is None:
            main.loops.store(arrays["outputs"], result, n)
    for n, size in enumerate(dims):
        if not known(size):
            main.loops.store(arrays["dims"], as_dim(size), n)
    return [main.finish(target.llvm), sizing.finish(target.llvm)], layout
