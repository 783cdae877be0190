"""Operators that say where a value must lie, and leave it as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tessera_tvm.distributed.mesh import Mesh
from tessera_tvm.distributed.sharding import Sharding
from tessera_tvm.lang.operators import Definition, Op, Spec


def _placing(name: str) -> Callable[[Callable[..., Sharding]], Definition]:
    """The function gives a sharding, from the spec, the operands' own and the parameters."""
    return lambda placement: Definition(
        lambda x, *_, **__: x,
        name,
        result=lambda x, *_, **__: x,
        transpose=_back_where_it_was,
        placement=placement,
    )


def _back_where_it_was(op: Op) -> tuple[Definition, dict[str, Any]]:
    return like, {"reason": "a gradient lies where its tensor does"}


@_placing("shard")
def exactly(spec: Spec, own: Sharding, mesh: Mesh, sharding: Sharding, reason: str) -> Sharding:
    return sharding


@_placing("shard")
def like(spec: Spec, own: Sharding, model: Sharding, reason: str) -> Sharding:
    """The second operand is not read."""
    return model.summed


@_placing("shard")
def along(
    spec: Spec,
    own: Sharding,
    mesh: Mesh,
    axis: int,
    dim: int | None,
    owner: int | None,
    reason: str,
) -> Sharding:
    """Along one mesh axis: cut along `dim`, or at `owner` alone, or else replicated."""
    rest = own.summed.without(axis)
    if dim is not None:
        return rest.cut_evenly(spec.shape, dim, axis)
    return rest.with_owner(axis, owner if mesh._sizes[axis] > 1 else None)


# As `along`, for a collective that the user wrote: the ranks meet even if nothing has to move.
asked = _placing("shard")(along.placement)  # type: ignore[arg-type]
