"""What a rank holds of a distributed tensor."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tessera_tvm.base import config, errors
from tessera_tvm.base.display import format_si
from tessera_tvm.distributed.sharding import Sharding, size_of
from tessera_tvm.lang.operators import Spec
from tessera_tvm.lang.scope import Place, here
from tessera_tvm.runtime.comm.collectives import require_equal_copies
from tessera_tvm.runtime.comm.desync import checksum, combined
from tessera_tvm.runtime.comm.launch import launch

_NEGLIGIBLE_BYTES = 32 << 20
_SMALL_BYTES = 4 << 10  # whose digest is quicker to compute again than to look up

_digests: dict[int, int] = {}  # by the identities of living arrays, which never change


@dataclass(eq=False)
class Sharded:
    """In a plain process, the shard is the whole tensor."""

    spec: Spec
    sharding: Sharding
    shard: Any = None
    make: Callable[[], Any] | None = None  # the shard, at its first use
    digest: int = 0  # of the plain values that it came from, which every rank should share
    # Where each rank gave its own values for it, until the ranks have compared their copies.
    given_at: Place | None = None
    source: Sharded | None = None  # that `make` cuts it from, whose copies are still to compare

    @property
    def own(self) -> Spec:
        point = self.sharding.mesh._own_point()
        return self.spec if point is None else self.sharding.part(self.spec, point)

    @property
    def unallocated(self) -> int:
        return size_of(self.own) if self.shard is None else 0

    @property
    def nbytes(self) -> int:
        """The same on every rank, since it decides what is computed together."""
        return size_of(self.spec) // len(self.sharding.mesh.devices)

    def array(self) -> Any:
        if self.shard is None and self.make:
            require_memory(self.unallocated, f"its shard of {self.spec}")
            self.shard, self.make = self.make(), None
        return self.shard

    @property
    def is_unchecked(self) -> bool:
        return bool(self.given_at or self.source)

    def compare_copies(self) -> None:
        """A collective, at the first use of a tensor of which several ranks hold the same part."""
        sharding, mesh = self.sharding, self.sharding.mesh
        if self.source:
            self.source.compare_copies()
            self.source = None
            self.array()
        if self.given_at is None or (point := mesh._own_point()) is None:
            return
        if any(size > 1 and n not in sharding.used for n, size in enumerate(mesh._sizes)):
            part = combined(point[axis] for axis in sorted(sharding.used))
            where = str(self.given_at.location())
            require_equal_copies(f"a {self.spec}", part, checksum(self.array()), where)
        self.given_at = None


def digest_of(value: Any) -> int:
    if isinstance(value, Sharded):
        return value.digest
    if value.nbytes <= _SMALL_BYTES:
        return checksum(value)
    if id(value) not in _digests:
        _digests[id(value)] = checksum(value)
        weakref.finalize(value, _digests.pop, id(value), None)
    return _digests[id(value)]


def require_memory(size: int, what: str) -> None:
    """Memory is handed out on credit, and a process that then uses too much is killed."""
    if size < _NEGLIGIBLE_BYTES:
        return
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > (free := min(config.free_memory(), machine // config.local_ranks())):
        who = f"rank {launch().rank}" if launch().is_launched else "one process, as the whole mesh,"
        raise errors.RuntimeError(
            f"{who} needs {format_si(size, 'B')} for {what}, and has {format_si(free, 'B')} free",
            code="E_OOM",
            where=here().location(),
            hints="shard over more ranks, or use a smaller batch; graph.explain gives the sizes",
        )
