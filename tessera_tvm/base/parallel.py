"""Spreads work that releases the GIL, such as LLVM's and NumPy's, over the usable cores."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from tessera_tvm.base import affinity, config

Item = TypeVar("Item")
Result = TypeVar("Result")


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Applies a function to each item, in threads that see the caller's context variables.

    Items start in order. If some fail, the error of the earliest one is raised, and those that are
    still waiting are dropped. No thread outlives the call.
    """
    items = list(items)
    threads = min(config.usable_cores(), len(items)) if len(items) > 1 else 1
    if threads == 1:
        return [function(item) for item in items]
    context, unpinned = copy_context(), affinity.unpinned(function)
    with ThreadPoolExecutor(threads, "tessera") as pool:
        return list(pool.map(lambda item: context.copy().run(unpinned, item), items))
