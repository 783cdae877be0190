"""Replays a call's launches as one graph.

A graph has the tensors' addresses built in, and tensors are never copied to fixed ones. However,
allocators keep handing out the same few addresses, so a call's graph is built the second time that
its addresses and sizes are seen. It is built node by node, since capturing a stream would make a
device-wide synchronize in any other thread fail.
"""

import ctypes
from collections.abc import Callable, Hashable
from ctypes import c_int, c_void_p

from tessera_tvm.runtime.gpu.driver import Driver

_CAPACITY = 32  # how many distinct calls are remembered


class _Builder(ctypes.Structure):
    """Mirrors `Builder` in native/graph.c."""

    _fields_ = (("graph", c_void_p), ("add", c_void_p), ("is_hip", c_int), ("last", c_void_p))


class GraphCache:
    """The graphs of one frame's recent calls. `idle` is an event that follows the last replay."""

    def __init__(self, driver: Driver, idle: int) -> None:
        self._driver, self._idle = driver, idle
        self._known: dict[Hashable, int] = {}  # 0 for a call that was seen once; oldest first

    def find(self, key: Hashable, add_nodes: Callable[[int], int]) -> int:
        """Returns a call's graph, or 0. `add_nodes` gets a builder's address and gives a status."""
        graph = self._known.pop(key, None)
        self._known[key] = 0 if graph is None else graph or self._build(add_nodes)
        if len(self._known) > _CAPACITY and (oldest := self._known.pop(next(iter(self._known)))):
            self._driver.raw["wait_event"](self._idle)
            self._driver.raw["destroy_executable"](oldest)
        return self._known[key]

    def _build(self, add_nodes: Callable[[int], int]) -> int:
        driver = self._driver
        graph = driver.make("create_graph", 0)
        try:
            builder = _Builder(graph, driver.address_of("add_kernel"), driver.name == "HIP")
            # A failure recurs, and is reported, when the launches are issued one by one.
            failed = add_nodes(ctypes.addressof(builder))
            return 0 if failed else driver.make("instantiate", graph, 0)
        finally:
            driver.raw["destroy_graph"](graph)

    def close(self, _: object = None) -> None:
        for graph in filter(None, self._known.values()):
            self._driver.raw["destroy_executable"](graph)
