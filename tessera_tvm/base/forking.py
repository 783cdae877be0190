"""Forks a child process that never runs the destructors of its parent's garbage."""

from __future__ import annotations

import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def fork() -> int:
    """Forks like `os.fork`, but the child never collects an object that it inherited.

    A dead object may own threads, as an ONNX Runtime session does. They do not exist in the child,
    so its destructor would wait for ever.
    """
    # Python warns if there are other threads, but our children do not take their locks.
    with collector_paused(), warnings.catch_warnings(action="ignore"):
        if not (pid := os.fork()):
            gc.freeze()
    return pid


def inherited_objects() -> list[object]:
    """Returns all of a child's objects, including the frozen ones that `gc.get_objects` omits."""
    with collector_paused():
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return objects
