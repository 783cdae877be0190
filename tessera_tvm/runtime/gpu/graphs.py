"""Replays a call's launches as one graph.

A graph holds addresses, and tensors are never copied to fixed ones. But allocators hand out the
same few again and again, so a call is captured when its addresses and sizes come a second time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from ctypes import byref, c_void_p

from tessera_tvm.runtime.gpu.driver import Driver

_MOST = 32  # calls that are remembered
_NON_BLOCKING, _RELAXED = 1, 2


class Graphs:
    def __init__(self, driver: Driver, idle: int) -> None:
        """`idle` is an event that follows the last replay."""
        self._driver, self._idle = driver, idle
        self._stream = driver.make("new_stream", _NON_BLOCKING)  # the default one cannot capture
        self._known: dict[Hashable, int] = {}  # 0 for a call that was seen once; oldest first

    def find(self, key: Hashable, submit: Callable[[int], int]) -> int:
        """The graph for a call, or 0. `submit(stream)` makes its launches, and returns a status."""
        graph = self._known.pop(key, None)
        self._known[key] = 0 if graph is None else graph or self._capture(submit)
        if len(self._known) > _MOST and (oldest := self._known.pop(next(iter(self._known)))):
            self._driver.raw["wait"](self._idle)
            self._driver.raw["drop_replay"](oldest)
        return self._known[key]

    def _capture(self, submit: Callable[[int], int]) -> int:
        driver, graph = self._driver, c_void_p()
        driver.call("begin_capture", self._stream, _RELAXED)
        try:
            failed = submit(self._stream)
        finally:
            ended = not driver.raw["end_capture"](self._stream, byref(graph))
        try:
            # A failure comes again, and is reported, when the launches are made one by one.
            return driver.make("instantiate", graph, 0) if ended and not failed else 0
        finally:
            if graph:
                driver.raw["drop_graph"](graph)

    def close(self, _: object = None) -> None:
        for graph in filter(None, self._known.values()):
            self._driver.raw["drop_replay"](graph)
        self._driver.raw["drop_stream"](self._stream)
