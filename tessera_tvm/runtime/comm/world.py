"""The process groups of this rank, and what becomes of them when another rank fails.

They are Tessera's own, made by their members alone and on first use, so they mix with none of the
user's. A rank that gives up closes them, which wakes every rank that waits for it.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as engine

from tessera_tvm.base import config
from tessera_tvm.base.errors import DistributedError
from tessera_tvm.runtime.comm import attribution
from tessera_tvm.runtime.comm.attribution import Report
from tessera_tvm.runtime.comm.internals import set_options_timeout
from tessera_tvm.runtime.comm.launch import Launch, hosts_store, join, launch, polling

_LINGER = 30.0  # seconds for which the store's host waits, at its exit, for the others
HINTS = {
    "E_TIMEOUT_COMM": (
        "read that rank's own log; every rank must make the same calls, in the same order",
        "if it is only slow, raise the limit with dist.init(timeout=...)",
    ),
    "E_DESYNC": ("give every rank the same program, shapes and dtypes; see TESSERA_DIST_DEBUG=1",),
    "E_TOPOLOGY": ("declare the same mesh on every rank, with one device for each process",),
}


class World:
    def __init__(self) -> None:
        self.lock, self.process = threading.RLock(), os.getpid()
        self.me, self._store = Launch(), None
        self._timeout: float | None = None
        self._groups: dict[tuple[tuple[int, ...], bool], Any] = {}
        self._failure: DistributedError | None = None

    @property
    def timeout(self) -> float:
        return self._timeout or config.distributed_timeout()

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._timeout = seconds
        for group in self._groups.values():
            group.set_timeout(self.patience)

    @property
    def _grace(self) -> float:
        """The end of the timeout, which is spent on finding who is at fault."""
        return min(2.0, self.timeout / 4)

    @property
    def patience(self) -> timedelta:
        return timedelta(seconds=self.timeout - 1.25 * self._grace)

    def connect(self) -> Any:
        """The store. After a failure, raise that again."""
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
            self._store = join(self.me, self.patience.total_seconds(), self._grace)
            atexit.register(self._leave)
        return self._store

    def group(self, ranks: tuple[int, ...], what: str, on_gpu: bool = False) -> Any:
        store = self.connect()
        if (ranks, on_gpu) not in self._groups:
            prefix = f"{'gpu' if on_gpu else 'cpu'}{ranks}"
            own = engine.PrefixStore(prefix, store), ranks.index(self.me.rank), len(ranks)
            try:
                self._await(prefix, ranks, what)
                made = _nccl(*own) if on_gpu else engine.ProcessGroupGloo(*own, self.patience)
            except DistributedError:
                raise
            except RuntimeError as error:
                self.lost(what, ranks, str(error))
            self._groups[ranks, on_gpu] = made
        return self._groups[ranks, on_gpu]

    def _await(self, name: str, ranks: tuple[int, ...], what: str) -> None:
        """The first member to decide does so for all, or one that comes late would go on to wait,
        in the engine, for one that has given up."""
        store, outcome = self.connect(), "timed out"
        store.set(f"{name}/here{self.me.rank}", "")
        for _ in polling(self.patience.total_seconds()):
            if store.check([f"{name}/here{rank}" for rank in ranks]):
                outcome = "met"
                break
            if store.check([attribution.KEY]):
                outcome = "another rank has given up"
                break
        if (outcome := store.compare_set(f"{name}/outcome", "", outcome).decode()) != "met":
            self.lost(what, ranks, outcome)

    def agree(self, subject: str, text: str, code: str) -> None:
        """Fail if the first rank to speak of a subject said otherwise. It waits for none."""
        store = self.connect()
        try:
            first = store.compare_set(f"said/{subject}", "", f"{self.me.rank} {text}").decode()
        except RuntimeError as error:
            self.lost(subject, (0, self.me.rank), str(error))
        rank, _, theirs = first.partition(" ")
        if theirs != text:
            self.abandon(code, f"rank {self.me.rank} has {text}, but rank {rank} has {theirs}")

    def lost(self, what: str, ranks: tuple[int, ...], reason: str) -> NoReturn:
        """A collective among `ranks` did not complete."""
        waited = self.timeout if "timed out" in reason.lower() else 0.0
        self._give_up(Report(self.me.rank, "", what, ranks, waited))

    def abandon(self, code: str, message: str) -> NoReturn:
        """Fail, and have the other ranks fail alike."""
        self._give_up(Report(self.me.rank, code, message))

    def _give_up(self, own: Report) -> NoReturn:
        close = self._groups.clear
        code, message = attribution.hold(self._store, own, close, self._grace, hosts_store())
        self._failure = self.error(code, message)
        raise self.error(code, message) from None

    def error(self, code: str, message: str) -> DistributedError:
        return DistributedError(f"rank {self.me.rank}: {message}", code=code, hints=HINTS[code])

    def _leave(self) -> None:
        """Ranks that are still working may need the store, to make a group."""
        if self._failure or self.process != os.getpid() or hasattr(sys, "last_value"):
            return
        self._groups.clear()
        if hosts_store() and not engine.is_initialized():
            with contextlib.suppress(RuntimeError):
                store = self.connect()
                store.add("left", 1)
                for _ in polling(min(_LINGER, self.timeout) if self.me.rank == 0 else 0):
                    if store.add("left", 0) == self.me.size or store.check([attribution.KEY]):
                        return


def _nccl(store: Any, rank: int, size: int) -> Any:
    """PyTorch's build for ROCm has RCCL under the same name."""
    if not engine.is_nccl_available():
        raise DistributedError(
            "this build of PyTorch has neither NCCL nor RCCL", hints="install one for your GPU"
        )
    options = engine.ProcessGroupNCCL.Options()
    set_options_timeout(options, WORLD.patience)
    return engine.ProcessGroupNCCL(store, rank, size, options)


WORLD = World()
