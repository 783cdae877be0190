"""Factors a length into the radices of the passes: in Python, or for a symbolic one in a kernel."""

import numpy as np
from tvm import tirx

from tessera_tvm.ir.builder import read_sizes, size_tensor
from tessera_tvm.ir.loops import Loops, Variable, custom_kernel, load
from tessera_tvm.ir.types import Dim, Value, as_expr
from tessera_tvm.schedules.common import ix, vec

UNROLLED = (2, 3, 4, 5, 8)  # the radices that always have straight-line code
LARGEST = 97  # for a larger prime, Bluestein's algorithm takes fewer operations
_ODD_PARTS = (1, 3, 5)  # a padded length is one of these times a power of two
_MAX_PASSES = 64
# Radix 8 takes over from 4 when one of these powers of two is left. At a longer stride, its points
# would fill a set of the L1 cache.
_EIGHTS = (8, 64)


def factorize(points: int) -> list[int] | None:
    """Returns the radix of each pass, or None if a prime factor is too large."""
    radices = []
    while (power := points & -points) > 1:
        radices.append(8 if power in _EIGHTS else min(power, 4))
        points //= radices[-1]
    for radix in range(3, LARGEST + 1, 2):
        while points % radix == 0:
            radices.append(radix)
            points //= radix
    return radices if points == 1 else None


def convolution_length(points: int) -> int:
    """Returns a length with small factors that is enough for Bluestein's convolution."""
    return min(odd << ((2 * points - 2) // odd).bit_length() for odd in _ODD_PARTS)


def digit_reversal(radices: list[int]) -> np.ndarray:
    """Returns the position at which the passes leave each bin, and then the next free position."""
    order = np.arange(np.prod(radices, dtype=np.int64)).reshape(radices).T
    return np.append(order, order.size)


def _write_factors(loops: Loops, points: Dim, radices: tirx.Buffer) -> Dim:
    """Writes the loops of `factorize`. Returns what is left of `points`, which is 1 on success."""
    rest, count = Variable(loops, "rest", points), Variable(loops, "count", 0)

    def divide_out(radix: Dim) -> None:
        loops.store(radices, radix, count.get())
        rest.set(ix.div(rest.get(), radix))
        count.set(count.get() + 1)

    with loops.loop_while(vec.equal(ix.mod(rest.get(), 2), 0)):
        power = loops.let(rest.get() & (0 - rest.get()), "power")
        takes_eight = tirx.any(*(vec.equal(power, x) for x in _EIGHTS))
        divide_out(loops.let(vec.select(takes_eight, 8, ix.min(power, 4)), "radix"))
    with (
        loops.range(LARGEST // 2) as i,
        loops.loop_while(vec.equal(ix.mod(rest.get(), 3 + 2 * i), 0)),
    ):
        divide_out(3 + 2 * i)
    return rest.get()


def _write_plan(loops: Loops, given: tirx.Buffer, sizes: tirx.Buffer, radices: tirx.Buffer) -> None:
    points = loops.let(load(given, 0), "points")
    left = loops.let(_write_factors(loops, points, radices), "left")
    loops.store(sizes, points, 0)
    loops.store(sizes, as_expr(0), 1)
    with loops.when(left > 1):
        best = Variable(loops, "best", 8 * points)
        for odd in _ODD_PARTS:
            length = Variable(loops, "length", odd)
            with loops.loop_while(length.get() < 2 * points - 1):
                length.set(2 * length.get())
            best.set(ix.min(best.get(), length.get()))
        _write_factors(loops, best.get(), radices)
        loops.store(sizes, best.get(), 0)
        loops.store(sizes, as_expr(1), 1)


def _write_digit_reversal(loops: Loops, radices: tirx.Buffer, order: tirx.Buffer) -> None:
    length = order.shape[0] - 1
    span, done = Variable(loops, "span", length), Variable(loops, "done", 1)
    step = Variable(loops, "step", 0)
    loops.store(order, as_expr(0), 0)
    loops.store(order, length, length)
    with loops.loop_while(span.get() > 1):
        radix, known = loops.let(load(radices, step.get()), "radix"), loops.let(done.get(), "known")
        span.set(ix.div(span.get(), radix))
        with loops.range(radix - 1, "digit") as digit, loops.range(known) as i:
            position = load(order, i) + (digit + 1) * span.get()
            loops.store(order, position, (digit + 1) * known + i)
        done.set(known * radix)
        step.set(step.get() + 1)


def factorize_at_run_time(points: Dim) -> tuple[Dim, Dim, Value, Value]:
    """Returns the padded length, 1 if it was padded or else 0, the radices and the bins' order."""
    results = [((2,), "int64"), ((_MAX_PASSES,), "int64")]
    sizes, radices = custom_kernel("fft_radices", [size_tensor([points])], results, _write_plan)
    padded, is_padded = tirx.Var("padded", "int64"), tirx.Var("is_padded", "int64")
    read_sizes(sizes, [padded, is_padded])
    results = [((padded + 1,), "int64")]
    (order,) = custom_kernel("fft_order", [radices], results, _write_digit_reversal)
    return padded, is_padded, radices, order
