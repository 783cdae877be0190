"""Softmax and norms along the last axes: a few passes over a row that stays in L1."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import tirx

from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Dim, as_expr, numel, type_shape
from tessera_tvm.schedules.cpu import functions
from tessera_tvm.schedules.cpu import vector as vec
from tessera_tvm.schedules.cpu.index import Coord, Index
from tessera_tvm.schedules.cpu.kernel import Kernel
from tessera_tvm.schedules.cpu.pointwise import LoopPlan, task_grain
from tessera_tvm.schedules.cpu.vector import Vector
from tessera_tvm.schedules.family import Family
from tessera_tvm.target import CpuTarget

Elements = Callable[[Coord], Vector]

_LONGEST_FLOAT32_ROW = 1 << 15  # longer sums are kept in float64


@dataclass(frozen=True)
class RowPlan(LoopPlan):
    staged: bool = False  # keep intermediate rows on the stack, rather than compute them again

    PLAIN: ClassVar = LoopPlan.PLAIN | {"staged": False}


def _axes(call: Any) -> int:
    return 1 if "softmax" in op_name(call) else len(call.attrs.axes)


def choose(call: Any, target: CpuTarget) -> RowPlan:
    length = numel(type_shape(call.ty)[-_axes(call) :])
    staged = isinstance(length, int) and 0 < 4 * length <= target.l1_bytes
    reason = "a row fits L1" if staged else "a row may not fit L1, so each pass recomputes it"
    return RowPlan(reason, target.lanes(str(call.ty.dtype)), task_grain(target) // 2, staged)


class _Row:
    def __init__(self, kernel: Kernel, plan: RowPlan, row: Dim) -> None:
        self.kernel, self.e, self.plan, self.row = kernel, kernel.e, plan, row
        self.axes = _axes(kernel.call)
        self.length = numel(kernel.shape[-self.axes :])

    def place(self, column: Coord) -> Index:
        return Index.in_row(self.kernel.shape, self.row, column, self.axes)

    def operand(self, position: int) -> Elements:
        value = self.kernel.call.args[position]
        shape = type_shape(value.ty)
        return lambda column: self.kernel.read(value, self.place(column).broadcast_from(shape))

    def stage(self, elements: Elements) -> tuple[Elements, Elements]:
        """The reader for the first pass over `elements`, and the one for later passes."""
        if not self.plan.staged:
            return elements, elements
        scratch = self.e.local("row", self.kernel.dtype, self.length)

        def first(column: Coord) -> Vector:
            value = self.e.keep(elements(column))
            self.e.put(scratch, column, value)
            return value

        return first, lambda column: self.e.get(scratch, column)

    def source(self) -> tuple[Elements, Elements]:
        stored = self.kernel.call.args[0] in self.kernel.memory
        return (self.operand(0), self.operand(0)) if stored else self.stage(self.operand(0))

    def number(self, value: float) -> Vector:
        return vec.number(value, self.kernel.dtype)

    def sum(self, elements: Elements) -> Vector:
        long = isinstance(self.length, int) and self.length > _LONGEST_FLOAT32_ROW
        dtype = "float64" if long else self.kernel.dtype
        zero, lanes = vec.number(0, dtype), self.plan.lanes
        total = self.e.fold(
            self.length, lanes, zero, operator.add, lambda c: vec.cast(elements(c), dtype)
        )
        return vec.cast(total, self.kernel.dtype)

    def mean(self, elements: Elements) -> Vector:
        return self.e.keep(self.sum(elements) / vec.cast(as_expr(self.length), self.kernel.dtype))

    def write(self, elements: Elements) -> None:
        def store(column: Coord) -> None:
            self.kernel.write(self.place(column), elements(column))

        self.e.for_lanes(self.length, self.plan.lanes, store)


def _softmax(row: _Row) -> None:
    e, (first, x) = row.e, row.source()
    # A NaN that this maximum misses still reaches the sum.
    peak = e.fold(row.length, row.plan.lanes, row.number(-math.inf), vec.larger, first)

    def weight(column: Coord) -> Vector:
        return functions.exp_of_negative(e, e.keep(x(column) - peak))

    if op_name(row.kernel.call) == "nn.log_softmax":
        log_total = e.keep(functions.libm(e, "log", e.keep(row.sum(weight))))
        row.write(lambda column: e.keep(x(column) - peak) - log_total)
        return
    first_weight, weights = row.stage(weight)
    scale = e.keep(row.number(1) / row.sum(first_weight))
    row.write(lambda column: weights(column) * scale)


def _norm(row: _Row) -> None:
    e, call, (first, x) = row.e, row.kernel.call, row.source()
    centres = op_name(call) == "nn.layer_norm"
    mean = row.mean(first) if centres else None

    def centred(column: Coord, source: Elements = x) -> Vector:
        return e.keep(source(column) - mean if centres else source(column))

    def square(column: Coord) -> Vector:
        value = centred(column, x if centres else first)
        return value * value

    scale = e.keep(row.number(1) / tirx.sqrt(row.mean(square) + row.number(call.attrs.epsilon)))

    def normalised(column: Coord) -> Vector:
        value = centred(column) * scale * row.operand(1)(column)
        return value + row.operand(2)(column) if centres else value

    row.write(normalised)


def emit(kernel: Kernel, plan: RowPlan) -> None:
    axes = _axes(kernel.call)
    rows, length = numel(kernel.shape[:-axes]), numel(kernel.shape[-axes:])
    with kernel.e.tasks(rows, length, plan.grain) as row:
        (_softmax if "softmax" in op_name(kernel.call) else _norm)(_Row(kernel, plan, row))


_ANCHORS = ("nn.softmax", "nn.log_softmax", "nn.layer_norm", "nn.rms_norm")
ROWS = Family("rows", _ANCHORS, RowPlan, choose, emit, inlined=(0,))
