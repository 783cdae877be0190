"""Finds the transfers from one sharding to another, each along one axis of the mesh."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from tessera_tvm.distributed.grid import Point
from tessera_tvm.distributed.sharding import Sharding, nbytes
from tessera_tvm.lang.operators import Spec

LOCAL = "keep"  # the kind of transfer in which a rank keeps part of what it has, and sends nothing


class Transfer(NamedTuple):
    kind: str  # LOCAL, "send" between stages, or a collective's name
    axis: int
    before: Sharding
    after: Sharding

    @property
    def joined_dim(self) -> int:
        return self.before.dims_split_along(self.axis)[0]

    @property
    def split_dim(self) -> int:
        return self.after.dims_split_along(self.axis)[0]

    def members(self, point: Point) -> list[Point]:
        """Returns the group that `point` makes the transfer in, or nothing if it takes no part."""
        line = self.before.mesh._line(point, self.axis)
        members = [x for x in line if self.before.holds(x) or self.after.holds(x)]
        return members if point in members else []

    def bytes_sent(self, spec: Spec, point: Point) -> int:
        """Returns what leaves one rank, assuming the ring algorithm for a reduction."""
        count, own = len(self.members(point)), nbytes(self.before.shard_spec(spec, point))
        if self.kind == LOCAL or not count:
            return 0
        if self.kind in ("all_gather", "broadcast", "send"):
            return own * (count - 1)
        return own * (count - 1) * (1 + (self.kind == "all_reduce")) // count


def _next_splits(have: Sharding, want: Sharding) -> Iterator[tuple[int, Sharding]]:
    """Yields each wanted split that could be added next: its mesh axis, and the result."""
    for dim, (made, wanted) in enumerate(zip(have.splits, want.splits, strict=True)):
        if len(made) < len(wanted) and wanted[: len(made)] == made:
            yield wanted[len(made)].axis, have.with_splits(dim, *wanted[: len(made) + 1])


def _options(have: Sharding, want: Sharding) -> Iterator[tuple[str, int, Sharding]]:
    """Yields the transfers that lead towards `want`, starting with those that shrink the data."""
    yield from ((LOCAL, axis, to) for axis, to in _next_splits(have, want) if axis not in have.used)
    yield from ((LOCAL, x, have.with_stage(x, n)) for x, n in want.stages if x not in have.used)
    for axis in (x for x in have.partial if x not in want.partial):
        partial = tuple(x for x in have.partial if x != axis)
        reduced = have._replace(partial=partial) if partial else have.reduced
        yield from (("reduce_scatter", x, to) for x, to in _next_splits(reduced, want) if x == axis)
        yield "all_reduce", axis, reduced
    stages = dict(want.stages)
    for axis, index in have.stages:
        if stages.get(axis, index) != index:
            yield "send", axis, have.with_stage(axis, stages[axis])
    pairs = zip(have.splits, want.splits, strict=True)
    unwanted = [made[-1].axis for made, wanted in pairs if made != wanted[: len(made)]]
    for axis in unwanted:
        moved = _next_splits(have.without(axis), want)
        yield from (("all_to_all", x, to) for x, to in moved if x == axis)
    yield from (("all_gather", axis, have.without(axis)) for axis in unwanted)
    yield from (("broadcast", x, have.without(x)) for x, _ in have.stages if x not in stages)


@lru_cache(maxsize=4096)
def transfers(have: Sharding, want: Sharding) -> tuple[Transfer, ...]:
    if have == want:
        return ()
    kind, axis, after = next(_options(have, want))
    return Transfer(kind, axis, have, after), *transfers(after, want)


def cost(spec: Spec, have: Sharding, want: Sharding) -> int:
    """Returns the bytes that the busiest rank of each transfer sends, in total."""

    def busiest(transfer: Transfer) -> Point:
        stages = dict(transfer.before.stages)
        return tuple(stages.get(axis, 0) for axis in range(len(have.mesh.axes)))

    return sum(x.bytes_sent(spec, busiest(x)) for x in transfers(have, want))
