"""The part of a distributed tensor that one rank holds."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from tessera_tvm.base import config, errors
from tessera_tvm.base.display import format_si
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.distributed import resharding
from tessera_tvm.distributed.sharding import Sharding, nbytes, replicated
from tessera_tvm.lang.operators import Spec
from tessera_tvm.lang.scope import CallSite, call_site
from tessera_tvm.lang.sharded import Array, Sharded, Value, digest_of, local_array
from tessera_tvm.runtime.comm.collectives import require_equal_copies
from tessera_tvm.runtime.comm.desync import checksum, combine_digests
from tessera_tvm.runtime.comm.launch import launch

_NEGLIGIBLE_BYTES = 32 << 20


@dataclass(eq=False)
class ShardedArray(Sharded):
    """A rank's shard and its place in the tensor. In a plain process, it is the whole tensor."""

    spec: Spec
    sharding: Sharding
    shard: Array | None = None
    make: Callable[[], Array] | None = None  # makes the shard on first use
    digest: int = 0
    # These two are set until the ranks have checked that their replicas are equal.
    given_at: CallSite | None = None  # the line at which each rank supplied its own values
    source: ShardedArray | None = None  # the unchecked tensor that `make` slices the shard from

    def __post_init__(self) -> None:
        # The size decides what is computed together, so it must be the same on every rank.
        self.nbytes = nbytes(self.spec) // len(self.sharding.mesh.devices)

    @property
    def local_spec(self) -> Spec:
        point = self.sharding.mesh._own_point()
        return self.spec if point is None else self.sharding.shard_spec(self.spec, point)

    @property
    def unallocated_bytes(self) -> int:
        return nbytes(self.local_spec) if self.shard is None else 0

    def local(self) -> Array:
        if self.shard is None:
            assert self.make
            require_memory(self.unallocated_bytes, f"its shard of {self.spec}")
            self.shard, self.make = self.make(), None
        return self.shard

    def is_complete(self) -> bool:
        return not self.sharding.used or self.sharding.mesh._own_point() is None

    def with_shard(self, shard: Array) -> ShardedArray:
        return replace(self, shard=shard)

    def check_replicas(self) -> None:
        """Runs a collective, once, to check that ranks which hold the same part agree on it."""
        used, mesh = self.sharding.used, self.sharding.mesh
        if self.source:
            self.source.check_replicas()
            self.source = None
            self.local()
        if self.given_at is None or (point := mesh._own_point()) is None:
            return
        if any(size > 1 and n not in used for n, size in enumerate(mesh._sizes)):
            part = combine_digests(point[axis] for axis in sorted(used))
            where = str(self.given_at.location())
            require_equal_copies(f"a {self.spec}", part, checksum(self.local()), where)
        self.given_at = None


def slice_locally(value: Value, spec: Spec, want: Sharding) -> ShardedArray | None:
    """Reshards a value by keeping part of it, or returns None if that needs communication."""
    mesh = want.mesh
    if not isinstance(source := value, ShardedArray):
        source = ShardedArray(spec, replicated(mesh, spec), local_array(value))
    if any(x.kind != resharding.LOCAL for x in resharding.transfers(source.sharding, want)):
        return None

    def make() -> Array:
        if (point := mesh._own_point()) is None:
            return source.local()
        if not want.holds(point):
            return np.zeros(want.shard_spec(spec, point).shape, numpy_dtype(spec.dtype))
        spans = zip(*(x.spans(spec.shape, point) for x in (source.sharding, want)), strict=True)
        part = source.local()[tuple(slice(b.start - a.start, b.stop - a.start) for a, b in spans)]
        return part.clone() if isinstance(part, torch.Tensor) else np.array(part, order="C")

    unchecked = source if source.given_at or source.source else None
    made = ShardedArray(spec, want, None, make, digest_of(value), source=unchecked)
    if mesh._live_point() and source.shard is not None:  # slices now, so the rest can be freed
        made.check_replicas()
        made.local()
    return made


def require_memory(size: int, what: str) -> None:
    """Raises `E_OOM` in advance. Linux overcommits, and would kill the process without a word."""
    if size < _NEGLIGIBLE_BYTES:
        return
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > (free := min(config.free_memory(), machine // config.local_ranks())):
        who = f"rank {launch().rank}" if launch().is_launched else "one process, as the whole mesh,"
        raise errors.RuntimeError(
            f"{who} needs {format_si(size, 'B')} for {what}, and has {format_si(free, 'B')} free",
            code="E_OOM",
            where=call_site().location(),
            hints="shard over more ranks, or use a smaller batch; graph.explain gives the sizes",
        )
