"""Finds which of the user's tensors a value depends on.

A gradient can only be taken with respect to a tensor that the user still holds. When a history is
dropped, a mask of those tensors is therefore enough to refuse a gradient that would have needed it.
"""

from collections.abc import Iterable

from tessera_tvm.lang import dtypes
from tessera_tvm.lang.calls import CURRENT_CALL
from tessera_tvm.lang.nodes import BY_SERIAL, Dependencies, Node, Numbering, history

_NODE_BYTES = 1 << 10  # roughly what a node costs in Python objects
_MAX_INHERITED = 64  # otherwise a loop over a list of batches would slow down with every batch


def is_differentiable(node: Node) -> bool:
    """Tells whether a gradient of the node is passed on to its inputs."""
    if node.op and node.op.definition.stops_gradient:
        return False
    return bool(node.result_nodes) or dtypes.is_inexact(node.spec.dtype)


def retained_bytes(node: Node) -> int:
    """Returns the memory that a node keeps alive only because a history refers to it."""
    return _NODE_BYTES + (0 if node.data is None or node.is_held else node.data.nbytes)


class Search:
    """Computes the dependencies of some roots and of their ancestors, back to cached summaries."""

    def __init__(self, roots: Iterable[Node]) -> None:
        self.nodes = history(roots, lambda node: node.summary is not None)
        self.held: dict[Node, int] = {}  # the bit of each held node
        self._numbering = Numbering()
        # A module that fails gives these old values back to its tensors, so they count as held.
        call = CURRENT_CALL.get()
        self._restorable = {node for _, node, _ in call.assigned.values()} if call else set()
        self._bits: dict[Numbering, dict[int, int]] = {}  # maps an earlier search's bits to ours
        self._renumbered: dict[tuple[Numbering, int], int] = {}
        self._surviving: dict[Numbering, int] = {}  # the earlier bits that still have one of ours
        self._dropped: set[Node] = set()  # held at an earlier search, and now only by a history
        self._inherit()
        self._behind: dict[Node, tuple[int, int, int]] = {}
        self._including: dict[Node, tuple[int, int, int]] = {}  # with the node's own bit too
        self._propagate()

    def __contains__(self, node: Node) -> bool:
        return node in self._behind

    def of(self, node: Node) -> Dependencies:
        return Dependencies(self._numbering, *self._behind[node])

    def with_itself(self, node: Node) -> Dependencies:
        return Dependencies(self._numbering, *self._including[node])

    @property
    def nbytes(self) -> int:
        """Returns the memory that the history of the roots keeps alive."""
        earlier = max((x.summary.nbytes for x in self.nodes if x.summary), default=0)
        return earlier + sum(map(retained_bytes, self._dropped.union(self.nodes)))

    @property
    def updates(self) -> int:
        """Returns the number of consecutive updates behind the roots whose results were dropped."""
        passed = (x.summary.updates for x in self.nodes if x.summary and not x.is_held)
        return max(passed, default=0)

    def _is_held(self, node: Node) -> bool:
        return node.is_held or node in self._restorable

    def _bit(self, node: Node) -> int:
        if node not in self.held:
            self.held[node] = self._numbering.add(node)
        return self.held[node]

    def _inherit(self) -> None:
        """Gives bits to the nodes that earlier searches found and that are still held."""
        records = (x.summary or x.truncation for x in self.nodes)
        numberings = dict.fromkeys(x.dependencies.numbering for x in records if x)
        live = {numbering: list(numbering.live_nodes()) for numbering in numberings}
        found = {node for pairs in live.values() for _, node in pairs}
        self._dropped = {node for node in found if not self._is_held(node)}
        plain = [x for x in found - self._dropped if not x.is_parameter]
        past = set(sorted(plain, key=BY_SERIAL)[:-_MAX_INHERITED])  # these share the lowest bit
        horizons = [*(x.serial for x in past), *(x.horizon for x in numberings)]
        self._numbering.horizon = max(horizons, default=-1)
        for numbering, pairs in live.items():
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
        behind, including = self._behind, self._including
        for node in self.nodes:
            every = direct = intact = 0
            if record := node.summary or node.truncation:
                numbering, *masks = record.dependencies
                if masks[0] & self._surviving[numbering]:
                    every, direct, intact = (self._renumber(numbering, x) for x in masks)
            if node.inputs and not node.summary and (node.is_update or is_differentiable(node)):
                for x in node.inputs:
                    a, b, c = including[x]
                    every, direct, intact = every | a, direct | b, intact | c
            if node.is_update:  # an optimizer treats gradients as constants
                every, intact = direct, 0
            elif node.is_gradient and not node.keeps_history:
                direct = intact = 0
            behind[node] = including[node] = every, direct, intact
            if node.holder() is not None and self._is_held(node):
                own = self._bit(node)  # integers get one too, so their bytes count once dropped
                if dtypes.is_inexact(node.spec.dtype):
                    including[node] = every | own, direct | own, intact | own
