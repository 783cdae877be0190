"""Writes cache entries on a thread, so that `compile` returns a large model without waiting.

The process waits for that thread before it exits or forks, and before it reads the cache.
"""

import os
import threading
from collections.abc import Callable

from tessera_tvm.base import affinity

_threads: set[threading.Thread] = set()


def start(write: Callable[[], None]) -> None:
    thread = threading.Thread(target=write, name="tessera-cache", daemon=False)
    try:
        affinity.unpinned(thread.start)()
    except RuntimeError:  # the interpreter is exiting, or the process may have no more threads
        write()
    else:
        _threads.add(thread)


def wait() -> None:
    """Returns once every entry that was started has been written."""
    for thread in _threads.copy() - {threading.current_thread()}:
        thread.join()
        _threads.discard(thread)


os.register_at_fork(before=wait)
