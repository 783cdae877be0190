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
from tessera_tvm.frontends.ops.shapes import iota
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.types import Dim, Value, highest, is_static, lowest, simplify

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

    def positions(self, length: Dim) -> Value:
        """Returns the input position of each (window, tap), which may lie outside the input."""
        count = (length + self.before + self.overhang(length) - self.reach) // self.stride + 1
        starts = P.sub(P.mul(iota(simplify(count)), self.stride), self.before)
        return P.add(along(starts, 0, 2), P.mul(iota(self.size), self.dilation))


def max_pool(x: Value, windows: Sequence[Window]) -> Value:
    return _emit_pool(_MAX, emit(x), windows, lowest(dtype(x)))


def max_pool_indices(x: Value, windows: Sequence[Window]) -> Value:
    """Returns the offset of each maximum in its plane: the first of equals, or the last NaN."""
    lengths = shape(x)[2:]
    taps = [window.positions(n) for window, n in zip(windows, lengths, strict=True)]
    return _argmax(x, [(p, within(p, 0, n)) for p, n in zip(taps, lengths, strict=True)])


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
        taps = P.where(along(valid, axis, rank(x) + 1), R.take(y, positions, axis, "clip"), 0)
        count = R.sum(P.cast(valid, dtype(y)), [1])
        y = P.div(R.sum(taps, [axis + 1]), along(count, axis, rank(x)))
    return P.cast(y, dtype(x))


def adaptive_max_pool(x: Value, sizes: Sequence[Dim]) -> Value:
    x = emit(x)
    if windows := _equivalent_windows(x, sizes):
        return max_pool(x, windows)
    for axis, size in enumerate(sizes, 2):
        positions, _ = _adaptive_taps(shape(x)[axis], size)
        x = emit(R.max(R.take(x, positions, axis, "clip"), [axis + 1]))
    return x


def adaptive_max_pool_indices(x: Value, sizes: Sequence[Dim]) -> Value:
    return _argmax(x, [_adaptive_taps(*pair) for pair in zip(shape(x)[2:], sizes, strict=True)])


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


def _argmax(x: Value, taps: Sequence[tuple[Value, Value]]) -> Value:
    lengths, full_rank = shape(x)[2:], 2 + 2 * len(taps)
    flat, valid = P.cast(0, "int64"), P.cast(True, "bool")
    for i, (positions, inside) in enumerate(taps):
        x = emit(R.take(x, positions, 2 + 2 * i, "clip"))
        flat = P.add(P.mul(flat, lengths[i]), along(positions, 2 + 2 * i, full_rank))
        valid = R.logical_and(valid, along(inside, 2 + 2 * i, full_rank))
    axes = list(range(3, full_rank, 2))
    best = R.max(P.where(valid, x, lowest(dtype(x))), axes, keepdims=True)
    first = R.min(P.where(R.logical_and(valid, P.eq(x, best)), flat, highest("int64")), axes)
    last_nan = emit(R.max(P.where(R.logical_and(valid, R.not_equal(x, x)), flat, -1), axes))
    return P.where(P.lt(last_nan, 0), first, last_nan)
