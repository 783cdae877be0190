"""Records expressions as tapes, and builds tapes from other tapes."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from tessera_tvm.ir.hints import Hint
from tessera_tvm.lang.nodes import Node, steps_behind
from tessera_tvm.lang.operators import Definition, Op, Spec, Step, Tape
from tessera_tvm.lang.scope import CallSite


def record(
    nodes: Sequence[Node], outputs: Sequence[Node], first: Collection[Node] = ()
) -> tuple[Tape, list[Node]]:
    """Returns the tape that computes `nodes`, and its inputs: `first`, then any others read."""
    computed = set(nodes)
    reads = [x for node in nodes for x in node.inputs] + list(outputs)
    inputs = list(dict.fromkeys([*first, *(x for x in reads if x not in computed)]))
    numbers = {node: number for number, node in enumerate(inputs)}
    count, steps, sites = len(inputs), [], []
    for node in nodes:
        if node.op is None:
            numbers[node] = numbers[node.inputs[0]] + (node.index or 0)
            continue
        steps.append((node.op, tuple([numbers[x] for x in node.inputs]), node.hint))
        sites.append(node.site)
        numbers[node] = count
        count += len(node.op.results)
    specs, results = tuple([x.spec for x in inputs]), tuple([numbers[x] for x in outputs])
    return Tape(specs, tuple(steps), results, tuple(sites)), inputs


def pending_tape(node: Node) -> tuple[Tape, list[Node]]:
    """Records the steps that compute a node from the other values that already exist."""
    return record(steps_behind([node], lambda x: x is not node and x.value() is not None), [node])


def as_op(tape: Tape, name: str, recomputed: int | None = None) -> Op:
    """Wraps a tape as one operator. A checkpoint is rerun from its first `recomputed` inputs."""
    return Op(Definition(as_op, name), {"recomputed": recomputed}, tape.inputs, tape.results, tape)


class TapeBuilder:
    def __init__(self, inputs: tuple[Spec, ...]) -> None:
        self.inputs, self.specs = inputs, list(inputs)  # `specs` has every value's, by number
        self.steps: list[Step] = []
        self.sites: list[CallSite] = []
        self.results: list[range] = []  # the numbers of each step's results

    def add(self, op: Op, operands: Iterable[int], hint: Hint, site: CallSite) -> range:
        self.steps.append((op, tuple(operands), hint))
        self.sites.append(site)
        self.results.append(range(len(self.specs), len(self.specs) + len(op.results)))
        self.specs += op.results
        return self.results[-1]

    def inline(self, tape: Tape, given: Iterable[int], keep_checkpoints: bool = False) -> list[int]:
        """Appends a tape with its composite operators expanded, and returns its output numbers."""
        values = list(given)
        for (op, reads, hint), site in zip(tape.steps, tape.sites, strict=True):
            operands = [values[number] for number in reads]
            if op.tape and not (keep_checkpoints and op.parameters["recomputed"] is not None):
                values += self.inline(op.tape, operands, keep_checkpoints)
            else:
                values += self.add(op, operands, hint, site)
        return [values[number] for number in tape.outputs]

    def finish(self, outputs: Iterable[int]) -> Tape:
        return Tape(self.inputs, tuple(self.steps), tuple(outputs), tuple(self.sites))


def flatten(tape: Tape) -> tuple[TapeBuilder, list[int]]:
    """Expands every composite operator, and returns the steps with the numbers of the outputs."""
    builder = TapeBuilder(tape.inputs)
    return builder, builder.inline(tape, range(len(tape.inputs)))


@lru_cache(maxsize=128)
def merge_equal_steps(tape: Tape) -> Tape:
    """Flattens a tape and removes duplicate steps, such as the forward ones that a VJP repeats."""
    (flat, outputs), builder = flatten(tape), TapeBuilder(tape.inputs)
    values, made = list(range(len(tape.inputs))), dict[tuple[Op, tuple[int, ...]], range]()
    for (op, reads, hint), site in zip(flat.steps, flat.sites, strict=True):
        key = op, tuple(values[x] for x in reads)
        if key not in made:
            made[key] = builder.add(*key, hint, site)
        values += made[key]
    return builder.finish(values[x] for x in outputs)
