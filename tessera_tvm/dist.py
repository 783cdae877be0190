"""Tensors and training across a mesh of processes, which torchrun starts."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tessera_tvm.base.errors import DistributedError
from tessera_tvm.base.modes import NUMERICS, Choice
from tessera_tvm.distributed.creation import from_local, local, shard, tensor, tensor_like
from tessera_tvm.distributed.mesh import Mesh, current, required
from tessera_tvm.distributed.pipeline import pipeline
from tessera_tvm.distributed.reports import inspect
from tessera_tvm.distributed.sharding import ShardSpec
from tessera_tvm.distributed.timeline import Timeline
from tessera_tvm.lang import evaluation
from tessera_tvm.lang.scope import here, wrong_option
from tessera_tvm.runtime.comm import collectives
from tessera_tvm.runtime.comm.launch import launch
from tessera_tvm.runtime.comm.world import WORLD

__all__ = [
    "Mesh",
    "ShardSpec",
    "barrier",
    "deterministic",
    "from_local",
    "init",
    "inspect",
    "local",
    "pipeline",
    "profile",
    "rank",
    "shard",
    "tensor",
    "tensor_like",
    "world_size",
]


@contextmanager
def _at_callers_line() -> Iterator[None]:
    try:
        yield
    except DistributedError as error:
        error.place(here().location())
        raise


def init(timeout: float | None = None) -> None:
    """Meet the other ranks now, as the first collective otherwise does.

    From here on, a wait for another rank ends in an error within `timeout` seconds.
    """
    if timeout is not None:
        if not isinstance(timeout, numbers.Real) or not 1 <= float(timeout) < 1e7:
            raise wrong_option(f"the timeout cannot be {timeout!r}", "give seconds, 1 or more")
        WORLD.timeout = float(timeout)
    if world_size() > 1:
        with _at_callers_line(), WORLD.lock:
            WORLD.connect()


def rank() -> int:
    with _at_callers_line():
        return launch().rank


def world_size() -> int:
    with _at_callers_line():
        return launch().size


def barrier(axis: Any = None, *, mesh: Mesh | None = None) -> None:
    """Wait for every rank, or for those along an axis of the mesh."""
    is_all = mesh is None and (axis is None or (world_size() == 1 and current() is None))
    with _at_callers_line():
        ranks = tuple(range(world_size())) if is_all else required(mesh)._peers(axis)
        evaluation.evaluate((), with_exchanges=True)
        if len(ranks) > 1:
            collectives.barrier(ranks, str(here().location()).rpartition("/")[2])


def deterministic() -> Choice:
    """Combine the ranks' terms in rank order, from now on or within a `with` block.

    It is `numerics.profile("deterministic")`, unless the profile is stricter already.
    """
    return Choice(NUMERICS, max(NUMERICS.get(), "deterministic", key=NUMERICS.values.index))


def profile() -> Timeline:
    """A `with` block that records where this rank's time goes."""
    return Timeline()
