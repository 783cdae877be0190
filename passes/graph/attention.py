"""Recognises attention that is spelled as matmul, scale, mask, softmax and matmul."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from tvm.relax import op as R

from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit, producer, rank, scalar, shape
from tessera_tvm.ir.evaluate import scalar_value
from tessera_tvm.ir.graph import op_name, with_args
from tessera_tvm.ir.types import Shape, Value, is_one, numel, same_shape
from tessera_tvm.passes.rewrite import rewriter, rule

_LOW_FILL = -1e9  # a fill this low is taken to hide its key


@dataclass
class _Scores:
    """`scale * product + sum(masks)`. A mask comes with the shape of the scores that it met."""

    product: Any
    scale: float = 1.0
    masks: list[tuple[Value, Shape]] = field(default_factory=list)
    selects: bool = False  # a mask replaces scores, rather than being added to them
    filled: bool = False  # a mask stands for a finite fill, so it must be the only one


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
        if found is None or found.filled:
            continue
        if name == "where":
            fill = _uniform(other)
            if fill is None or not fill <= _LOW_FILL or (found.masks and math.isfinite(fill)):
                continue
            found.selects, found.filled = True, math.isfinite(fill)
            terms = [scalar(term, dtype(x)) for term in (0, min(fill, ops.HIDDEN))]
            other = emit(R.where(call.args[0], *terms[:: 1 if x.same_as(call.args[1]) else -1]))
        found.masks.append((other, sizes))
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
    mask = None
    for term, met in scores.masks:
        term = _mask_for(term, met, grid)
        mask = term if mask is None else R.add(mask, term)
    result = ops.attention(
        R.permute_dims(_as_heads(query, own, grid), (0, 2, 1, 3)),
        R.permute_dims(_as_heads(keys, own, grid), (0, 3, 1, 2)),
        R.permute_dims(_as_heads(value, batch, grid), (0, 2, 1, 3)),
        mask,
        scale=scores.scale * query_scale * key_scale,
        zero_nan_rows=softmax[1],
        mask_fills=scores.selects,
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
