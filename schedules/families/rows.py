"""The `rows` family: softmax, layer norm and RMS norm along the last axes.

Each is a few passes over a row. On a CPU the row stays in L1. On a GPU a group of threads shares
it, and keeps it in registers if it fits.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget, GpuTarget, Target
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit, scalar, shape
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Dim, Value, as_expr, numel, type_shape
from tessera_tvm.schedules.common import Combine, Coord, Index, Kernel, Vector, functions, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, loop_knobs, task_grain
from tessera_tvm.schedules.family import Family, Implementation
from tessera_tvm.schedules.gpu.emitter import (
    Condition,
    GpuKernel,
    dividing_lanes,
    in_bounds,
    max_lanes,
    next_power_of_two,
)
from tessera_tvm.schedules.gpu.threads import ThreadPlan, thread_knobs
from tessera_tvm.schedules.plan import Knobs, Space, powers_of_two, typical

_SOFTMAXES, _NORMS = ("nn.softmax", "nn.log_softmax"), ("nn.layer_norm", "nn.rms_norm")

Elements = Callable[[Coord], Vector]  # reads or computes a row's elements at some columns

_LONGEST_FLOAT32_ROW = 1 << 15  # longer rows are summed in float64
_MAX_PER_THREAD = 16  # the elements of a row that a GPU thread keeps in registers


def _axes_of(call: ir.Call) -> list[int]:
    axes = [call.attrs.axis] if op_name(call) in _SOFTMAXES else call.attrs.axes
    return [axis % call.ty.ndim for axis in axes]


def _is_along_last_axes(call: ir.Call, target: Target) -> bool:
    axes = _axes_of(call)
    return axes == list(range(call.ty.ndim - len(axes), call.ty.ndim))


def _reference(call: ir.Call) -> Value:
    axes = _axes_of(call)
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape(call))]

    def softmax(x: Value) -> Value:
        shifted = emit(R.subtract(x, R.max(x, axes, keepdims=True)))
        weights = emit(R.exp(shifted))
        total = R.sum(weights, axes, keepdims=True)
        if op_name(call) == "nn.softmax":
            return R.divide(weights, total)
        return R.subtract(shifted, R.log(total))

    def broadcast(affine: Value) -> Value:
        return R.reshape(R.permute_dims(affine, [axes.index(a) for a in sorted(axes)]), sizes)

    def norm(x: Value, gamma: Value, beta: Value | None = None) -> Value:
        if beta is not None:
            x = emit(R.subtract(x, R.mean(x, axes, keepdims=True)))
        variance = R.mean(R.multiply(x, x), axes, keepdims=True)
        scale = R.rsqrt(R.add(variance, scalar(call.attrs.epsilon, dtype(x))))
        result = R.multiply(R.multiply(x, scale), broadcast(gamma))
        return result if beta is None else R.add(result, broadcast(beta))

    return ops.in_working_dtype(call, softmax if op_name(call) in _SOFTMAXES else norm)


def _as_rows(call: ir.Call) -> tuple[Dim, Dim]:
    """Returns the number of rows and their length."""
    shape, axes = type_shape(call.ty), len(_axes_of(call))
    return numel(shape[:-axes]), numel(shape[-axes:])


class _Row(ABC):
    """One row of the anchor. A subclass defines how its device makes a pass over the row."""

    def __init__(self, kernel: Kernel[Any], row: Dim) -> None:
        self.kernel, self.e, self.row = kernel, kernel.e, row
        self.length = _as_rows(kernel.call)[1]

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
        (_softmax if op_name(self.kernel.call) in _SOFTMAXES else _norm)(self)

    def index(self, column: Coord) -> Index:
        return Index.in_row(self.kernel.shape, self.row, column, len(_axes_of(self.kernel.call)))

    def operand(self, position: int) -> Elements:
        value = self.kernel.call.args[position]
        shape = type_shape(value.ty)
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


def _softmax(row: _Row) -> None:
    e, (first, x) = row.e, row.source()
    # A NaN that this maximum misses still reaches the sum.
    peak = row.reduce(row.number(-math.inf), vec.larger, first)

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

    def normalized(column: Coord) -> Vector:
        value = centred(column) * scale * row.operand(1)(column)
        return value + row.operand(2)(column) if centres else value

    row.write(normalized)


@dataclass(frozen=True)
class CpuPlan(LoopPlan):
    staged: bool = False  # whether intermediate rows are kept on the stack, or recomputed

    PLAIN: ClassVar = LoopPlan.PLAIN | {"staged": False}


def _choose_cpu(call: ir.Call, target: CpuTarget) -> CpuPlan:
    _, length = _as_rows(call)
    staged = isinstance(length, int) and 0 < 4 * length <= target.l1_bytes
    reason = "a row fits L1" if staged else "a row may not fit L1, so each pass recomputes it"
    return CpuPlan(reason, target.lanes(str(call.ty.dtype)), task_grain(target) // 2, staged)


def _cpu_space(default: CpuPlan, call: ir.Call, target: CpuTarget) -> Space[CpuPlan]:
    length = _as_rows(call)[1]
    staged = (False, True) if isinstance(length, int) and 0 < length <= 1 << 13 else (False,)
    return Space(default, loop_knobs(call, target) | {"staged": staged}, ordering=("lanes",))


class _CpuRow(_Row):
    def __init__(self, kernel: CpuKernel, plan: CpuPlan, row: Dim) -> None:
        super().__init__(kernel, row)
        self.plan = plan

    def stage(self, elements: Elements) -> tuple[Elements, Elements]:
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
        return (self.operand(0), self.operand(0)) if stored else super().source()

    def reduce(self, identity: Vector, combine: Combine, elements: Elements) -> Vector:
        return self.e.reduce(self.length, self.plan.lanes, identity, combine, elements)

    def write(self, elements: Elements) -> None:
        def store(column: Coord) -> None:
            self.kernel.write(self.index(column), elements(column))

        self.e.for_lanes(self.length, self.plan.lanes, store)


def _emit_cpu(kernel: CpuKernel, plan: CpuPlan) -> None:
    with kernel.e.tasks(*_as_rows(kernel.call), plan.grain) as row:
        _CpuRow(kernel, plan, row).emit()


@dataclass(frozen=True)
class GpuPlan(ThreadPlan):
    group: int = 1  # threads per row
    staged: bool = False  # whether intermediate rows are kept in registers, or recomputed

    PLAIN: ClassVar = {"lanes": 1, "group": 1, "staged": False}


def _choose_gpu(call: ir.Call, target: GpuTarget) -> GpuPlan:
    rows, length = _as_rows(call)
    lanes = dividing_lanes(max_lanes(str(call.ty.dtype)), length)
    chunks = next_power_of_two(ix.ceil_div(typical(length), lanes))
    busy = next_power_of_two(target.sms * 512 // typical(rows))
    held = next_power_of_two(ix.ceil_div(typical(length), _MAX_PER_THREAD))
    group = min(chunks, max(busy, held, target.warp), 512)
    staged = isinstance(length, int) and length <= group * _MAX_PER_THREAD
    reason = "a row fits its threads' registers" if staged else "each pass reads the row again"
    return GpuPlan(reason, max(group, 128), lanes, group, staged)


def _gpu_space(default: GpuPlan, call: ir.Call, target: GpuTarget) -> Space[GpuPlan]:
    length = _as_rows(call)[1]

    def fits(plan: GpuPlan) -> bool:
        small = isinstance(length, int) and length <= 32 * plan.group
        return plan.group <= plan.threads and (small or not plan.staged)

    knobs: Knobs = {"group": powers_of_two(1, target.max_threads), "staged": (False, True)}
    return Space(default, thread_knobs(target) | knobs, fits, ordering=("group", "lanes"))


class _GpuRow(_Row):
    def __init__(self, kernel: GpuKernel, plan: GpuPlan, row: Dim, is_real: Condition) -> None:
        super().__init__(kernel, row)
        self.plan, self.is_real = plan, is_real
        self.lanes = dividing_lanes(plan.lanes, self.length)
        self.turns = ix.ceil_div(self.length, plan.group * self.lanes)
        self.slot: Coord = 0  # where this turn's elements are in a staged row

    @contextmanager
    def _columns(self) -> Iterator[Coord]:
        e, group, lanes = self.e, self.plan.group, self.lanes
        with (e.unrolled if self.plan.staged else e.range)(self.turns, "turn") as turn:
            chunk = ix.add(ix.mul(turn, group), ix.mod(e.thread, group))
            column = e.let(ix.mul(chunk, lanes), "column")
            self.slot = ix.lanes_at(ix.mul(turn, lanes), lanes)
            with e.when_all(in_bounds(column, self.length, group * lanes)):
                yield ix.lanes_at(column, lanes, aligned=True)

    def stage(self, elements: Elements) -> tuple[Elements, Elements]:
        if not self.plan.staged:
            return elements, elements
        held = self.e.local("row", self.kernel.dtype, self.turns * self.lanes)

        def first(column: Coord) -> Vector:
            self.e.put(held, self.slot, elements(column))
            return self.e.get(held, self.slot)

        return first, lambda _: self.e.get(held, self.slot)

    def reduce(self, identity: Vector, combine: Combine, elements: Elements) -> Vector:
        e = self.e
        total = e.register(vec.splat(identity, self.lanes))
        with self._columns() as column:
            total.set(combine(total.get(), e.keep(vec.splat(elements(column), self.lanes))))
        return e.block_reduce(e.reduce_lanes(total.get(), combine), self.plan.group, combine)

    def write(self, elements: Elements) -> None:
        with self.e.when_all(self.is_real), self._columns() as column:
            self.kernel.write(self.index(column), elements(column))


def _emit_gpu(kernel: GpuKernel, plan: GpuPlan) -> None:
    e, (rows, _), per_block = kernel.e, _as_rows(kernel.call), plan.threads // plan.group
    with e.launch(ix.ceil_div(rows, per_block), plan.threads) as block:
        row = e.let(block * per_block + ix.div(e.thread, plan.group), "row")
        # Threads past the end repeat the last row, since all must reach the barriers.
        _GpuRow(kernel, plan, e.let(ix.min(row, rows - 1)), in_bounds(row, rows, per_block)).emit()


ROWS = Family(
    "rows",
    (*_SOFTMAXES, *_NORMS),
    cpu=Implementation(CpuPlan, _choose_cpu, _emit_cpu, _cpu_space),
    gpu=Implementation(GpuPlan, _choose_gpu, _emit_gpu, _gpu_space),
    accepts=_is_along_last_axes,
    reference=_reference,
    switches=dict.fromkeys(_SOFTMAXES, "softmax_kernel") | dict.fromkeys(_NORMS, "norm_kernel"),
    inlined=(0,),
)
