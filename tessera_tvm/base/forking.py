"""Forks a child that is safe from its parent's garbage."""

from __future__ import annotations

import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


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
    """As `os.fork`, but the child never collects an object that it inherited.

    A dead object may own threads, as an ONNX Runtime session does. They do not exist in the child,
    so its destructor would wait for ever.
    """
    # Python warns of other threads, whose locks our children do not take.
    with collector_paused(), warnings.catch_warnings(action="ignore"):
        if not (pid := os.fork()):
            gc.freeze()
    return pid


def inherited_objects() -> list[Any]:
    """In a child, `gc.get_objects`, which by itself leaves out what `fork` froze."""
    with collector_paused():
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return objects
