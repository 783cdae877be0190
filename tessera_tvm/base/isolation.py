"""Runs work in a forked child, which may crash, hang or exhaust memory without harming the caller.

A fork needs nothing to be pickled or imported again, so the work may use classes from a notebook, a
script without a main guard, and TVM passes written in Python. The child's temporary files go to a
folder that the parent removes, and its whole process group is killed when it ends.
"""

import contextlib
import ctypes
import faulthandler
import gc
import mmap
import os
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from tessera_tvm.base import config
from tessera_tvm.base.garbage import collector_paused

_POLL_SECONDS = 0.02
_OUTPUT_BYTES = 32_000
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Limits:
    seconds: float | None
    memory: int | None  # bytes beyond what the child starts with; None allows most of what is free


@dataclass
class Outcome:
    """The result of running work in a child, or the reason why there is none."""

    value: Any = None
    events: list[Any] = field(default_factory=list)  # whatever the child passed to `send`
    death: str = ""  # "timeout", "memory", a signal's name or "exit N"; empty if the work returned
    memory: int = 0  # the limit that applied
    output: str = ""  # the end of what the child printed, and its Python stack if it died


@dataclass(frozen=True)
class _Link:
    """The connection between a child and its parent."""

    pipe: Connection
    # A counter in shared memory. It is odd while the child waits for children of its own.
    waits: ctypes.c_int32


_parent: _Link | None = None  # only a child has one
_keep_alive: list[object] = []  # inherited objects whose destructors would harm the parent


def is_child() -> bool:
    return _parent is not None


def send(event: object) -> None:
    """Adds an event to this child's outcome. Outside a child, this does nothing."""
    if _parent:
        _parent.pipe.send((False, event))


def isolated(work: Callable[[], object], limits: Limits) -> Outcome:
    """Runs `work`, whose result must pickle. Time spent in its own children is not counted."""
    return isolated_many([work], limits, 1)[0]


def isolated_many(
    works: Sequence[Callable[[], object]], limits: Limits, at_once: int
) -> list[Outcome]:
    """Runs each piece of work in a child of its own, with at most `at_once` running at a time."""
    outcomes = [Outcome(memory=limits.memory or config.free_memory() * 9 // 10) for _ in works]
    with contextlib.ExitStack() as stack:
        _count_wait()
        stack.callback(_count_wait)
        unfinished = [
            stack.enter_context(contextlib.closing(_supervise(work, limits.seconds, outcome)))
            for work, outcome in zip(works, outcomes, strict=True)
        ]
        while running := unfinished[:at_once]:
            pipes = {child: pipe for child in running if (pipe := next(child, None))}
            unfinished[:at_once] = pipes
            if len(pipes) == len(running):
                wait(list(pipes.values()), _POLL_SECONDS)
    return outcomes


def _count_wait() -> None:
    """Marks the start or the end of a wait for children, during which this child's clock stops."""
    if _parent:
        _parent.waits.value += 1


def _fork() -> int:
    """Forks like `os.fork`, but the child never collects an object that it inherited.

    A dead object may own threads, as an ONNX Runtime session does. They do not exist in the child,
    so its destructor would wait for ever.
    """
    # Python warns if there are other threads, but our children do not take their locks.
    with collector_paused(), warnings.catch_warnings(action="ignore"):
        if not (pid := os.fork()):
            gc.freeze()
    return pid


def _supervise(
    work: Callable[[], object], seconds: float | None, outcome: Outcome
) -> Generator[Connection, None, None]:
    """Starts a child and fills in its outcome. Yields the pipe to wait on until the child ends."""
    waits = ctypes.c_int32.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_int32)))
    reader, writer = Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="tessera-") as folder, reader:
        parent, resident = os.getpid(), _resident_bytes(os.getpid())
        with writer:
            if not (pid := _fork()):
                _run_child(work, _Link(writer, waits), Path(folder), parent)
        try:
            yield from _watch(pid, _Link(reader, waits), seconds, resident, outcome)
        finally:
            status = _kill(pid)
        if outcome.death == "exit":
            outcome.death = signal.Signals(-status).name if status < 0 else f"exit {status}"
        with contextlib.suppress(OSError), Path(folder, "output").open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
            outcome.output = file.read().decode(errors="replace")


def _watch(
    pid: int, child: _Link, seconds: float | None, initial_bytes: int, outcome: Outcome
) -> Iterator[Connection]:
    """Reads the child's messages until it returns, dies or exceeds a limit."""
    pipe, started, waits = child.pipe, time.monotonic(), 0
    while True:
        yield pipe
        try:
            if pipe.poll():
                is_result, value = pipe.recv()
                if is_result:
                    outcome.value = value
                    return
                outcome.events.append(value)
            elif os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and not pipe.poll():
                raise EOFError  # the child is dead, but a process that it started holds the pipe
        except (EOFError, OSError):
            outcome.death = "exit"
            time.sleep(_POLL_SECONDS)
            return
        if child.waits.value % 2 or child.waits.value != waits:
            started, waits = time.monotonic(), child.waits.value
        if _resident_bytes(pid) > initial_bytes + outcome.memory:
            outcome.death = "memory"
            return
        if seconds is not None and time.monotonic() - started > seconds:
            outcome.death = "timeout"
            os.kill(pid, signal.SIGUSR2)  # the child prints its stack, and dies
            pipe.poll(2)
            return


def _resident_bytes(pid: int) -> int:
    try:
        found = re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return 1024 * int(found[1]) if found else 0


def _kill(pid: int) -> int:
    """Kills a child and its process group, and returns the child's exit code."""
    for kill in (os.killpg, os.kill):  # the child may not have made its group yet
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # the program ignores SIGCHLD, so the status is lost
        return 1


def _run_child(work: Callable[[], object], link: _Link, folder: Path, parent: int) -> NoReturn:
    global _parent
    try:
        _parent = link
        _detach(folder, parent)
        link.pipe.send((True, work()))
    except BaseException:  # the parent reports this from the child's output
        traceback.print_exc()
    finally:
        os._exit(1)


def _detach(folder: Path, parent: int) -> None:
    """Gives the child its own process group, files and output, and has it die with its parent."""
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
    _keep_alive.extend((sys.stdout, sys.stderr))
    sys.stdout = sys.stderr = os.fdopen(output, "w", buffering=1, errors="replace")
    faulthandler.enable(output, all_threads=False)
    faulthandler.unregister(signal.SIGUSR2)  # a nested child inherits its parent's handler
    signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    faulthandler.register(signal.SIGUSR2, output, all_threads=False, chain=True)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads are gone, and it would wait for them
        _unshare_tensors(torch)


def _unshare_tensors(torch: ModuleType) -> None:
    """Copies tensors in shared memory, which a fork does not: writes would reach the user's."""
    if not re.search(rb" rw-s .*/torch_", Path("/proc/self/maps").read_bytes()):
        return
    with collector_paused():
        gc.unfreeze()  # `get_objects` omits the objects that `_fork` froze
        objects = gc.get_objects()
        gc.freeze()
    copies = {}
    for x in objects:
        if type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided:
            try:
                storage = x.untyped_storage()
            except NotImplementedError:  # a wrapper, such as those of vmap, has none
                continue
            if x.is_cpu and storage.is_shared():
                if storage.data_ptr() not in copies:
                    copies[storage.data_ptr()] = storage.clone()
                    _keep_alive.append(storage)  # freeing it could remove the parent's file
                place = x.storage_offset(), x.shape, x.stride()
                x.data = x.new_empty(0).set_(copies[storage.data_ptr()], *place)
