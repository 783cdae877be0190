"""Plans, runs and exports tapes on a mesh. This module is the language's `Partitioner`."""

from collections.abc import Mapping, Sequence

from tessera_tvm.distributed.grid import Grid, Point
from tessera_tvm.distributed.lowering import rank_tape
from tessera_tvm.distributed.planner import Plan, plan_of
from tessera_tvm.distributed.sharding import Sharding, nbytes, replicated
from tessera_tvm.distributed.values import ShardedArray, require_memory, slice_locally
from tessera_tvm.lang import primitives, programs
from tessera_tvm.lang.nodes import Device, Node
from tessera_tvm.lang.operators import Tape, specialize
from tessera_tvm.lang.partitioning import PLANS, is_plan_only
from tessera_tvm.lang.sharded import Value, digest_of
from tessera_tvm.lang.tape import flatten, merge_equal_steps, pending_tape
from tessera_tvm.runtime.comm.desync import Fingerprint, checked_run, combine_digests
from tessera_tvm.runtime.comm.launch import launch
from tessera_tvm.runtime.signature import Share

_SHOWN_INPUTS = 8  # a desync error lists this many input types


def _known_sharding(node: Node) -> Sharding | None:
    return known if isinstance(known := node.known_sharding(), Sharding) else None


def _mesh_of(tape: Tape, given: Sequence[Sharding | None]) -> Grid:
    mesh = next((x.mesh for x in given if x), None) or tape.mesh
    assert isinstance(mesh, Grid)
    return mesh


def _plan(tape: Tape, given: Sequence[Sharding | None]) -> Plan:
    return plan_of(tape, tuple(given), _mesh_of(tape, given))


def sharding_of(node: Node) -> Sharding:
    if known := _known_sharding(node):
        return known
    tape, inputs = pending_tape(node)
    return _plan(tape, list(map(_known_sharding, inputs))).outputs[0].sharding


def replicated_like(node: Node) -> Sharding:
    assert isinstance(node.mesh, Grid)
    return replicated(node.mesh, node.spec)


def inspected_point(mesh: Grid) -> Point:
    """Returns the rank whose program a report shows: this one, or else the first."""
    return mesh._live_point() or (0,) * len(mesh.axes)


def _runnable_tape(tape: Tape, plan: Plan, mesh: Grid) -> Tape:
    if plan.collectives:
        mesh._check_agreed()
    point = mesh._own_point()
    return merge_equal_steps(tape) if point is None else rank_tape(plan, point)


def _localize(tape: Tape, given: Sequence[Sharding | None]) -> tuple[Tape, Plan]:
    plan, mesh = _plan(tape, given), _mesh_of(tape, given)
    if (plans := PLANS.get()) is None:
        return _runnable_tape(tape, plan, mesh), plan
    plans.append(plan)
    return rank_tape(plan, inspected_point(mesh)), plan


def localize(tape: Tape, inputs: Sequence[Node]) -> Tape:
    return _localize(tape, list(map(_known_sharding, inputs)))[0]


def run(tape: Tape, values: Sequence[Value], device: Device, numerics: str) -> list[ShardedArray]:
    given = [x.sharding if isinstance(x, ShardedArray) else None for x in values]
    plan = _plan(tape, given)
    own = _runnable_tape(tape, plan, _mesh_of(tape, given))
    sharded = [x for x in values if isinstance(x, ShardedArray)]
    digest = combine_digests(map(digest_of, [*sharded, *(values[n] for n in plan.common)]))
    types = dict.fromkeys([*(x.spec for x in sharded), *(tape.inputs[n] for n in plan.common)])
    with checked_run(Fingerprint(", ".join(map(str, list(types)[:_SHOWN_INPUTS])), digest)):
        if device.target == "cpu":
            needed = sum(x.unallocated_bytes for x in sharded) + sum(map(nbytes, own.results))
            require_memory(needed, "its shards")  # checked first, since the next step compiles
            needed += programs.unallocated_bytes(own, device, numerics)
            require_memory(needed, "its shards and intermediate values")
        for x in sharded:
            x.check_replicas()
        results = programs.run(own, values, device, numerics)
    made = zip(plan.outputs, results, strict=True)
    return [ShardedArray(plan.specs[n], how, array, None, digest) for (n, how), array in made]


def export(
    tape: Tape,
    inputs: Sequence[Node],
    arguments: int,
    state: Sequence[Node],
    values: dict[Node, Value],
    updates: Mapping[Node, int],
) -> tuple[Tape, Share | None]:
    for value in () if is_plan_only() else values.values():
        if isinstance(value, ShardedArray):
            value.check_replicas()
    given = {x: sharding_of(x) if x.mesh else None for x in inputs}
    plan, mesh = _plan(tape, list(given.values())), _mesh_of(tape, list(given.values()))
    # Plain state that is assigned a sharded value, as an optimizer's is, starts out sharded alike.
    for node in (x for x in state if not x.mesh):
        given[node] = want = plan.outputs[updates[node]].sharding
        if not is_plan_only():
            sliced = slice_locally(values[node], node.spec, want)
            assert sliced  # every rank has the whole of a plain value
            values[node] = sliced
    builder, results = flatten(tape)
    for node, output in updates.items():
        want, reason = given[node] or replicated(mesh, node.spec), primitives.KEEPS_LAYOUT
        op = specialize(primitives.reshard, (node.spec,), mesh=mesh, sharding=want, reason=reason)
        (results[output],) = builder.add(op, [results[output]], node.hint, node.site)
    own, plan = _localize(builder.finish(results), list(given.values()))
    if is_plan_only() or (me := launch()).size == 1:
        return own, None
    stored = (x for n, x in enumerate(inputs) if x in values and (x.mesh or n in plan.common))
    digest = combine_digests(digest_of(values[x]) for x in stored)
    declared = enumerate(x.sharding for x in inputs)
    replicas = (n for n, x in declared if isinstance(x, Sharding) and not x.used)
    common = tuple(n for n in (*plan.common, *replicas) if n < arguments)
    return own, Share(me.rank, me.size, digest, common)
