"""Prints one launch in Tile IR as a C++ kernel.

The same text is compiled for CUDA, for ROCm and for the emulator, each under its own header. TVM's
printer is not used, because it leaves no room for the emulator's checks on every access.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import ir, tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.codegen.gpu.expression_printer import (
    TYPES,
    ExpressionPrinter,
    Lanes,
    element_dtype,
    lane_count,
    strip_parens,
    unsupported,
)
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.ir.types import Dim, as_dim, as_expr, numel
from tessera_tvm.schedules.common.index import ravel
from tessera_tvm.schedules.gpu.emitter import ACCESS_BYTES, OFFSET
from tessera_tvm.schedules.gpu.launches import shared_bytes


@dataclass(frozen=True)
class DeviceKernel:
    name: str
    text: str
    parameters: tuple[ir.Var, ...]  # the host's arrays and integers, after a status and a site
    threads: int
    shared_bytes: int
    math: dict[str, int]  # the library functions that it calls, and their operand counts


def print_launch(name: str, launch: tirx.For) -> DeviceKernel:
    read = {load.source for load in nodes_in(launch, ir.TensorLoad)}
    written = {store.buffer for store in nodes_in(launch, tirx.BufferStore)}
    printer, inner = _KernelPrinter(read & written), launch.body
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


def _element_type(array: tirx.Buffer) -> str:
    dtype = str(array.dtype).partition("x")[0]
    if dtype not in TYPES:
        raise unsupported(f"an array of {array.dtype}")
    return TYPES[dtype]


class _KernelPrinter(ExpressionPrinter):
    def __init__(self, read_back: set[tirx.Buffer]) -> None:
        super().__init__()
        self._read_back = read_back  # the arrays that the kernel both writes and reads
        self.lines: list[str] = []
        self.parameters: dict[ir.Var, str] = {}
        self._depth, self._name_counts = 1, Counter[str]()
        self._memory: dict[tirx.Buffer, str] = {}  # global and shared arrays
        self._private: dict[tirx.Buffer, str] = {}
        self._registers: dict[tirx.Buffer, Lanes] = {}  # arrays of one element
        self._undeclared: tirx.Buffer | None = None  # a register to declare at its first store

    def _name(self, hint: str) -> str:
        """Returns a new name. It ends in a number, so it is no keyword and no header uses it."""
        stem = re.sub(r"[^a-z]", "", hint.lower()) or "v"
        self._name_counts[stem] += 1
        return f"{stem}_{self._name_counts[stem]}"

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

    def define(self, var: ir.Var, lanes: Lanes) -> None:
        self.values[var] = [self._name(var.name) for _ in lanes]
        for name, value in zip(self.values[var], lanes, strict=True):
            self.line(f"const {self.type_of(var)} {name} = {strip_parens(value)};")

    def free_variable(self, var: ir.Var) -> Lanes:
        if not isinstance(var.ty, ir.PrimType) or "int" not in str(var.ty):
            raise unsupported(f"a parameter of type {var.ty}")
        name = self._name(var.name)
        self.parameters[var] = f"i64 {name}"
        self.values[var] = [
            name if element_dtype(var) == "int64" else f"{self.type_of(var)}({name})"
        ]
        return self.values[var]

    def views(self) -> list[str]:
        """Returns the declarations of a checked view of each of the host's arrays."""
        lines = []
        for array in [x for x in self.parameters if x in self._memory]:
            name, size = self._memory[array], self.scalar(as_expr(_span_elements(array)))
            lines.append(f"  const auto {name} = call.tensor({name}_data, {size});")
        return lines

    def _view(self, array: tirx.Buffer) -> str:
        if array not in self._memory:
            name = self._memory[array] = self._name(array.name.removesuffix("_flat"))
            # `restrict` would let a store be dropped that another thread reads after a barrier.
            qualifier = "" if array in self._read_back else " __restrict__"
            self.parameters[array] = f"{_element_type(array)}*{qualifier} {name}_data"
        return self._memory[array]

    def _offset(self, array: tirx.Buffer, indices: Sequence[ir.Expr]) -> ir.Expr:
        if array.strides:
            pairs = zip(indices, array.strides, strict=True)
            offset = sum(index.astype("int64") * stride for index, stride in pairs)
        elif len(indices) == 1:
            offset = indices[0]
        else:
            offset = ravel([index.astype("int64") for index in indices], array.shape)
        start = as_dim(array.elem_offset)
        return as_expr(offset if isinstance(start, int) and not start else offset + start)

    def _accesses(self, array: tirx.Buffer, index: ir.Expr) -> list[tuple[str, int]]:
        """Splits a vector index into the widest aligned accesses, each as (start, elements)."""
        count = lane_count(index)
        if isinstance(index, tirx.Ramp) and isinstance(as_dim(index.stride), int):
            itemsize = numpy_dtype(str(array.dtype)).itemsize
            alignment = self.facts.of(index.base).multiple
            width = min(alignment, count & -count, ACCESS_BYTES // itemsize)
            if width > 1 and as_dim(index.stride) == 1:
                return [(self.scalar(index.base + n), width) for n in range(0, count, width)]
        return [(strip_parens(lane), 1) for lane in self.lanes(index)]

    def load(self, node: ir.TensorLoad) -> Lanes:
        array = node.source
        if array in self._registers:
            return self._registers[array]
        index = self._offset(array, node.indices)
        if array in self._private:
            return [f"{self._private[array]}[{strip_parens(lane)}]" for lane in self.lanes(index)]
        view, lanes = self._view(array), []
        for start, width in self._accesses(array, index):
            if width == 1:
                lanes.append(f"{view}[{start}]")
                continue
            name = self._name("run")
            self.line(f"const auto {name} = {view}.get<{width}>({start});")
            lanes += [f"{name}.lanes[{n}]" for n in range(width)]
        return lanes

    def address(self, node: ir.TensorLoad) -> str:
        if node.source in self._registers or node.source in self._private:
            return f"&{self.load(node)[0]}"
        index = self._offset(node.source, node.indices)
        return f"{self._view(node.source)}.at({self.scalar(index)})"

    def statement(self, node: tirx.Stmt) -> None:
        """Prints a statement, through the `_on_...` method that is named after its class."""
        declares = isinstance(node, tirx.BufferStore) and node.buffer.same_as(self._undeclared)
        if not declares and not isinstance(node, tirx.SeqStmt):
            self._declare_register()
        method = getattr(self, f"_on_{type(node).__name__.lower()}", None)
        if method is None:
            raise unsupported(f"a {type(node).__name__} statement")
        method(node)

    def _declare_register(self) -> None:
        if (array := self._undeclared) is not None:
            self.line(f"{_element_type(array)} {', '.join(self._registers[array])};")
        self._undeclared = None

    def _on_seqstmt(self, node: tirx.SeqStmt) -> None:
        for part in node.seq:
            self.statement(part)

    def _on_bind(self, node: tirx.Bind) -> None:
        self.facts.bind(node.var, node.value)
        self.define(node.var, self.lanes(node.value))

    def _on_allocbuffer(self, node: tirx.AllocBuffer) -> None:
        array, ctype = node.buffer, _element_type(node.buffer)
        size, lanes = _span_elements(array), int(str(array.dtype).partition("x")[2] or 1)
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

    def _on_declbuffer(self, node: tirx.DeclBuffer) -> None:
        raise unsupported(f"the view {node.buffer.name}, which is declared inside its loops")

    def _on_bufferstore(self, node: tirx.BufferStore) -> None:
        array, values = node.buffer, [strip_parens(lane) for lane in self.lanes(node.value)]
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
                self.line(f"{self._private[array]}[{strip_parens(lane)}] = {value};")
            return
        for start, width in self._accesses(array, index):
            self.line(f"{self._view(array)}.set({start}, {', '.join(values[:width])});")
            del values[:width]

    def _on_for(self, node: tirx.For) -> None:
        if node.thread_binding is not None or as_dim(node.step) not in (None, 1):
            raise unsupported("a loop with a step, or an inner loop that is bound to threads")
        var, start, stop = node.loop_var, self.scalar(node.min), node.min + node.extent
        self.facts.bind_loop(var, node.extent, node.min)
        end = self.lanes(stop)[0]
        if not isinstance(stop, ir.Constant):  # the body may change the bound's operands
            end, value = self._name("end"), strip_parens(end)
            self.line(f"const {self.type_of(stop)} {end} = {value};")
        name = self._name(var.name)
        self.values[var] = [name]
        if node.kind == tirx.ForKind.UNROLLED:
            self.line("UNROLL")
        with self.block(f"for ({self.type_of(var)} {name} = {start}; {name} < {end}; {name}++)"):
            self.statement(node.body)

    def _on_while(self, node: tirx.While) -> None:
        with self.block(f"while ({self.scalar(node.condition)})"):
            self.statement(node.body)

    def _on_ifthenelse(self, node: tirx.IfThenElse) -> None:
        if isinstance(node.condition, tirx.IntImm) and node.condition.value:
            return self.statement(node.then_case)
        with self.block(f"if ({self.scalar(node.condition)})"):
            self.statement(node.then_case)
        if node.else_case is not None:
            with self.block("else"):
                self.statement(node.else_case)

    def _on_evaluate(self, node: tirx.Evaluate) -> None:
        if not isinstance(node.value, ir.Constant):
            self.line(f"{self.scalar(node.value)};")

    def _on_attrstmt(self, node: tirx.AttrStmt) -> None:
        self.statement(node.body)

    def _on_assertstmt(self, node: tirx.AssertStmt) -> None:
        self.line(f"if (!({self.scalar(node.condition)})) return call.fail_check(0);")

    def _on_break(self, node: tirx.Break) -> None:
        self.line("break;")

    def _on_continue(self, node: tirx.Continue) -> None:
        self.line("continue;")


def _span_elements(array: tirx.Buffer) -> Dim:
    """Returns the number of elements that an array spans, including its offset and stride."""
    shape = [as_dim(size.astype("int64")) for size in array.shape]
    size = numel([shape[0], as_dim(array.strides[0])] if array.strides else shape)
    return as_dim(size + as_dim(array.elem_offset))
