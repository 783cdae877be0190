"""Creates this rank's process groups, and shuts them down when a collective fails.

The groups are separate from any that the user has made. Each is created on first use, by its
members alone. A rank that gives up closes its groups, which wakes every rank that waits for it.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from tessera_tvm.base import config
from tessera_tvm.base.errors import DistributedError
from tessera_tvm.runtime.comm import attribution
from tessera_tvm.runtime.comm.attribution import Report
from tessera_tvm.runtime.comm.internals import set_options_timeout
from tessera_tvm.runtime.comm.launch import Launch, join, launch, polling, rank_0_hosts_store

_EXIT_WAIT = 30.0  # the seconds that the store's host waits for the others before it exits
_HINTS = {
    "E_TIMEOUT_COMM": (
        "read that rank's own log; every rank must make the same calls, in the same order",
        "if it is only slow, raise the limit with dist.init(timeout=...)",
    ),
    "E_DESYNC": ("give every rank the same program, shapes and dtypes; see TESSERA_DIST_DEBUG=1",),
    "E_TOPOLOGY": ("declare the same mesh on every rank, with one device for each process",),
}


class World:
    """This process's connection to the other ranks."""

    def __init__(self) -> None:
        self.lock, self.process = threading.RLock(), os.getpid()
        self.me = Launch()
        self._store: dist.Store | None = None
        self._timeout: float | None = None
        self._groups: dict[tuple[tuple[int, ...], bool], Any] = {}  # by ranks, and by on_gpu
        self._failure: DistributedError | None = None

    @property
    def timeout(self) -> float:
        return self._timeout or config.distributed_timeout()

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._timeout = seconds
        for group in self._groups.values():
            group.set_timeout(self.wait_limit)

    @property
    def _grace(self) -> float:
        """Returns the seconds at the end of the timeout that are kept for failure attribution."""
        return min(2.0, self.timeout / 4)

    @property
    def wait_limit(self) -> timedelta:
        """Returns how long a collective may wait, which leaves time for failure attribution."""
        return timedelta(seconds=self.timeout - 1.25 * self._grace)

    def connect(self) -> dist.Store:
        """Returns the store, and joins the job on first use. After a failure, raises it again."""
        if self._failure:
            raise DistributedError(
                f"{self._failure.message} (earlier; the ranks are disconnected)",
                code=self._failure.code,
                hints="restart the job",
            )
        if self._store is not None and self.process != os.getpid():
            raise DistributedError(
                f"a forked child of rank {self.me.rank} cannot communicate",
                hints="triage a sharded model in one plain process",
            )
        if self._store is None:
            config.configure_nccl()
            self.me, self.process = launch(), os.getpid()
            self._store = join(self.me, self.wait_limit.total_seconds(), self._grace)
            atexit.register(self._at_exit)
        return self._store

    def group(self, ranks: tuple[int, ...], what: str, on_gpu: bool = False) -> Any:
        """Returns the gloo or NCCL group of these ranks. `what` names the caller in errors."""
        store = self.connect()
        if (ranks, on_gpu) not in self._groups:
            prefix = f"{'gpu' if on_gpu else 'cpu'}{ranks}"
            own = dist.PrefixStore(prefix, store), ranks.index(self.me.rank), len(ranks)
            try:
                self._await_members(prefix, ranks, what)
                made = _nccl(*own) if on_gpu else dist.ProcessGroupGloo(*own, self.wait_limit)
            except DistributedError:
                raise
            except RuntimeError as error:
                self.fail_collective(what, ranks, str(error))
            self._groups[ranks, on_gpu] = made
        return self._groups[ranks, on_gpu]

    def _await_members(self, name: str, ranks: tuple[int, ...], what: str) -> None:
        """Waits until all the members are about to create the group.

        The first to reach an outcome decides it for all. Otherwise a late member would go on to
        wait, inside gloo or NCCL, for one that has given up.
        """
        store, outcome = self.connect(), "timed out"
        store.set(f"{name}/here{self.me.rank}", "")
        for _ in polling(self.wait_limit.total_seconds()):
            if store.check([f"{name}/here{rank}" for rank in ranks]):
                outcome = "met"
                break
            if store.check([attribution.KEY]):
                outcome = "another rank has given up"
                break
        if (outcome := store.compare_set(f"{name}/outcome", "", outcome).decode()) != "met":
            self.fail_collective(what, ranks, outcome)

    def agree(self, subject: str, text: str, code: str) -> None:
        """Fails unless `text` matches what the first rank wrote for this subject. Never waits."""
        store = self.connect()
        try:
            first = store.compare_set(f"said/{subject}", "", f"{self.me.rank} {text}").decode()
        except RuntimeError as error:
            self.fail_collective(subject, (0, self.me.rank), str(error))
        rank, _, theirs = first.partition(" ")
        if theirs != text:
            self.abort(code, f"rank {self.me.rank} has {text}, but rank {rank} has {theirs}")

    def fail_collective(self, what: str, ranks: tuple[int, ...], reason: str) -> NoReturn:
        """Fails because a collective among `ranks` did not complete, and finds who is at fault."""
        waited = self.timeout if "timed out" in reason.lower() else 0.0
        self._give_up(Report(self.me.rank, "", what, ranks, waited))

    def abort(self, code: str, message: str) -> NoReturn:
        """Fails, and makes the other ranks fail with the same error."""
        self._give_up(Report(self.me.rank, code, message))

    def _give_up(self, own: Report) -> NoReturn:
        assert self._store is not None
        close, in_rank_0 = self._groups.clear, rank_0_hosts_store()
        code, message = attribution.attribute(self._store, own, close, self._grace, in_rank_0)
        self._failure = self.error(code, message)
        raise self.error(code, message) from None

    def error(self, code: str, message: str) -> DistributedError:
        return DistributedError(f"rank {self.me.rank}: {message}", code=code, hints=_HINTS[code])

    def _at_exit(self) -> None:
        """Keeps the store up for ranks that are still working, which need it to create groups."""
        if self._failure or self.process != os.getpid() or hasattr(sys, "last_value"):
            return
        self._groups.clear()
        if rank_0_hosts_store() and not dist.is_initialized():
            with contextlib.suppress(RuntimeError):  # the store's host has already left
                store = self.connect()
                store.add("left", 1)
                for _ in polling(min(_EXIT_WAIT, self.timeout) if self.me.rank == 0 else 0):
                    if store.add("left", 0) == self.me.size or store.check([attribution.KEY]):
                        return


def _nccl(store: dist.Store, rank: int, size: int) -> dist.ProcessGroupNCCL:
    """Creates an NCCL group. PyTorch's build for ROCm has RCCL under the same name."""
    if not dist.is_nccl_available():
        message = "this build of PyTorch has neither NCCL nor RCCL"
        raise DistributedError(message, hints="install one for your GPU")
    options = dist.ProcessGroupNCCL.Options()
    set_options_timeout(options, WORLD.wait_limit)
    return dist.ProcessGroupNCCL(store, rank, size, options)


WORLD = World()
