"""Forks a child that is safe from its parent's garbage."""

from __future__ import annotations

import gc
import os
import warnings


def fork() -> int:
    """As `os.fork`, but the child never collects an object that it inherited.

    A dead object may own threads, as an ONNX Runtime session does. They do not exist in the child,
    so its destructor would wait for ever.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        # Python warns of other threads, whose locks our children do not take.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            gc.freeze()
        return pid
    finally:
        if was_enabled:
            gc.enable()
