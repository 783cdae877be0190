"""Reports each step of a compilation to the log, and to a listener such as a progress bar."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tessera_tvm.base.logging import LOG

Listener = Callable[[str, str], None]

_LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listen(listener: Listener) -> Iterator[None]:
    """Calls `listener(phase, step)` as each step starts, inside the block."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def report(phase: str, step: str) -> None:
    LOG.log(logging.DEBUG if phase == "compile" else logging.INFO, "%s: %s", phase, step)
    if listener := _LISTENER.get():
        listener(phase, step)
