"""Says where tensors lie, and what a plan asks of each rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tessera_tvm.base import display
from tessera_tvm.base.display import Document, Heading, Table, fact_table, format_si
from tessera_tvm.distributed import partitioner
from tessera_tvm.distributed.mesh import Point
from tessera_tvm.distributed.planner import Computed, Plan, Value
from tessera_tvm.distributed.sharding import size_of
from tessera_tvm.lang.operands import as_tensor
from tessera_tvm.runtime.comm.launch import named


def inspect(x: Any, *, show: bool = True) -> Document:
    """Show and return which part of a tensor each rank holds. Nothing is computed or sent."""
    node = as_tensor(x)._node
    if (mesh := node.mesh) is None:
        report = Document(str(node.spec), "It is a plain tensor: each rank has one of its own.")
        return display.show(report) if show else report
    sharding, rows = partitioner.sharding_of(node), []
    for rank in sorted(mesh.devices):
        point = mesh._point(rank)
        part, spans = sharding.part(node.spec, point), sharding.spans(node.spec.shape, point)
        held = f"[{', '.join(f'{x.start}:{x.stop}' for x in spans)}]", str(part)
        cells = held if sharding.holds(point) else ("nothing", "")
        rows.append([str(rank), *map(str, point), *cells, format_si(size_of(part), "B")])
    report = Document(
        f"{node.spec} on {mesh}",
        fact_table(*sharding.placements().items(), ("in all", format_si(size_of(node.spec), "B"))),
        Table(["rank", *mesh.axes, "holds", "shard", "bytes"], rows, ">" * (1 + len(mesh.axes))),
    )
    return display.show(report) if show else report


def _peak(plan: Plan, sizes: dict[Value, int]) -> int:
    """If every value were stored, from its step to its last use."""
    same: dict[Value, Value] = {}
    for step in plan.steps:
        if isinstance(step, Computed) and step.op.definition.placement:
            same[step.results[0]] = same.get(step.reads[0], step.reads[0])
    lasting = {same.get(x, x) for x in (*plan.inputs, *plan.outputs)}
    live = set(lasting)
    total = peak = sum(sizes[x] for x in live)
    for step in reversed(plan.steps):
        new = {same.get(x, x) for x in step.reads} - live
        live |= new
        peak = max(peak, total := total + sum(sizes[x] for x in new))
        ended = live.intersection(step.results) - lasting
        live -= ended
        total -= sum(sizes[x] for x in ended)
    return peak


def _burden(plan: Plan, point: Point) -> tuple[str, ...]:
    values = {*plan.inputs, *(x for step in plan.steps for x in step.results)}
    sizes = {x: size_of(x.sharding.part(plan.specs[x.number], point)) for x in values}
    own = [x for x in plan.collectives if x.move.members(point)]
    sent = sum(x.move.sent(plan.specs[x.number], point) for x in own)
    amounts = (
        *(sum(sizes[x] for x in side) for side in (plan.inputs, plan.outputs)),
        _peak(plan, sizes),
    )
    return *(format_si(n, "B") for n in (*amounts, sent)), str(len(own))


def plan_parts(plan: Plan) -> Iterator[Any]:
    mesh, alike = plan.mesh, defaultdict(list)
    for rank in sorted(mesh.devices):
        alike[_burden(plan, mesh._point(rank))].append(rank)
    point = partitioner.shown_point(mesh)
    yield Heading(f"Ranks of {mesh}")
    header = ["", "inputs", "results", "peak, if nothing fused", "sent", "collectives"]
    yield Table(header, [[named(ranks), *row] for row, ranks in alike.items()], "<>>>>>")
    yield Heading("Shardings")
    sides = ("input", plan.inputs), ("result", plan.outputs)
    rows = dict.fromkeys(
        (role, str(plan.specs[x.number]), str(x.sharding)) for role, side in sides for x in side
    )
    yield Table(["", "type", "lies"], [list(row) for row in rows])
    if others := [x for x in plan.collectives if not x.move.members(point)]:
        yield Heading("Collectives of other ranks")
        cells = [
            [
                x.move.kind,
                mesh.axes[x.move.axis],
                format_si(
                    size_of(
                        x.move.before._replace(owners=()).part(
                            plan.specs[x.number], (0,) * len(point)
                        )
                    ),
                    "B",
                ),
                x.reason,
                str(x.place.location()).rpartition("/")[2],
            ]
            for x in others
        ]
        yield Table(["collective", "along", "bytes", "reason", "at"], cells, "<<>")
    yield f"The rest is the program of rank {mesh._rank(point)}."
