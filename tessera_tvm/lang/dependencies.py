"""Finds which of the user's tensors a value depends on.

A gradient can only be taken with respect to a tensor that the user still holds. A list of those is
therefore all that must outlive a history, for a gradient that needed it to be refused.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tessera_tvm.lang import dtypes
from tessera_tvm.lang.nodes import Node, history
from tessera_tvm.lang.scope import SCOPE

NODE_BYTES = 1 << 10
_MOST_INHERITED = 64  # or a loop over a list of batches would slow down with every batch


class Numbering:
    """Gives each held node a bit of a mask.

    The lowest bit stands for every node up to the serial number `horizon`, except parameters.
    """

    def __init__(self) -> None:
        self.references: list[weakref.ref[Node]] = []
        self.horizon = -1

    def add(self, node: Node) -> int:
        self.references.append(weakref.ref(node))
        return 1 << len(self.references)

    def living(self) -> Iterator[tuple[int, Node]]:
        for index, reference in enumerate(self.references, 1):
            if node := reference():
                yield 1 << index, node

    def mask_of(self, nodes: Collection[Node]) -> int:
        is_past = any(x.serial <= self.horizon and not x.is_parameter for x in nodes)
        return is_past + sum(bit for bit, node in self.living() if node in nodes)


class Dependencies(NamedTuple):
    """The held tensors on which a value depends differentiably, as masks."""

    numbering: Numbering
    every: int
    direct: int  # by a path that passes through no gradient
    intact: int  # by such a path, whose history is all there


class Summary(NamedTuple):
    """What lies behind a node, so that it is searched only once."""

    dependencies: Dependencies
    weight: int = 0  # the bytes that its history keeps alive
    updates: int = 0  # in that history, since the last whose result is held


class Cut(NamedTuple):
    """What a node depends on, although its history does not show it."""

    dependencies: Dependencies
    cause: str
    hint: str


def is_differentiable(node: Node) -> bool:
    """Whether a gradient of the node is passed on to its inputs."""
    if node.op and node.op.definition.is_constant:
        return False
    return bool(node.items) or dtypes.is_inexact(node.spec.dtype)


def weight_of(node: Node) -> int:
    return NODE_BYTES + (0 if node.data is None or node.is_held else node.data.nbytes)


def _restorable() -> set[Node]:
    """The old values that a module gives back to its tensors if it fails."""
    call = SCOPE.get().call
    return {node for _, node, _ in call.assigned.values()} if call else set()


class Search:
    """The dependencies of some nodes, and of all that lies behind them."""

    def __init__(self, roots: Iterable[Node]) -> None:
        self.nodes = history(roots, lambda node: node.summary is not None)
        self.held: dict[Node, int] = {}  # the bit of each
        self._numbering, self._restorable = Numbering(), _restorable()
        self._bits: dict[Numbering, dict[int, int]] = {}  # from an earlier search's to ours
        self._renumbered: dict[tuple[Numbering, int], int] = {}
        self._surviving: dict[Numbering, int] = {}
        self._dropped: set[Node] = set()  # held at an earlier search, and now only by a history
        self._inherit()
        self._behind: dict[Node, tuple[int, int, int]] = {}
        self._including: dict[Node, tuple[int, int, int]] = {}  # the node itself too
        self._propagate()

    def __contains__(self, node: Node) -> bool:
        return node in self._behind

    def of(self, node: Node) -> Dependencies:
        return Dependencies(self._numbering, *self._behind[node])

    def with_itself(self, node: Node) -> Dependencies:
        return Dependencies(self._numbering, *self._including[node])

    @property
    def weight(self) -> int:
        """The bytes that the history of the roots keeps alive."""
        earlier = max((x.summary.weight for x in self.nodes if x.summary), default=0)
        return earlier + sum(map(weight_of, self._dropped.union(self.nodes)))

    @property
    def updates(self) -> int:
        passed = (x.summary.updates for x in self.nodes if x.summary and not x.is_held)
        return max(passed, default=0)

    def _is_held(self, node: Node) -> bool:
        return node.is_held or node in self._restorable

    def _bit(self, node: Node) -> int:
        if node not in self.held:
            self.held[node] = self._numbering.add(node)
        return self.held[node]

    def _inherit(self) -> None:
        """Give bits to the nodes that earlier searches found, and that are still held."""
        records = (x.summary or x.cut for x in self.nodes)
        numberings = dict.fromkeys(x.dependencies.numbering for x in records if x)
        living = {numbering: list(numbering.living()) for numbering in numberings}
        found = {node for pairs in living.values() for _, node in pairs}
        self._dropped = {node for node in found if not self._is_held(node)}
        plain = [x for x in found - self._dropped if not x.is_parameter]
        past = set(sorted(plain, key=lambda x: x.serial)[:-_MOST_INHERITED])
        horizons = [*(x.serial for x in past), *(x.horizon for x in numberings)]
        self._numbering.horizon = max(horizons, default=-1)
        for numbering, pairs in living.items():
            kept = (pair for pair in pairs if pair[1] not in self._dropped)
            bits = {1: 1} | {bit: 1 if node in past else self._bit(node) for bit, node in kept}
            self._bits[numbering], self._surviving[numbering] = bits, sum(bits)

    def _renumber(self, numbering: Numbering, mask: int) -> int:
        if not (mask := mask & self._surviving[numbering]):
            return 0
        if (key := (numbering, mask)) not in self._renumbered:
            bits, found = self._bits[numbering], 0
            while mask:
                found, mask = found | bits[mask & -mask], mask & (mask - 1)
            self._renumbered[key] = found
        return self._renumbered[key]

    def _propagate(self) -> None:
        behind, passed = self._behind, self._including
        for node in self.nodes:
            every = direct = intact = 0
            if record := node.summary or node.cut:
                numbering, *masks = record.dependencies
                if masks[0] & self._surviving[numbering]:
                    every, direct, intact = (self._renumber(numbering, x) for x in masks)
            if node.inputs and not node.summary and (node.is_update or is_differentiable(node)):
                for x in node.inputs:
                    a, b, c = passed[x]
                    every, direct, intact = every | a, direct | b, intact | c
            if node.is_update:  # to an optimizer, gradients are constants
                every, intact = direct, 0
            elif node.is_gradient and not node.keeps_history:
                direct = intact = 0
            behind[node] = passed[node] = every, direct, intact
            if node.handle() is not None and self._is_held(node):
                own = self._bit(node)  # of integers too, whose weight counts once they are dropped
                if dtypes.is_inexact(node.spec.dtype):
                    passed[node] = every | own, direct | own, intact | own
