"""Spreads work that releases the GIL, such as LLVM's and NumPy's, over the usable cores."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from contextvars import copy_context
from typing import TypeVar

from tessera_tvm.base import affinity, config

Item = TypeVar("Item")
Result = TypeVar("Result")


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Applies a function to each item, in threads that see the caller's context variables.

    Items start in order. If some fail, the error of the earliest one is raised, and those that are
    still waiting are dropped. No thread outlives the call.

    Unlike a `ThreadPoolExecutor`, this works while the interpreter exits, which is when the cache
    may be written, and in a process that may start no more threads.
    """
    waiting = list(enumerate(items))[::-1]
    count = min(config.usable_cores(), len(waiting)) if len(waiting) > 1 else 1
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}

    def work() -> None:
        with contextlib.suppress(IndexError):  # raised when nothing is left
            while not errors:
                position, item = waiting.pop()
                try:
                    results[position] = function(item)
                except BaseException as error:
                    errors[position] = error

    threads, run = [], affinity.unpinned(work)
    try:
        with contextlib.suppress(RuntimeError):
            for _ in range(count - 1):
                thread = threading.Thread(None, copy_context().run, "tessera", (run,))
                thread.start()
                threads.append(thread)
        run()
    finally:
        waiting.clear()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[min(errors)]
    return [results[position] for position in range(len(results))]
