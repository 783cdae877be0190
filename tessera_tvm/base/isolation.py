"""Runs work in a forked child, which may crash, hang or exhaust memory without harming the caller.

A fork needs nothing to be pickled or imported again, so it takes classes from a notebook, a script
without a main guard, and TVM passes written in Python. The child's temporary files go to a folder
that the parent removes, and its whole process group is ended with it.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import mmap
import os
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from tessera_tvm.base import config
from tessera_tvm.base.forking import fork, inherited_objects

_POLL_SECONDS = 0.02
_OUTPUT_BYTES = 32_000
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Limits:
    seconds: float | None
    memory: int | None  # bytes beyond what the child starts with; None is most of what is free


class _Shared(ctypes.Structure):
    """Memory that a child shares with its parent."""

    _fields_ = (
        ("children", ctypes.c_int32),  # counts up as the child starts and ends each of its own
    )


@dataclass
class Outcome:
    value: Any = None
    events: list[Any] = field(default_factory=list)
    death: str = ""  # "timeout", "memory", a signal's name or "exit N"; empty if the work returned
    memory: int = 0  # the limit that applied
    output: str = ""  # the end of what the child printed, and its Python stack if it died


class _Child:
    def __init__(self, pipe: Connection, shared: _Shared) -> None:
        self.pipe, self.shared = pipe, shared


_child: _Child | None = None


def send(event: Any) -> None:
    """From a child: add to its outcome's events."""
    if _child:
        _child.pipe.send((False, event))


def isolated(work: Callable[[], Any], limits: Limits) -> Outcome:
    """Run `work`, whose result must pickle. Time spent in children of its own is not counted."""
    shared = _Shared.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Shared)))
    outcome = Outcome(memory=limits.memory or config.free_memory() * 9 // 10)
    reader, writer = Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="tessera-") as folder, reader, _pausing_the_clock():
        parent, resident = os.getpid(), _resident(os.getpid())
        with writer:
            if not (pid := fork()):
                _serve(work, _Child(writer, shared), Path(folder), parent)
        try:
            _watch(pid, reader, shared, limits.seconds, resident + outcome.memory, outcome)
        finally:
            status = _end(pid)
        if outcome.death == "exit":
            outcome.death = signal.Signals(-status).name if status < 0 else f"exit {status}"
        with contextlib.suppress(OSError), Path(folder, "output").open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
            outcome.output = file.read().decode(errors="replace")
    return outcome


@contextlib.contextmanager
def _pausing_the_clock() -> Iterator[None]:
    counter = _child.shared if _child else _Shared()
    counter.children += 1
    try:
        yield
    finally:
        counter.children += 1


def _watch(
    pid: int, pipe: Connection, shared: _Shared, seconds: float | None, memory: int, into: Outcome
) -> None:
    started, children = time.monotonic(), 0
    while True:
        try:
            if pipe.poll(_POLL_SECONDS):
                is_result, value = pipe.recv()
                if is_result:
                    into.value = value
                    return
                into.events.append(value)
            elif os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and not pipe.poll():
                raise EOFError  # something that it started holds the pipe open
        except (EOFError, OSError):
            into.death = "exit"
            time.sleep(_POLL_SECONDS)
            return
        if shared.children % 2 or shared.children != children:
            started, children = time.monotonic(), shared.children
        if _resident(pid) > memory:
            into.death = "memory"
            return
        if seconds is not None and time.monotonic() - started > seconds:
            into.death = "timeout"
            os.kill(pid, signal.SIGUSR2)  # it prints its stack, and dies
            pipe.poll(2)
            return


def _resident(pid: int) -> int:
    try:
        found = re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return 1024 * int(found[1]) if found else 0


def _end(pid: int) -> int:
    for kill in (os.killpg, os.kill):  # the child may not have made its group yet
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # the program ignores SIGCHLD, so the status is lost
        return 1


def _serve(work: Callable[[], Any], child: _Child, folder: Path, parent: int) -> NoReturn:
    global _child
    try:
        _child = child
        _detach(folder, parent)
        child.pipe.send((True, work()))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _detach(folder: Path, parent: int) -> None:
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # if memory runs out, the kernel takes this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    config.use_temporary_folder(folder)
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor, source in enumerate((os.open(os.devnull, os.O_RDONLY), output, output)):
        os.dup2(source, descriptor)
    # The old streams stay alive, since collecting one would write out the parent's buffer.
    _inherited.extend((sys.stdout, sys.stderr))
    sys.stdout = sys.stderr = os.fdopen(output, "w", buffering=1, errors="replace")
    faulthandler.enable(output, all_threads=False)
    faulthandler.unregister(signal.SIGUSR2)  # the child of a child has its parent's
    signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    faulthandler.register(signal.SIGUSR2, output, all_threads=False, chain=True)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads are gone, and it would wait for them
        _unshare_tensors(torch)


def _unshare_tensors(torch: ModuleType) -> None:
    """A fork does not copy shared memory, so writing to such a tensor would change the user's."""
    if not re.search(rb" rw-s .*/torch_", Path("/proc/self/maps").read_bytes()):
        return
    copies = {}
    for x in inherited_objects():
        if type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided:
            try:
                storage = x.untyped_storage()
            except NotImplementedError:  # a wrapper, such as those of vmap, has none
                continue
            if x.is_cpu and storage.is_shared():
                if storage.data_ptr() not in copies:
                    copies[storage.data_ptr()] = storage.clone()
                    _inherited.append(storage)  # freeing it could remove the parent's file
                place = x.storage_offset(), x.shape, x.stride()
                x.data = x.new_empty(0).set_(copies[storage.data_ptr()], *place)


_inherited: list[Any] = []
