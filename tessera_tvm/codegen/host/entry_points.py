"""Generates the C functions through which the runtime runs a model.

They take the place of the Relax VM. Calling a kernel costs nanoseconds, and the resulting library
needs no part of TVM.
"""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import ir, tirx

from tessera_tvm.base.target import Target
from tessera_tvm.codegen.abi import c_function
from tessera_tvm.codegen.host.emitter import HostEmitter, MemoryLayout
from tessera_tvm.codegen.host.functions import emit_function
from tessera_tvm.codegen.host.sizes import Sizes
from tessera_tvm.ir import loops
from tessera_tvm.ir.graph import Graph
from tessera_tvm.ir.tir_nodes import DIVISIONS
from tessera_tvm.ir.types import Dim, as_dim, as_expr, symbols_in, type_shape
from tessera_tvm.ir.weight_layout import WeightLayout
from tessera_tvm.runtime.library import DATA_DEPENDENT


class _EntryPoint:
    """A C function under construction. It takes pointers to arrays of int64, then int64 numbers."""

    def __init__(self, name: str, arrays: Sequence[str], numbers: Sequence[str] = ()) -> None:
        self.name, self.loops = name, loops.Loops()
        self.sizes = Sizes(self.loops)
        self.arrays = {array: loops.buffer(array, (1 << 30,), "int64") for array in arrays}
        self.numbers = {number: tirx.Var(number, "int64") for number in numbers}
        self.pointers = [tirx.Var(name, array.data.ty) for name, array in self.arrays.items()]
        for array, pointer in zip(self.arrays.values(), self.pointers, strict=True):
            self.loops.add(tirx.DeclBuffer(array, data=pointer))

    def bind_sizes(self, symbols: Sequence[ir.Var | None]) -> None:
        for n, symbol in enumerate(symbols):
            if symbol is not None:
                self.sizes.define(symbol, loops.load(self.arrays["sizes"], n))

    def finish(self, target: tvm.target.Target) -> tirx.PrimFunc:
        parameters = [*self.pointers, *self.numbers.values()]
        return c_function(self.name, parameters, self.sizes.resolve(self.loops.body()), target)


def needs_optimization(functions: Sequence[tirx.PrimFunc]) -> bool:
    """Tells whether LLVM should optimize the host functions, which otherwise only make calls.

    A loop's steps may be short. And LLVM cancels some divisions by a size, which may be zero.
    """
    found: list[bool] = []
    rules = [
        (tirx.While, lambda loop: found.append(True)),
        (DIVISIONS, lambda division: found.append(not isinstance(division.b, tirx.IntImm))),
    ]
    tvm_ffi.structural_walk([function.body for function in functions], rules)
    return any(found)


def host_functions(
    module: ir.IRModule, weights: WeightLayout, symbol_names: Sequence[str], target: Target
) -> tuple[list[tirx.PrimFunc], MemoryLayout]:
    """Returns `tessera_main` and `tessera_output_dims`, as the runtime's header declares them."""
    graph = Graph(module["main"])
    by_name = {symbol.name: symbol for symbol in symbols_in([x.ty for x in graph.inputs])}
    symbols = [by_name.get(name) for name in symbol_names]
    shapes = [type_shape(output.ty) for output in graph.outputs]
    dims = [size for shape in shapes for size in shape]

    def is_known(size: Dim) -> bool:
        """Returns whether the inputs' shapes alone determine `size`."""
        return set(symbols_in(as_expr(size))) <= set(by_name.values())

    sizing = _EntryPoint("tessera_output_dims", ("sizes", "dims"))
    sizing.bind_sizes(symbols)
    for n, size in enumerate(dims):
        value = as_expr(size if is_known(size) else DATA_DEPENDENT)
        sizing.loops.store(sizing.arrays["dims"], value, n)

    main = _EntryPoint("tessera_main", ("inputs", "outputs", "sizes", "dims"), ("weights", "arena"))
    main.bind_sizes(symbols)
    arrays = main.arrays
    inputs = [loops.load(arrays["inputs"], n) for n in range(len(graph.inputs))]
    outputs = [
        loops.load(arrays["outputs"], n) if all(map(is_known, shape)) else None
        for n, shape in enumerate(shapes)
    ]
    bases = main.numbers["weights"], main.numbers["arena"]
    host = HostEmitter(main.loops, module, weights, target, *bases, main.sizes)
    results = emit_function(host, graph, inputs, outputs)
    for n, (output_address, result) in enumerate(zip(outputs, results, strict=True)):
        if output_address is None:
            main.loops.store(arrays["outputs"], result, n)
    for n, size in enumerate(dims):
        if not is_known(size):
            main.loops.store(arrays["dims"], as_dim(size), n)
    return [main.finish(target.llvm), sizing.finish(target.llvm)], host.layout
