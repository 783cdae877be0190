"""Presents one fused Relax function to the emitter of its family.

The function has at most one anchor. Operators before the anchor (the prologue) are computed inside
`Kernel.read`, and those after it (the epilogue) inside `Kernel.write`, so neither touches memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, TypeVar

from tvm import ir, relax, tirx

from tessera_tvm.ir import loops, ops
from tessera_tvm.ir.graph import Graph, dims, op_name
from tessera_tvm.ir.types import Shape, Value, is_float, is_one, numel, type_shape, working_dtype
from tessera_tvm.schedules.common import casts, elementwise, movement
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Emitter
from tessera_tvm.schedules.common.index import Coord, Index
from tessera_tvm.schedules.common.vector import Vector

E = TypeVar("E", bound=Emitter)


def is_pointwise(value: Value) -> bool:
    """Tells whether a call is elementwise or only moves data, so that it is not an anchor."""
    name = op_name(value)
    return name in elementwise.OPERATORS or name in movement.OPERATORS


def anchor_of(graph: Graph) -> ir.Var:
    """Returns the variable that holds the anchor's result, or the output if there is no anchor."""
    anchors = (var for var, value in graph.values.items() if not is_pointwise(value))
    return next(anchors, graph.outputs[0])


class Kernel(Generic[E]):
    """A kernel under construction. An anchor with several results has no epilogue."""

    def __init__(self, function: relax.Function, emitter: E) -> None:
        self.graph = Graph(function)
        self.e = emitter
        self.output = self.graph.outputs[0]
        self.anchor = anchor_of(self.graph)
        self.call: ir.Call = self.graph.values[self.anchor]
        self.shapes: list[Shape] = [type_shape(ty) for ty in ops.result_types(self.anchor)]
        self.shape = self.shapes[0]
        self.dtype = working_dtype(ops.result_dtype(self.anchor))
        last = self.graph.values[self.output]
        # If the epilogue ends with a pad, `write` stores inside it and leaves its border alone.
        pads = op_name(last) == "nn.pad" and not self.output.same_as(self.anchor)
        self.padding: ir.Call = last if pads else None
        self.attrs: dict[str, object] = {"tirx.noalias": True}  # for the finished function
        self._parameters: list[ir.Var] = []
        self.memory: dict[ir.Var, tirx.Buffer] = {}  # the flat buffer of each stored operand
        for var in function.params:
            if isinstance(var.ty, ir.PrimType):
                self._parameters.append(var)
            else:
                self.memory[var] = self._declare(var.name, var.ty)
        types = enumerate(ops.result_types(self.output))
        self.results = [self._declare(f"out{n or ''}", ty) for n, ty in types]

    def _declare(self, name: str, ty: relax.TensorType) -> tirx.Buffer:
        """Adds a tensor parameter, and returns a flat view of it."""
        shape, dtype = type_shape(ty), str(ty.dtype)
        self._parameters.append(tensor := loops.buffer(name, shape, dtype))
        flat = loops.buffer(f"{name}_flat", (numel(shape),), vec.storage_dtype(dtype))
        self.e.add(tirx.DeclBuffer(flat, data=tensor.data))
        return flat

    def read(self, value: Value, at: Index | Sequence[Coord]) -> Vector:
        """Loads or computes an element, or a vector of them, of any tensor before the anchor."""
        reader = Reader(self)
        return reader(value, at) if isinstance(at, Index) else reader.at(value, at)

    def locate(self, value: Value, at: Index) -> tuple[tirx.Buffer, Coord] | None:
        """Returns the buffer and the offset of an element, or None if it has to be computed."""
        while value not in self.memory:
            call = self.graph.values.get(value)
            if call is None or op_name(call) not in movement.SOURCES:
                return None
            value, at = call.args[0], movement.SOURCES[op_name(call)](call, at)
        return self.memory[value], at.flat

    def contiguous_axes(self) -> int:
        """Counts the trailing axes that can be merged, as each operand has all or none of them."""
        if any(op_name(call) in movement.OPERATORS for call in self.graph.values.values()):
            return 1
        tails = [[is_one(n) for n in reversed(type_shape(x.ty))] for x in self.memory]
        ours = [is_one(n) for n in reversed(self.shape)]
        for axes in range(len(ours), 1, -1):
            if all(tail[:axes] == ours[:axes] or all(tail[:axes]) for tail in tails):
                return axes
        return 1

    def write(self, at: Index, value: Vector | None = None, result: int = 0) -> None:
        """Runs the epilogue on the anchor's `value` at an index of its result, and stores that.

        `result` selects one of several results. A kernel without an anchor passes no value.
        """
        reader = Reader(self)
        if value is not None:
            dtype = str(ops.result_types(self.anchor)[result].dtype)
            reader.anchor_value = self.e.keep(casts.rounded(self.e, value, dtype))
        last = self.output if self.padding is None else self.padding.args[0]
        at = at if last.same_as(self.anchor) else at.reshaped(type_shape(last.ty))
        value = reader(last, at)
        if self.padding is not None:
            coords = map(ix.add, at.coords, dims(self.padding.attrs.pad_width)[::2])
            at = Index(type_shape(self.output.ty), list(coords))
        self.store(at, value, result)

    def store(self, at: Index, value: Vector, result: int = 0) -> None:
        """Stores a finished value at an index of the kernel's output, bypassing the epilogue."""
        dtype = str(ops.result_types(self.output)[result].dtype)
        self.e.put(self.results[result], at.flat, casts.to_storage(self.e, value, dtype))

    def finish(self) -> tirx.PrimFunc:
        return tirx.PrimFunc(self._parameters, self.e.body()).with_attr(self.attrs)


class Reader(movement.Reader):
    """Evaluates a kernel's tensors, and reuses values within one stretch of straight-line code."""

    def __init__(self, kernel: Kernel[E]) -> None:
        self.e = kernel.e
        self.anchor_value: Vector | None = None
        self._kernel = kernel
        self._done: dict[tuple[Value, Index], Vector] = {}

    def for_branch(self) -> Reader:
        return Reader(self._kernel)

    def __call__(self, value: Value, at: Index) -> Vector:
        if (value, at) not in self._done:
            self._done[value, at] = self._evaluate(value, at)
        return self._done[value, at]

    def _evaluate(self, value: Value, at: Index) -> Vector:
        kernel = self._kernel
        if self.anchor_value is not None and value.same_as(kernel.anchor):
            return self.anchor_value
        dtype = str(value.ty.dtype)
        if isinstance(value, ir.GenericConst):
            # Hide it in a register, since TVM would fold `x * 0.0` to 0 even where x is NaN.
            number = (float if is_float(dtype) else int)(value.value.numpy())
            held = self.e.register(vec.number(number, casts.register_dtype(dtype)), "constant")
            return casts.convert(held.get(), dtype)
        if value in kernel.memory:
            return self.e.keep(casts.from_storage(self.e.get(kernel.memory[value], at.flat), dtype))
        call = kernel.graph.values[value]
        name = op_name(call)
        if name in movement.OPERATORS:
            return movement.OPERATORS[name](self, call, at)
        operands = [self(x, at.broadcast_from(type_shape(x.ty))) for x in call.args]
        result = elementwise.apply(self.e, call, operands, is_stored=value.same_as(kernel.output))
        return self.e.keep(result, name.rpartition(".")[2])
