"""Converts convolutional networks to a channels-last layout.

Each convolution and pool is wrapped in transposes. The transpose after it then sinks through the
operators that work in any layout, until it cancels against the next one or reaches an output. It
sinks through data movement only if it may still cancel, and is otherwise done there.
"""

import itertools
import math

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir.builder import emit, rank, shape
from tessera_tvm.ir.graph import dims, op_name, reduced_axes, with_args
from tessera_tvm.ir.ops import shape_operand
from tessera_tvm.ir.types import Shape, Value, is_empty, is_one, matching_axes, numel
from tessera_tvm.ir.windows import CONVOLUTIONS, POOLS, Window, channels_last
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.passes.schedule.sinking import (
    Order,
    channels_last_order,
    feeds_convolution,
    in_order,
    may_cancel,
    restored,
    stored_order,
)
from tessera_tvm.schedules.common import elementwise, movement
from tessera_tvm.schedules.dispatch import family_of
from tessera_tvm.schedules.families import resample
from tessera_tvm.schedules.families.grid_sample import operator as grid_sample
from tessera_tvm.schedules.plan import typical

_MANY_CHANNELS = 8


@rule(*CONVOLUTIONS, *POOLS)
def window_channels_last(call: ir.Call) -> Value | None:
    window = Window.of(call)
    wanted, filters = f"N{window.names}C", f"{window.names}IO"
    if op_name(call) in POOLS:
        settled = window.channels_last or stored_order(call.args[0]) != channels_last_order(
            rank(call)
        )
    else:
        settled = window.channels_last and call.attrs.kernel_layout == filters
    if settled or family_of(call, context().target) is None:
        return None
    operands = [R.permute_dims(call.args[0], [window.layout.index(name) for name in wanted])]
    if op_name(call) in CONVOLUTIONS:
        order = [call.attrs.kernel_layout.index(name) for name in filters]
        operands.append(R.permute_dims(call.args[1], order))
    result = emit(channels_last(call, *operands))
    rewriter().notes[result] = True
    return R.permute_dims(result, [wanted.index(name) for name in window.layout])


def _common_order(operands: list[Value]) -> Order | None:
    """Returns the order of the largest operand that has one."""
    by_size = sorted(operands, key=lambda x: -math.prod(map(typical, shape(x))))
    return next(filter(None, map(stored_order, by_size)), None)


def _moved_order(call: ir.Call) -> Order | None:
    """Returns the order of a data movement operator's source, if that is worth keeping."""
    order = stored_order(call.args[0])
    return order if order and may_cancel() and movement.is_supported(call) else None


@rule(*elementwise.OPERATORS)
def elementwise_channels_last(call: ir.Call) -> Value | None:
    if not (order := _common_order([x for x in call.args if rank(x) == rank(call)])):
        return None
    return restored(with_args(call, *(in_order(x, order) for x in call.args)), order)


@rule("nn.pad")
def pad_channels_last(call: ir.Call) -> Value | None:
    if not (order := stored_order(call.args[0])):
        return None
    attrs, widths = call.attrs, dims(call.attrs.pad_width)
    moved = [widths[2 * axis + side] for axis in order for side in (0, 1)]
    padded = R.nn.pad(in_order(call.args[0], order), moved, attrs.pad_mode, attrs.pad_value)
    return restored(padded, order)


@rule(movement.SHIFT.name)
def shift_channels_last(call: ir.Call) -> Value | None:
    if not (order := stored_order(call.args[0])):
        return None
    sizes = (shape_operand(tuple(x.values[axis] for axis in order)) for x in call.args[1:])
    return restored(with_args(call, in_order(call.args[0], order), *sizes), order)


@rule("concat")
def concat_channels_last(call: ir.Call) -> Value | None:
    parts = list(call.args[0].fields)
    if not (order := _common_order(parts)):
        return None
    axis = order.index((call.attrs.axis or 0) % rank(call))
    return restored(R.concat([in_order(part, order) for part in parts], axis), order)


@rule("sum", "mean", "prod", "max", "min")
def reduction_channels_last(call: ir.Call) -> Value | None:
    if not (order := stored_order(call.args[0])):
        return None
    axes = [order.index(axis) for axis in reduced_axes(call)]
    reduced = getattr(R, op_name(call))(in_order(call.args[0], order), axes, keepdims=True)
    return R.reshape(restored(reduced, order), shape(call))


@rule("strided_slice")
def slice_channels_last(call: ir.Call) -> Value | None:
    if not (order := _moved_order(call)):
        return None
    axes = [order.index(axis % rank(call)) for axis in dims(call.args[1])]
    x = in_order(call.args[0], order)
    sliced = R.strided_slice(x, axes, *call.args[2:], assume_inbound=True)
    return restored(sliced, order)


@rule("flip", "nn.softmax", "nn.log_softmax")
def axis_channels_last(call: ir.Call) -> Value | None:
    if not (order := _moved_order(call)):
        return None
    make = {"flip": R.flip, "nn.softmax": R.nn.softmax, "nn.log_softmax": R.nn.log_softmax}
    axis = order.index(int(call.attrs.axis) % rank(call))
    return restored(make[op_name(call)](in_order(call.args[0], order), axis), order)


@rule("broadcast_to")
def broadcast_channels_last(call: ir.Call) -> Value | None:
    if rank(call) != rank(call.args[0]) or not (order := _moved_order(call)):
        return None
    sizes = [shape(call)[axis] for axis in order]
    return restored(R.broadcast_to(in_order(call.args[0], order), sizes), order)


@rule("take")
def take_channels_last(call: ir.Call) -> Value | None:
    x, indices = call.args
    if not (order := _moved_order(call)):
        return None
    axis, count = int(call.attrs.axis or 0) % rank(x), rank(indices)
    becomes = [[n] for n in range(axis)] + [list(range(axis, axis + count))]
    becomes += [[n] for n in range(axis + count, rank(call))]
    taken = R.take(in_order(x, order), indices, order.index(axis), call.attrs.mode)
    return restored(taken, tuple(n for old in order for n in becomes[old]))


@rule(resample.OPERATOR.name)
def resample_channels_last(call: ir.Call) -> Value | None:
    if not (order := _moved_order(call)):
        return None
    x, axis = in_order(call.args[0], order), order.index(int(call.attrs["axis"]))
    moved = resample.OPERATOR(x, *call.args[1:], axis=axis, skips=call.attrs["skips"])
    return restored(moved, order)


@rule(grid_sample.OPERATOR.name)
def sample_channels_last(call: ir.Call) -> Value | None:
    """Loads all of a pixel's channels at once, if that repays transposing the image."""
    x, order = call.args[0], channels_last_order(rank(call.args[0]))
    if call.attrs["channels_last"] or family_of(call, context().target) is None:
        return None
    _, channels, lengths = grid_sample.image_sizes(call)
    reads = typical(shape(call)[2]) * grid_sample.corner_count(call)
    repays = typical(channels) >= _MANY_CHANNELS and reads >= 2 * typical(numel(lengths))
    if not (repays or stored_order(x) == order):
        return None
    moved = grid_sample.OPERATOR(in_order(x, order), *call.args[1:], channels_last=True)
    return restored(moved, channels_last_order(3))


def _reshaped_order(source: Shape, order: Order, result: Shape) -> Order | None:
    """Returns the order in which a reshape's result lies, or None if its data has to move."""
    old = [axis for axis, size in enumerate(source) if not is_one(size)]
    new = [axis for axis, size in enumerate(result) if not is_one(size)]
    stored = [axis for axis in order if axis in old]
    place: dict[int, int] = {}
    for ours, theirs in matching_axes(
        *(tuple(n for n in x if not is_one(n)) for x in (source, result))
    ):
        places = [stored.index(axis) for axis in old[ours]]
        if not places or any(b != a + 1 for a, b in itertools.pairwise(places)):
            return None
        place |= dict.fromkeys(new[theirs], places[0])
    for axis in range(len(result)):  # an axis of one element follows its neighbour
        place.setdefault(axis, place.get(axis - 1, -1))
    return tuple(sorted(place, key=lambda axis: (place[axis], axis)))


@rule("reshape")
def reshape_channels_last(call: ir.Call) -> Value | None:
    x, sizes = call.args[0], shape(call)
    if not (order := _moved_order(call)) or not sizes or is_empty(sizes):
        return None
    if kept := _reshaped_order(shape(x), order, sizes):
        return restored(R.reshape(in_order(x, order), [sizes[axis] for axis in kept]), kept)
    # A shuffle of pixels or channels ends by merging axes. It copies, so it may pick its layout.
    if not (3 <= len(sizes) < rank(x) and feeds_convolution()):
        return None
    runs = matching_axes(sizes, shape(x))
    if len(runs) != len(sizes) or any(ours.stop - ours.start != 1 for ours, _ in runs):
        return None
    last = channels_last_order(len(sizes))
    parts = tuple(n for axis in last for n in range(rank(x))[runs[axis][1]])
    return restored(R.reshape(in_order(x, parts), [sizes[axis] for axis in last]), last)
