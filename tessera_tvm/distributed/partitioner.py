"""Runs, or plans, a tape that has distributed tensors or collectives on it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from tessera_tvm.distributed.lowering import share_of
from tessera_tvm.distributed.mesh import Mesh, Point
from tessera_tvm.distributed.planner import Plan, plan_of
from tessera_tvm.distributed.sharding import Sharding, size_of, whole
from tessera_tvm.distributed.values import Sharded, digest_of, require_memory
from tessera_tvm.lang import programs
from tessera_tvm.lang.nodes import Device, Node, history
from tessera_tvm.lang.tape import Tape, as_op, is_step, merged, record
from tessera_tvm.runtime.comm.desync import Claim, claiming, combined

_PLANS: ContextVar[list[Plan] | None] = ContextVar("plans", default=None)
_SHOWN_INPUTS = 8


@contextmanager
def planning() -> Iterator[list[Plan]]:
    """Programs made in here are for the mesh as it was declared, and are only to be looked at."""
    token = _PLANS.set(plans := list[Plan]())
    try:
        yield plans
    finally:
        _PLANS.reset(token)


def is_planning() -> bool:
    return _PLANS.get() is not None


def shown_point(mesh: Mesh) -> Point:
    return (mesh._own_point() if mesh._is_live else None) or (0,) * len(mesh.axes)


def known_sharding(node: Node) -> Sharding | None:
    value = node.value()
    return value.sharding if isinstance(value, Sharded) else node.sharding


@lru_cache(maxsize=128)
def planned(tape: Tape, given: tuple[Sharding | None, ...], mesh: Mesh) -> Plan:
    return plan_of(merged(tape), given, mesh)


def pending_tape(node: Node) -> tuple[Tape, list[Node]]:
    def is_given(x: Node) -> bool:
        return x is not node and x.value() is not None

    return record([x for x in history([node], is_given) if is_step(x) and not is_given(x)], [node])


def sharding_of(node: Node) -> Sharding:
    """How a distributed tensor lies, or will. It computes nothing."""
    if known := known_sharding(node):
        return known
    tape, inputs = pending_tape(node)
    return planned(tape, tuple(map(known_sharding, inputs)), node.mesh).outputs[0].sharding


@lru_cache(maxsize=128)
def _share(tape: Tape, plan: Plan | None, point: Point | None) -> Tape:
    return merged(tape) if plan is None or point is None else share_of(plan, point)


def localized(tape: Tape, given: Sequence[Sharding | None]) -> tuple[Tape, Plan | None]:
    """What this rank computes, and the plan if anything is distributed."""
    op = as_op(tape, "")
    mesh = next((x.mesh for x in given if x), op.mesh)
    if mesh is None:
        return merged(tape) if op.communicates else tape, None
    plan, plans = planned(tape, tuple(given), mesh), _PLANS.get()
    if plans is not None:
        plans.append(plan)
        return _share(tape, plan, shown_point(mesh)), plan
    if plan.collectives:
        mesh._check_agreed()
    return _share(tape, plan, mesh._own_point()), plan


def _require_room(own: Tape, shared: Sequence[Sharded], device: Device, numerics: str) -> None:
    needed = sum(x.unallocated for x in shared) + sum(map(size_of, as_op(own, "").results))
    require_memory(needed, "its shards")
    needed += programs.unallocated_bytes(own, device, numerics)
    require_memory(needed, "its shards and intermediate values")


def run(tape: Tape, values: Sequence[Any], device: Device, numerics: str) -> list[Any]:
    """If anything is distributed, every result is a `Sharded`."""
    token = _PLANS.set(None)  # a value that is read while planning must be the real one
    try:
        given = [x.sharding if isinstance(x, Sharded) else None for x in values]
        own, plan = localized(tape, given)
    finally:
        _PLANS.reset(token)
    if plan is None:
        with claiming(Claim()):
            return programs.run(own, values, device, numerics)
    shared = [x for x in values if isinstance(x, Sharded)]
    digest = combined([*(x.digest for x in shared), *(digest_of(values[n]) for n in plan.common)])
    inputs = [str(x.spec) for x in shared] + [str(tape.inputs[n]) for n in plan.common]
    with claiming(Claim(", ".join(list(dict.fromkeys(inputs))[:_SHOWN_INPUTS]), digest)):
        if device.target == "cpu":
            _require_room(own, shared, device, numerics)
        for x in shared:
            x.compare_copies()
        results = programs.run(own, list(map(plain, values)), device, numerics)
    made = zip(plan.outputs, results, strict=True)
    return [Sharded(plan.specs[x.number], x.sharding, array, None, digest) for x, array in made]


def plain(value: Any) -> Any:
    """A result that is whole on every rank, as an array."""
    return value.array() if isinstance(value, Sharded) else value


def replicated(node: Node) -> Sharding:
    return whole(node.mesh, node.spec)
