"""Declares the little that the language knows of distributed tensors.

`tessera_tvm.distributed` implements these types. The language hands any work on them to the
mesh's partitioner, whose interface is in `partitioning.py`.
"""

import weakref
from abc import abstractmethod
from typing import Any, Protocol, Self

import numpy as np
import torch

from tessera_tvm.runtime.comm.desync import checksum

Array = np.ndarray | torch.Tensor  # only a GPU's memory is held in a PyTorch tensor

_SMALL_BYTES = 4 << 10  # up to this size, computing a digest is quicker than caching it
_digests: dict[int, int] = {}  # by the ids of live arrays, whose values never change


class Mesh(Protocol):
    _partitioner: Any  # a `partitioning.Partitioner`, whose methods take types from higher up

    @property
    def _is_live(self) -> bool:
        """Tells whether the mesh's ranks are the processes of the running job."""


class Sharding(Protocol):
    @property
    def mesh(self) -> Mesh: ...

    @property
    def reduced(self) -> Self:
        """Returns this sharding with its partial sums completed."""


class Sharded:
    """A distributed tensor's value, as one rank holds it."""

    sharding: Sharding
    nbytes: int
    digest: int  # of the plain values that it was computed from, which all ranks should share

    @abstractmethod
    def local(self) -> Array:
        """Returns this rank's shard, which is allocated on first use."""

    @abstractmethod
    def is_complete(self) -> bool:
        """Tells whether this rank's shard is the whole tensor."""

    @abstractmethod
    def with_shard(self, shard: Array) -> Self: ...


Value = Array | Sharded


def local_array(value: Value) -> Array:
    return value.local() if isinstance(value, Sharded) else value


def digest_of(value: Value) -> int:
    """Returns a checksum that is equal for equal values."""
    if isinstance(value, Sharded):
        return value.digest
    if value.nbytes <= _SMALL_BYTES:
        return checksum(value)
    if id(value) not in _digests:
        _digests[id(value)] = checksum(value)
        weakref.finalize(value, _digests.pop, id(value), None)
    return _digests[id(value)]
