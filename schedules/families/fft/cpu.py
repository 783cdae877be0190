"""The CPU kernel of `BATCHED_FFT`. A task loads a vector of lines, transforms them and stores them.

A real transform of even length is a complex one of half the length, on pairs of samples. A length
with a large prime factor is a convolution with a chirp, by Bluestein's algorithm. For a symbolic
length, the kernel makes both choices as it runs.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from tvm import tirx

from tessera_tvm.ir.types import Dim, type_shape
from tessera_tvm.schedules.common import Emitter, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, with_loop_plan
from tessera_tvm.schedules.families.fft.butterflies import Complex
from tessera_tvm.schedules.families.fft.lines import Lines
from tessera_tvm.schedules.families.fft.operators import Problem, Transform
from tessera_tvm.schedules.families.fft.passes import Passes, Workspace

_ON_STACK = 4096  # elements; with fewer, allocating would take a part of the time
_COST_PER_POINT = 8  # in elements of an elementwise kernel


def _unless_zero(e: Emitter, flag: Dim) -> Iterator[None]:
    """Yields once, in a branch that is taken if `flag` is positive, or never if it is a plain 0."""
    if not isinstance(flag, int):
        with e.when(flag > 0):
            yield
    elif flag:
        yield


class _Task:
    """The steps that transform the lines in a workspace."""

    def __init__(self, kernel: CpuKernel, problem: Problem, work: Workspace) -> None:
        self.e, self._work, self._problem = kernel.e, work, problem
        self.passes = Passes(kernel, problem, work.lanes)
        self._length = problem.transform.length
        self._points = self.e.let(problem.transform.points, "points")
        self._is_odd = ix.mod(self._length, 2)
        self._zero = Complex(*[vec.splat(vec.number(0, kernel.dtype), work.lanes)] * 2)

    def _real_twiddle(self, k: Dim) -> Complex:
        root = self.passes.entry(self._problem.tables.real_twiddles, k)
        return root if self._problem.transform.sign < 0 else root.conjugate()

    def clear(self) -> None:
        """Zeroes the imaginary parts that loading a real signal of odd length leaves alone."""
        self._work[0] = self._zero  # for an empty signal
        for _ in _unless_zero(self.e, self._is_odd):
            with self.e.range(self._points, "k") as k:
                self._work[k] = self._zero

    def merge_spectrum(self) -> None:
        """Turns half of a real signal's spectrum into that of the signal as the passes give it."""
        e, work, points = self.e, self._work, self._points
        work[0] = work[0].real_part()
        for _ in _unless_zero(e, self._is_odd):
            with e.range(ix.div(points, 2), "k") as k:
                work[points - 1 - k] = work[k + 1].conjugate()
        for _ in _unless_zero(e, 1 - self._is_odd):
            work[points] = work[points].real_part()
            with e.range(ix.div(points, 2) + 1, "k") as k:
                a, b = work[k], work[points - k].conjugate()
                root = self._real_twiddle(k)
                even, odd = (a + b).kept(e), ((a - b).kept(e) * root).kept(e)
                work[points - k] = Complex(even.real + odd.imag, odd.real - even.imag)
                work[k] = even.plus_i_times(odd)

    def split_spectrum(self) -> None:
        """Turns the spectrum that the passes leave into half of the real signal's."""
        e, work, points, position = self.e, self._work, self._points, self.passes.position
        first = work[0]
        work[0] = first.real_part()
        for _ in _unless_zero(e, 1 - self._is_odd):
            work[0] = Complex(first.real + first.imag, self._zero.imag)
            work[position(points)] = Complex(first.real - first.imag, self._zero.imag)
            with e.range(ix.div(points, 2), "k") as k:
                low, high = position(k + 1), position(points - 1 - k)
                a, b = work[low].scaled(0.5).kept(e), work[high].scaled(0.5).kept(e).conjugate()
                root = self._real_twiddle(k + 1)
                even, odd = (a + b).kept(e), ((a - b).kept(e) * root).kept(e)
                work[high] = even.plus_i_times(odd).conjugate()
                work[low] = even.plus_i_times(odd, -1)

    def transform(self) -> None:
        """Leaves bin `k` of the complex transform at the point `passes.position(k)`."""
        e, passes, tables = self.e, self.passes, self._problem.tables
        work = replace(self._work, swapped=self._problem.transform.sign > 0)
        if tables.chirp is None:
            return passes.run(work)
        points, padded = self._points, self._problem.padded
        convolves = ix.min(type_shape(tables.chirp.ty)[1], 1)
        for _ in _unless_zero(e, convolves):
            with e.range(points, "k") as k:
                work[k] *= passes.entry(tables.chirp, k)
            with e.range(padded - points, "k") as k:
                work[points + k] = self._zero
        # The inverse transform is the forward one between conjugations, so both share their code.
        second = work.after(padded + 1)
        with e.range(1 + convolves, "round") as inverse:
            passes.run(work.after(inverse * (padded + 1)))
            with e.range(padded * (convolves - inverse), "k") as k:
                product = work[passes.position(k)] * passes.entry(tables.response, k)
                second[k] = product.conjugate()
        with e.range(points * convolves, "k") as k:
            at = passes.position(k)
            work[at] = second[at].conjugate() * passes.entry(tables.chirp, k)


def _scale(e: Emitter, transform: Transform, dtype: str) -> Vector | None:
    if not transform.norm:
        return None
    length = e.keep(vec.cast(ix.expr(transform.length), "float64"))
    divisor = length if transform.norm == 2 else tirx.sqrt(length)
    return e.keep(vec.cast(vec.like(1, divisor) / divisor, dtype), "scale")


def _allocate(kernel: CpuKernel, size: Dim) -> AbstractContextManager[tirx.Buffer]:
    if isinstance(size, int) and size <= _ON_STACK:
        return nullcontext(kernel.e.local("work", kernel.dtype, size))
    return kernel.e.scratch("work", kernel.dtype, size)


def emit(kernel: CpuKernel, plan: LoopPlan) -> None:
    e, problem = kernel.e, Problem.of(kernel.call)
    kind, lanes = problem.transform.kind, plan.lanes
    if isinstance(problem.inner, int):
        lanes = min(lanes, 1 << (problem.inner - 1).bit_length())
    groups = ix.mul(problem.outer, ix.ceil_div(problem.inner, lanes))
    with (
        e.tasks(groups, _COST_PER_POINT * lanes * problem.padded, plan.grain) as group,
        _allocate(kernel, lanes * problem.workspace) as array,
    ):
        work = Workspace(e, array, lanes)
        task, lines = _Task(kernel, problem, work), Lines(kernel, problem, work, group)
        if kind == "r2c":
            task.clear()
        lines.load()
        if kind == "c2r":
            task.merge_spectrum()
        task.transform()
        if kind == "r2c":
            task.split_spectrum()
        lines.store(task.passes.position, _scale(e, problem.transform, kernel.dtype))


IMPLEMENTATION = with_loop_plan(emit)
