"""One fused Relax function, as the schedule of its family sees it.

The function holds at most one anchor (a product, a reduction, ...). What comes before the anchor
is computed as it is read, and what comes after as it is written, so neither touches memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from tvm import ir, tirx

from tessera_tvm.ir import loops
from tessera_tvm.ir.graph import Graph, dims, op_name
from tessera_tvm.ir.types import Shape, Value, is_float, is_one, numel, type_shape, working_dtype
from tessera_tvm.schedules.common import casts, elementwise, movement
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Emitter
from tessera_tvm.schedules.common.index import Coord, Index
from tessera_tvm.schedules.common.vector import Vector

E = TypeVar("E", bound=Emitter)


def is_pointwise(value: Any) -> bool:
    name = op_name(value)
    return name in elementwise.OPERATORS or name in movement.OPERATORS


def anchor_of(graph: Graph) -> Any:
    """The variable that holds the anchor's result; the output, where there is no anchor."""
    anchors = (var for var, value in graph.values.items() if not is_pointwise(value))
    return next(anchors, graph.outputs[0])


class Kernel(Generic[E]):
    def __init__(self, function: Any, emitter: E) -> None:
        self.graph = Graph(function)
        self.e = emitter
        self.output = self.graph.outputs[0]
        self.anchor = anchor_of(self.graph)
        self.call = self.graph.values[self.anchor]
        self.shape: Shape = type_shape(self.anchor.ty)
        self.dtype = working_dtype(str(self.anchor.ty.dtype))
        last = self.graph.values[self.output]
        pads = op_name(last) == "nn.pad" and not self.output.same_as(self.anchor)
        self.padding: Any = last if pads else None  # results go within it; its border is left alone
        self.memory: dict[Any, Any] = {}  # the flat buffer behind each tensor
        self._parameters = [self._declare(var, var.name) for var in function.params]
        self._parameters.append(self._declare(self.output, "out"))
        self._out = self.memory.pop(self.output)

    def _declare(self, var: Any, name: str) -> Any:
        if isinstance(var.ty, ir.PrimType):
            return var
        shape, dtype = type_shape(var.ty), str(var.ty.dtype)
        tensor = loops.buffer(name, shape, dtype)
        self.memory[var] = loops.buffer(f"{name}_flat", (numel(shape),), vec.storage_dtype(dtype))
        self.e.add(tirx.DeclBuffer(self.memory[var], data=tensor.data))
        return tensor

    def read(self, value: Value, at: Index | Sequence[Coord]) -> Vector:
        """An element, or a vector of them, of any tensor before the anchor."""
        reader = Reader(self)
        return reader(value, at) if isinstance(at, Index) else reader.at(value, at)

    def locate(self, value: Value, at: Index) -> tuple[Any, Coord] | None:
        """The array and the offset at which an element is stored; None if it is computed."""
        while value not in self.memory:
            call = self.graph.values.get(value)
            if call is None or op_name(call) not in movement.SOURCES:
                return None
            value, at = call.args[0], movement.SOURCES[op_name(call)](call, at)
        return self.memory[value], at.flat

    def contiguous_axes(self) -> int:
        """How many trailing axes can be walked as one: each operand has them all, or none."""
        if any(op_name(call) in movement.OPERATORS for call in self.graph.values.values()):
            return 1
        tails = [[is_one(n) for n in reversed(type_shape(x.ty))] for x in self.memory]
        ours = [is_one(n) for n in reversed(self.shape)]
        for axes in range(len(ours), 1, -1):
            if all(tail[:axes] == ours[:axes] or all(tail[:axes]) for tail in tails):
                return axes
        return 1

    def write(self, at: Index, result: Vector | None = None) -> None:
        """Store the output for the anchor's `result` at a place in the anchor's shape."""
        reader = Reader(self)
        if result is not None:
            dtype = str(self.anchor.ty.dtype)
            reader.result = self.e.keep(casts.rounded(self.e, result, dtype))
        last = self.output if self.padding is None else self.padding.args[0]
        at = at if last.same_as(self.anchor) else at.reshaped(type_shape(last.ty))
        value = reader(last, at)
        if self.padding is not None:
            coords = map(ix.add, at.coords, dims(self.padding.attrs.pad_width)[::2])
            at = Index(type_shape(self.output.ty), list(coords))
        self.store(at, value)

    def store(self, at: Index, value: Vector) -> None:
        """Put a value at a place in the output's shape."""
        self.e.put(self._out, at.flat, casts.to_storage(self.e, value, str(self.output.ty.dtype)))

    def finish(self) -> Any:
        return tirx.PrimFunc(self._parameters, self.e.body()).with_attr("tirx.noalias", True)


class Reader:
    """Evaluates tensors at places, within one stretch of straight-line code."""

    def __init__(self, kernel: Kernel[Any]) -> None:
        self.e = kernel.e
        self.result: Vector = None
        self._kernel = kernel
        self._done: dict[tuple[Any, Index], Vector] = {}

    def anew(self) -> Reader:
        """A reader for a branch, whose values the code after it must not use."""
        return Reader(self._kernel)

    def at(self, value: Value, coords: Sequence[Coord]) -> Vector:
        return self(value, Index(type_shape(value.ty), coords))

    def __call__(self, value: Value, at: Index) -> Vector:
        if (value, at) not in self._done:
            self._done[value, at] = self._evaluate(value, at)
        return self._done[value, at]

    def _evaluate(self, value: Value, at: Index) -> Vector:
        kernel, dtype = self._kernel, str(value.ty.dtype)
        if isinstance(value, ir.GenericConst):
            return self._immediate(value.value.numpy(), dtype)
        if value in kernel.memory:
            return self.e.keep(casts.from_storage(self.e.get(kernel.memory[value], at.flat), dtype))
        if self.result is not None and value.same_as(kernel.anchor):
            return self.result
        call = kernel.graph.values[value]
        name = op_name(call)
        if name in movement.OPERATORS:
            return movement.OPERATORS[name](self, call, at)
        operands = [self(x, at.broadcast_from(type_shape(x.ty))) for x in call.args]
        return self.e.keep(elementwise.apply(self.e, call, operands), name.rpartition(".")[2])

    def _immediate(self, array: Any, dtype: str) -> Vector:
        """A constant, hidden in a register: TVM would fold `x * 0.0` to 0 even where x is NaN."""
        number = float(array) if is_float(dtype) else int(array)
        held = "uint8" if dtype == "bool" else working_dtype(dtype)
        return casts.convert(self.e.register(vec.number(number, held), "constant").get(), dtype)
