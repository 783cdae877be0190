"""Lets a search finish its round, and store what it found, after Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def defer_ctrl_c() -> Iterator[Callable[[], bool]]:
    """Delays a first Ctrl-C to the end of the block, and yields a test for whether one came."""
    pressed: list[bool] = []
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield lambda: False
        return

    def note(*_: object) -> None:
        pressed.append(True)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield lambda: bool(pressed)
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed:  # this also replaces the error into which TVM turns a second Ctrl-C
            raise KeyboardInterrupt
