"""Turns a tape of whole tensors into a plan: every value's sharding, and the moves between them.

The plan is the same on every rank, and needs no device.
"""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tessera_tvm.distributed import resharding, strategies
from tessera_tvm.distributed.mesh import Mesh
from tessera_tvm.distributed.resharding import FREE, Move
from tessera_tvm.distributed.sharding import Sharding, whole
from tessera_tvm.distributed.strategies import Choice
from tessera_tvm.ir.hints import Hint
from tessera_tvm.lang import axis_rules
from tessera_tvm.lang.operators import Op, Spec
from tessera_tvm.lang.scope import Place
from tessera_tvm.lang.tape import Tape, flattened


class Value(NamedTuple):
    number: int  # on the tape
    sharding: Sharding


class Computed(NamedTuple):
    op: Op
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    hint: Hint
    place: Place

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.operands[_unread(self.op) :]


class Moved(NamedTuple):
    move: Move
    number: int
    reason: str
    place: Place

    @property
    def reads(self) -> tuple[Value, ...]:
        return (Value(self.number, self.move.before),)

    @property
    def results(self) -> tuple[Value, ...]:
        return (Value(self.number, self.move.after),)


@dataclass(eq=False)
class Plan:
    mesh: Mesh
    specs: list[Spec]
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    steps: list[Computed | Moved] = field(default_factory=list)
    common: list[int] = field(default_factory=list)  # plain inputs that ranks must agree on

    @property
    def collectives(self) -> list[Moved]:
        return [x for x in self.steps if isinstance(x, Moved) and x.move.kind != FREE]

    @cached_property
    def digest(self) -> str:
        parts = [
            (x.op.definition.name, x.op.operands, [y.sharding for y in x.results])
            if isinstance(x, Computed)
            else (x.move, self.specs[x.number])
            for x in self.steps
            if any(y.sharding.used for y in (*x.reads, *x.results))
        ]
        return hashlib.blake2b(repr(parts).encode(), digest_size=4).hexdigest()


def _unread(op: Op) -> int:
    """How many first operands give only their shapes, as to the gradient of a linear operator."""
    return len(op.origin[0].operands) if op.origin and axis_rules.of(op.origin[0]).is_linear else 0


def _why(op: Op, move: Move) -> str:
    name, axis = op.definition.name, move.before.mesh.axes[move.axis]
    if move.kind in ("all_reduce", "reduce_scatter"):
        return f"{name} needs a {move.before.combine} whose terms lie along {axis}"
    if move.kind in ("all_gather", "all_to_all"):
        return f"{name} cannot use an operand whose axis {move.joined} is cut along {axis}"
    return f"{name} needs a value from another stage of {axis}"


class _Planner:
    def __init__(self, tape: Tape, given: Sequence[Sharding | None], mesh: Mesh) -> None:
        flat, self.outputs = flattened(tape)
        self.mesh, self.specs = mesh, flat.specs
        self.steps = list(zip(flat.steps, flat.results, flat.places, strict=True))
        self.have = {n: x or whole(mesh, tape.inputs[n]) for n, x in enumerate(given)}
        self.shared = {n for n, x in enumerate(given) if x}
        self.asked: dict[int, set[Sharding]] = defaultdict(set)
        self.chosen: dict[tuple[Op, tuple[int, ...]], Choice] = {}
        self.uses = Counter(x for op, reads, _ in flat.steps for x in reads[_unread(op) :])
        self.uses.update(self.outputs)
        self.plan = Plan(mesh, flat.specs, [Value(*x) for x in self.have.items()])

    def _choose(self, op: Op, reads: tuple[int, ...]) -> Choice:
        rule, have = axis_rules.of(op), [self.have[x] for x in reads]
        forward = op.origin and self.chosen.get((op.origin[0], reads[: len(op.origin[0].operands)]))
        if forward and forward.used - set(forward.terms):  # its operands are in place already
            return forward.within(rule)
        if not any(x.used for x in have):
            return Choice({}, {})
        # A sum that has no other use may wait, in case it is added to others.
        waits = rule.is_linear and all(
            self.uses[x] == 1 and self.have[x].combine == "sum" for x in reads
        )
        terms = tuple(
            axis for axis in have[0].terms if waits and all(axis in x.terms for x in have)
        )

        def cost(n: int, need: Sharding) -> int:
            is_there = n < _unread(op) or need in self.asked[reads[n]]
            return 0 if is_there else resharding.cost(op.operands[n], have[n], need)

        return strategies.cheapest(op, rule, have, terms, cost)

    def _settle(self, op: Op, reads: tuple[int, ...], results: range, choice: Choice) -> None:
        rule, self.chosen[op, reads] = axis_rules.of(op), choice
        for number, labels in zip(results, rule.results, strict=True):
            self.have[number] = choice.result(self.mesh, labels, rule.combine)

    def _needs(self, op: Op, reads: tuple[int, ...], results: range) -> list[Value]:
        if op.definition.placement:
            return [Value(reads[0], self.have[results[0]])]
        choice = self.chosen[op, reads]
        needs = (choice.operand(self.mesh, labels) for labels in axis_rules.of(op).operands)
        return list(map(Value, reads, needs))

    def forwards(self) -> None:
        for (op, reads, _), results, _ in self.steps:
            if placement := op.definition.placement:
                given = (self.have[x] for x in reads)
                self.have[results[0]] = placement(op.results[0], *given, **op.parameters)
            else:
                self._settle(op, reads, results, self._choose(op, reads))
            if op.mesh or not self.shared.isdisjoint(reads):
                self.shared.update(results)
            for number, need in self._needs(op, reads, results)[_unread(op) :]:
                self.asked[number].add(need)
        for number in self.outputs:  # a single number goes to all, so that any one may print it
            is_one = all(n == 1 for n in self.specs[number].shape)
            sharding = whole(self.mesh, self.specs[number]) if is_one else self.have[number].summed
            self.plan.outputs.append(Value(number, sharding))

    def backwards(self) -> None:
        """Drop what nothing needs. Of a whole value, compute only the part that is needed."""
        wanted, common, live = defaultdict(set), set[int](), []
        for number, sharding in self.plan.outputs:
            wanted[number].add(sharding)
        for (op, reads, _), results, _ in (steps := self.steps)[::-1]:
            if not (op.communicates or any(wanted[x] for x in results)):
                live.append(False)
                continue
            is_whole = not op.definition.placement and not self.chosen[op, reads].used
            if is_whole and not op.communicates and len(results) == len(wanted[results[0]]) == 1:
                (need,), (labels,) = wanted[results[0]], axis_rules.of(op).results
                self._settle(op, reads, results, strategies.following([(need, labels)]))
            needs = self._needs(op, reads, results)[_unread(op) :]
            for number, need in needs:
                wanted[number].add(need)
            if not op.communicates and (results[0] in self.shared or common.intersection(results)):
                common.update(x.number for x in needs)
            live.append(True)
        self.steps = [step for step, is_live in zip(steps, live[::-1], strict=True) if is_live]
        self.plan.common = [n for n, _ in self.plan.inputs if n in common - self.shared]

    def written(self) -> Plan:
        plan, made = self.plan, set(self.plan.inputs)

        def fetch(value: Value, op: Op | None, place: Place) -> Iterator[Moved]:
            for move in resharding.route(self.have[value.number], value.sharding):
                if (result := Value(value.number, move.after)) not in made:
                    made.add(result)
                    why = "a result must be complete"
                    why = (op.parameters.get("reason") or _why(op, move)) if op else why
                    yield Moved(move, value.number, why, place)

        places = {}
        for (op, reads, hint), results, place in self.steps:
            outcome = tuple(Value(x, self.have[x]) for x in results)
            step = Computed(op, tuple(self._needs(op, reads, results)), outcome, hint, place)
            plan.steps += [*(x for value in step.reads for x in fetch(value, op, place)), step]
            places.update(dict.fromkeys(results, place))
        for value in plan.outputs:
            plan.steps += fetch(value, None, places.get(value.number, Place("", 0, "")))
        return plan


def plan_of(tape: Tape, given: Sequence[Sharding | None], mesh: Mesh) -> Plan:
    """`given` has each input's sharding, or None if it is plain. Equal steps must be merged."""
    planner = _Planner(tape, given, mesh)
    planner.forwards()
    planner.backwards()
    return planner.written()
