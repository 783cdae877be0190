"""Non-maximum suppression of overlapping boxes."""

import math
from collections.abc import Callable, Sequence

from tvm import ir, tirx

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.registry import converts
from tessera_tvm.frontends.ops import indexing, shapes, sorting
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.reduction import reduce
from tessera_tvm.ir.builder import shape
from tessera_tvm.ir.loops import Loops, Variable, custom_kernel, load
from tessera_tvm.ir.types import Dim, Value, as_expr

_BATCH = 64  # kept boxes that a box is compared with in one loop, which has no exit and vectorizes


def _area(corners: Sequence[ir.Expr]) -> ir.Expr:
    zero = tirx.const(0, "float32")
    return tirx.max(corners[2] - corners[0], zero) * tirx.max(corners[3] - corners[1], zero)


def _overlaps_any(
    loops: Loops,
    box: Sequence[ir.Expr],
    others: Callable[[Dim], list[ir.Expr]],
    count: ir.Expr,
    limit: ir.Expr,
) -> ir.Expr:
    """Tells whether a box's intersection over union with one of `count` others exceeds `limit`."""
    done, hits = Variable(loops, "done", 0), Variable(loops, "hits", tirx.const(0, "int32"))
    with loops.loop_while(tirx.And(done.get() < count, hits.get() < 1)):
        start = loops.let(done.get(), "start")
        with loops.range(tirx.min(count - start, as_expr(_BATCH)), "j") as j:
            other = others(start + j)
            inner = [(tirx.max if k < 2 else tirx.min)(box[k], other[k]) for k in range(4)]
            shared = loops.let(_area(inner))
            ratio = shared / (_area(box) + _area(other) - shared)
            hits.set(hits.get() + tirx.And(shared > 0, ratio > limit).astype("int32"))
        done.set(start + _BATCH)
    return hits.get() > 0


def _suppress(loops: Loops, *buffers: tirx.Buffer) -> None:
    """Writes the loops that keep, in order of score, each box that no kept box overlaps too much.

    Each class has `eligible` entries in `order`. `most` limits the number of boxes, and `limit`
    their overlap. `kept` gets a flag for each entry, and `chosen` is room for the kept corners.
    """
    boxes, order, eligible, most, limit, kept, chosen = buffers
    batches, classes, count = order.shape
    with loops.range(batches * classes, "group", parallel=True) as group:
        b, c = loops.let(as_expr(group) // classes, "b"), loops.let(as_expr(group) % classes, "c")
        found = Variable(loops, "found", 0)

        def corners(j: Dim) -> list[ir.Expr]:
            return [loops.let(load(chosen, b, c, k, j)) for k in range(4)]

        with loops.range(count) as i:
            loops.store(kept, tirx.const(0, "int32"), b, c, i)
            with loops.when(tirx.And(i < load(eligible, b, c), found.get() < load(most, 0))):
                box = [loops.let(load(boxes, b, load(order, b, c, i), k)) for k in range(4)]
                overlaps = _overlaps_any(loops, box, corners, found.get(), load(limit, 0))
                with loops.when(tirx.Not(overlaps)):
                    loops.store(kept, tirx.const(1, "int32"), b, c, i)
                    for k, corner in enumerate(box):
                        loops.store(chosen, corner, b, c, k, found.get())
                    found.set(found.get() + 1)


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    batches, classes, count = shape(scores)
    first, second = shapes.split(sizes.conform(boxes, (batches, count, 4), "the boxes"), 2, [2, 2])
    if center_point_box:
        corners = [P.sub(first, P.div(second, 2)), P.add(first, P.div(second, 2))]
    else:
        corners = [P.minimum(first, second), P.maximum(first, second)]
    eligible = shapes.full((batches, classes), count, "int64")
    if threshold is not None:  # then only as many boxes are ranked as any class has above it
        passes = P.gt(scores, sizes.scalar(threshold, "the score threshold"))
        scores = P.where(passes, scores, -math.inf)
        eligible = reduce("sum", P.cast(passes, "int64"), [2])
        (count,) = sizes.read(P.maximum(reduce("max", eligible, None), 0))
    _, order = sorting.top_k(scores, count, 2)
    limits = [
        shapes.reshape(P.cast(0 if x is None else sizes.scalar(x, "a limit"), limit_dtype), [1])
        for x, limit_dtype in ((most, "int64"), (overlap, "float32"))
    ]
    operands = [shapes.concat(corners, 2), order, eligible, *limits]
    results = [(shape(order), "int32"), ((batches, classes, 4, count), "float32")]
    kept, _ = custom_kernel("suppress", operands, results, _suppress)
    batch, label, rank = sorting.nonzero(kept)
    places = indexing.offsets([batch, label, rank], shape(order))
    return shapes.stack([batch, label, indexing.lookup(shapes.flatten(order), places, 0)], 1)
