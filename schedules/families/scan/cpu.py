"""Prefix scans on a CPU.

If the lines are strided, vectors run across neighbouring ones. A contiguous line is scanned within
each vector, in a logarithmic number of steps. That changes the order of the terms, so where the
order matters each lane takes a line of its own instead.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from tvm import ir, tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import combiners
from tessera_tvm.ir.types import Dim, is_float, is_one, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, functions, ix, vec
from tessera_tvm.schedules.common.reduced_axes import Axes, is_flat
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, for_elements, loop_knobs, task_grain
from tessera_tvm.schedules.cpu.pieces import cut, in_last, share_of
from tessera_tvm.schedules.families.reduction.terms import combiner
from tessera_tvm.schedules.families.scan.operator import running_dtype
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.plan import Space, typical

_PIECE_ELEMENTS = 1 << 15  # the least that is worth reading twice, to share a line between threads
_NARROWEST_STRIP, _WIDEST_STRIP = 32, 1024


@dataclass(frozen=True)
class CumulativePlan(LoopPlan):
    in_order: bool = True  # whether the terms of a line must be combined one by one
    strip: int = _WIDEST_STRIP  # strided lines that a task scans together; a multiple of `lanes`

    PLAIN: ClassVar = LoopPlan.PLAIN | {"in_order": True}


def _axes(call: ir.Call, merges: bool = True) -> Axes:
    return Axes(type_shape(call.ty), [int(call.attrs["axis"])], merges)


def _choose(call: ir.Call, target: CpuTarget) -> CumulativePlan:
    axes, kind, dtype = _axes(call), call.attrs["kind"], str(call.ty.dtype)
    lanes, grain = target.lanes(dtype), task_grain(target)
    if not axes.along:
        strip, columns = _WIDEST_STRIP, typical(axes.groups) * typical(axes.width)
        while strip > _NARROWEST_STRIP and columns < strip * target.cores:
            strip //= 2
        return CumulativePlan("neighbouring lines are contiguous", lanes, grain, strip=strip)
    if not is_float(dtype) and (kind in ("sum", "prod") or dtype.endswith("64")):
        return CumulativePlan("scalar integers have no latency to hide", 1, grain, in_order=False)
    if kind in ("max", "min") or (kind, dtype) == ("sum", "float32"):
        reason = "the running value is exact, or far more precise than the result"
        return CumulativePlan(reason, lanes, grain, in_order=False)
    lanes = target.lanes("float64") * (4 if kind == "logaddexp" else 1)
    return CumulativePlan("the order of the terms matters, so a lane takes a line", lanes, grain)


def _space(default: CumulativePlan, call: ir.Call, target: CpuTarget) -> Space[CumulativePlan]:
    return Space(
        default,
        loop_knobs(call, target),
        lambda plan: plan.strip % plan.lanes == 0,
        ordering=() if default.in_order else ("lanes",),
    )


class _Scan:
    """Emits one kernel."""

    def __init__(self, kernel: CpuKernel, plan: CumulativePlan) -> None:
        self.kernel, self.e, self.plan = kernel, kernel.e, plan
        self.source, self.kind = kernel.call.args[0], str(kernel.call.attrs["kind"])
        self.dtype = running_dtype(kernel.call)
        self.identity = vec.number(combiners.identity(self.kind, self.dtype), self.dtype)
        last = [axis - len(kernel.shape) for axis in _axes(kernel.call).row_axes]
        flat = is_flat(kernel.graph, self.source, last) and kernel.padding is None
        self.axes = _axes(kernel.call, flat)

    def emit(self) -> None:
        if not self.axes.along:
            self._across()
        elif self.plan.in_order:
            self._line_per_lane()
        else:
            cut(self.e, self.axes.groups, ix.div(self.axes.width, _PIECE_ELEMENTS), self._along)

    def _combine(self, earlier: Vector, later: Vector) -> Vector:
        e, earlier = self.e, vec.splat(earlier, ix.lane_count(later))
        if self.kind != "logaddexp":
            return e.keep(combiner(self.kind, self.dtype)[0](earlier, later))
        peak = e.keep(vec.maximum(earlier, later))
        ratio = e.keep(functions.exp(e, e.keep(vec.minimum(earlier, later) - peak)))
        total = e.keep(peak + e.keep(functions.libm(e, "log1p", ratio)))
        return e.keep(vec.select(tirx.abs(peak) < vec.like(float("inf"), peak), total, peak))

    def _read(self, at: Index) -> Vector:
        term = vec.splat(self.kernel.read(self.source, at), ix.lane_count(at.flat))
        return self.e.keep(vec.cast(term, self.dtype))

    def _write(self, at: Index, total: Vector) -> None:
        self.kernel.write(at, vec.cast(total, self.kernel.dtype))

    def _across(self) -> None:
        e, axes, plan = self.e, self.axes, self.plan
        strips = e.let(ix.ceil_div(axes.width, plan.strip), "strips")
        cost = ix.mul(axes.steps, ix.min(axes.width, plan.strip))
        with e.tasks(ix.mul(axes.groups, strips), cost, plan.grain) as unit:
            group, start = e.let(ix.div(unit, strips)), ix.mul(ix.mod(unit, strips), plan.strip)
            width = e.let(ix.min(axes.width - start, plan.strip), "width")
            totals = e.local("totals", self.dtype, plan.strip)
            e.for_lanes(width, plan.lanes, lambda slot: e.put(totals, slot, self.identity))
            with e.range(axes.steps, "step") as step:

                def advance(slot: Coord) -> None:
                    at = axes.index(group, step, ix.add(slot, start))
                    total = self._combine(e.keep(e.get(totals, slot)), self._read(at))
                    e.put(totals, slot, total)
                    self._write(at, total)

                e.for_lanes(width, plan.lanes, advance)

    def _line_per_lane(self) -> None:
        e, axes = self.e, self.axes
        lanes = self.plan.lanes if self.kernel.padding is None else 1

        def scan(lines: Index) -> None:
            total = e.register(vec.splat(self.identity, ix.lane_count(lines.flat)))
            with e.range(axes.width, "column") as column:
                at = axes.index(lines.flat, 0, column)
                total.set(self._combine(total.get(), self._read(at)))
                self._write(at, total.get())

        grain = self.plan.grain and max(self.plan.grain // typical(axes.width), lanes)
        for_elements(e, replace(self.plan, lanes=lanes, grain=grain), (axes.groups,), scan)

    def _along(self, pieces: Dim) -> None:
        """Scans contiguous lines. If they are cut, a first pass finds where each piece starts."""
        e, groups = self.e, self.axes.groups
        units, cost = ix.mul(groups, pieces), ix.div(self.axes.width, pieces)
        if is_one(pieces):
            with e.tasks(groups, cost, self.plan.grain) as line:
                self._scan_piece(line, 1, self.identity)
            return
        with e.scratch("starts", self.dtype, units) as starts:
            with e.tasks(units, cost, self.plan.grain) as unit:
                e.put(starts, unit, self._total(unit, pieces))
            with e.range(groups, "line") as line:
                total = e.register(self.identity)
                with e.range(pieces, "piece") as piece:
                    unit = ix.add(ix.mul(line, pieces), piece)
                    own = e.keep(e.get(starts, unit))
                    e.put(starts, unit, total.get())
                    total.set(self._combine(total.get(), own))
            with e.tasks(units, cost, self.plan.grain) as unit:
                self._scan_piece(unit, pieces, e.get(starts, unit))

    def _total(self, unit: Dim, pieces: Dim) -> Vector:
        e, lanes = self.e, self.plan.lanes
        first, vectors = e.share(ix.div(self.axes.width, lanes), ix.mod(unit, pieces), pieces)
        line, start = e.let(ix.div(unit, pieces), "line"), ix.mul(first, lanes)

        def term(column: Coord) -> Vector:
            return self._read(self.axes.index(line, 0, ix.add(column, start)))

        return e.reduce(ix.mul(vectors, lanes), lanes, self.identity, self._combine, term)

    def _scan_piece(self, unit: Dim, pieces: Dim, start: Vector) -> None:
        e, width, lanes = self.e, self.axes.width, self.plan.lanes
        line, piece = e.let(ix.div(unit, pieces), "line"), e.let(ix.mod(unit, pieces), "piece")
        carry, whole = e.register(start, "carry"), e.let(ix.div(width, lanes), "whole")

        def advance(column: Coord) -> None:
            at, count = self.axes.index(line, 0, column), ix.lane_count(column)
            totals = self._scan_lanes(self._read(at))
            self._write(at, self._combine(carry.get(), totals))
            last = totals if count == 1 else e.keep(vec.shuffle([totals], [count - 1]))
            carry.set(self._combine(carry.get(), last))

        with share_of(e, whole, piece, pieces) as number:
            advance(ix.lanes_at(ix.mul(number, lanes), lanes, aligned=True))
        with in_last(e, piece, pieces):
            e.for_lanes(ix.mod(width, lanes), lanes, advance, ix.mul(whole, lanes))

    def _scan_lanes(self, values: Vector) -> Vector:
        """Scans within a vector by Sklansky's method, whose sums of positive terms never fall."""
        count, half = ix.lane_count(values), 1
        while half < count:
            # The upper half of each block takes in the last lane of its lower half.
            lower = [n // half * half - 1 if n & half else n for n in range(count)]
            combined = self._combine(self.e.keep(vec.shuffle([values], lower)), values)
            lanes = [n + count if n & half else n for n in range(count)]
            values, half = self.e.keep(vec.shuffle([values, combined], lanes)), 2 * half
        return values


IMPLEMENTATION = Implementation(
    CumulativePlan, _choose, lambda kernel, plan: _Scan(kernel, plan).emit(), _space
)
