"""Reports on where a tensor's shards are, and on the memory and traffic that a plan needs."""

from collections.abc import Iterator

from tessera_tvm.base import display
from tessera_tvm.base.display import Document, Heading, Table, fact_table, format_si
from tessera_tvm.distributed.grid import Point
from tessera_tvm.distributed.partitioner import inspected_point, sharding_of
from tessera_tvm.distributed.planner import ComputeStep, Placed, Plan, TransferStep
from tessera_tvm.distributed.sharding import nbytes
from tessera_tvm.lang.operands import as_tensor
from tessera_tvm.lang.tensors import TensorLike
from tessera_tvm.runtime.comm.launch import group_ranks


def inspect(x: TensorLike, *, show: bool = True) -> Document:
    """Shows and returns which part of a tensor each rank holds. Nothing is computed or sent."""
    node = as_tensor(x)._node
    if node.mesh is None:
        report = Document(str(node.spec), "It is a plain tensor: each rank has one of its own.")
        return display.show(report) if show else report
    sharding, spec, rows = sharding_of(node), node.spec, []
    for rank in sorted((mesh := sharding.mesh).devices):
        point = mesh._point(rank)
        shard, spans = sharding.shard_spec(spec, point), sharding.spans(spec.shape, point)
        held = f"[{', '.join(f'{x.start}:{x.stop}' for x in spans)}]", str(shard)
        cells = held if sharding.holds(point) else ("nothing", "")
        rows.append([str(rank), *map(str, point), *cells, format_si(nbytes(shard), "B")])
    report = Document(
        f"{spec} on {mesh}",
        fact_table(*sharding.placements().items(), ("in all", format_si(nbytes(spec), "B"))),
        Table(["rank", *mesh.axes, "holds", "shard", "bytes"], rows, ">" * (1 + len(mesh.axes))),
    )
    return display.show(report) if show else report


def _peak_bytes(plan: Plan, sizes: dict[Placed, int]) -> int:
    """Returns the peak memory if every value were stored from its step until its last use."""
    aliases: dict[Placed, Placed] = {}
    for step in plan.steps:
        if isinstance(step, ComputeStep) and step.op.definition.constraint:
            aliases[step.results[0]] = aliases.get(step.reads[0], step.reads[0])
    lasting = {aliases.get(x, x) for x in (*plan.inputs, *plan.outputs)}
    live = set(lasting)
    total = peak = sum(sizes[x] for x in live)
    for step in reversed(plan.steps):
        new = {aliases.get(x, x) for x in step.reads} - live
        live |= new
        peak = max(peak, total := total + sum(sizes[x] for x in new))
        ended = live.intersection(step.results) - lasting
        live -= ended
        total -= sum(sizes[x] for x in ended)
    return peak


def _rank_cells(plan: Plan, point: Point) -> tuple[str, ...]:
    values = {*plan.inputs, *(x for step in plan.steps for x in step.results)}
    sizes = {x: nbytes(x.sharding.shard_spec(plan.specs[x.number], point)) for x in values}
    own = [x for x in plan.collectives if x.transfer.members(point)]
    sent = sum(x.transfer.bytes_sent(plan.specs[x.number], point) for x in own)
    inputs, outputs = (sum(sizes[x] for x in side) for side in (plan.inputs, plan.outputs))
    amounts = inputs, outputs, _peak_bytes(plan, sizes), sent
    return *(format_si(n, "B") for n in amounts), str(len(own))


def _collective_cells(plan: Plan, step: TransferStep) -> list[str]:
    (kind, axis, before, _), first = step.transfer, (0,) * len(plan.mesh.axes)
    shard = before._replace(stages=()).shard_spec(plan.specs[step.number], first)
    line = str(step.site.location()).rpartition("/")[2]
    return [kind, plan.mesh.axes[axis], format_si(nbytes(shard), "B"), step.reason, line]


def plan_parts(plan: object) -> Iterator[display.Part]:
    """Yields the sections that `graph.explain` adds for a plan that `plan_only` collected."""
    assert isinstance(plan, Plan)
    mesh, point = plan.mesh, inspected_point(plan.mesh)
    alike = group_ranks((n, _rank_cells(plan, mesh._point(n))) for n in sorted(mesh.devices))
    yield Heading(f"Ranks of {mesh}")
    header = ["", "inputs", "results", "peak, if nothing fused", "sent", "collectives"]
    yield Table(header, [[ranks, *row] for row, ranks in alike.items()], "<>>>>>")
    yield Heading("Shardings")
    sides = ("input", plan.inputs), ("result", plan.outputs)
    rows = [(role, str(plan.specs[n]), str(how)) for role, side in sides for n, how in side]
    yield Table(["", "type", "sharding"], [list(row) for row in dict.fromkeys(rows)])
    others = [_collective_cells(plan, x) for x in plan.collectives if not x.transfer.members(point)]
    if others:
        yield Heading("Collectives of other ranks")
        yield Table(["collective", "along", "bytes", "reason", "at"], others, "<<>")
    yield f"The rest is the program of rank {mesh._rank(point)}."
