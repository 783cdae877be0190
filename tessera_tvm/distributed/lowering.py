"""One rank's share of a plan, as a tape of its own shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tessera_tvm.distributed import constraints
from tessera_tvm.distributed.mesh import Point
from tessera_tvm.distributed.planner import Computed, Moved, Plan, Value
from tessera_tvm.distributed.resharding import FREE
from tessera_tvm.distributed.sharding import Sharding
from tessera_tvm.frontends.ops import collectives, shapes
from tessera_tvm.frontends.torch.complex import Complex
from tessera_tvm.ir import builder
from tessera_tvm.ir.collectives import Group
from tessera_tvm.ir.hints import Hint
from tessera_tvm.lang import dtypes, primitives
from tessera_tvm.lang.operators import Definition, Op, Spec, typed
from tessera_tvm.lang.scope import Place
from tessera_tvm.lang.tape import Tape, Writer
from tessera_tvm.lang.vjp import pullback


def _broadcast(x: Any, group: Group, root: int) -> Any:
    return collectives.broadcast(x, group, root, builder.shape(x), builder.dtype(x))


def _definition(name: str, function: Any) -> Definition:
    def on_parts(x: Any, result: Spec, arguments: tuple[Any, ...]) -> Any:
        if isinstance(x, Complex):
            return x.map(lambda part: function(part, *arguments))
        return function(x, *arguments)

    return Definition(on_parts, name, result=lambda _, result, arguments: result)


_MOVES = {
    name: _definition(name, function)
    for name, function in {
        FREE: shapes.narrow,
        "all_reduce": collectives.all_reduce,
        "all_gather": collectives.all_gather,
        "reduce_scatter": collectives.reduce_scatter,
        "all_to_all": collectives.all_to_all,
        "broadcast": _broadcast,
        "send": _broadcast,
    }.items()
}


def _overlap(a: slice, b: slice) -> int:
    return max(min(a.stop, b.stop) - max(a.start, b.start), 0)


def _widened(spec: Spec) -> Spec:
    return spec._replace(dtype="float32") if spec.dtype == "float16" else spec


def _resized(op: Op, operands: Sequence[Spec], results: Sequence[Spec], start: Any) -> Op:
    """The same operator on shards. One that takes its result's shape or origin gets the shard's."""
    if op.origin:
        forward, wanted, given = op.origin
        count = len(forward.operands)
        return pullback(_resized(forward, operands[:count], operands[count:], start), wanted, given)
    if tuple(operands) == op.operands and tuple(results) == op.results:
        return op
    own = {"shape": results[0].shape, "start": start}
    parameters = ((key, own.get(key, x)) for key, x in op.parameters.items())
    return typed(op.definition, tuple(operands), *parameters)


class _Share:
    def __init__(self, plan: Plan, point: Point) -> None:
        self.plan, self.point = plan, point
        self.writer = Writer(tuple(map(self.spec, plan.inputs)))
        self.met = {x.move.axis for x in plan.collectives}
        self.numbers = {value: n for n, value in enumerate(plan.inputs)}

    def spec(self, value: Value) -> Spec:
        return value.sharding.part(self.plan.specs[value.number], self.point)

    def zeros(self, spec: Spec, place: Place) -> int:
        carrier = spec.gradient.dtype
        op = typed(primitives.full, (), ("shape", spec.shape), ("value", 0), ("dtype", carrier))
        made = self.writer.add(op, (), Hint(), place)
        if spec.dtype in dtypes.FP8:
            made = self.writer.add(
                typed(primitives.fp8, op.results, ("dtype", spec.dtype)), made, Hint(), place
            )
        return made[0]

    def get(self, value: Value, place: Place) -> int:
        """What this rank never computed is empty, unread, or its term of a sum of nothing."""
        return self.numbers[value] if value in self.numbers else self.zeros(self.spec(value), place)

    def converted(self, number: int, dtype: str, place: Place) -> int:
        if (spec := self.writer.specs[number]).dtype == dtype:
            return number
        op = typed(primitives.astype, (spec,), ("dtype", dtype))
        return self.writer.add(op, [number], Hint(), place)[0]

    def _meet(self, axis: int, reason: str, place: Place) -> None:
        """Ranks compare their plain tensors only in a collective. Without one, a sum of each rank's
        own loss under a replicated model would silently be that loss."""
        mesh, spec = self.plan.mesh, Spec("float32", (1,))
        ranks = tuple(map(mesh._rank, mesh._line(self.point, axis)))
        if axis not in self.met and len(ranks) > 1:
            self.met.add(axis)
            group = Group(ranks, mesh._rank(self.point), len(mesh.devices), reason)
            op = typed(
                _MOVES["all_reduce"], (spec,), ("result", spec), ("arguments", (group, "sum"))
            )
            self.writer.add(op, [self.zeros(spec, place)], Hint(), place)

    def compute(self, step: Computed) -> None:
        op, first = step.op, step.results[0]
        operands, results = (list(map(self.spec, x)) for x in (step.operands, step.results))
        if op.definition is constraints.asked:
            self._meet(op.parameters["axis"], op.parameters["reason"], step.place)
        if op.definition.placement:
            if step.operands[0] in self.numbers:
                self.numbers[first] = self.numbers[step.operands[0]]
            return
        is_empty = any(0 in x.shape for x in (*operands, *results))
        if not first.sharding.holds(self.point) or (
            is_empty and any(any(x.sharding.cuts) for x in (*step.operands, first))
        ):
            return
        start = tuple(x.start for x in first.sharding.spans(op.results[0].shape, self.point))
        unread, dtypes_wanted = len(operands) - len(step.reads), [x.dtype for x in results]
        if dtypes_wanted != [x.dtype for x in op.results]:  # it gives a term of an fp16 sum
            operands, results = (list(map(_widened, side)) for side in (operands, results))
        reads = [self.zeros(x, step.place) for x in operands[:unread]]
        for value, spec in zip(step.reads, operands[unread:], strict=True):
            reads.append(self.converted(self.get(value, step.place), spec.dtype, step.place))
        made = self.writer.add(_resized(op, operands, results, start), reads, step.hint, step.place)
        for value, number, dtype in zip(step.results, made, dtypes_wanted, strict=True):
            self.numbers[value] = self.converted(number, dtype, step.place)

    def _arguments(self, step: Moved, members: list[Point]) -> tuple[Any, ...]:
        move, mesh, spec = step.move, self.plan.mesh, self.plan.specs[step.number]

        def span(sharding: Sharding, dim: int, point: Point = self.point) -> slice:
            return list(sharding.spans(spec.shape, point))[dim]

        def overlaps(ours: Sharding, theirs: Sharding, dim: int) -> tuple[int, ...]:
            return tuple(_overlap(span(ours, dim), span(theirs, dim, x)) for x in members)

        if move.kind == FREE:
            outer, inner = (span(x, move.split) for x in (move.before, move.after))
            return move.split, inner.start - outer.start, inner.stop - inner.start
        ranks, tag = tuple(map(mesh._rank, members)), f"{spec} in program {self.plan.digest}"
        group = Group(ranks, mesh._rank(self.point), len(mesh.devices), step.reason, tag)
        if move.kind == "all_reduce":
            return group, move.before.combine
        if move.kind in ("send", "broadcast"):
            return group, next(n for n, x in enumerate(members) if move.before.holds(x))
        if move.kind == "all_gather":
            return group, move.joined, overlaps(move.after, move.before, move.joined)
        leaving = group, move.split, overlaps(move.before, move.after, move.split)
        if move.kind == "reduce_scatter":
            return *leaving, move.before.combine
        return *leaving, move.joined, overlaps(move.after, move.before, move.joined), ()

    def move(self, step: Moved) -> None:
        move, (source,), (target,) = step.move, step.reads, step.results
        members, spec = move.members(self.point), self.plan.specs[step.number]
        if all(0 in move.after.part(spec, x).shape for x in members):
            return
        if move.kind == FREE and move.before.cuts == move.after.cuts:
            if move.after.holds(self.point):
                self.numbers[target] = self.get(source, step.place)
            return
        given = self.get(source if move.before.holds(self.point) else target, step.place)
        result = self.spec(target if move.after.holds(self.point) else source)
        received = result._replace(dtype=self.writer.specs[given].dtype)
        parameters = ("result", received), ("arguments", self._arguments(step, members))
        op = typed(_MOVES[move.kind], (self.writer.specs[given],), *parameters)
        (made,) = self.writer.add(op, [given], Hint(), step.place)
        if move.after.holds(self.point):
            self.numbers[target] = self.converted(made, result.dtype, step.place)


def share_of(plan: Plan, point: Point) -> Tape:
    share, place = _Share(plan, point), Place("", 0, "")
    for step in plan.steps:
        place = step.place
        if isinstance(step, Moved):
            share.move(step)
        else:
            share.compute(step)
    return share.writer.finish([share.get(x, place) for x in plan.outputs])
