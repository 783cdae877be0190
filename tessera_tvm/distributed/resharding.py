"""The steps from one sharding to another, each along one axis of the mesh."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from tessera_tvm.distributed.mesh import Point
from tessera_tvm.distributed.sharding import Cut, Sharding, size_of
from tessera_tvm.lang.operators import Spec

FREE = "keep"  # a part of what the rank has already


class Move(NamedTuple):
    kind: str  # FREE, "send", or a collective's name
    axis: int
    before: Sharding
    after: Sharding

    @property
    def joined(self) -> int:
        """The tensor axis that stops being divided."""
        return _dim_of(self.before, self.axis)

    @property
    def split(self) -> int:
        return _dim_of(self.after, self.axis)

    def members(self, point: Point) -> list[Point]:
        """Those who make the move together with `point`; none if it has no part in it."""
        line = self.before.mesh._line(point, self.axis)
        members = [x for x in line if self.before.holds(x) or self.after.holds(x)]
        return members if point in members else []

    def sent(self, spec: Spec, point: Point) -> int:
        """The bytes that leave a rank, with a ring for a reduction."""
        count, own = len(self.members(point)), size_of(self.before.part(spec, point))
        if self.kind == FREE or not count:
            return 0
        if self.kind in ("all_gather", "broadcast", "send"):
            return own * (count - 1)
        return own * (count - 1) * (1 + (self.kind == "all_reduce")) // count


def _dim_of(sharding: Sharding, axis: int) -> int:
    return next(n for n, cuts in enumerate(sharding.cuts) if any(x.axis == axis for x in cuts))


def _next_cuts(have: Sharding, want: Sharding) -> Iterator[tuple[Cut, Sharding]]:
    for dim, (made, wanted) in enumerate(zip(have.cuts, want.cuts, strict=True)):
        if len(made) < len(wanted) and wanted[: len(made)] == made:
            yield wanted[len(made)], have.with_cuts(dim, *wanted[: len(made) + 1])


def _options(have: Sharding, want: Sharding) -> Iterator[tuple[str, int, Sharding]]:
    """What shrinks the data comes first."""
    yield from ((FREE, x.axis, to) for x, to in _next_cuts(have, want) if x.axis not in have.used)
    for axis, index in want.owners:
        if axis not in have.used:
            yield FREE, axis, have.with_owner(axis, index)
    for axis in (x for x in have.terms if x not in want.terms):
        terms = tuple(x for x in have.terms if x != axis)
        summed = have._replace(terms=terms) if terms else have.summed
        yield from (
            ("reduce_scatter", axis, to) for x, to in _next_cuts(summed, want) if x.axis == axis
        )
        yield "all_reduce", axis, summed
    owners = dict(want.owners)
    for axis, index in have.owners:
        if owners.get(axis, index) != index:
            yield "send", axis, have.with_owner(axis, owners[axis])
    undone = [a[-1].axis for a, b in zip(have.cuts, want.cuts, strict=True) if a != b[: len(a)]]
    for axis in undone:
        moved = _next_cuts(have.without(axis), want)
        yield from (("all_to_all", axis, to) for x, to in moved if x.axis == axis)
    yield from (("all_gather", axis, have.without(axis)) for axis in undone)
    yield from (("broadcast", x, have.without(x)) for x, _ in have.owners if x not in owners)


@lru_cache(maxsize=4096)
def route(have: Sharding, want: Sharding) -> tuple[Move, ...]:
    if have == want:
        return ()
    kind, axis, after = next(_options(have, want))
    return Move(kind, axis, have, after), *route(after, want)


def cost(spec: Spec, have: Sharding, want: Sharding) -> int:
    """The bytes that the busiest rank sends."""

    def busiest(move: Move) -> Point:
        owners = dict(move.before.owners)
        return tuple(owners.get(axis, 0) for axis in range(len(have.mesh.axes)))

    return sum(move.sent(spec, busiest(move)) for move in route(have, want))
