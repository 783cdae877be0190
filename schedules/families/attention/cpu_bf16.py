"""Flash attention with bfloat16 dot products, two elements per lane. The softmax is float32."""

from collections.abc import Callable
from functools import partial

from tvm import tirx

from tessera_tvm.ir.types import Dim, Value
from tessera_tvm.schedules.common import Coord, Vector, ix, vec
from tessera_tvm.schedules.families.attention import semantics
from tessera_tvm.schedules.families.attention.cpu_flash import KEY_GROUP, FlashAttention

_Read = Callable[[Coord], Vector]


def _pair(low: Vector, high: Vector, rounding: int = 0) -> Vector:
    """Packs the upper halves of two float32 values into one word."""
    low, high = (vec.reinterpret(x, "uint32") for x in (low, high))
    low, high = (x + vec.like(rounding, x) if rounding else x for x in (low, high))
    word = (low >> vec.like(16, low)) | (high & vec.like(0xFFFF0000, high))
    return vec.reinterpret(word, "int32")


class Bf16FlashAttention(FlashAttention):
    def _weights(self) -> tirx.Buffer:
        return self.e.local("weights", "int32", (self.plan.keys + KEY_GROUP) // 2 * self.width)

    def _query_steps(self, features: list[Vector]) -> list[Vector]:
        return list(map(_pair, features[::2], features[1::2]))

    def _scaled(self, score: Vector) -> Vector:
        """Scales the score, because scaling the queries would round them a second time."""
        return score * self.constant(self.attrs["scale"])

    def _load_block(self, start: Dim, count: Dim) -> None:
        e, plan = self.e, self.plan

        def reader(tensor: Value, number: Dim) -> _Read:
            head = e.let(semantics.kv_head(self.kernel.call, tensor, self.head), "head")
            key = e.let(ix.add(start, ix.min(number, count - 1)), "key")
            place = self.item, key, head
            return lambda at: vec.splat(self._read(tensor, (*place, at)), ix.lane_count(at))

        def copy_key(read: _Read, row: Dim, at: Coord) -> None:
            features, size = e.keep(read(at)), ix.lane_count(at)
            sides = (vec.shuffle([features], list(range(side, size, 2))) for side in (0, 1))
            place = ix.lanes_at(ix.add(row, ix.div(ix.first(at), 2)), size // 2)
            e.put(self.key_block, place, _pair(*sides))

        def copy_values(reads: list[_Read], row: Dim, at: Coord) -> None:
            e.put(self.value_block, ix.add(at, row), _pair(*(read(at) for read in reads)))

        with e.range(ix.mul(ix.ceil_div(count, plan.key_rows), plan.key_rows), "key") as n:
            row = ix.mul(n, self.steps)
            e.for_lanes(self.key_size, plan.lanes, partial(copy_key, reader(self.key, n), row))
        with e.range(ix.ceil_div(count, 2), "pair") as n:
            reads = [reader(self.value, ix.add(ix.mul(n, 2), side)) for side in (0, 1)]
            row = ix.mul(n, self.value_stride)
            e.for_lanes(self.features, plan.lanes, partial(copy_values, reads, row))

    def _store_weights(self, group: Dim, column: Coord, weights: list[Vector]) -> None:
        pairs = zip(weights[::2], weights[1::2], strict=True)
        super()._store_weights(group, column, [_pair(*pair, 0x8000) for pair in pairs])
