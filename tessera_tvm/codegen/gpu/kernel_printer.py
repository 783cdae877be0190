"""One launch of Tile IR as a C++ kernel.

The same text is compiled for CUDA, for ROCm and for the emulator, each under its own header. TVM's
printer is not used, because it has no place for the emulator's checks on every access.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.codegen.gpu.expression_printer import (
    TYPES,
    Expressions,
    Lanes,
    bare,
    element,
    lane_count,
    unsupported,
)
from tessera_tvm.ir.types import as_dim, as_expr, numel
from tessera_tvm.schedules.common.index import ravel
from tessera_tvm.schedules.gpu.emitter import ACCESS_BYTES, OFFSET
from tessera_tvm.schedules.gpu.launches import nodes_in, shared_bytes


@dataclass(frozen=True)
class DeviceKernel:
    name: str
    text: str
    parameters: tuple[Any, ...]  # the host's arrays and integers, after the status and the site
    threads: int
    shared_bytes: int
    math: dict[str, int]


def print_launch(name: str, launch: Any) -> DeviceKernel:
    read = {load.source for load in nodes_in(launch, ir.TensorLoad)}
    written = {store.buffer for store in nodes_in(launch, tirx.BufferStore)}
    printer, inner = _Printer(read & written), launch.body
    for loop, function in ((launch, "block_index()"), (inner, "thread_index()")):
        printer.facts.bind_loop(loop.loop_var, loop.extent)
        printer.define(loop.loop_var, [function])
    printer.statement(inner.body)
    views = printer.views()
    parameters = ["Status* status", "i64 site", *printer.parameters.values()]
    lines = [
        f"KERNEL({int(inner.extent)}) {name}({', '.join(parameters)}) {{",
        "  const Call call{status, int(site)};",
        *views,
        *printer.lines,
        "}",
    ]
    text = "\n".join(lines) + "\n"
    given = tuple(printer.parameters)
    return DeviceKernel(name, text, given, int(inner.extent), shared_bytes(launch), printer.math)


def _element_type(array: Any) -> str:
    dtype = str(array.dtype).partition("x")[0]
    if dtype not in TYPES:
        raise unsupported(f"an array of {array.dtype}")
    return TYPES[dtype]


class _Printer(Expressions):
    def __init__(self, read_back: set[Any]) -> None:
        super().__init__()
        self._read_back = read_back
        self.lines: list[str] = []
        self.parameters: dict[Any, str] = {}
        self._depth, self._taken = 1, Counter[str]()
        self._memory: dict[Any, str] = {}  # global and shared arrays
        self._private: dict[Any, str] = {}
        self._registers: dict[Any, Lanes] = {}  # arrays of one element
        self._undeclared: Any = None  # a register that its first store can declare

    def _name(self, hint: str) -> str:
        """Every name ends in a number, so none can be a keyword or one of the headers'."""
        stem = re.sub(r"[^a-z]", "", hint.lower()) or "v"
        self._taken[stem] += 1
        return f"{stem}_{self._taken[stem]}"

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._depth += 1
        yield
        self._declare_register()
        self._depth -= 1
        self.line("}")

    def define(self, var: Any, lanes: Lanes) -> None:
        self.values[var] = [self._name(var.name) for _ in lanes]
        for name, value in zip(self.values[var], lanes, strict=True):
            self.line(f"const {self.type_of(var)} {name} = {bare(value)};")

    def free_variable(self, var: Any) -> Lanes:
        if not isinstance(var.ty, ir.PrimType) or "int" not in str(var.ty):
            raise unsupported(f"a parameter of type {var.ty}")
        name = self._name(var.name)
        self.parameters[var] = f"i64 {name}"
        self.values[var] = [name if element(var) == "int64" else f"{self.type_of(var)}({name})"]
        return self.values[var]

    def views(self) -> list[str]:
        """A checked view of each of the host's arrays."""
        lines = []
        for array in [x for x in self.parameters if x in self._memory]:
            name, size = self._memory[array], self.scalar(as_expr(_size(array)))
            lines.append(f"  const auto {name} = call.tensor({name}_data, {size});")
        return lines

    def _view(self, array: Any) -> str:
        if array not in self._memory:
            name = self._memory[array] = self._name(array.name.removesuffix("_flat"))
            # `restrict` would let a store be dropped that another thread reads after a barrier.
            qualifier = "" if array in self._read_back else " __restrict__"
            self.parameters[array] = f"{_element_type(array)}*{qualifier} {name}_data"
        return self._memory[array]

    def _offset(self, array: Any, indices: Any) -> Any:
        if array.strides:
            pairs = zip(indices, array.strides, strict=True)
            offset = sum(index.astype("int64") * stride for index, stride in pairs)
        elif len(indices) == 1:
            offset = indices[0]
        else:
            offset = ravel([index.astype("int64") for index in indices], array.shape)
        start = as_dim(array.elem_offset)
        return as_expr(offset if isinstance(start, int) and not start else offset + start)

    def _runs(self, array: Any, index: Any) -> list[tuple[str, int]]:
        """The accesses that an index makes, each as its start and its number of elements."""
        count = lane_count(index)
        if isinstance(index, tirx.Ramp) and isinstance(as_dim(index.stride), int):
            itemsize = numpy_dtype(str(array.dtype)).itemsize
            width = min(
                self.facts.of(index.base).multiple, count & -count, ACCESS_BYTES // itemsize
            )
            if width > 1 and as_dim(index.stride) == 1:
                return [(self.scalar(index.base + n), width) for n in range(0, count, width)]
        return [(bare(lane), 1) for lane in self.lanes(index)]

    def load(self, node: Any) -> Lanes:
        array = node.source
        if array in self._registers:
            return self._registers[array]
        index = self._offset(array, node.indices)
        if array in self._private:
            return [f"{self._private[array]}[{bare(lane)}]" for lane in self.lanes(index)]
        view, lanes = self._view(array), []
        for start, width in self._runs(array, index):
            if width == 1:
                lanes.append(f"{view}[{start}]")
                continue
            name = self._name("run")
            self.line(f"const auto {name} = {view}.get<{width}>({start});")
            lanes += [f"{name}.lanes[{n}]" for n in range(width)]
        return lanes

    def address(self, node: Any) -> str:
        if node.source in self._registers or node.source in self._private:
            return f"&{self.load(node)[0]}"
        index = self._offset(node.source, node.indices)
        return f"{self._view(node.source)}.at({self.scalar(index)})"

    def statement(self, node: Any) -> None:
        is_first_store = isinstance(node, tirx.BufferStore) and node.buffer.same_as(
            self._undeclared
        )
        if not is_first_store and not isinstance(node, tirx.SeqStmt):
            self._declare_register()
        method = getattr(self, f"_on_{type(node).__name__.lower()}", None)
        if method is None:
            raise unsupported(f"a {type(node).__name__} statement")
        method(node)

    def _declare_register(self) -> None:
        if (array := self._undeclared) is not None:
            self.line(f"{_element_type(array)} {', '.join(self._registers[array])};")
        self._undeclared = None

    def _on_seqstmt(self, node: Any) -> None:
        for part in node.seq:
            self.statement(part)

    def _on_bind(self, node: Any) -> None:
        self.facts.bind(node.var, node.value)
        self.define(node.var, self.lanes(node.value))

    def _on_allocbuffer(self, node: Any) -> None:
        array, ctype = node.buffer, _element_type(node.buffer)
        size, lanes = _size(array), int(str(array.dtype).partition("x")[2] or 1)
        if OFFSET in node.annotations:
            name, offset = self._name(array.name), int(node.annotations[OFFSET])
            self._memory[array] = name
            self.line(f"const auto {name} = call.shared<{ctype}>({offset}, {size});")
        elif size == 1:
            self._registers[array] = [self._name(array.name) for _ in range(lanes)]
            self._undeclared = array
        elif lanes == 1:
            self._private[array] = self._name(array.name)
            self.line(f"{ctype} {self._private[array]}[{max(size, 1)}];")
        else:
            raise unsupported(f"an array of {array.dtype}")

    def _on_declbuffer(self, node: Any) -> None:
        raise unsupported(f"the view {node.buffer.name}, which is declared inside its loops")

    def _on_bufferstore(self, node: Any) -> None:
        array, values = node.buffer, [bare(lane) for lane in self.lanes(node.value)]
        if array in self._registers:
            names = self._registers[array]
            if array.same_as(self._undeclared) and not any(x in v for x in names for v in values):
                names, self._undeclared = [f"{_element_type(array)} {x}" for x in names], None
            self._declare_register()
            for name, value in zip(names, values, strict=True):
                self.line(f"{name} = {value};")
            return
        index = self._offset(array, node.indices)
        if array in self._private:
            for lane, value in zip(self.lanes(index), values, strict=True):
                self.line(f"{self._private[array]}[{bare(lane)}] = {value};")
            return
        for start, width in self._runs(array, index):
            self.line(f"{self._view(array)}.set({start}, {', '.join(values[:width])});")
            del values[:width]

    def _on_for(self, node: Any) -> None:
        if node.thread_binding is not None or as_dim(node.step) not in (None, 1):
            raise unsupported("a loop with a step, or an inner loop that is bound to threads")
        var, start, stop = node.loop_var, self.scalar(node.min), node.min + node.extent
        self.facts.bind_loop(var, node.extent, node.min)
        end = self.lanes(stop)[0]
        if not isinstance(stop, ir.Constant):  # the body may change what it is computed from
            end, value = self._name("end"), bare(end)
            self.line(f"const {self.type_of(stop)} {end} = {value};")
        name = self._name(var.name)
        self.values[var] = [name]
        if node.kind == tirx.ForKind.UNROLLED:
            self.line("UNROLL")
        with self.block(f"for ({self.type_of(var)} {name} = {start}; {name} < {end}; {name}++)"):
            self.statement(node.body)

    def _on_while(self, node: Any) -> None:
        with self.block(f"while ({self.scalar(node.condition)})"):
            self.statement(node.body)

    def _on_ifthenelse(self, node: Any) -> None:
        if isinstance(node.condition, tirx.IntImm) and node.condition.value:
            return self.statement(node.then_case)
        with self.block(f"if ({self.scalar(node.condition)})"):
            self.statement(node.then_case)
        if node.else_case is not None:
            with self.block("else"):
                self.statement(node.else_case)

    def _on_evaluate(self, node: Any) -> None:
        if not isinstance(node.value, ir.Constant):
            self.line(f"{self.scalar(node.value)};")

    def _on_attrstmt(self, node: Any) -> None:
        self.statement(node.body)

    def _on_assertstmt(self, node: Any) -> None:
        self.line(f"if (!({self.scalar(node.condition)})) return call.fail_check(0);")

    def _on_break(self, node: Any) -> None:
        self.line("break;")

    def _on_continue(self, node: Any) -> None:
        self.line("continue;")


def _size(array: Any) -> Any:
    """The elements that an array spans."""
    shape = [as_dim(size.astype("int64")) for size in array.shape]
    size = numel([shape[0], as_dim(array.strides[0])] if array.strides else shape)
    return as_dim(size + as_dim(array.elem_offset))
