"""Reports the steps of a compilation to the log, to a listener, and on a status line."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field

from tessera_tvm.base.logging import LOG
from tessera_tvm.base.scopes import scoped
from tessera_tvm.base.status_line import StatusLine, status_line

Listener = Callable[[str, str], None]

DELAY_SECONDS = 2.0  # a compilation that ends sooner shows nothing
_REFRESH_SECONDS = 0.1


@dataclass
class _Status:
    """How far a compilation has come."""

    name: str
    step: str = "starting"
    done: int = 0
    total: int = 0  # how many items the step has, or 0 if it does not count them
    unit: str = ""
    is_hidden: bool = False
    started: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        count = f", {self.done} of {self.total} {self.unit}" if self.total else ""
        text = f"{time.monotonic() - self.started:.0f} s  {self.name}: {self.step}{count}"
        return "".join(x if x.isprintable() else "?" for x in text)


_LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)
_STATUS: ContextVar[_Status | None] = ContextVar("status", default=None)
# For each process, the status that has the line. Those of other threads wait for it to end.
_ON_SCREEN: dict[int, _Status] = {}


def listen(listener: Listener) -> AbstractContextManager[object]:
    """Calls `listener(phase, step)` as each step starts, inside the block."""
    return scoped(_LISTENER, listener)


def report(phase: str, step: str) -> None:
    LOG.debug("%s: %s", phase, step)
    if status := _STATUS.get():
        status.step, status.total = f"{phase}: {step}", 0
    if listener := _LISTENER.get():
        listener(phase, step)


def counter(total: int, unit: str) -> Callable[..., None]:
    """Says how many items the current step has. Any thread may call the result as some finish."""
    status = _STATUS.get() or _Status("")
    status.done, status.total, status.unit = 0, total, unit

    def advance(count: int = 1) -> None:
        status.done += count

    return advance


@contextmanager
def timed(phase: str) -> Iterator[None]:
    """Logs how long the block took, unless it fails."""
    started = time.perf_counter()
    yield
    LOG.info("%s took %.2f s", phase, time.perf_counter() - started)


@contextmanager
def shown(name: str) -> Iterator[None]:
    """Shows the current step in a terminal or a notebook, once the block has run for a while.

    A nested block reports to the outer one's line.
    """
    if _STATUS.get() or not (line := status_line()):
        yield
        return
    status, ended = _Status(name), threading.Event()
    arguments = _keep_showing, status, line, ended, threading.get_ident()
    # A notebook finds the current cell in the context.
    thread = threading.Thread(None, copy_context().run, "tessera-progress", arguments, daemon=True)
    try:
        with suppress(RuntimeError):  # the process may start no more threads
            thread.start()
        with scoped(_STATUS, status):
            yield
    finally:
        if thread.is_alive():  # it is not in the child of a fork
            ended.set()
            thread.join()


@contextmanager
def hidden() -> Iterator[None]:
    """Shows no status line inside the block, for work that has a progress bar of its own."""
    status = _STATUS.get() or _Status("")
    was_hidden, status.is_hidden = status.is_hidden, True
    try:
        with scoped(_STATUS, status):
            yield
    finally:
        status.is_hidden = was_hidden


def _keep_showing(status: _Status, line: StatusLine, ended: threading.Event, thread: int) -> None:
    try:
        ended.wait(DELAY_SECONDS)
        while not ended.is_set():
            if _ON_SCREEN.setdefault(os.getpid(), status) is status:
                line.show("" if status.is_hidden or _is_in_debugger(thread) else str(status))
            ended.wait(_REFRESH_SECONDS)
    finally:
        line.close()
        if _ON_SCREEN.get(os.getpid()) is status:
            del _ON_SCREEN[os.getpid()]


def _is_in_debugger(thread: int) -> bool:
    """Tells whether a thread is stopped in `pdb`, or in a debugger that is built like it."""
    frame = sys._current_frames().get(thread)
    while frame and frame.f_globals.get("__name__") not in ("bdb", "pdb"):
        frame = frame.f_back
    return frame is not None
