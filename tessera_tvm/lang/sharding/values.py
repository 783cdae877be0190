"""What a rank holds of a distributed tensor."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tessera_tvm import config, errors
from tessera_tvm.comm.claims import sampled
from tessera_tvm.comm.launch import launch
from tessera_tvm.display import scaled
from tessera_tvm.lang.operators import Spec
from tessera_tvm.lang.places import here
from tessera_tvm.lang.sharding.layouts import Sharding, size_of

_NEGLIGIBLE_BYTES = 32 << 20


@dataclass(eq=False)
class Sharded:
    """In a plain process, the shard is the whole tensor."""

    spec: Spec
    sharding: Sharding
    shard: Any = None
    make: Callable[[], Any] | None = None  # the shard, at its first use
    digest: int = 0  # of the plain values that it came from, which every rank should share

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


def digest_of(value: Any) -> int:
    return value.digest if isinstance(value, Sharded) else sampled(value)


def require_memory(size: int, what: str) -> None:
    """Memory is handed out on credit, and a process that then uses too much is killed."""
    if size < _NEGLIGIBLE_BYTES:
        return
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > (free := min(config.free_memory(), machine // config.local_ranks())):
        who = f"rank {launch().rank}" if launch().is_launched else "one process, as the whole mesh,"
        raise errors.RuntimeError(
            f"{who} needs {scaled(size, 'B')} for {what}, and has {scaled(free, 'B')} free",
            code="E_OOM",
            where=here().location(),
            hints="shard over more ranks, or use a smaller batch; graph.explain gives the sizes",
        )
