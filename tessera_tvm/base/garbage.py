"""Holds back Python's garbage collector while models are traced and compiled.

A compilation creates millions of objects and hardly any cycles. At its usual rate, the collector
would scan them again and again, for about a fifth of the time.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 200_000  # new objects between two collections
_owner = threading.Lock()


@contextmanager
def seldom_collected() -> Iterator[None]:
    """Raises the collector's threshold inside the block. Of overlapping blocks, the first does."""
    usual = gc.get_threshold()[0]
    if not 0 < usual < _THRESHOLD or not _owner.acquire(blocking=False):
        yield
        return
    try:
        gc.set_threshold(_THRESHOLD)
        yield
    finally:
        if gc.get_threshold()[0] == _THRESHOLD:  # otherwise the program has set its own
            gc.set_threshold(usual)
        _owner.release()


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
