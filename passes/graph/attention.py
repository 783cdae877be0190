"""Recognises attention that is spelled as matmul, scale, mask, softmax and matmul."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tvm.relax import op as R

from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit, producer, rank, scalar, shape
from tessera_tvm.ir.evaluate import scalar_value
from tessera_tvm.ir.graph import op_name, with_args
from tessera_tvm.ir.types import Shape, Value, is_one, numel, same_shape
from tessera_tvm.passes.rewrite import rewriter, rule


class _Mask(NamedTuple):
    value: Value
    met: Shape  # the shape of the scores that it was applied to
    fills: bool  # it holds `FILLED` where it replaces a score, and zero elsewhere


@dataclass
class _Scores:
    """`scale * product`, with each of `masks` applied in turn."""

    product: Any
    scale: float = 1.0
    masks: list[_Mask] = field(default_factory=list)
    fill: float = 0.0  # what every mask that replaces scores puts in their place


def _uniform(value: Value) -> Any:
    spread = producer(value, "broadcast_to")
    return scalar_value(value if spread is None else spread.args[0])


def _scaled(call: Any) -> tuple[Value, float] | None:
    """(x, factor), if the call multiplies or divides x by a number."""
    dividing = op_name(call) == "divide"
    for x, other in (call.args,) if dividing else (call.args, call.args[::-1]):
        number = scalar_value(other)
        if number and math.isfinite(number) and same_shape(shape(x), shape(call)):
            return x, 1 / number if dividing else number
    return None


def _scores(value: Value, depth: int = 8) -> _Scores | None:
    call = producer(value, "matmul", "multiply", "divide", "add", "where", "reshape")
    if call is None or not depth or not rewriter().used_once(value):
        return None
    name, sizes = op_name(call), shape(call)
    if name == "matmul":
        return _Scores(call)
    if name == "reshape":
        kept = same_shape(sizes[-2:], shape(call.args[0])[-2:])
        return _scores(call.args[0], depth - 1) if kept else None
    if name in ("multiply", "divide"):
        scaled = _scaled(call)
        found = _scores(scaled[0], depth - 1) if scaled else None
        if not scaled or found is None or found.masks:
            return None
        found.scale *= scaled[1]
        return found
    for x, other in (call.args[-2:], call.args[-2:][::-1]):
        found = _scores(x, depth - 1) if same_shape(shape(x), sizes) else None
        if found is None or (name == "add" and -math.inf < found.fill < 0):
            continue  # a sum with a finite fill is another fill for each score
        if name == "where":
            fill = _uniform(other)
            if fill is None or not fill < 0 or found.fill not in (0, fill):
                continue
            found.fill = fill
            terms = [scalar(term, dtype(x)) for term in (0, ops.FILLED)]
            other = emit(R.where(call.args[0], *terms[:: 1 if x.same_as(call.args[1]) else -1]))
        found.masks.append(_Mask(other, sizes, name == "where"))
        return found
    return None


def _softmax_of(weights: Value) -> tuple[Value, bool] | None:
    """(scores, whether NaN becomes zero), if nothing else reads these softmax weights."""
    driver = rewriter()
    if not driver.used_once(weights):
        return None
    reshape = producer(weights, "reshape")
    if reshape is not None and same_shape(shape(weights)[-2:], shape(reshape.args[0])[-2:]):
        return _softmax_of(reshape.args[0])
    repair = producer(weights, "where")
    if repair is not None:
        test, fill, weights = producer(repair.args[0], "isnan"), repair.args[1], repair.args[2]
        if test is None or not test.args[0].same_as(weights) or _uniform(fill) != 0:
            return None
        if driver.use_count(weights) > 2 or not same_shape(shape(weights), shape(repair)):
            return None
    softmax = producer(weights, "nn.softmax")
    if softmax is None or softmax.attrs.axis % rank(weights) != rank(weights) - 1:
        return None
    return softmax.args[0], repair is not None


def _without_scale(value: Value) -> tuple[Value, float]:
    call = producer(value, "multiply", "divide")
    return (None if call is None else _scaled(call)) or (value, 1.0)


def _as_heads(value: Value, batch: Shape, grid: Shape) -> Value:
    """An operand that broadcasts to `batch` matrices, as a (batch, head) `grid` of them."""
    return R.reshape(
        R.broadcast_to(value, (*batch, *shape(value)[-2:])), (*grid, *shape(value)[-2:])
    )


def _mask_for(mask: Value, met: Shape, grid: Shape) -> Value:
    sizes = (*(1,) * (len(met) - rank(mask)), *shape(mask))
    if all(map(is_one, sizes[:-2])):
        return R.reshape(mask, (1, 1, *sizes[-2:]))
    if same_shape(met[:-2], grid):
        return R.reshape(mask, sizes)
    return _as_heads(emit(R.reshape(mask, sizes)), met[:-2], grid)


def _combined(scores: _Scores, grid: Shape) -> Value | None:
    """The one mask that does what all of them do."""
    total = None
    for mask in scores.masks:
        term = emit(_mask_for(mask.value, mask.met, grid))
        if not scores.fill:
            total = term if total is None else R.add(total, term)
            continue
        filled, hidden, nan = (scalar(x, dtype(term)) for x in (ops.FILLED, -math.inf, math.nan))
        if not mask.fills:  # adding infinity spoils a softmax as NaN does, and is no `FILLED`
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
def recognize_attention(call: Any) -> Value:
    weights, value = call.args
    softmax = _softmax_of(weights) if dtype(call) in ("float32", "float64") else None
    scores = _scores(softmax[0]) if softmax else None
    if not softmax or scores is None or not same_shape(shape(weights)[:-2], shape(call)[:-2]):
        return None
    (query, query_scale), (keys, key_scale) = map(_without_scale, scores.product.args)
    batch, own = shape(call)[:-2], shape(scores.product)[:-2]
    grid = (numel(batch[:-1]), batch[-1] if batch else 1)
    result = ops.attention(
        R.permute_dims(_as_heads(query, own, grid), (0, 2, 1, 3)),
        R.permute_dims(_as_heads(keys, own, grid), (0, 3, 1, 2)),
        R.permute_dims(_as_heads(value, batch, grid), (0, 2, 1, 3)),
        _combined(scores, grid),
        scale=scores.scale * query_scale * key_scale,
        zero_nan_rows=softmax[1],
        fill=scores.fill,
    )
    return R.reshape(R.permute_dims(result, (0, 2, 1, 3)), shape(call))


def _unexpanded(mask: Value) -> Value | None:
    """The same mask with a broadcast at or near its end left implicit."""
    spread = producer(mask, "broadcast_to")
    if spread is not None:
        return spread.args[0]
    choice = producer(mask, "where")
    condition = None if choice is None else _unexpanded(choice.args[0])
    return None if condition is None else emit(with_args(choice, condition, *choice.args[1:]))


@rule("tessera.attention")
def unexpanded_mask(call: Any) -> Value:
    mask = _unexpanded(call.args[3]) if len(call.args) > 3 else None
    if mask is None:
        return None
    return with_args(
        call, *call.args[:3], R.reshape(mask, (*(1,) * (4 - rank(mask)), *shape(mask)))
    )
