"""Finds a sequence's queries, keys and values for the CPU emitters of paged attention."""

from typing import NamedTuple

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.types import Dim, Value, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, functions, ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.families.paged_attention.operator import COUNT, FIRST_PAGE, LENGTH, Layer


class Piece(NamedTuple):
    """At most one vector of a head's features, within one column of the pool."""

    feature: int
    lanes: int

    def at(self, base: Dim = 0) -> Coord:
        return ix.lanes_at(ix.add(base, self.feature), self.lanes)


class Sequence:
    """One row of the page table.

    Its *queries* for a head of the keys are numbered by token, and then by query head. So the heads
    of a group are computed together, and read their keys once.
    """

    def __init__(self, kernel: CpuKernel, row: Dim, first_token: Dim) -> None:
        self.kernel, self.e, self.layer = kernel, kernel.e, Layer(kernel.call)
        self.row, self.first_token = row, first_token
        self.count, self.length = (self._table(column) for column in (COUNT, LENGTH))
        self.keys = self.e.let(self.layer.keys(self.count, self.length), "keys")
        self.queries = self.e.let(ix.mul(self.count, self.layer.group), "queries")

    def _table(self, column: Dim) -> Dim:
        return self.e.let(self.kernel.read(self.layer.table, (self.row, column)))

    def read(self, tensor: Value, at: Index | tuple[Coord, ...]) -> Vector:
        return vec.cast(self.kernel.read(tensor, at), self.kernel.dtype)

    def position(self, query: Dim) -> Dim:
        return self.length + ix.div(query, self.layer.group)

    def query_head(self, kv_head: Dim, query: Coord) -> Coord:
        return ix.add(ix.mod(query, self.layer.group), ix.mul(kv_head, self.layer.group))

    def place(self, kv_head: Dim, query: Dim) -> tuple[Dim, Dim]:
        """Returns the token and the head of a query, and of its result."""
        token = self.first_token + ix.div(query, self.layer.group)
        return self.e.let(token, "token"), self.e.let(self.query_head(kv_head, query), "head")

    def pieces(self, lanes: int, *, is_value: bool) -> list[Piece]:
        size, unit = self.layer.value_size if is_value else self.layer.key_size, self.layer.unit
        starts = [(column, n) for column in range(0, size, unit) for n in range(0, unit, lanes)]
        return [Piece(column + n, min(lanes, unit - n)) for column, n in starts]

    def address(self, kv_head: Dim, key: Dim, *, is_value: bool) -> Dim:
        """Returns the offset in the pool at which a cached key or value starts."""
        layer = self.layer
        page = self._table(FIRST_PAGE + ix.div(key, layer.slots))
        column = self.kernel.read(layer.column, (0,)) + layer.head_column(
            kv_head, is_value=is_value
        )
        place = page, column, ix.mod(key, layer.slots), 0
        return self.e.let(ix.ravel(place, type_shape(layer.pool.ty)), "address")

    def _offset(self, feature: int) -> int:
        column, within = divmod(feature, self.layer.unit)
        return column * self.layer.slots * self.layer.unit + within

    def cached(self, address: Dim, piece: Piece) -> Vector:
        at = ix.lanes_at(ix.add(address, self._offset(piece.feature)), piece.lanes)
        return self.read(self.layer.pool, Index(type_shape(self.layer.pool.ty), flat=at))

    def new(self, kv_head: Dim, key: Dim, piece: Piece, *, is_value: bool) -> Vector:
        """Reads a key or a value that comes after the cached ones."""
        tensor = self.layer.value if is_value else self.layer.key
        return self.read(tensor, (self.first_token + key - self.length, kv_head, piece.at()))

    def prefetch(self, address: Dim, *, is_value: bool) -> None:
        line = LINE_BYTES // numpy_dtype(str(self.layer.pool.ty.dtype)).itemsize
        for piece in self.pieces(line, is_value=is_value):
            at = ix.add(address, self._offset(piece.feature))
            self.e.prefetch(self.kernel.memory[self.layer.pool], at)

    def adjusted(self, score: Vector, head: Coord, key: Coord, position: Coord) -> Vector:
        """Applies the soft cap and the bias to scaled scores."""
        e, layer = self.e, self.layer
        if layer.softcap:
            ratio = e.keep(score * vec.like(1 / layer.softcap, score))
            score = e.keep(functions.tanh(e, ratio) * vec.like(layer.softcap, score))
        if layer.bias is not None:
            score = e.keep(score + self.read(layer.bias, (head, layer.bias_index(key, position))))
        return score
