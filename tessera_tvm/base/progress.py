"""Reports each step of a compilation to the log, and to a listener such as a progress bar."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

from tessera_tvm.base.logging import LOG
from tessera_tvm.base.scopes import scoped

Listener = Callable[[str, str], None]

_LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


def listen(listener: Listener) -> AbstractContextManager[object]:
    """Calls `listener(phase, step)` as each step starts, inside the block."""
    return scoped(_LISTENER, listener)


def report(phase: str, step: str) -> None:
    LOG.log(logging.DEBUG if phase == "compile" else logging.INFO, "%s: %s", phase, step)
    if listener := _LISTENER.get():
        listener(phase, step)
