"""The passes of a mixed-radix FFT by decimation in frequency, in place in a task's workspace.

Each lane holds a different line, so no pass shuffles lanes and each twiddle factor is a broadcast.
The bins end up in digit-reversed order, which whoever reads them undoes through a table.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvm import tirx

from tessera_tvm.ir.types import Dim, Value
from tessera_tvm.schedules.common import Coord, Emitter, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.fft import radices
from tessera_tvm.schedules.families.fft.butterflies import Complex, butterfly
from tessera_tvm.schedules.families.fft.operators import Problem

_LARGEST_STATIC = 13  # the largest radix that is unrolled if the length is known to have it


@dataclass(frozen=True)
class Workspace:
    """An array of points. Point `k` is the vectors in the slots `2 * k` and `2 * k + 1`."""

    e: Emitter
    array: tirx.Buffer
    lanes: int
    start: Dim = 0
    swapped: bool = False  # exchanging the parts turns a forward transform into the inverse

    @property
    def _parts(self) -> tuple[int, int]:
        return (1, 0) if self.swapped else (0, 1)

    def slot(self, number: Dim) -> Coord:
        return ix.lanes_at(ix.add(self.start, ix.mul(number, self.lanes)), self.lanes)

    def after(self, points: Dim) -> Workspace:
        return replace(self, start=self.e.let(ix.first(self.slot(2 * points)), "start"))

    def __getitem__(self, k: Dim) -> Complex:
        parts = (self.e.get(self.array, self.slot(2 * k + part)) for part in self._parts)
        return Complex(*parts).kept(self.e)

    def __setitem__(self, k: Dim, value: Complex) -> None:
        for part, vector in zip(self._parts, (value.real, value.imag), strict=True):
            self.e.put(self.array, self.slot(2 * k + part), vector)


class Passes:
    """Emits the forward complex transform of `problem.padded` points."""

    def __init__(self, kernel: CpuKernel, problem: Problem, lanes: int) -> None:
        self.e, self._kernel, self._problem, self._lanes = kernel.e, kernel, problem, lanes

    def entry(self, table: Value, k: Dim) -> Complex:
        """Broadcasts an entry of a complex table to all lanes."""
        parts = (self._kernel.read(table, (part, k)) for part in (0, 1))
        return Complex(*(vec.splat(part, self._lanes) for part in parts))

    def position(self, k: Dim) -> Dim:
        """Returns the point at which the passes leave bin `k`."""
        return self.e.let(self._kernel.read(self._problem.tables.order, (k,)), "position")

    def run(self, work: Workspace) -> None:
        span = self._problem.padded
        if not isinstance(span, int):
            return self._run_from_table(work)
        for radix in radices.factorize(span) or ():
            (self._unrolled if radix <= _LARGEST_STATIC else self._looped)(work, radix, span)
            span //= radix

    def _run_from_table(self, work: Workspace) -> None:
        e = self.e
        left, step = e.register(self._problem.padded, "span"), e.register(ix.expr(0), "step")
        with e.loop_while(left.get() > 1):
            radix = e.let(self._kernel.read(self._problem.tables.radices, (step.get(),)), "radix")
            span = e.let(left.get(), "span")
            for known in radices.UNROLLED:
                with e.when(vec.equal(radix, known)):
                    self._unrolled(work, known, span)
            with e.when(tirx.all(*(tirx.NE(radix, ix.expr(x)) for x in radices.UNROLLED))):
                self._looped(work, radix, span)
            left.set(ix.div(span, radix))
            step.set(step.get() + 1)

    @contextmanager
    def _butterflies(
        self, work: Workspace, radix: Dim, span: Dim
    ) -> Iterator[tuple[Workspace, Dim, Dim]]:
        """Loops over a pass. Yields a butterfly's points, their stride, and its twiddles' step."""
        e = self.e
        stride = e.let(ix.div(span, radix), "stride")
        blocks = e.let(ix.div(self._problem.padded, span), "blocks")
        with e.range(blocks, "block") as block, e.range(stride, "j") as j:
            yield work.after(ix.add(ix.mul(block, span), j)), stride, e.let(ix.mul(j, blocks))

    def _twiddled(self, value: Complex, exponent: Dim) -> Complex:
        if isinstance(exponent, int) and exponent == 0:
            return value
        return value * self.entry(self._problem.tables.twiddles, exponent)

    def _unrolled(self, work: Workspace, radix: int, span: Dim) -> None:
        with self._butterflies(work, radix, span) as (points, stride, turn):
            values = [points[ix.mul(q, stride)] for q in range(radix)]
            for q, value in enumerate(butterfly(self.e, values)):
                points[ix.mul(q, stride)] = self._twiddled(value, ix.mul(turn, q) if q else 0)

    def _looped(self, work: Workspace, radix: Dim, span: Dim) -> None:
        """Emits a pass of any odd radix, with loops in place of a `butterfly`."""
        e, lanes, half = self.e, self._lanes, ix.div(radix, 2)
        size = 2 * lanes * (half if isinstance(half, int) else radices.LARGEST // 2)
        sums = Workspace(e, e.local("sums", self._kernel.dtype, size), lanes)
        differences = Workspace(e, e.local("differences", self._kernel.dtype, size), lanes)
        a, b = (Workspace(e, e.local(x, self._kernel.dtype, 2 * lanes), lanes) for x in "ab")
        root_step = e.let(ix.div(self._problem.padded, radix), "root_step")
        with self._butterflies(work, radix, span) as (points, stride, turn):
            a[0] = first = points[0]
            with e.range(half, "q") as q:
                low, high = points[(q + 1) * stride], points[(radix - 1 - q) * stride]
                sums[q], differences[q] = low + high, low - high
                a[0] += low + high
            points[0] = a[0]
            with e.range(half, "k") as k:
                a[0], b[0] = first, Complex(*[vec.like(0, first.real)] * 2)
                exponent = e.register(ix.expr(0), "exponent")
                with e.range(half, "q") as q:
                    ahead = e.let(exponent.get() + k + 1, "ahead")
                    exponent.set(vec.select(ahead < radix, ahead, ahead - radix))
                    root = self.entry(self._problem.tables.twiddles, exponent.get() * root_step)
                    a[0] += sums[q].scaled(root.real)
                    b[0] += differences[q].scaled(root.imag)
                for q, sign in ((k + 1, 1), (radix - 1 - k, -1)):
                    value = a[0].plus_i_times(b[0], sign).kept(e)
                    points[q * stride] = self._twiddled(value, ix.mul(turn, q))
