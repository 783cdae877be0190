"""Generates the function that runs a model: it places tensors and calls one kernel after another.

This takes the place of the Relax VM. A call costs nanoseconds a kernel, and the library that
results needs no part of TVM. Addresses are int64 throughout.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import ir, relax, tirx

from tessera_tvm.ir import loops
from tessera_tvm.ir.graph import Graph, op_name
from tessera_tvm.ir.location import locations
from tessera_tvm.ir.types import Dim, as_dim, as_expr, nbytes, symbols_in, type_shape
from tessera_tvm.ir.weights import Weight, Weights
from tessera_tvm.passes.schedule import memory
from tessera_tvm.passes.target.kernels import c_function, implied_sizes, symbol_of
from tessera_tvm.passes.tile.kernels import FAILURE
from tessera_tvm.runtime.artifact import Site


@dataclass
class Layout:
    """What the generated code assumes of the memory that it is handed."""

    weights: dict[Weight, int] = field(default_factory=dict)  # offsets
    weight_bytes: int = 0
    arena_bytes: int = 0
    sites: list[Site] = field(default_factory=list)

    def place(self, weight: Weight) -> int:
        if weight not in self.weights:
            self.weights[weight] = self.weight_bytes
            self.weight_bytes += memory.aligned(nbytes(weight.shape, weight.dtype))
        return self.weights[weight]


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


class _Body:
    """Writes the statements of one Relax function."""

    def __init__(self, entry: _Entry, module: Any, weights: Weights, layout: Layout) -> None:
        self.loops, self.entry = entry.loops, entry
        self.module, self.weights, self.layout = module, weights, layout

    def run(self, function: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The addresses of the results. One whose place in `outputs` is None gets a new block."""
        graph, numbers = Graph(function), self.entry.numbers
        blocks, behind = memory.find_blocks(graph)
        offsets = dict(zip(blocks, function.attrs[memory.OFFSETS], strict=True))
        arena = numbers["arena"] + as_expr(self.layout.arena_bytes)
        self.layout.arena_bytes += int(function.attrs[memory.ARENA_BYTES])

        address = dict(zip(graph.inputs, inputs, strict=True))
        for var in graph.weights:
            address[var] = numbers["weights"] + as_expr(self.layout.place(self.weights[var.name]))
        placed: dict[memory.Block, Any] = {}
        releases: dict[int, list[Any]] = defaultdict(list)

        def place(block: memory.Block) -> Any:
            if block.output is not None and outputs[block.output] is not None:
                placed[block] = outputs[block.output]
            elif offsets[block] >= 0:
                placed[block] = arena + as_expr(int(offsets[block]))
            else:
                placed[block] = self.allocate(block.size)
                if block.output is None:
                    releases[block.last].append(placed[block])
            return placed[block]

        for position, binding in enumerate(graph.bindings):
            var, value = binding.var, binding.value
            if isinstance(binding, relax.MatchCast):
                self._read_sizes(address[value], binding.ty.values)
            elif isinstance(value, ir.TupleGetItem):
                address[var] = placed[behind[var][0]]
            elif op_name(value) == "call_tir":
                self.enter(value)
                results = [place(block) for block in behind[var]]
                self._call(value, [address.get(x, x) for x in value.args[1].fields], results)
                address[var] = results[0]
            else:
                address[var] = address[value.args[0]]
            for block in releases.pop(position, ()):
                self.free(block)
        return [address[output] for output in graph.outputs]

    def stop_if(self, failed: Any) -> None:
        with self.loops.when(failed):
            self.loops.add(tirx.Evaluate(tirx.tvm_throw_last_error()))  # returns -1

    def allocate(self, size: Dim) -> Any:
        block = self.loops.local("block", "int64")
        self.loops.store(block, tirx.call_extern("int64", "tessera_alloc", as_expr(size)), 0)
        self.stop_if(tirx.EQ(loops.load(block, 0), as_expr(0)))
        return loops.load(block, 0)

    def free(self, address: Any) -> None:
        self.loops.add(tirx.Evaluate(tirx.call_extern("void", "tessera_free", address)))

    def _checked(self, function: str, *args: Any) -> None:
        self.stop_if(tirx.NE(tirx.call_extern("int32", function, *args), tirx.IntImm("int32", 0)))

    def enter(self, call: Any) -> None:
        name, sites = call.args[0], self.layout.sites
        failure = {k: str(v) for k, v in self.module[name].attrs.get(FAILURE, {}).items()}
        self._checked("tessera_enter", tirx.IntImm("int32", len(sites)))
        sites.append(Site(name.name_hint, tuple(locations(call.span)), **failure))

    def _call(self, call: Any, operands: list[Any], results: list[Any]) -> None:
        name, (result_type,) = call.args[0], call.ty_args
        types = [x.ty for x in call.args[1].fields]
        types += result_type.fields if isinstance(result_type, ir.TupleType) else [result_type]
        sizes = [
            types[n].shape.values[axis] for n, axis in implied_sizes(self.module[name]).values()
        ]
        self._checked(symbol_of(name), *operands, *results, *sizes)

    def _read_sizes(self, address: Any, symbols: Sequence[Any]) -> None:
        values = loops.buffer("sizes", (len(symbols),), "int64")
        pointer = tirx.call_intrin(values.data.ty, "tirx.reinterpret", address)
        self.loops.add(tirx.DeclBuffer(values, data=pointer))
        for n, symbol in enumerate(symbols):
            self.loops.add(tirx.Bind(symbol, loops.load(values, n)))


def host_functions(
    module: Any, weights: Weights, symbol_names: Sequence[str], target: Any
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
        sizing.loops.store(sizing.arrays["dims"], as_expr(size if known(size) else -1), n)

    main = _Entry("tessera_main", ("inputs", "outputs", "sizes", "dims"), ("weights", "arena"))
    main.bind_sizes(symbols)
    layout, arrays = Layout(), main.arrays
    inputs = [loops.load(arrays["inputs"], n) for n in range(len(graph.inputs))]
    slots = [
        loops.load(arrays["outputs"], n) if all(map(known, shape)) else None
        for n, shape in enumerate(shapes)
    ]
    results = _Body(main, module, weights, layout).run(graph.function, inputs, slots)
    for n, (slot, result) in enumerate(zip(slots, results, strict=True)):
        if slot is None:
            main.loops.store(arrays["outputs"], result, n)
    for n, size in enumerate(dims):
        if not known(size):
            main.loops.store(arrays["dims"], as_dim(size), n)
    return [main.finish(target), sizing.finish(target)], layout
