"""The `tessera.grid_sample` operator, and its reference."""

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from tvm import ir, relax
from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype, emit, scalar, shape, size_tensor
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import (
    Dim,
    Shape,
    Value,
    is_empty,
    numel,
    tensor_type,
    type_shape,
)
from tessera_tvm.schedules.common import ix


class Tap(NamedTuple):
    """The pixel that each (batch, point) reads along one axis, as a float, and its weight."""

    position: Value
    weight: Value | None = None


def image_sizes(call: ir.Call) -> tuple[Dim, Dim, Shape]:
    """Returns the batch size, the channels and the spatial sizes of a call's image."""
    batch, *rest = type_shape(call.args[0].ty)
    if call.attrs["channels_last"]:
        return batch, rest[-1], tuple(rest[:-1])
    return batch, rest[0], tuple(rest[1:])


def _result_type(call: ir.Call) -> relax.TensorType:
    (batch, channels, _), points = image_sizes(call), type_shape(call.args[1].ty)[1]
    sizes = (points, channels) if call.attrs["channels_last"] else (channels, points)
    return tensor_type((batch, *sizes), str(call.args[0].ty.dtype))


OPERATOR = Operator("grid_sample", _result_type)


def sample_taps(x: Value, taps: Sequence[Sequence[Tap]]) -> Value:
    """Sums the weighted pixels at every choice of a tap for each axis, as (batch, channel, point).

    A pixel outside the image is 0. Without weights, each axis has one tap. Two taps must be
    neighbours.
    """
    operands = [value for axis in taps for tap in axis for value in tap if value is not None]
    return OPERATOR(x, *operands, channels_last=False)


def taps_of(call: ir.Call) -> list[list[Tap]]:
    operands, axes = list(call.args[1:]), call.args[0].ty.ndim - 2
    if len(operands) == axes:
        return [[Tap(position)] for position in operands]
    taps, count = list(map(Tap, operands[::2], operands[1::2])), len(operands) // (2 * axes)
    return [taps[n : n + count] for n in range(0, len(taps), count)]


def corner_count(call: ir.Call) -> int:
    return numel(map(len, taps_of(call)))


def drops_outside_weights(call: ir.Call) -> bool:
    """Tells whether a NaN weight outside the image is ignored, as in PyTorch's 3-D kernel alone."""
    return bool(call.args[0].ty.ndim == 5)


def reference(call: ir.Call) -> Value:
    assert not call.attrs["channels_last"]  # only a call that has a kernel is given that layout
    x, (batch, channels, lengths) = call.args[0], image_sizes(call)
    real, line = dtype(call.args[1]), (batch, 1, shape(call.args[1])[1])
    if is_empty(shape(x)) or is_empty(line):
        return R.zeros(shape(call), dtype(x))
    flat, zero = emit(R.reshape(x, [numel(shape(x))])), scalar(0, real)
    planes = R.arange(ix.expr(0), ix.expr(batch * channels), ix.expr(1), "int64")
    terms = []
    for corner in itertools.product(*taps_of(call)):
        index, tests = R.reshape(planes, (batch, channels, 1)), []
        for tap, length in zip(corner, lengths, strict=True):
            size, position = R.reshape(size_tensor([length]), ()), R.reshape(tap.position, line)
            below = R.less(position, R.astype(size, real))
            tests.append(R.logical_and(R.greater_equal(position, zero), below))
            pixel = R.astype(R.where(tests[-1], position, zero), "int64")
            index = R.add(R.multiply(index, size), pixel)
        inside = emit(reduce(R.logical_and, tests))
        term = R.where(inside, R.take(flat, index, 0, "clip"), scalar(0, dtype(x)))
        if corner[0].weight is not None:
            weight = reduce(R.multiply, (R.reshape(tap.weight, line) for tap in corner))
            weight = R.where(inside, weight, zero) if drops_outside_weights(call) else weight
            term = R.multiply(term, weight)
        terms.append(emit(term))
    return reduce(R.add, terms)
