"""The passes that softmax and the norms make over a row, on any device."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from tvm import ir, tirx

from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Dim, as_expr, numel, type_shape
from tessera_tvm.schedules.common import Combine, Coord, Index, Kernel, Vector, functions, vec

# A log-softmax along `axis` that leaves the largest term out of the sum, and then takes log1p.
PRECISE_LOG_SOFTMAX = Operator("precise_log_softmax", lambda call: call.args[0].ty)

SOFTMAXES = ("nn.softmax", "nn.log_softmax", PRECISE_LOG_SOFTMAX.name)
NORMS = ("nn.layer_norm", "nn.rms_norm")

Elements = Callable[[Coord], Vector]  # reads or computes a row's elements at some columns

_LONGEST_FLOAT32_ROW = 1 << 15  # longer rows are summed in float64


def axes_of(call: ir.Call) -> list[int]:
    axes = [call.attrs.axis] if op_name(call) in SOFTMAXES else call.attrs.axes
    return [axis % call.ty.ndim for axis in axes]


def as_rows(call: ir.Call) -> tuple[Dim, Dim]:
    """Returns the number of rows and their length."""
    shape, axes = type_shape(call.ty), axes_of(call)
    others = (size for axis, size in enumerate(shape) if axis not in axes)
    return numel(others), numel(shape[axis] for axis in axes)


class Row(ABC):
    """One row of the anchor. A subclass defines how its device makes a pass over the row."""

    def __init__(self, kernel: Kernel[Any], row: Dim) -> None:
        self.kernel, self.e, self.row = kernel, kernel.e, row
        self.length = as_rows(kernel.call)[1]

    @abstractmethod
    def reduce(self, identity: Vector, combine: Combine, elements: Elements) -> Vector: ...

    @abstractmethod
    def write(self, elements: Elements) -> None: ...

    @abstractmethod
    def stage(self, elements: Elements) -> tuple[Elements, Elements]:
        """Returns readers for the first and for later passes. The first may cache `elements`."""

    def source(self) -> tuple[Elements, Elements]:
        return self.stage(self.operand(0))

    def emit(self) -> None:
        (_softmax if op_name(self.kernel.call) in SOFTMAXES else _norm)(self)

    def index(self, column: Coord) -> Index:
        shape = self.kernel.shape
        return Index.in_row(shape, self.row, column, len(shape) - axes_of(self.kernel.call)[0])

    def operand(self, position: int) -> Elements:
        value = self.kernel.call.args[position]
        shape = type_shape(value.ty)
        if position and len(shape) == 1:
            return lambda column: self.kernel.read(value, [column])
        return lambda column: self.kernel.read(value, self.index(column).broadcast_from(shape))

    def number(self, value: float) -> Vector:
        return vec.number(value, self.kernel.dtype)

    def sum(self, elements: Elements) -> Vector:
        long = isinstance(self.length, int) and self.length > _LONGEST_FLOAT32_ROW
        dtype = "float64" if long else self.kernel.dtype
        zero = vec.number(0, dtype)
        total = self.reduce(zero, operator.add, lambda column: vec.cast(elements(column), dtype))
        return vec.cast(total, self.kernel.dtype)

    def mean(self, elements: Elements) -> Vector:
        return self.e.keep(self.sum(elements) / vec.cast(as_expr(self.length), self.kernel.dtype))


def _softmax(row: Row) -> None:
    e, (first, x) = row.e, row.source()
    # A NaN that this maximum misses still reaches the sum.
    peak = row.reduce(row.number(-math.inf), vec.larger, first)

    def weight(column: Coord) -> Vector:
        return functions.exp_of_negative(e, e.keep(x(column) - peak))

    def is_peak(column: Coord) -> Vector:
        return vec.equal(e.keep(x(column) - peak), 0)

    name, one = op_name(row.kernel.call), row.number(1)
    if name == "nn.softmax":
        first_weight, weights = row.stage(weight)
        scale = e.keep(one / row.sum(first_weight))
        return row.write(lambda column: weights(column) * scale)
    if name == "nn.log_softmax":
        log_total = e.keep(functions.libm(e, "log", e.keep(row.sum(weight))))
    else:
        ties = e.keep(row.sum(lambda column: vec.select(is_peak(column), one, 0)) - one)
        rest = row.sum(lambda column: vec.select(is_peak(column), 0, e.keep(weight(column))))
        log_total = e.keep(functions.libm(e, "log1p", e.keep(rest + ties)))
    row.write(lambda column: e.keep(x(column) - peak) - log_total)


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

    def normalized(column: Coord) -> Vector:
        value = centred(column) * scale * row.operand(1)(column)
        return value + row.operand(2)(column) if centres else value

    row.write(normalized)
