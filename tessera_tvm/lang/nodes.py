"""The expression graph behind tensors.

A node's *history* is its operator and every node behind it, which gradients need. Its value is
kept apart, in a cell that only the tensor and any uncomputed consumers keep alive. Either can
therefore be freed first. A node is *held* while the user has a tensor for it.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.lang.operators import Op, Spec
from tessera_tvm.lang.scope import SCOPE, call_site
from tessera_tvm.lang.sharded import Mesh, Sharded, Sharding, Value

SERIALS = itertools.count()  # numbers the nodes in the order that they are made
BY_SERIAL = operator.attrgetter("serial")
MAX_HISTORY_BYTES = 16 << 20
_MAX_DEPTH, _LARGE_BYTES = 256, 64 << 10


class Device(NamedTuple):
    target: str = "cpu"
    ordinal: int = 0
    emulated: bool = False

    def __str__(self) -> str:
        if self.emulated:
            return f"emulated {self.target}"
        return f"{self.target}:{self.ordinal}" if self.ordinal else self.target


CPU = Device()


class Cell:
    data: Value | None = None


class Holder(Protocol):
    """The interface of `Tensor` that lower modules use, since they cannot import it."""

    _node: Node
    _cell: Cell
    _is_parameter: bool
    _is_trained: bool

    def _point_at(self, node: Node, cell: Cell) -> None: ...


class NodeGroup(Protocol):
    """The interface of `Stream` that lower modules use, since they cannot import it."""

    def admit(self, node: Node) -> None: ...

    def synchronize_awaited(self) -> None: ...


CURRENT_STREAM: ContextVar[NodeGroup | None] = ContextVar("stream", default=None)


def _dead_reference() -> None:
    return None


class Node:
    """An operator's application; or, with no `op`, a value, a placeholder or one result of many."""

    op: Op | None = None
    inputs: tuple[Node, ...] = ()
    input_cells: tuple[Cell | None, ...] = ()  # keep the operands alive until this is computed
    index: int | None = None  # which result of its only input this node is
    result_nodes: Sequence[Callable[[], Node | None]] = ()  # if the operator has several results
    name = "input"
    data: Value | None = None  # the value of a node that has no history, or was assigned
    cell: Callable[[], Cell | None] = staticmethod(_dead_reference)
    holder: Callable[[], Holder | None] = staticmethod(_dead_reference)
    device: Device | None = None  # None combines with any device
    layout = "row_major"
    alignment = 1
    # These two say how much the history has grown since its size was last checked.
    depth = 0
    large_values: frozenset[tuple[int, int]] = frozenset()  # their serial numbers and bytes
    is_symbolic = False  # it depends on a placeholder
    is_assigned = False
    is_update = False  # it is an assignment to a parameter, through which no gradient passes
    is_gradient = from_gradient = False  # it is a loss's gradient, or was computed from one
    keeps_history = False  # it is a gradient that updates do not treat as a constant
    coordinate = ""  # the name of the spatial axis whose positions it holds
    from_coordinate = False
    truncation: Truncation | None = None
    summary: Summary | None = None
    streams: frozenset[NodeGroup] = frozenset()
    mesh: Mesh | None = None
    sharding: Sharding | None = None  # of a distributed placeholder
    is_eager = False  # other ranks may wait for it, so it must be computed even if it is not read

    def __init__(self, spec: Spec) -> None:
        self.spec, self.serial, self.site = spec, next(SERIALS), call_site()
        self.hint, self.numerics = SCOPE.get().hint, NUMERICS.get()

    def value(self) -> Value | None:
        """Returns None if the value has not been computed, or has been freed."""
        cell = self.cell()
        return self.data if cell is None or cell.data is None else cell.data

    def known_value(self) -> Value:
        value = self.value()
        assert value is not None
        return value

    def known_sharding(self) -> Sharding | None:
        value = self.value()
        return value.sharding if isinstance(value, Sharded) else self.sharding

    @property
    def is_step(self) -> bool:
        """Tells whether the node is computed from its inputs, unlike a value or a placeholder."""
        return self.op is not None or self.index is not None

    @property
    def is_held(self) -> bool:
        tensor = self.holder()
        return tensor is not None and tensor._node is self

    @property
    def is_parameter(self) -> bool:
        tensor = self.holder()
        return tensor is not None and tensor._node is self and tensor._is_parameter

    @property
    def is_trained(self) -> bool:
        """Tells whether the node is a parameter, or a gradient was taken for its tensor."""
        tensor = self.holder()
        return tensor is not None and self.is_held and (tensor._is_parameter or tensor._is_trained)

    @property
    def needs_size_check(self) -> bool:
        return self.depth > _MAX_DEPTH or sum(n for _, n in self.large_values) > MAX_HISTORY_BYTES

    def reset_growth(self) -> None:
        self.depth, self.large_values = 0, frozenset()

    def set_inputs(self, inputs: tuple[Node, ...]) -> None:
        """Links the node to its operands, and inherits their device, mesh, streams and flags."""
        self.inputs, self.input_cells = inputs, tuple([x.cell() for x in inputs])
        depth, device = 0, None
        for x in inputs:
            if x.depth > depth:
                depth = x.depth
            if x.large_values:
                self.large_values |= x.large_values
                if not x.inputs:  # a value counts only against its first consumer
                    x.large_values = frozenset()
            if x.device is not device and x.device:
                if device and device != x.device:
                    raise _mismatch(self, device, x.device)
                device = x.device
            if x.is_symbolic:
                self.is_symbolic = True
            if x.from_gradient:
                self.from_gradient = True
            if x.from_coordinate:
                self.from_coordinate = True
            if x.is_eager:
                self.is_eager = True
            if x.mesh and x.mesh is not self.mesh:
                if self.mesh and self.mesh != x.mesh:
                    raise _mismatch(self, self.mesh, x.mesh)
                self.mesh = x.mesh
            if x.streams:
                self.streams |= x.streams
        self.depth, self.device = depth + 1, device

    def count_bytes(self, size: int) -> None:
        """Counts a new value towards the size of the history that will use it."""
        if size >= _LARGE_BYTES:
            self.large_values = frozenset([(self.serial, size)])

    def inherit_coordinate(self, other: Node) -> None:
        self.coordinate, self.from_coordinate = other.coordinate, bool(other.coordinate)

    def drop_history(self) -> None:
        """Makes the node a plain value."""
        self.data, self.op, self.index, self.depth = self.value(), None, None, 0
        self.large_values = frozenset() if self.inputs else self.large_values
        self.inputs = self.input_cells = ()
        self.summary = None
        self.numerics = NUMERICS.values[0]


class Numbering:
    """Assigns a bit of a mask to each held node, for the search in `dependencies.py`.

    The lowest bit stands for every node up to the serial number `horizon`, except parameters.
    """

    def __init__(self) -> None:
        self.references: list[weakref.ref[Node]] = []
        self.horizon = -1

    def add(self, node: Node) -> int:
        self.references.append(weakref.ref(node))
        return 1 << len(self.references)

    def live_nodes(self) -> Iterator[tuple[int, Node]]:
        for index, reference in enumerate(self.references, 1):
            if node := reference():
                yield 1 << index, node

    def mask_of(self, nodes: Collection[Node]) -> int:
        is_past = any(x.serial <= self.horizon and not x.is_parameter for x in nodes)
        return is_past + sum(bit for bit, node in self.live_nodes() if node in nodes)


class Dependencies(NamedTuple):
    """Masks of the held tensors on which a value depends differentiably."""

    numbering: Numbering
    every: int
    direct: int  # those that a path reaches without passing through a gradient
    intact: int  # those for which such a path still has all its history


class Summary(NamedTuple):
    """Caches the search behind a node, so that a loop does not repeat it at every step."""

    dependencies: Dependencies
    nbytes: int = 0  # that the history keeps alive
    updates: int = 0  # in the history, since the last update whose result is held


class Truncation(NamedTuple):
    """Records what a node depended on before its history was dropped, and why that was."""

    dependencies: Dependencies
    cause: str
    hint: str


def _mismatch(node: Node, first: Device | Mesh, second: Device | Mesh) -> LaunchError:
    return LaunchError(
        f"{node.name} has one operand on {first} and another on {second}",
        code="E_LAUNCH_DEVICE_MISMATCH",
        where=node.site.location(),
        hints="move one with .to(device)" if isinstance(first, Device) else "use one mesh",
    )


_newest: deque[Callable[[], Node | None]] = deque(maxlen=16)


def newest() -> Node | None:
    """Returns the most recent result of an operator that is still alive."""
    return next(filter(None, (reference() for reference in reversed(list(_newest)))), None)


def add_nodes(op: Op, inputs: tuple[Node, ...]) -> list[Node]:
    """Records an operator's application, and returns a node for each result."""
    node = Node(op.results[0])
    node.op, node.name, node.mesh = op, op.definition.name, op.mesh
    node.set_inputs(inputs)
    if op.communicates or (node.mesh and node.mesh._is_live):
        node.is_eager = True
    if stream := CURRENT_STREAM.get():
        stream.admit(node)
    _newest.append(weakref.ref(node))
    if len(op.results) == 1:
        return [node]
    results = [Node(spec) for spec in op.results]
    for index, result in enumerate(results):
        result.index, result.name = index, node.name
        result.set_inputs((node,))
    node.result_nodes = [weakref.ref(result) for result in results]
    return results


def history(roots: Iterable[Node], stops: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Returns the roots and their ancestors, oldest first, but none behind a node that `stops`."""
    seen = set(roots)
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        if node.inputs and not stops(node):
            for earlier in node.inputs:
                if earlier not in seen:
                    seen.add(earlier)
                    waiting.append(earlier)
    return sorted(seen, key=BY_SERIAL)


def steps_behind(roots: Iterable[Node], is_given: Callable[[Node], bool]) -> list[Node]:
    """Returns the steps that compute the roots from the given nodes, oldest first."""
    return [x for x in history(roots, is_given) if x.is_step and not is_given(x)]
