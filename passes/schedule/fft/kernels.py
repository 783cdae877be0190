"""Lowers a Fourier transform to calls of the `fft` family, and chooses their layouts.

That family needs many lines, each short enough for the cache. A long line is therefore folded into
a matrix, and transformed along both of its axes with twiddle factors between: the four-step FFT.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.fourier import Parts, split_pairs, whole_spectrum
from tessera_tvm.ir.builder import dtype, emit, producer, rank, shape
from tessera_tvm.ir.graph import dims, op_name, permutation
from tessera_tvm.ir.types import Dim, Value, is_one, numel, same_shape
from tessera_tvm.passes.rewrite import rewriter
from tessera_tvm.passes.schedule.fft import identities
from tessera_tvm.passes.schedule.fft.tables import kernel_tables, roots_of_unity
from tessera_tvm.schedules.cpu.pieces import TASKS
from tessera_tvm.schedules.families.fft import radices
from tessera_tvm.schedules.families.fft.operators import Layout, Problem, Transform
from tessera_tvm.schedules.plan import typical

_SHORT, _LONG = 512, 4096  # the points below which idle lanes, and idle threads, are accepted


def _pairs_of(parts: Sequence[Value]) -> Value | None:
    """Returns the tensor in which the real and the imaginary part alternate, if there is one."""
    views = (producer(part, "reshape") for part in parts)
    found = (producer(view.args[0], "strided_slice") for view in views if view is not None)
    slices = [call for call in found if call is not None]
    if len(slices) != 2:
        return None
    pairs = slices[0].args[0]
    for part, call in enumerate(slices):
        axes, starts = dims(call.args[1]), dims(call.args[2])
        picks = len(axes) == 1 and same_shape((*axes, *starts), (rank(pairs) - 1, part))
        if not (picks and pairs.same_as(call.args[0])):
            return None
    view = producer(pairs, "reshape")
    is_stored = producer(pairs if view is None else view.args[0], "permute_dims") is None
    return pairs if is_stored and same_shape(shape(pairs), (*shape(parts[0]), 2)) else None


def _consumers(var: ir.Var) -> Iterator[Value | None]:
    """Yields the calls that use a result or its parts, and None for the function's caller."""
    graph = rewriter().graph
    for user in graph.users[var]:
        call = None if user is None else graph.values[user]
        if op_name(call) in ("strided_slice", "reshape"):
            yield from _consumers(user)
        else:
            yield call


def _wants_pairs() -> bool:
    """Tells whether the result that is being lowered is only ever used with its parts together."""
    graph = rewriter().graph
    users = graph.users[rewriter().origin]
    return all(x is None or op_name(graph.values[x]) != "strided_slice" for x in users)


def _wants_transposed() -> bool:
    """Tells whether every consumer swaps the last two axes, as an STFT does."""
    calls = _consumers(rewriter().origin)
    orders = (permutation(x) if op_name(x) == "permute_dims" else (0,) for x in calls)
    return all(order[-1] == len(order) - 2 for order in orders)


def _batched(
    parts: Sequence[Value],
    transform: Transform,
    lines: tuple[Dim, Dim],
    source: Layout,
    result: Layout,
) -> Value:
    """Emits one kernel for `outer` by `inner` lines. Returns its result as the kernel stores it."""
    (outer, inner), of = lines, dtype(parts[0])
    parts = [shapes.reshape(x, source.shape(outer, inner, transform.inputs)) for x in parts]
    tables = kernel_tables(transform, of)
    return emit(Problem(parts, transform, outer, inner, source, result, tables).call())


def _one_kernel(
    parts: Sequence[Value], transform: Transform, axis: int, target: CpuTarget
) -> Value:
    sizes, is_complex = shape(parts[0]), transform.kind != "c2r"
    outer, _, inner = shapes.around(sizes, axis)
    rows = typical(inner) < target.lanes(dtype(parts[0])) and (is_one(inner) or not is_one(outer))
    pairs = _pairs_of(parts) if is_one(inner) or not rows else None
    source, result = Layout(rows, pairs is not None), Layout(rows, is_complex and _wants_pairs())
    lines, stored = (outer, inner), list(range(len(sizes)))  # the result's axes in memory
    if rows:
        lines, stored = (1, numel((outer, inner))), [*stored[:axis], *stored[axis + 1 :], axis]
        parts = [shapes.permute(part, stored) for part in parts]
    many = axis > 0 and typical(sizes[axis - 1]) >= 4 * target.lanes(dtype(parts[0]))
    if many and axis == len(sizes) - 1 and not result.interleaved and _wants_transposed():
        lines, stored = (numel(sizes[:-2]), sizes[-2]), [*stored[:-2], axis, axis - 1]
        result = Layout(rows=False)
    y = _batched(parts if pairs is None else [pairs], transform, lines, source, result)
    labels = stored
    if is_complex:
        labels = [*stored, len(sizes)] if result.interleaved else [len(sizes), *stored]
    logical = (*shapes.replaced(sizes, axis, transform.outputs), 2)
    y = shapes.reshape(y, [logical[label] for label in labels])
    return shapes.permute(y, [labels.index(label) for label in range(len(labels))])


def _twiddled(x: Value, length: int, sign: int) -> Parts:
    """Multiplies the element (j, k) of each complex matrix by the root of unity of `j * k`."""
    exponents = P.mul(shapes.iota(shape(x)[-2], 1), shapes.iota(shape(x)[-1]))
    roots = roots_of_unity(exponents, length, sign, dtype(x))
    return identities.multiply(identities.planes(x), identities.planes(roots))


def _four_step(parts: Sequence[Value], transform: Transform, height: int, pairs: bool) -> Value:
    """Transforms lines as matrices of which one side is `height`. The result is like `FFT`'s."""
    (batch, _), length, sign = shape(parts[0]), transform.length, transform.sign
    width, columns, rows = length // height, Layout(rows=False), Layout(rows=True)
    if {"r2c": height, "c2r": width}.get(transform.kind, 0) % 2:  # an even real step costs half
        height, width = width, height
    first, second = (replace(transform, kind="c2c", length=n) for n in (height, width))
    lines = width
    if transform.kind == "r2c":
        first = replace(first, kind="r2c")
    if transform.kind == "c2r":  # the other columns of the spectrum are conjugates of these
        second = replace(second, kind="c2r")
        lines, whole = (
            second.inputs,
            whole_spectrum(identities.with_real_ends(parts, length), length),
        )
        parts = [
            shapes.narrow(shapes.reshape(x, (batch, height, width)), 2, 0, lines) for x in whole
        ]
    given = _pairs_of(parts)
    source = Layout(rows=False, interleaved=given is not None)
    x = _batched(parts if given is None else [given], first, (batch, lines), source, columns)
    result = Layout(rows=False, interleaved=pairs and transform.kind == "c2c")
    y = _batched(_twiddled(x, length, sign), second, (batch, first.outputs), rows, result)
    if transform.kind == "c2r" or result.interleaved:
        return shapes.reshape(y, (batch, length, 2) if result.interleaved else (batch, length))
    if transform.kind == "c2c":
        return shapes.move_axis(shapes.reshape(y, (2, batch, length)), 0, -1)
    return shapes.stack(_unfolded_half(identities.planes(y), height, length), 2)


def _unfolded_half(spectrum: Parts, height: int, length: int) -> Parts:
    """Returns a real signal's first bins, given the left half of the matrix of all its bins."""
    batch, width, _ = shape(spectrum[0])
    needed, halves = width // 2 + 1, []
    for part, is_imag in zip(spectrum, (False, True), strict=True):
        mirrored = shapes.narrow(R.flip(part, 1), 2, 1, (height - 1) // 2)
        mirrored = R.flip(shapes.narrow(mirrored, 1, 0, needed), 2)
        both = [shapes.narrow(part, 1, 0, needed), R.negative(mirrored) if is_imag else mirrored]
        bins = shapes.reshape(shapes.concat(both, 2), (batch, needed * height))
        halves.append(shapes.narrow(bins, 1, 0, length // 2 + 1))
    return identities.with_real_ends(halves, length)


def _height(length: int) -> int:
    """Returns the largest divisor of a length that does not exceed its square root."""
    return next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)


def _long_complex(parts: Sequence[Value], sign: int) -> Parts:
    length = shape(parts[0])[-1]
    return split_pairs(_four_step(parts, Transform("c2c", length, sign), _height(length), False))


def lower(parts: Sequence[Value], transform: Transform, axis: int, target: CpuTarget) -> Value:
    """Returns the result of an `FFT`, in any shape that has the same order of elements."""
    length, points, lanes = transform.length, transform.points, target.lanes(dtype(parts[0]))
    outer, _, inner = shapes.around(shape(parts[0]), axis)
    if not isinstance(length, int) or typical(inner) >= lanes:
        return _one_kernel(parts, transform, axis, target)
    lines, needed = typical(outer) * inner, 2 * points * target.vector_bytes
    idles = 2 * lines <= lanes and points >= _SHORT
    height, pairs = _height(length), _wants_pairs()
    if height >= lanes:
        splits = idles or needed > target.l2_bytes or (lines < TASKS * lanes and points > _LONG)
    else:  # Bluestein's algorithm gives a length that can be split, at a higher cost
        splits = (idles or needed > 4 * target.l2_bytes) and radices.factorize(points) is None
    if not splits:
        return _one_kernel(parts, transform, axis, target)
    flat = [shapes.move_axis(x, axis, -1) for x in parts]
    flat = [shapes.reshape(x, (numel((outer, inner)), transform.inputs)) for x in flat]
    if height >= lanes:
        y = _four_step(flat, transform, height, pairs)
    else:
        padded = radices.convolution_length(length)
        convolve = partial(identities.bluestein, padded=padded, complete=_long_complex)
        y = shapes.stack(identities.by_complex_transform(flat, transform, convolve), 2)
    if is_one(inner):
        return y
    return shapes.swap_axes(shapes.reshape(y, (outer, inner, *shape(y)[1:])), 1, 2)
