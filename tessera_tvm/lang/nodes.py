"""The expression behind a tensor.

A node keeps its history for the sake of gradients, but not its value: that lies in a cell, which
only tensors and the nodes that are yet to be computed keep alive.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.lang.operators import Op, Spec
from tessera_tvm.lang.scope import SCOPE, here

if TYPE_CHECKING:
    from tessera_tvm.lang.dependencies import Cut, Summary

SERIALS = itertools.count()
_SERIAL = operator.attrgetter("serial")
MOST_HISTORY_BYTES = 16 << 20
_MOST_DEPTH, _LARGE_BYTES = 256, 64 << 10


class Device(NamedTuple):
    target: str = "cpu"
    ordinal: int = 0
    emulated: bool = False

    def __str__(self) -> str:
        return (
            f"emulated {self.target}"
            if self.emulated
            else self.target + f":{self.ordinal}" * bool(self.ordinal)
        )


CPU = Device()


class Cell:
    data: Any = None


def _nothing() -> None:
    """A weak reference that has died."""


class Node:
    """With no `op`, it is a value, a stand-in for one, or result `index` of its only input."""

    op: Op | None = None
    inputs: tuple[Node, ...] = ()
    needs: tuple[Any, ...] = ()  # the cells of the inputs, until it is computed
    index: int | None = None
    items: Sequence[Callable[[], Node | None]] = ()  # of an operator with several results
    name = "input"
    data: Any = None  # if it has no history, or was assigned
    cell: Callable[[], Cell | None] = staticmethod(_nothing)
    handle: Callable[[], Any] = staticmethod(_nothing)
    device: Device | None = None  # None goes with any
    layout = "row_major"
    alignment = 1
    # What its history has gained since that was last weighed: operators in a row, and large values
    # as their serial numbers and bytes.
    depth = 0
    bulk: frozenset[tuple[int, int]] = frozenset()
    is_unbound = False  # it depends on a stand-in
    is_assigned = False
    is_update = False  # an assignment to a parameter, which no gradient passes
    is_gradient = from_gradient = False  # of a loss
    keeps_history = False  # a gradient that updates do not take for a constant
    coordinate = ""  # the axis that it gives positions along
    from_coordinate = False
    cut: Cut | None = None
    summary: Summary | None = None
    streams: frozenset[Any] = frozenset()
    mesh: Any = None  # if it is distributed
    sharding: Any = None  # of a stand-in for such a tensor
    is_urgent = False  # other ranks may wait for it, so it cannot wait to be read

    def __init__(self, spec: Spec) -> None:
        scope = SCOPE.get()
        self.spec, self.serial, self.place = spec, next(SERIALS), here()
        self.hint, self.numerics = scope.hint, NUMERICS.get()

    def value(self) -> Any:
        """None if it has not been computed, or has been let go."""
        cell = self.cell()
        return self.data if cell is None or cell.data is None else cell.data

    @property
    def is_held(self) -> bool:
        """Whether the user still has a tensor for it."""
        tensor = self.handle()
        return tensor is not None and tensor._node is self

    @property
    def is_parameter(self) -> bool:
        return self.is_held and self.handle()._is_parameter

    @property
    def is_trained(self) -> bool:
        """Whether it is a parameter, or a gradient was taken with respect to its tensor."""
        return self.is_parameter or (self.is_held and self.handle()._is_trained)

    def follow(self, inputs: tuple[Node, ...]) -> None:
        self.inputs, self.needs = inputs, tuple([x.cell() for x in inputs])
        depth, device = 0, None
        for x in inputs:
            if x.depth > depth:
                depth = x.depth
            if x.bulk:
                self.bulk |= x.bulk
                if not x.inputs:  # a value weighs only on the first to use it
                    x.bulk = frozenset()
            if x.device is not device and x.device:
                if device and device != x.device:
                    raise _apart(self, device, x.device)
                device = x.device
            if x.is_unbound:
                self.is_unbound = True
            if x.from_gradient:
                self.from_gradient = True
            if x.from_coordinate:
                self.from_coordinate = True
            if x.is_urgent:
                self.is_urgent = True
            if x.mesh and x.mesh is not self.mesh:
                if self.mesh and self.mesh != x.mesh:
                    raise _apart(self, self.mesh, x.mesh)
                self.mesh = x.mesh
            if x.streams:
                self.streams |= x.streams
        self.depth, self.device = depth + 1, device

    def weigh(self) -> None:
        """For a new value."""
        if self.data.nbytes >= _LARGE_BYTES:
            self.bulk = frozenset([(self.serial, self.data.nbytes)])

    @property
    def is_heavy(self) -> bool:
        """Whether its history is due to be weighed."""
        return self.depth > _MOST_DEPTH or sum(n for _, n in self.bulk) > MOST_HISTORY_BYTES

    def stand_for(self, other: Node) -> None:
        """Be the coordinate that it is, if it is one."""
        self.coordinate, self.from_coordinate = other.coordinate, bool(other.coordinate)

    def release(self) -> None:
        """Keep the value, and drop the history."""
        self.data, self.op, self.index, self.depth = self.value(), None, None, 0
        self.bulk = frozenset() if self.inputs else self.bulk
        self.inputs = self.needs = ()
        self.summary = None
        self.numerics = NUMERICS.values[0]


def _apart(node: Node, first: Any, second: Any) -> LaunchError:
    return LaunchError(
        f"{node.name} has one operand on {first} and another on {second}",
        code="E_LAUNCH_DEVICE_MISMATCH",
        where=node.place.location(),
        hints="move one with .to(device)" if isinstance(first, Device) else "use one mesh",
    )


_newest: deque[Callable[[], Node | None]] = deque(maxlen=16)


def newest() -> Node | None:
    """The latest result of an operator that still exists."""
    return next(filter(None, (reference() for reference in reversed(list(_newest)))), None)


def applied(op: Op, inputs: tuple[Node, ...]) -> list[Node]:
    """A node for each result."""
    node = Node(op.results[0])
    node.op, node.name, node.mesh = op, op.definition.name, op.mesh
    node.follow(inputs)
    if op.communicates or (node.mesh and node.mesh._is_live):
        node.is_urgent = True
    if stream := SCOPE.get().stream:
        stream.admit(node)
    _newest.append(weakref.ref(node))
    if len(op.results) == 1:
        return [node]
    items = [Node(spec) for spec in op.results]
    for index, item in enumerate(items):
        item.index, item.name = index, node.name
        item.follow((node,))
    node.items = [weakref.ref(item) for item in items]
    return items


def history(roots: Iterable[Node], stops: Callable[[Node], bool]) -> list[Node]:
    """The roots and all behind them, oldest first. Nothing is sought behind a node that stops."""
    seen = set(roots)
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        if node.inputs and not stops(node):
            for earlier in node.inputs:
                if earlier not in seen:
                    seen.add(earlier)
                    waiting.append(earlier)
    return sorted(seen, key=_SERIAL)
