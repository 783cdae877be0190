"""The running results of an online softmax for a few queries, which can be saved and merged."""

import math
from collections.abc import Callable

from tvm import tirx

from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.families.attention import semantics
from tessera_tvm.schedules.families.paged_attention.cpu_pages import Piece, Sequence
from tessera_tvm.schedules.families.paged_attention.operator import Layer

_FEW_QUERIES = 32  # with more, flash attention is faster
_PADDING = 16  # elements, so that no two threads write to one cache line


def most_queries(layer: Layer) -> int:
    """Returns the most queries for a head of the keys with which a sequence counts as decoding."""
    return max(_FEW_QUERIES, layer.group)


def state_size(layer: Layer) -> int:
    return ix.ceil_div(layer.value_size + 2, _PADDING) * _PADDING


class States:
    """For each query, the weighted sum of values, then the peak score and the sum of weights."""

    def __init__(self, sequence: Sequence, lanes: int, queries: int) -> None:
        self.sequence, self.kernel, self.e = sequence, sequence.kernel, sequence.e
        self.size, self.lanes = state_size(sequence.layer), lanes
        self.pieces = sequence.pieces(lanes, is_value=True)
        self.peak, self.total = (Piece(sequence.layer.value_size + n, 1) for n in (0, 1))
        self.array = self.e.local("states", self.kernel.dtype, queries * self.size)

    def at(self, query: Dim, piece: Piece) -> Coord:
        return piece.at(ix.mul(query, self.size))

    def _get(self, query: Dim, piece: Piece) -> Vector:
        return self.e.keep(self.e.get(self.array, self.at(query, piece)))

    def _put(self, query: Dim, piece: Piece, value: Vector) -> None:
        self.e.put(self.array, self.at(query, piece), value)

    def reset(self, query: Dim) -> None:
        for piece in (*self.pieces, self.total):
            self._put(query, piece, vec.number(0, self.kernel.dtype))
        self._put(query, self.peak, vec.number(-math.inf, self.kernel.dtype))

    def raise_peak(self, query: Dim, peak: Vector) -> Vector:
        """Rescales the sums so far for a new peak, and returns what to subtract from scores."""
        e, before = self.e, self._get(query, self.peak)
        self._put(query, self.peak, raised := e.keep(vec.larger(peak, before)))
        shift = e.keep(semantics.safe_shift(raised))
        decay = semantics.shifted_exp(e, before, shift)
        for piece in (*self.pieces, self.total):
            self._put(query, piece, self._get(query, piece) * decay)
        return shift

    def add_weight(self, query: Dim, weight: Vector) -> None:
        self._put(query, self.total, self._get(query, self.total) + weight)

    def add_values(self, query: Dim, weight: Vector, read: Callable[[Piece], Vector]) -> None:
        for piece in self.pieces:
            self._put(query, piece, read(piece) * weight + self._get(query, piece))

    def save(self, query: Dim, target: tirx.Buffer, number: Dim) -> None:
        """Copies a query's state to be the state `number` of another array."""
        for piece in (*self.pieces, self.peak, self.total):
            self.e.put(target, self.at(number, piece), self._get(query, piece))

    def merge(self, query: Dim, source: tirx.Buffer, number: Dim) -> None:
        """Adds a state that was saved for other keys."""

        def read(piece: Piece) -> Vector:
            return self.e.keep(self.e.get(source, self.at(number, piece)))

        peak = read(self.peak)
        weight = semantics.shifted_exp(self.e, peak, self.raise_peak(query, peak))
        self.add_weight(query, read(self.total) * weight)
        self.add_values(query, weight, read)

    def finish(self, query: Dim, place: tuple[Dim, Dim]) -> None:
        """Writes a query's result at a token and a head."""
        e, kernel, sinks = self.e, self.kernel, self.sequence.layer.sinks
        if sinks is not None:
            sink = e.keep(self.sequence.read(sinks, place[1:]))
            self.add_weight(query, semantics.shifted_exp(e, sink, self.raise_peak(query, sink)))
        inverse = e.keep(semantics.normalizer(kernel.call, self._get(query, self.total)))

        def store(at: Coord) -> None:
            sums = e.get(self.array, ix.add(at, ix.mul(query, self.size)))
            kernel.write(Index(kernel.shape, (*place, at)), sums * inverse)

        e.for_lanes(kernel.shape[2], self.lanes, store)
