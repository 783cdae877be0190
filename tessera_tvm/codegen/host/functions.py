"""Writes the host's statements for a Relax function: placing tensors, and calling kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tvm import ir, relax, tirx

from tessera_tvm.codegen.cpu.kernels import implied_sizes, symbol_of
from tessera_tvm.codegen.host import collectives, control_flow
from tessera_tvm.ir import loops, memory
from tessera_tvm.ir.graph import Graph, is_collective, is_control, op_name
from tessera_tvm.ir.location import locations
from tessera_tvm.ir.types import Dim, as_expr, nbytes
from tessera_tvm.ir.weights import Weight, Weights
from tessera_tvm.runtime.artifact import Site
from tessera_tvm.schedules.family import FAILURE


@dataclass
class Layout:
    """What the generated code assumes of the memory that it is handed."""

    weights: dict[Weight, int] = field(default_factory=dict)  # offsets
    weight_bytes: int = 0
    arena_bytes: int = 0
    sites: list[Site] = field(default_factory=list)
    reads_back: bool = False  # whether what the host does depends on a tensor's values
    _offsets: dict[Weight, int] = field(default_factory=dict)  # of those that are shared too
    _relatives: dict[Hashable, list[tuple[Weight, Any]]] = field(default_factory=dict)
    _digest: Callable[[Weight], str] = field(default_factory=lambda: cache(Weight.digest))

    def place(self, weight: Weight, function: Any) -> int:
        """Two branches that pack one weight alike have a recipe each, but share the bytes."""
        if weight not in self._offsets:
            key = weight.shape, weight.dtype, weight.sources()
            relatives = self._relatives.setdefault(key, [])
            others = (x for x, user in relatives if not user.same_as(function))
            if (
                twin := next((x for x in others if self._digest(x) == self._digest(weight)), None)
            ) is None:
                twin, self.weights[weight] = weight, self.weight_bytes
                self.weight_bytes += memory.aligned(nbytes(weight.shape, weight.dtype))
                relatives.append((weight, function))
            self._offsets[weight] = self.weights[twin]
        return self._offsets[weight]


def _saturated(size: Dim) -> Any:
    """A number of bytes, which is too large to allocate where its product would wrap around."""

    def roughly(part: Any) -> Any:
        is_product = isinstance(part, tirx.Mul)
        return roughly(part.a) * roughly(part.b) if is_product else part.astype("float64")

    size = as_expr(size)
    return tirx.Select(roughly(size) < tirx.const(2.0**62, "float64"), size, as_expr(1 << 62))


@dataclass
class Calls:
    loops: loops.Loops
    module: Any
    weights: Weights
    layout: Layout
    weight_base: Any
    arena_base: Any
    defined: set[Any]  # the symbolic sizes that have been given a value
    on_gpu: bool = False
    emulated: bool = False

    def run(self, function: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The addresses of the results. One whose place in `outputs` is None gets a new block."""
        graph = Graph(function)
        blocks, behind = memory.find_blocks(graph)
        offsets = dict(zip(blocks, function.attrs[memory.OFFSETS], strict=True))
        arena = self.arena_base + as_expr(self.layout.arena_bytes)
        self.layout.arena_bytes += int(function.attrs[memory.ARENA_BYTES])

        address = dict(zip(graph.inputs, inputs, strict=True))
        for var in graph.weights:
            address[var] = self.weight_base + as_expr(
                self.layout.place(self.weights[var.name], function)
            )
        placed: dict[memory.Block, Any] = {}
        releases: dict[int, list[Any]] = defaultdict(list)

        def place(block: memory.Block, filled: Any = None) -> Any:
            """`filled` is a block of the heap that holds the value already."""
            if block.output is not None and outputs[block.output] is not None:
                placed[block] = outputs[block.output]
            elif offsets[block] >= 0:
                placed[block] = arena + as_expr(int(offsets[block]))
            else:
                placed[block] = self.allocate(block.size) if filled is None else filled
                if block.output is None:
                    releases[block.last].append(placed[block])
                return placed[block]
            if filled is not None:
                self.copy(placed[block], filled, block.size)
                self.free(filled)
            return placed[block]

        for position, binding in enumerate(graph.bindings):
            var, value = binding.var, binding.value
            if isinstance(binding, relax.MatchCast):
                self._read_sizes(address[value], binding.ty.values)
            elif isinstance(value, ir.TupleGetItem):
                address[var] = placed[behind[var][0]]
            elif op_name(value) == "call_tir":
                self.enter(value.args[0].name_hint, value.span, self.module[value.args[0]].attrs)
                results = [place(block) for block in behind[var]]
                self._call(value, [address.get(x, x) for x in value.args[1].fields], results)
                address[var] = results[0]
            elif is_collective(value):
                self.enter(op_name(value).removeprefix("tessera."), value.span, {})
                (block,) = behind[var]
                address[var] = placed[block] if block in placed else place(block)
                collectives.emit(self, value, address.get(value.args[0], 0), address[var])
            elif is_control(value):
                given = [address[x] for x in value.args if not isinstance(x, ir.GlobalVar)]
                for pair in zip(behind[var], control_flow.emit(self, value, given), strict=True):
                    place(*pair)
            else:
                address[var] = address[value.args[0]]
            for block in releases.pop(position, ()):
                self.free(block)
        return [address[output] for output in graph.outputs]

    def stop_if(self, failed: Any) -> None:
        with self.loops.when(failed):
            self.loops.add(tirx.Evaluate(tirx.tvm_throw_last_error()))  # returns -1

    def _memory(self, action: str) -> str:
        return f"tessera_device_{action}" if self.on_gpu else f"tessera_{action}"

    def allocate(self, size: Dim) -> Any:
        block = self.loops.local("block", "int64")
        self.loops.store(
            block, tirx.call_extern("int64", self._memory("alloc"), _saturated(size)), 0
        )
        self.stop_if(tirx.EQ(loops.load(block, 0), as_expr(0)))
        return loops.load(block, 0)

    def free(self, address: Any) -> None:
        self.loops.add(tirx.Evaluate(tirx.call_extern("void", self._memory("free"), address)))

    def copy(self, target: Any, source: Any, size: Dim) -> None:
        call = tirx.call_extern("void", self._memory("copy"), target, source, as_expr(size))
        self.loops.add(tirx.Evaluate(call))

    def array_at(self, address: Any, dtype: str, size: int) -> Any:
        """A tensor for the host to read, before it asks for another."""
        self.layout.reads_back = True
        if self.on_gpu:
            count = as_expr(nbytes((size,), dtype))
            address = self.loops.let(
                tirx.call_extern("int64", "tessera_device_read", address, count)
            )
            self.stop_if(tirx.EQ(address, as_expr(0)))
        array = loops.buffer("values", (size,), dtype)
        pointer = tirx.call_intrin(array.data.ty, "tirx.reinterpret", address)
        self.loops.add(tirx.DeclBuffer(array, data=pointer))
        return array

    def define(self, symbol: Any, value: Any) -> None:
        self.loops.add(tirx.Bind(symbol, value))
        self.defined.add(symbol)

    def checked(self, function: str, *args: Any) -> None:
        self.stop_if(tirx.NE(tirx.call_extern("int32", function, *args), tirx.IntImm("int32", 0)))

    def enter(self, name: str, span: Any, attrs: Any) -> None:
        """Tell the runtime where the call is, which also lets it stop the call."""
        sites = self.layout.sites
        failure = {key: str(text) for key, text in attrs.get(FAILURE, {}).items()}
        self.checked("tessera_enter", tirx.IntImm("int32", len(sites)))
        sites.append(Site(name, tuple(locations(span)), **failure))

    def _call(self, call: Any, operands: list[Any], results: list[Any]) -> None:
        name, (result_type,) = call.args[0], call.ty_args
        types = [x.ty for x in call.args[1].fields]
        types += result_type.fields if isinstance(result_type, ir.TupleType) else [result_type]
        sizes = [
            types[n].shape.values[axis] for n, axis in implied_sizes(self.module[name]).values()
        ]
        self.checked(symbol_of(name, self.module[name]), *operands, *results, *sizes)

    def _read_sizes(self, address: Any, symbols: Sequence[Any]) -> None:
        values = self.array_at(address, "int64", len(symbols))
        for n, symbol in enumerate(symbols):
            self.define(symbol, loops.load(values, n))
