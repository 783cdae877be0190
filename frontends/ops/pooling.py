"""Pooling over the spatial axes of (batch, channel, *spatial), with fixed or adaptive windows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from tvm.relax import op as R

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.padding import pad
from tessera_tvm.frontends.ops.positions import along, within
from tessera_tvm.frontends.ops.shapes import align, iota, permute, reshape
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.types import Dim, Value, highest, is_static, lowest, numel, simplify
from tessera_tvm.schedules.common.movement import WINDOWS
from tessera_tvm.schedules.families.resample import OPERATOR as RESAMPLE

_ByRank = dict[int, Callable[..., Value]]  # Relax operators, by the number of spatial axes
_MAX = {1: R.nn.max_pool1d, 2: R.nn.max_pool2d, 3: R.nn.max_pool3d}
_AVERAGE = {1: R.nn.avg_pool1d, 2: R.nn.avg_pool2d, 3: R.nn.avg_pool3d}


@dataclass(frozen=True)
class Window:
    """The geometry of a sliding window along one axis. `before` and `after` are the padding."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0
    ceil_mode: bool = False

    @property
    def reach(self) -> int:
        """The number of input positions from the window's first tap to its last."""
        return (self.size - 1) * self.dilation + 1

    def overhang(self, length: Dim) -> Dim:
        """Returns the end padding with which floor mode gives as many windows as this mode does."""
        if not self.ceil_mode:
            return self.after
        # A last, partial window counts only if it starts before the padding at the end.
        most = min(self.after + self.stride - 1, self.reach - 1)
        if not is_static((length, self.before)):
            return most
        return max(most - (length + self.before + most - self.reach) % self.stride, 0)

    def count(self, length: Dim) -> Dim:
        """Returns the number of windows along an axis."""
        spare = length + self.before + self.overhang(length) - self.reach
        return simplify(spare // self.stride + 1)

    def positions(self, length: Dim) -> Value:
        """Returns the input position of each (window, tap), which may lie outside the input."""
        starts = P.sub(P.mul(iota(self.count(length)), self.stride), self.before)
        return P.add(along(starts, 0, 2), P.mul(iota(self.size), self.dilation))


def window_taps(x: Value, windows: Sequence[Window], fill: float) -> Value:
    """Replaces each spatial axis of `x` by its windows and their taps. Padding reads as `fill`."""
    pairs = zip(windows, shape(x := emit(x))[2:], strict=True)
    x = pad(x, [(w.before, w.overhang(n)) for w, n in pairs], value=fill)
    for i, w in enumerate(windows):
        x = emit(WINDOWS(x, axis=2 + 2 * i, size=w.size, step=w.stride, dilation=w.dilation))
    return x


def max_pool(x: Value, windows: Sequence[Window]) -> Value:
    return _emit_pool(_MAX, emit(x), windows, lowest(dtype(x)))


def max_pool_indices(x: Value, windows: Sequence[Window]) -> Value:
    """Returns the offset of each maximum in its plane: the first of equals, or the last NaN."""
    positions = [w.positions(n) for w, n in zip(windows, shape(x)[2:], strict=True)]
    return _argmax(x, window_taps(x, windows, lowest(dtype(x))), positions, max_pool(x, windows))


def sum_pool(x: Value, windows: Sequence[Window]) -> Value:
    return average_pool(x, windows, divisor=1)


def average_pool(
    x: Value, windows: Sequence[Window], count_padding: bool = True, divisor: int | None = None
) -> Value:
    """Averages each window. The divisor never counts what ceil mode adds beyond the padding."""
    x = emit(x)
    if divisor is not None:
        volume = math.prod(window.size for window in windows)
        mean = _emit_pool(_AVERAGE, P.widen(x), windows, 0)
        return P.cast(P.mul(mean, volume / divisor), dtype(x))
    factors = []
    for axis, (window, length) in enumerate(zip(windows, shape(x)[2:], strict=True), 2):
        start, stop = (-window.before, length + window.after) if count_padding else (0, length)
        margins = (window.before + start, length + window.overhang(length) - stop)
        if not all(isinstance(m := simplify(margin), int) and m <= 0 for margin in margins):
            counted = P.cast(within(window.positions(length), start, stop), "float64")
            factors.append(along(P.div(window.size, R.sum(counted, [1])), axis, rank(x)))
    if not factors:
        return _emit_pool(_AVERAGE, x, windows, 0)
    mean = _emit_pool(_AVERAGE, P.widen(x), windows, 0)
    return P.cast(P.mul(mean, reduce(P.mul, factors)), dtype(x))


def adaptive_average_pool(x: Value, sizes: Sequence[Dim]) -> Value:
    x = emit(x)
    if all(isinstance(size, int) and size == 1 for size in sizes):
        return emit(R.mean(x, list(range(2, rank(x))), keepdims=True))
    if windows := _equivalent_windows(x, sizes):
        return average_pool(x, windows)
    y = P.widen(x)
    for axis, size in enumerate(sizes, 2):
        positions, valid = _adaptive_taps(shape(x)[axis], size)
        ones = P.cast(valid, dtype(y))
        total = RESAMPLE(y, P.where(valid, positions, -1), ones, axis=axis, skips=True)
        y = P.div(total, along(R.sum(ones, [1]), axis, rank(x)))
    return P.cast(y, dtype(x))


def adaptive_max_pool(x: Value, sizes: Sequence[Dim]) -> Value:
    x = emit(x)
    if windows := _equivalent_windows(x, sizes):
        return max_pool(x, windows)
    for axis, size in enumerate(sizes, 2):
        positions, _ = _adaptive_taps(shape(x)[axis], size)
        x = emit(RESAMPLE(x, positions, axis=axis, skips=False))
    return x


def adaptive_max_pool_indices(x: Value, sizes: Sequence[Dim]) -> Value:
    taps = x = emit(x)
    if windows := _equivalent_windows(x, sizes):
        return max_pool_indices(x, windows)
    positions = [_adaptive_taps(*pair)[0] for pair in zip(shape(x)[2:], sizes, strict=True)]
    for i, table in enumerate(positions):
        taps = emit(R.take(taps, table, 2 + 2 * i, "clip"))
    return _argmax(x, taps, positions, adaptive_max_pool(x, sizes))


def _emit_pool(operators: _ByRank, x: Value, windows: Sequence[Window], fill: float) -> Value:
    if len(windows) not in operators:
        message = f"pooling over {len(windows)} axes is not supported, only over 1 to 3"
        raise ModelImportError(message, code="E_UNSUPPORTED_OP")
    pads = [(w.before, w.overhang(n)) for w, n in zip(windows, shape(x)[2:], strict=True)]
    flat = [before for before, _ in pads] + [after for _, after in pads]
    if not is_static(flat):
        x, flat = pad(x, pads, value=fill), [0] * len(flat)
    sizes, strides, dilations = zip(*((w.size, w.stride, w.dilation) for w in windows), strict=True)
    return emit(operators[len(windows)](x, sizes, strides, flat, dilations, False, True))


def _equivalent_windows(x: Value, sizes: Sequence[Dim]) -> list[Window]:
    """Returns fixed windows that equal the adaptive ones, or an empty list if there are none."""
    pairs = list(zip(shape(x)[2:], sizes, strict=True))
    if all(is_static((n, size)) and size and n % size == 0 for n, size in pairs):
        return [Window(n // size, n // size) for n, size in pairs]
    return []


def _adaptive_taps(length: Dim, size: Dim) -> tuple[Value, Value]:
    """Returns each (window, tap)'s input position and validity. Spare taps repeat the last."""
    index = along(iota(size), 0, 2)
    start = P.floor_div(P.mul(index, length), size)
    last = P.floor_div(P.sub(P.mul(P.add(index, 1), length), 1), size)
    positions = P.add(start, iota(simplify((length + size - 1) // size + 1)))
    return P.minimum(positions, last), P.le(positions, last)


def _argmax(x: Value, taps: Value, positions: Sequence[Value], best: Value) -> Value:
    """Finds `best` among the `taps` of `x`, which has a (window, tap) pair for each spatial axis.

    Each tap gets a score, which is highest for the last NaN and then for the first maximum.
    """
    lengths, count = shape(x)[2:], len(positions)
    area = numel(lengths)
    flat, valid = P.cast(0, "int64"), P.cast(True, "bool")
    for i, (table, length) in enumerate(zip(positions, lengths, strict=True)):
        sizes: list[Dim] = [1] * (2 + 2 * count)
        sizes[2 + count + i], sizes[i] = shape(table)
        table = reshape(permute(table, (1, 0)), sizes)
        flat = P.add(P.mul(flat, length), table)
        valid = R.logical_and(valid, within(table, 0, length))
    narrow = "int32" if isinstance(area, int) and 2 * area <= highest("int32") else "int64"
    scores = P.cast(P.where(valid, P.sub(area - 1, flat), -1), narrow)
    # With the taps outermost, the reduction's vectors run across windows.
    taps = permute(taps, (*range(3, 2 + 2 * count, 2), 0, 1, *range(2, 2 + 2 * count, 2)))
    taps = align(taps, (*shape(taps)[:count], *shape(best)))
    scores = align(scores, shape(taps))
    found = P.where(P.eq(taps, best), scores, -1)
    top = R.max(
        P.where(R.not_equal(taps, taps), P.sub(2 * area - 1, scores), found), [*range(count)]
    )
    top = P.cast(top, "int64")
    return P.where(P.lt(top, area), P.sub(area - 1, top), P.sub(top, area))
