"""Lowers a plan to one rank's tape, which works on that rank's shards and calls collectives."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from tessera_tvm.distributed.constraints import USER_COLLECTIVE
from tessera_tvm.distributed.grid import Point
from tessera_tvm.distributed.planner import NO_SITE, ComputeStep, Placed, Plan, TransferStep
from tessera_tvm.distributed.resharding import LOCAL
from tessera_tvm.distributed.sharding import Sharding
from tessera_tvm.frontends.ops import collectives, shapes
from tessera_tvm.frontends.torch.complex import Complex
from tessera_tvm.ir import builder
from tessera_tvm.ir.collectives import Group
from tessera_tvm.ir.hints import Hint
from tessera_tvm.ir.types import Value
from tessera_tvm.lang import dtypes, primitives
from tessera_tvm.lang.operators import Definition, Op, Spec, Tape, specialize
from tessera_tvm.lang.tape import TapeBuilder
from tessera_tvm.lang.vjp import vjp_of_op


def _broadcast(x: Value, group: Group, root: int) -> Value:
    return collectives.broadcast(x, group, root, builder.shape(x), builder.dtype(x))


def _define_transfer(kind: str, function: Callable[..., Value]) -> Definition:
    def emit(x: Value, result: Spec, arguments: tuple[object, ...]) -> Value:
        if isinstance(x, Complex):
            return x.map(lambda part: function(part, *arguments))
        return function(x, *arguments)

    return Definition(emit, kind, infer=lambda _, result, arguments: result)


_EMITTERS: dict[str, Callable[..., Value]] = {
    LOCAL: shapes.narrow,
    "all_reduce": collectives.all_reduce,
    "all_gather": collectives.all_gather,
    "reduce_scatter": collectives.reduce_scatter,
    "all_to_all": collectives.all_to_all,
    "broadcast": _broadcast,
    "send": _broadcast,
}
_TRANSFERS = {kind: _define_transfer(kind, function) for kind, function in _EMITTERS.items()}


def _overlap(a: slice, b: slice) -> int:
    return max(min(a.stop, b.stop) - max(a.start, b.start), 0)


def _widen(spec: Spec) -> Spec:
    return spec._replace(dtype="float32") if spec.dtype == "float16" else spec


def _on_shards(op: Op, operands: Sequence[Spec], results: Sequence[Spec], start: Point) -> Op:
    """Specializes an operator to shards. A `shape` or `start` parameter becomes the shard's."""
    if op.vjp_of:
        forward, wrt, seeded = op.vjp_of
        count = len(forward.operands)
        forward = _on_shards(forward, operands[:count], operands[count:], start)
        return vjp_of_op(forward, wrt, seeded)
    if tuple(operands) == op.operands and tuple(results) == op.results:
        return op
    own = {"shape": results[0].shape, "start": start}
    parameters = {key: own.get(key, x) for key, x in op.parameters.items()}
    return specialize(op.definition, tuple(operands), **parameters)


class _RankLowering:
    def __init__(self, plan: Plan, point: Point) -> None:
        self.plan, self.point, self.site = plan, point, NO_SITE
        self.tape = TapeBuilder(tuple(map(self.spec, plan.inputs)))
        self.synchronized = {x.transfer.axis for x in plan.collectives}  # mesh axes
        self.numbers = {value: n for n, value in enumerate(plan.inputs)}  # on this rank's tape

    def spec(self, value: Placed) -> Spec:
        return value.sharding.shard_spec(self.plan.specs[value.number], self.point)

    def emit(self, definition: Definition, *operands: int, **parameters: object) -> int:
        op = specialize(definition, tuple(self.tape.specs[x] for x in operands), **parameters)
        return self.tape.add(op, operands, Hint(), self.site)[0]

    def zeros(self, spec: Spec) -> int:
        made = self.emit(primitives.full, shape=spec.shape, value=0, dtype=spec.gradient.dtype)
        is_fp8 = spec.dtype in dtypes.FP8
        return self.emit(primitives.fp8, made, dtype=spec.dtype) if is_fp8 else made

    def get(self, value: Placed) -> int:
        """Looks a value up. One never computed here is empty, unread or a partial sum of 0."""
        return self.numbers[value] if value in self.numbers else self.zeros(self.spec(value))

    def cast(self, number: int, dtype: str) -> int:
        is_same = self.tape.specs[number].dtype == dtype
        return number if is_same else self.emit(primitives.astype, number, dtype=dtype)

    def group(self, members: Sequence[Point], reason: str, tag: str = "") -> Group:
        mesh = self.plan.mesh
        ranks = tuple(map(mesh._rank, members))
        return Group(ranks, mesh._rank(self.point), len(mesh.devices), reason, tag)

    def synchronize(self, axis: int, reason: str) -> None:
        """Adds a dummy collective along an axis that has none, to run the desync check.

        Otherwise, summing each rank's own loss under a replicated model would silently do nothing.
        """
        members, spec = self.plan.mesh._line(self.point, axis), Spec("float32", (1,))
        if axis not in self.synchronized and len(members) > 1:
            self.synchronized.add(axis)
            arguments = self.group(members, reason), "sum"
            self.emit(_TRANSFERS["all_reduce"], self.zeros(spec), result=spec, arguments=arguments)

    def compute(self, step: ComputeStep) -> None:
        op, first = step.op, step.results[0]
        operands, results = (list(map(self.spec, x)) for x in (step.operands, step.results))
        if op.definition is USER_COLLECTIVE:
            self.synchronize(op.parameters["axis"], op.parameters["reason"])
        if op.definition.constraint:
            if step.operands[0] in self.numbers:
                self.numbers[first] = self.numbers[step.operands[0]]
            return
        is_empty = any(0 in x.shape for x in (*operands, *results))
        is_split = any(any(x.sharding.splits) for x in (*step.operands, first))
        if not first.sharding.holds(self.point) or (is_empty and is_split):
            return
        start = tuple(x.start for x in first.sharding.spans(op.results[0].shape, self.point))
        unread, result_dtypes = len(operands) - len(step.reads), [x.dtype for x in results]
        if result_dtypes != [x.dtype for x in op.results]:  # a result is a partial sum of fp16
            operands, results = (list(map(_widen, side)) for side in (operands, results))
        reads = list(map(self.zeros, operands[:unread]))
        for value, spec in zip(step.reads, operands[unread:], strict=True):
            reads.append(self.cast(self.get(value), spec.dtype))
        made = self.tape.add(_on_shards(op, operands, results, start), reads, step.hint, step.site)
        for value, number, dtype in zip(step.results, made, result_dtypes, strict=True):
            self.numbers[value] = self.cast(number, dtype)

    def _arguments(self, step: TransferStep, members: list[Point]) -> tuple[object, ...]:
        """Returns what the transfer's function in `_EMITTERS` takes after the operand."""
        transfer, spec = step.transfer, self.plan.specs[step.number]
        kind, _, before, after = transfer

        def span(sharding: Sharding, dim: int, point: Point = self.point) -> slice:
            return list(sharding.spans(spec.shape, point))[dim]

        def overlaps(ours: Sharding, theirs: Sharding, dim: int) -> tuple[int, ...]:
            return tuple(_overlap(span(ours, dim), span(theirs, dim, x)) for x in members)

        if kind == LOCAL:
            outer, inner = span(before, transfer.split_dim), span(after, transfer.split_dim)
            return transfer.split_dim, inner.start - outer.start, inner.stop - inner.start
        group = self.group(members, step.reason, f"{spec} in program {self.plan.digest}")
        if kind == "all_reduce":
            return group, before.reduce_op
        if kind in ("send", "broadcast"):
            return group, next(n for n, x in enumerate(members) if before.holds(x))
        if kind == "all_gather":
            return group, transfer.joined_dim, overlaps(after, before, transfer.joined_dim)
        leaving = group, transfer.split_dim, overlaps(before, after, transfer.split_dim)
        if kind == "reduce_scatter":
            return *leaving, before.reduce_op
        return *leaving, transfer.joined_dim, overlaps(after, before, transfer.joined_dim), ()

    def transfer(self, step: TransferStep) -> None:
        (kind, _, before, after), (source,), (target,) = step.transfer, step.reads, step.results
        members, spec = step.transfer.members(self.point), self.plan.specs[step.number]
        if all(0 in after.shard_spec(spec, x).shape for x in members):
            return
        receives = after.holds(self.point)
        if kind == LOCAL and before.splits == after.splits:
            if receives:
                self.numbers[target] = self.get(source)
            return
        given = self.get(source if before.holds(self.point) else target)
        result = self.spec(target if receives else source)
        received = result._replace(dtype=self.tape.specs[given].dtype)
        arguments = self._arguments(step, members)
        made = self.emit(_TRANSFERS[kind], given, result=received, arguments=arguments)
        if receives:
            self.numbers[target] = self.cast(made, result.dtype)


@lru_cache(maxsize=128)
def rank_tape(plan: Plan, point: Point) -> Tape:
    lowering = _RankLowering(plan, point)
    for step in plan.steps:
        lowering.site = step.site
        if isinstance(step, TransferStep):
            lowering.transfer(step)
        else:
            lowering.compute(step)
    return lowering.tape.finish([lowering.get(x) for x in plan.outputs])
