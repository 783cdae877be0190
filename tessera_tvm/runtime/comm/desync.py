"""What a rank says of itself at each collective, so that ranks that drift apart find out."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from tessera_tvm.base.errors import DistributedError
from tessera_tvm.base.tensors import is_torch, to_numpy
from tessera_tvm.runtime.comm.launch import launch
from tessera_tvm.runtime.signature import Share


class Claim(NamedTuple):
    """What the ranks that run a sharded program must have in common, beyond its collectives."""

    inputs: str = ""
    values: int = 0  # a digest of its plain tensors


class Mishaps:
    """Calls that failed here. Unless the same ones failed on every rank, this rank has skipped
    collectives or updates that the others have not, and its next batch would meet their last."""

    digest = 0
    latest = ""

    @contextmanager
    def watching(self, number: int = 0) -> Iterator[None]:
        token = _WATCHING.set((*_WATCHING.get(), self))
        try:
            yield
        except DistributedError:  # which the others know of
            raise
        except BaseException as error:
            self.digest = combined([self.digest, number])
            self.latest = str(error).partition("\n")[0] or type(error).__name__
            raise
        finally:
            _WATCHING.reset(token)


CLAIM: ContextVar[Claim | None] = ContextVar("claim", default=None)
_WATCHING: ContextVar[tuple[Mishaps, ...]] = ContextVar("mishaps", default=())
_OF_RUNS, _runs = Mishaps(), itertools.count()


def mishaps() -> tuple[list[int], str]:
    """Of any run, and of the module that is being called: digests, and a failure's message."""
    found = [x for x in dict.fromkeys([_OF_RUNS, *_WATCHING.get()]) if x.digest]
    return [x.digest for x in found], found[-1].latest if found else ""


def checksum(array: Any) -> int:
    """A digest of every value of an array or a tensor."""
    return zlib.crc32(np.ascontiguousarray(to_numpy(array)).reshape(-1).view(np.uint8).data)


def combined(digests: Iterable[int]) -> int:
    return zlib.crc32(repr(list(digests)).encode())


def check_rank(rank: int, world: int) -> None:
    if (me := launch())[:2] != (rank, world):
        raise DistributedError(
            f"the program is for rank {rank} of {world}, not {me.rank} of {me.size}",
            code="E_TOPOLOGY",
            hints="each rank compiles, saves and loads a program of its own",
        )


@contextmanager
def claiming(claim: Claim) -> Iterator[None]:
    """Around a run that the other ranks make too. Within another, it adds nothing."""
    if CLAIM.get():
        yield
        return
    token = CLAIM.set(claim)
    try:
        with _OF_RUNS.watching(next(_runs)):
            yield
    finally:
        CLAIM.reset(token)


def of_model(share: Share | None, values: Sequence[Any]) -> Claim:
    """For a compiled model's call. Inputs that are not tensors are left for it to refuse."""
    if share is None:
        return Claim()
    check_rank(share.rank, share.world)
    common = (values[n] for n in share.common)
    digests = (checksum(x) for x in common if is_torch(x) or isinstance(x, np.ndarray | np.generic))
    return Claim(values=combined([share.digest, *digests]))
