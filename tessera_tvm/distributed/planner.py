"""Plans a tape of whole tensors: gives every value a sharding, and inserts the transfers.

The plan is the same on every rank, and making it needs no device.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from tessera_tvm.distributed import resharding, strategies
from tessera_tvm.distributed.grid import Grid
from tessera_tvm.distributed.resharding import LOCAL, Transfer
from tessera_tvm.distributed.sharding import Sharding, replicated
from tessera_tvm.distributed.strategies import Strategy
from tessera_tvm.ir.hints import Hint
from tessera_tvm.lang.axis_rules import axes_of
from tessera_tvm.lang.operators import Op, Spec, Tape
from tessera_tvm.lang.scope import CallSite
from tessera_tvm.lang.tape import flatten, merge_equal_steps

NO_SITE = CallSite("", 0, "")


class Placed(NamedTuple):
    """A value of the tape in one particular sharding."""

    number: int
    sharding: Sharding


class ComputeStep(NamedTuple):
    op: Op
    operands: tuple[Placed, ...]
    results: tuple[Placed, ...]
    hint: Hint
    site: CallSite

    @property
    def reads(self) -> tuple[Placed, ...]:
        return self.operands[_shape_only(self.op) :]


class TransferStep(NamedTuple):
    transfer: Transfer
    number: int
    reason: str
    site: CallSite

    @property
    def reads(self) -> tuple[Placed, ...]:
        return (Placed(self.number, self.transfer.before),)

    @property
    def results(self) -> tuple[Placed, ...]:
        return (Placed(self.number, self.transfer.after),)


@dataclass(eq=False)
class Plan:
    mesh: Grid
    specs: list[Spec]  # of the whole values, by number
    inputs: list[Placed]
    outputs: list[Placed] = field(default_factory=list)
    steps: list[ComputeStep | TransferStep] = field(default_factory=list)
    common: list[int] = field(default_factory=list)  # plain inputs that must be equal on all ranks

    @property
    def collectives(self) -> list[TransferStep]:
        return [x for x in self.steps if isinstance(x, TransferStep) and x.transfer.kind != LOCAL]

    @cached_property
    def digest(self) -> str:
        """Identifies the sharded steps, so that ranks can check that they run the same plan."""
        parts = [
            (x.op.definition.name, x.op.operands, [y.sharding for y in x.results])
            if isinstance(x, ComputeStep)
            else (x.transfer, self.specs[x.number])
            for x in self.steps
            if any(y.sharding.used for y in (*x.reads, *x.results))
        ]
        return hashlib.blake2b(repr(parts).encode(), digest_size=4).hexdigest()


def _shape_only(op: Op) -> int:
    """Counts the leading operands whose values are not read, as in the VJP of a linear operator."""
    forward = op.vjp_of and op.vjp_of.forward
    return len(forward.operands) if forward and axes_of(forward).is_linear else 0


def _reason(op: Op | None, transfer: Transfer) -> str:
    """Explains a transfer that `op` needs, or that an output needs if there is no operator."""
    if op is None:
        return "a result must be complete"
    if given := op.parameters.get("reason"):
        return given
    name, axis = op.definition.name, transfer.before.mesh.axes[transfer.axis]
    if transfer.kind in ("all_reduce", "reduce_scatter"):
        return f"{name} needs a {transfer.before.reduce_op} that is partial along {axis}"
    if transfer.kind in ("all_gather", "all_to_all"):
        return f"{name} needs axis {transfer.joined_dim} whole, which is sharded along {axis}"
    return f"{name} needs a value from another stage of {axis}"


class _Planner:
    def __init__(self, tape: Tape, given: Sequence[Sharding | None], mesh: Grid) -> None:
        flat, self.outputs = flatten(tape)
        self.mesh, self.specs = mesh, flat.specs
        self.steps = list(zip(flat.steps, flat.results, flat.sites, strict=True))
        self.have = {n: x or replicated(mesh, tape.inputs[n]) for n, x in enumerate(given)}
        self.distributed = {n for n, x in enumerate(given) if x}  # the values that are not plain
        self.fetched: dict[int, set[Sharding]] = defaultdict(set)  # what earlier steps paid for
        self.chosen: dict[tuple[Op, tuple[int, ...]], Strategy] = {}
        self.uses = Counter(x for op, reads, _ in flat.steps for x in reads[_shape_only(op) :])
        self.uses.update(self.outputs)
        self.plan = Plan(mesh, flat.specs, [Placed(*x) for x in self.have.items()])

    def _choose(self, op: Op, reads: tuple[int, ...]) -> Strategy:
        axes, have = axes_of(op), [self.have[x] for x in reads]
        if forward := op.vjp_of and op.vjp_of.forward:
            earlier = self.chosen.get((forward, reads[: len(forward.operands)]))
            if earlier and earlier.used - set(earlier.partial):  # its operands are in place already
                return earlier.restricted_to(axes)
        if not any(x.used for x in have):
            return Strategy({}, {})
        # A partial sum that has no other use stays partial, in case it is added to others.
        is_sole_use = all(self.uses[x] == 1 and self.have[x].reduce_op == "sum" for x in reads)
        candidates = have[0].partial if axes.is_linear and is_sole_use else ()
        partial = tuple(axis for axis in candidates if all(axis in x.partial for x in have))

        def cost(n: int, need: Sharding) -> int:
            is_free = n < _shape_only(op) or need in self.fetched[reads[n]]
            return 0 if is_free else resharding.cost(op.operands[n], have[n], need)

        return strategies.cheapest(op, axes, have, partial, cost)

    def _adopt(self, op: Op, reads: tuple[int, ...], results: range, strategy: Strategy) -> None:
        axes, self.chosen[op, reads] = axes_of(op), strategy
        for number, labels in zip(results, axes.results, strict=True):
            self.have[number] = strategy.result(self.mesh, labels, axes.reduce_op)

    def _needs(self, op: Op, reads: tuple[int, ...], results: range) -> list[Placed]:
        """Returns the operands in the shardings that the chosen strategy requires."""
        if op.definition.constraint:
            return [Placed(reads[0], self.have[results[0]])]
        strategy = self.chosen[op, reads]
        needs = (strategy.operand(self.mesh, labels) for labels in axes_of(op).operands)
        return list(map(Placed, reads, needs))

    def propagate(self) -> None:
        """Goes forward, and chooses each step's strategy from the shardings of its operands."""
        for (op, reads, _), results, _ in self.steps:
            if constraint := op.definition.constraint:
                asked = constraint(op.results[0], *(self.have[x] for x in reads), **op.parameters)
                assert isinstance(asked, Sharding)
                self.have[results[0]] = asked
            else:
                self._adopt(op, reads, results, self._choose(op, reads))
            if op.mesh or not self.distributed.isdisjoint(reads):
                self.distributed.update(results)
            for number, need in self._needs(op, reads, results)[_shape_only(op) :]:
                self.fetched[number].add(need)
        for number in self.outputs:  # a single number is replicated, so that any rank may print it
            spec, own = self.specs[number], self.have[number].reduced
            sharding = replicated(self.mesh, spec) if all(n == 1 for n in spec.shape) else own
            self.plan.outputs.append(Placed(number, sharding))

    def prune(self) -> None:
        """Goes backward, drops unused steps, and shards a replicated one if only part is used."""
        wanted, common, live = defaultdict(set), set[int](), []
        for number, sharding in self.plan.outputs:
            wanted[number].add(sharding)
        for step in reversed(self.steps):
            (op, reads, _), results, _ = step
            if not (op.communicates or any(wanted[x] for x in results)):
                continue
            is_whole = not op.definition.constraint and not self.chosen[op, reads].used
            if is_whole and not op.communicates and len(results) == len(wanted[results[0]]) == 1:
                (need,), (labels,) = wanted[results[0]], axes_of(op).results
                self._adopt(op, reads, results, strategies.follow([(need, labels)]))
            needs = self._needs(op, reads, results)[_shape_only(op) :]
            for number, need in needs:
                wanted[number].add(need)
            feeds_shards = results[0] in self.distributed or common.intersection(results)
            if feeds_shards and not op.communicates:
                common.update(x.number for x in needs)
            live.append(step)
        self.steps = live[::-1]
        self.plan.common = [n for n, _ in self.plan.inputs if n in common - self.distributed]

    def insert_transfers(self) -> None:
        plan, made, sites = self.plan, set(self.plan.inputs), dict[int, CallSite]()

        def fetch(value: Placed, op: Op | None, site: CallSite) -> Iterator[TransferStep]:
            for transfer in resharding.transfers(self.have[value.number], value.sharding):
                if (result := Placed(value.number, transfer.after)) not in made:
                    made.add(result)
                    yield TransferStep(transfer, value.number, _reason(op, transfer), site)

        for (op, reads, hint), results, site in self.steps:
            placed = tuple(Placed(x, self.have[x]) for x in results)
            step = ComputeStep(op, tuple(self._needs(op, reads, results)), placed, hint, site)
            plan.steps += [*(x for value in step.reads for x in fetch(value, op, site)), step]
            sites.update(dict.fromkeys(results, site))
        for value in plan.outputs:
            plan.steps += fetch(value, None, sites.get(value.number, NO_SITE))


@lru_cache(maxsize=128)
def plan_of(tape: Tape, given: tuple[Sharding | None, ...], mesh: Grid) -> Plan:
    """Plans a tape. `given` has each input's sharding, or None for a plain tensor."""
    planner = _Planner(merge_equal_steps(tape), given, mesh)
    planner.propagate()
    planner.prune()
    planner.insert_transfers()
    return planner.plan
