"""Softmax and norms along the last axes, as a few passes over a row."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from tvm import tirx

from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Dim, as_expr, numel, type_shape
from tessera_tvm.schedules.common import functions
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Combine
from tessera_tvm.schedules.common.index import Coord, Index
from tessera_tvm.schedules.common.kernel import Kernel
from tessera_tvm.schedules.common.vector import Vector

ANCHORS = ("nn.softmax", "nn.log_softmax", "nn.layer_norm", "nn.rms_norm")

Elements = Callable[[Coord], Vector]

_LONGEST_FLOAT32_ROW = 1 << 15  # longer sums are kept in float64


def _axes(call: Any) -> int:
    return 1 if "softmax" in op_name(call) else len(call.attrs.axes)


def as_rows(call: Any) -> tuple[Dim, Dim]:
    """How many rows there are, and their length."""
    shape, axes = type_shape(call.ty), _axes(call)
    return numel(shape[:-axes]), numel(shape[-axes:])


class Row(ABC):
    """One row. A device says how a pass over it is made."""

    def __init__(self, kernel: Kernel[Any], row: Dim) -> None:
        self.kernel, self.e, self.row = kernel, kernel.e, row
        self.length = as_rows(kernel.call)[1]

    @abstractmethod
    def fold(self, identity: Vector, combine: Combine, elements: Elements) -> Vector: ...

    @abstractmethod
    def write(self, elements: Elements) -> None: ...

    @abstractmethod
    def stage(self, elements: Elements) -> tuple[Elements, Elements]:
        """The reader for the first pass over `elements`, and the one for later passes."""

    def source(self) -> tuple[Elements, Elements]:
        return self.stage(self.operand(0))

    def emit(self) -> None:
        (_softmax if "softmax" in op_name(self.kernel.call) else _norm)(self)

    def place(self, column: Coord) -> Index:
        return Index.in_row(self.kernel.shape, self.row, column, _axes(self.kernel.call))

    def operand(self, position: int) -> Elements:
        value = self.kernel.call.args[position]
        shape = type_shape(value.ty)
        return lambda column: self.kernel.read(value, self.place(column).broadcast_from(shape))

    def number(self, value: float) -> Vector:
        return vec.number(value, self.kernel.dtype)

    def sum(self, elements: Elements) -> Vector:
        long = isinstance(self.length, int) and self.length > _LONGEST_FLOAT32_ROW
        dtype = "float64" if long else self.kernel.dtype
        total = self.fold(
            vec.number(0, dtype), operator.add, lambda c: vec.cast(elements(c), dtype)
        )
        return vec.cast(total, self.kernel.dtype)

    def mean(self, elements: Elements) -> Vector:
        return self.e.keep(self.sum(elements) / vec.cast(as_expr(self.length), self.kernel.dtype))


def _softmax(row: Row) -> None:
    e, (first, x) = row.e, row.source()
    # A NaN that this maximum misses still reaches the sum.
    peak = row.fold(row.number(-math.inf), vec.larger, first)

    def weight(column: Coord) -> Vector:
        return functions.exp_of_negative(e, e.keep(x(column) - peak))

    if op_name(row.kernel.call) == "nn.log_softmax":
        log_total = e.keep(functions.libm(e, "log", e.keep(row.sum(weight))))
        row.write(lambda column: e.keep(x(column) - peak) - log_total)
        return
    first_weight, weights = row.stage(weight)
    scale = e.keep(row.number(1) / row.sum(first_weight))
    row.write(lambda column: weights(column) * scale)


def _norm(row: Row) -> None:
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
