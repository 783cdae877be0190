"""A tape is an expression as flat, hashable data: the key of a compiled program, and its source."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from tessera_tvm.ir.hints import Hint
from tessera_tvm.lang.nodes import Node
from tessera_tvm.lang.operators import Definition, Op, Spec
from tessera_tvm.lang.scope import Place

Step = tuple[Op, tuple[int, ...], Hint]


class Tape(NamedTuple):
    """Values are numbered: first the inputs, then each step's results."""

    inputs: tuple[Spec, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    places: tuple[Place, ...]  # of the steps


def record(
    nodes: Sequence[Node], outputs: Iterable[Node], first: Collection[Node] = ()
) -> tuple[Tape, list[Node]]:
    """The tape that computes `nodes`, and its inputs: `first`, then whatever else they read."""
    computed, outputs = set(nodes), list(outputs)
    reads = [x for node in nodes for x in node.inputs] + outputs
    inputs = list(dict.fromkeys([*first, *(x for x in reads if x not in computed)]))
    numbers = {node: number for number, node in enumerate(inputs)}
    count, steps, places = len(inputs), [], []
    for node in nodes:
        if node.op is None:
            numbers[node] = numbers[node.inputs[0]] + (node.index or 0)
            continue
        steps.append((node.op, tuple([numbers[x] for x in node.inputs]), node.hint))
        places.append(node.place)
        numbers[node] = count
        count += len(node.op.results)
    specs, results = tuple([x.spec for x in inputs]), tuple([numbers[x] for x in outputs])
    return Tape(specs, tuple(steps), results, tuple(places)), inputs


def is_step(node: Node) -> bool:
    return node.op is not None or node.index is not None


def as_op(tape: Tape, name: str, recomputed: int | None = None) -> Op:
    """With `recomputed`, a gradient runs it again from that many of its first inputs."""
    specs = [*tape.inputs, *(spec for op, _, _ in tape.steps for spec in op.results)]
    results = tuple(specs[number] for number in tape.outputs)
    return Op(Definition(as_op, name), {"recomputed": recomputed}, tape.inputs, results, tape)


class Writer:
    """Builds a tape from others."""

    def __init__(self, inputs: tuple[Spec, ...]) -> None:
        self.inputs, self.specs = inputs, list(inputs)
        self.steps: list[Step] = []
        self.places: list[Place] = []
        self.results: list[range] = []  # of each step

    def add(self, op: Op, operands: Iterable[int], hint: Hint, place: Place) -> range:
        self.steps.append((op, tuple(operands), hint))
        self.places.append(place)
        self.results.append(range(len(self.specs), len(self.specs) + len(op.results)))
        self.specs += op.results
        return self.results[-1]

    def inline(self, tape: Tape, given: Iterable[int], keep_checkpoints: bool = False) -> list[int]:
        """Write out a tape and those within it, and return where its outputs are."""
        values = list(given)
        for (op, reads, hint), place in zip(tape.steps, tape.places, strict=True):
            operands = [values[number] for number in reads]
            if op.tape and not (keep_checkpoints and op.parameters["recomputed"] is not None):
                values += self.inline(op.tape, operands, keep_checkpoints)
            else:
                values += self.add(op, operands, hint, place)
        return [values[number] for number in tape.outputs]

    def finish(self, outputs: Iterable[int]) -> Tape:
        return Tape(self.inputs, tuple(self.steps), tuple(outputs), tuple(self.places))


@lru_cache(maxsize=128)
def merged(tape: Tape) -> Tape:
    """Flat, and with equal steps made once: a gradient repeats those of its function."""
    (flat, outputs), writer = flattened(tape), Writer(tape.inputs)
    values, made = list(range(len(tape.inputs))), dict[tuple[Op, tuple[int, ...]], range]()
    for (op, reads, hint), place in zip(flat.steps, flat.places, strict=True):
        key = op, tuple(values[x] for x in reads)
        if key not in made:
            made[key] = writer.add(*key, hint, place)
        values += made[key]
    return writer.finish(values[x] for x in outputs)


def flattened(tape: Tape) -> tuple[Writer, list[int]]:
    writer = Writer(tape.inputs)
    return writer, writer.inline(tape, range(len(tape.inputs)))
