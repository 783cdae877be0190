"""The state that ranks compare at each collective, to detect that they are out of step."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch

from tessera_tvm.base.errors import DistributedError
from tessera_tvm.base.scopes import scoped
from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.runtime.comm.launch import launch
from tessera_tvm.runtime.signature import Share


class Fingerprint(NamedTuple):
    """Identifies the inputs of a sharded run, which must be the same on every rank."""

    inputs: str = ""  # their types
    values: int = 0  # a digest of the plain ones


class FailureLog:
    """Records the calls that failed on this rank, which must be the same ones on every rank.

    A rank that failed alone has skipped collectives or updates. Its next batch would then be
    combined with the others' previous one.
    """

    digest = 0
    latest = ""  # the latest failure's message

    @contextmanager
    def recording(self, call_number: int = 0) -> Iterator[None]:
        try:
            with scoped(_ACTIVE_LOGS, (*_ACTIVE_LOGS.get(), self)):
                yield
        except DistributedError:  # the other ranks know of this one
            raise
        except BaseException as error:
            self.digest = combine_digests([self.digest, call_number])
            self.latest = str(error).partition("\n")[0] or type(error).__name__
            raise


FINGERPRINT: ContextVar[Fingerprint | None] = ContextVar("fingerprint", default=None)
_ACTIVE_LOGS: ContextVar[tuple[FailureLog, ...]] = ContextVar("failure logs", default=())
_RUN_FAILURES, _run_numbers = FailureLog(), itertools.count()


def past_failures() -> tuple[list[int], str]:
    """Returns digests of the failures of all runs and of the current module, and one's message."""
    found = [x for x in dict.fromkeys([_RUN_FAILURES, *_ACTIVE_LOGS.get()]) if x.digest]
    return [x.digest for x in found], found[-1].latest if found else ""


def checksum(array: np.ndarray | np.generic | torch.Tensor) -> int:
    return zlib.crc32(np.ascontiguousarray(to_numpy(array)).reshape(-1).view(np.uint8).data)


def combine_digests(digests: Iterable[int]) -> int:
    return zlib.crc32(repr(list(digests)).encode())


def check_rank(rank: int, world: int) -> None:
    if (me := launch())[:2] != (rank, world):
        raise DistributedError(
            f"the program is for rank {rank} of {world}, not {me.rank} of {me.size}",
            code="E_TOPOLOGY",
            hints="each rank compiles, saves and loads a program of its own",
        )


@contextmanager
def checked_run(fingerprint: Fingerprint) -> Iterator[None]:
    """Surrounds a run that the other ranks make too. Only the outermost such block counts."""
    if FINGERPRINT.get():
        yield
        return
    with scoped(FINGERPRINT, fingerprint), _RUN_FAILURES.recording(next(_run_numbers)):
        yield


def call_fingerprint(share: Share | None, values: Sequence[object]) -> Fingerprint:
    """Fingerprints a compiled model's call. The model itself rejects inputs that are not arrays."""
    if share is None:
        return Fingerprint()
    check_rank(share.rank, share.world)
    common = (values[n] for n in share.common)
    digests = (checksum(x) for x in common if isinstance(x, np.ndarray | np.generic | torch.Tensor))
    return Fingerprint(values=combine_digests([share.digest, *digests]))
