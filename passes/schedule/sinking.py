"""The tools with which a rule sinks a transpose through an operator, towards one that cancels it.

An *order* lists a tensor's axes as they lie in memory, so channels-last is (0, 2, 3, 1). A rule
asks `stored_order` about an operand, rebuilds its call on `in_order` operands, and returns that
call `restored`.
"""

from collections.abc import Sequence

from tvm.relax import op as R

from tessera_tvm.ir.builder import emit, producer, rank, shape_at_rank
from tessera_tvm.ir.graph import op_name, permutation
from tessera_tvm.ir.types import Value
from tessera_tvm.ir.windows import CONVOLUTIONS, POOLS
from tessera_tvm.passes.rewrite import rewriter
from tessera_tvm.schedules.families.direct import operators as direct
from tessera_tvm.schedules.families.winograd import operators as winograd

Order = tuple[int, ...]

_SINKING = "sinking"
_DIRECT = (*direct.NAMES, winograd.FUSED.name)  # transposed convolutions have become these
# No transpose sinks through these, so what follows them has no say in the layout before them.
_MATMULS = "matmul", "tessera.block_matmul", "tessera.packed_quantized_matmul"
_BARRIERS = (*_MATMULS, "tessera.attention", "call_tir")


def channels_last_order(count: int) -> Order:
    return (0, *range(2, count), 1)


def _inverse(axes: Sequence[int]) -> Order:
    return tuple(axes.index(axis) for axis in range(len(axes)))


def _leads_to(*names: str) -> bool:
    """Tells whether the call that is being rewritten is, or flows into, a named operator."""
    driver = rewriter()
    graph, notes = driver.graph, driver.notes
    if names not in notes:
        notes[names] = True
        for var, call in reversed(graph.values.items()):
            flows = any((names, user) in notes for user in graph.users[var])
            if op_name(call) in names or (flows and op_name(call) not in _BARRIERS):
                notes[names, var] = True
    return (names, driver.origin) in notes


def feeds_convolution() -> bool:
    """Tells whether the call that is being rewritten leads to a convolution."""
    return _leads_to(*CONVOLUTIONS, *_DIRECT)


def may_cancel() -> bool:
    """Tells whether a transpose after the call that is being rewritten may meet its inverse."""
    return _leads_to(*CONVOLUTIONS, *_DIRECT, *POOLS, "permute_dims")


def stored_order(value: Value) -> Order | None:
    """Returns the order in which `value` lies in memory, if it is a transpose that should sink.

    Those are the transposes that this pass made, and a model's own from channels-last.
    """
    call, notes = producer(value, "permute_dims"), rewriter().notes
    if call is None or _SINKING in notes:
        return None
    order = _inverse(permutation(call))
    ours = call.args[0] in notes or producer(call.args[0], *_DIRECT) is not None
    sinks = ours or (order == channels_last_order(len(order)) and may_cancel())
    return order if sinks else None


def in_order(value: Value, order: Order) -> Value:
    """Transposes an operand, which may broadcast from a lower rank, to an order."""
    if not rank(value):
        return value
    if rank(value) < len(order):
        value = R.reshape(value, shape_at_rank(value, len(order)))
    return R.permute_dims(value, order)


def restored(value: Value, order: Order) -> Value:
    """Transposes a result back from an order, and marks it so that the transpose keeps sinking."""
    notes = rewriter().notes
    notes[_SINKING] = True  # the operands' new transposes would otherwise sink too
    value = emit(value)
    notes.pop(_SINKING)
    notes[value] = True
    return R.permute_dims(value, _inverse(order))
