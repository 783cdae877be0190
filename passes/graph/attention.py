"""Recognizes attention that a model computes as matmul, scale, mask, softmax and matmul."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype, emit, producer, rank, scalar, shape, shape_at_rank
from tessera_tvm.ir.evaluate import scalar_value
from tessera_tvm.ir.graph import op_name, operand_orders, with_args
from tessera_tvm.ir.types import WIDE_FLOATS, Shape, Value, is_one, numel, same_shape
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.families.attention import FILLED, fused_attention


class _Mask(NamedTuple):
    value: Value
    scores_shape: Shape  # the shape of the scores that the mask was applied to
    fills: bool  # if so, `value` is `FILLED` where the mask replaces a score, and zero elsewhere


@dataclass
class _Scores:
    """Attention scores, as `scale * matmul` with each of `masks` applied in turn."""

    matmul: ir.Call
    scale: float = 1.0
    masks: list[_Mask] = field(default_factory=list)
    fill: float = 0.0  # the value that the filling masks put in place of a score


def _uniform_value(value: Value) -> float | None:
    broadcast = producer(value, "broadcast_to")
    return scalar_value(value if broadcast is None else broadcast.args[0])


def _match_scaling(call: ir.Call) -> tuple[Value, float] | None:
    """Returns (x, factor) if the call multiplies or divides x by a number."""
    dividing = op_name(call) == "divide"
    for x, other in operand_orders(call):
        number = scalar_value(other)
        if number and math.isfinite(number) and same_shape(shape(x), shape(call)):
            return x, 1 / number if dividing else number
    return None


def _match_scores(value: Value, depth: int = 8) -> _Scores | None:
    """Traces the input of a softmax back through masks and scales to the matmul of Q and K."""
    call = producer(value, "matmul", "multiply", "divide", "add", "where", "reshape")
    if call is None or not depth or not rewriter().used_once(value):
        return None
    name, sizes = op_name(call), shape(call)
    if name == "matmul":
        return _Scores(call)
    if name == "reshape":
        kept = same_shape(sizes[-2:], shape(call.args[0])[-2:])
        return _match_scores(call.args[0], depth - 1) if kept else None
    if name in ("multiply", "divide"):
        scaled = _match_scaling(call)
        found = _match_scores(scaled[0], depth - 1) if scaled else None
        if not scaled or found is None or found.masks:
            return None
        found.scale *= scaled[1]
        return found
    for x, other in (call.args[-2:], call.args[-2:][::-1]):
        found = _match_scores(x, depth - 1) if same_shape(shape(x), sizes) else None
        if found is None or (name == "add" and -math.inf < found.fill < 0):
            continue  # adding to a finite fill would give each score a different fill
        if name == "where":
            fill = _uniform_value(other)
            if fill is None or not fill < 0 or found.fill not in (0, fill):
                continue
            found.fill = fill
            terms = [scalar(term, dtype(x)) for term in (0, FILLED)]
            other = emit(R.where(call.args[0], *terms[:: 1 if x.same_as(call.args[1]) else -1]))
        found.masks.append(_Mask(other, sizes, name == "where"))
        return found
    return None


def _match_softmax(weights: Value) -> tuple[Value, bool] | None:
    """Returns (scores, whether NaN is zeroed) if `weights` is a softmax that has no other user."""
    driver = rewriter()
    if not driver.used_once(weights):
        return None
    reshape = producer(weights, "reshape")
    if reshape is not None and same_shape(shape(weights)[-2:], shape(reshape.args[0])[-2:]):
        return _match_softmax(reshape.args[0])
    repair = producer(weights, "where")
    if repair is not None:
        test, fill, weights = producer(repair.args[0], "isnan"), repair.args[1], repair.args[2]
        if test is None or not test.args[0].same_as(weights) or _uniform_value(fill) != 0:
            return None
        if driver.use_count(weights) > 2 or not same_shape(shape(weights), shape(repair)):
            return None
    softmax = producer(weights, "nn.softmax")
    if softmax is None or softmax.attrs.axis % rank(weights) != rank(weights) - 1:
        return None
    return softmax.args[0], repair is not None


def _without_scale(value: Value) -> tuple[Value, float]:
    call = producer(value, "multiply", "divide")
    return (None if call is None else _match_scaling(call)) or (value, 1.0)


def _as_heads(value: Value, batch: Shape, grid: Shape) -> Value:
    """Broadcasts an operand to `batch` matrices, and arranges them as a (batch, head) `grid`."""
    matrix = shape(value)[-2:]
    return R.reshape(R.broadcast_to(value, (*batch, *matrix)), (*grid, *matrix))


def _mask_as_heads(mask: Value, scores_shape: Shape, grid: Shape) -> Value:
    sizes = shape_at_rank(mask, len(scores_shape))
    if all(map(is_one, sizes[:-2])):
        return R.reshape(mask, (1, 1, *sizes[-2:]))
    if same_shape(scores_shape[:-2], grid):
        return R.reshape(mask, sizes)
    return _as_heads(emit(R.reshape(mask, sizes)), scores_shape[:-2], grid)


def _combine_masks(scores: _Scores, grid: Shape) -> Value | None:
    """Returns one mask that has the effect of all the scores' masks, or None if there are none."""
    total = None
    for mask in scores.masks:
        term = emit(_mask_as_heads(mask.value, mask.scores_shape, grid))
        if not scores.fill:
            total = term if total is None else R.add(total, term)
            continue
        filled, hidden, nan = (scalar(x, dtype(term)) for x in (FILLED, -math.inf, math.nan))
        if not mask.fills:  # adding NaN acts like adding infinity, but is not taken for `FILLED`
            term = emit(R.where(R.equal(term, filled), nan, term))
        if total is None:
            total = term
        elif mask.fills:
            total = emit(R.where(R.equal(term, filled), filled, total))
        else:
            stays = R.logical_and(R.equal(total, filled), R.equal(term, hidden))
            total = emit(R.where(stays, filled, R.add(total, term)))
    return total


@rule("matmul")
def recognize_attention(call: ir.Call) -> Value | None:
    weights, value = call.args
    softmax = _match_softmax(weights) if dtype(call) in WIDE_FLOATS else None
    scores = _match_scores(softmax[0]) if softmax else None
    if not softmax or scores is None or not same_shape(shape(weights)[:-2], shape(call)[:-2]):
        return None
    (query, query_scale), (keys, key_scale) = map(_without_scale, scores.matmul.args)
    batch, own = shape(call)[:-2], shape(scores.matmul)[:-2]
    grid = (numel(batch[:-1]), batch[-1] if batch else 1)
    result = fused_attention(
        R.permute_dims(_as_heads(query, own, grid), (0, 2, 1, 3)),
        R.permute_dims(_as_heads(keys, own, grid), (0, 3, 1, 2)),
        R.permute_dims(_as_heads(value, batch, grid), (0, 2, 1, 3)),
        _combine_masks(scores, grid),
        scale=scores.scale * query_scale * key_scale,
        zero_nan_rows=softmax[1],
        fill=scores.fill,
    )
    return R.reshape(R.permute_dims(result, (0, 2, 1, 3)), shape(call))


def _unexpanded(mask: Value) -> Value | None:
    """Returns the mask without the broadcast that produces it or its condition, if there is one."""
    broadcast = producer(mask, "broadcast_to")
    if broadcast is not None:
        return broadcast.args[0]
    choice = producer(mask, "where")
    if choice is None or (condition := _unexpanded(choice.args[0])) is None:
        return None
    return emit(with_args(choice, condition, *choice.args[1:]))


@rule("tessera.attention")
def unexpanded_mask(call: ir.Call) -> Value | None:
    mask = _unexpanded(call.args[3]) if len(call.args) > 3 else None
    if mask is None:
        return None
    return with_args(call, *call.args[:3], R.reshape(mask, shape_at_rank(mask, 4)))
