"""Converts convolutional networks to a channels-last layout.

Each convolution and pool is wrapped in transposes. The transpose after it then sinks through the
operators that work in any layout, until it cancels against the next one or reaches an output.
"""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir.builder import emit, producer, rank, shape
from tessera_tvm.ir.graph import dims, op_name, permutation, reduced_axes, with_args
from tessera_tvm.ir.types import Value
from tessera_tvm.ir.windows import CONVOLUTIONS, POOLS, Window, channels_last
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.common import elementwise
from tessera_tvm.schedules.dispatch import family_of

_SINKING = "sinking"


def _to_last(count: int) -> tuple[int, ...]:
    return (0, *range(2, count), 1)


def _to_first(count: int) -> tuple[int, ...]:
    return (0, count - 1, *range(1, count - 1))


def _was_last(value: Value) -> bool:
    """Tells whether `value` is the transpose of a tensor that this pass made channels-last."""
    call, notes = producer(value, "permute_dims"), rewriter().notes
    if call is None or call.args[0] not in notes or _SINKING in notes:
        return False
    return permutation(call) == _to_first(rank(value))


def _last(value: Value, count: int) -> Value:
    """Transposes an operand that broadcasts to a channels-first tensor of rank `count`."""
    if not rank(value):
        return value
    if rank(value) < count:
        value = R.reshape(value, (*(1,) * (count - rank(value)), *shape(value)))
    return R.permute_dims(value, _to_last(count))


def _first(value: Value) -> Value:
    """Transposes a channels-last result back, and marks it so that the transpose keeps sinking."""
    notes = rewriter().notes
    notes[_SINKING] = True  # at rank 3, the operands' new transposes would otherwise sink too
    value = emit(value)
    notes.pop(_SINKING)
    notes[value] = True
    return R.permute_dims(value, _to_first(rank(value)))


@rule(*CONVOLUTIONS, *POOLS)
def window_channels_last(call: ir.Call) -> Value | None:
    window = Window.of(call)
    wanted, filters = f"N{window.names}C", f"{window.names}IO"
    if op_name(call) in POOLS:
        settled = window.channels_last or not _was_last(call.args[0])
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


@rule(*elementwise.OPERATORS)
def elementwise_channels_last(call: ir.Call) -> Value | None:
    if not any(rank(x) == rank(call) and _was_last(x) for x in call.args):
        return None
    return _first(with_args(call, *(_last(x, rank(call)) for x in call.args)))


@rule("nn.pad")
def pad_channels_last(call: ir.Call) -> Value | None:
    if not _was_last(call.args[0]) or call.attrs.pad_mode != "constant":
        return None
    widths = dims(call.attrs.pad_width)
    moved = [widths[2 * axis + side] for axis in _to_last(rank(call)) for side in (0, 1)]
    return _first(R.nn.pad(_last(call.args[0], rank(call)), moved, pad_value=call.attrs.pad_value))


@rule("concat")
def concat_channels_last(call: ir.Call) -> Value | None:
    parts, count = call.args[0].fields, rank(call)
    if not any(map(_was_last, parts)):
        return None
    axis = _to_last(count).index((call.attrs.axis or 0) % count)
    return _first(R.concat([_last(part, count) for part in parts], axis))


@rule("sum", "mean", "max", "min")
def reduction_channels_last(call: ir.Call) -> Value | None:
    (x,) = call.args
    if not _was_last(x):
        return None
    axes = [_to_last(rank(x)).index(axis) for axis in reduced_axes(call)]
    reduced = getattr(R, op_name(call))(_last(x, rank(x)), axes, keepdims=True)
    return R.reshape(_first(reduced), shape(call))
