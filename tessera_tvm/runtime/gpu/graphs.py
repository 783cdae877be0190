"""Replays a call's launches as one graph.

A graph has the tensors' addresses built in, and tensors are never copied to fixed ones. However,
allocators keep handing out the same few addresses, so a call is captured the second time that its
addresses and sizes are seen.
"""

from collections.abc import Callable, Hashable
from ctypes import byref, c_void_p

from tessera_tvm.runtime.gpu.driver import Driver

_CAPACITY = 32  # how many distinct calls are remembered
_NON_BLOCKING, _RELAXED = 1, 2


class GraphCache:
    """The graphs of one frame's recent calls. `idle` is an event that follows the last replay."""

    def __init__(self, driver: Driver, idle: int) -> None:
        self._driver, self._idle = driver, idle
        self._stream = driver.make("create_stream", _NON_BLOCKING)  # the default one cannot capture
        self._known: dict[Hashable, int] = {}  # 0 for a call that was seen once; oldest first

    def find(self, key: Hashable, submit: Callable[[int], int]) -> int:
        """Returns a call's graph, or 0. `submit(stream)` issues the launches and gives a status."""
        graph = self._known.pop(key, None)
        self._known[key] = 0 if graph is None else graph or self._capture(submit)
        if len(self._known) > _CAPACITY and (oldest := self._known.pop(next(iter(self._known)))):
            self._driver.raw["wait_event"](self._idle)
            self._driver.raw["destroy_executable"](oldest)
        return self._known[key]

    def _capture(self, submit: Callable[[int], int]) -> int:
        driver, graph = self._driver, c_void_p()
        driver.call("begin_capture", self._stream, _RELAXED)
        try:
            failed = submit(self._stream)
        finally:
            ended = not driver.raw["end_capture"](self._stream, byref(graph))
        try:
            # A failure recurs, and is reported, when the launches are issued one by one.
            return driver.make("instantiate", graph, 0) if ended and not failed else 0
        finally:
            if graph:
                driver.raw["destroy_graph"](graph)

    def close(self, _: object = None) -> None:
        for graph in filter(None, self._known.values()):
            self._driver.raw["destroy_executable"](graph)
        self._driver.raw["destroy_stream"](self._stream)
