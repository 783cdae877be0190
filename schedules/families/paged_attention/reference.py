"""Paged attention as plain loops, with one iteration of a parallel loop for each query and head."""

import math

from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.ir import builder
from tessera_tvm.ir.loops import Loops, Variable, custom_kernel, load
from tessera_tvm.ir.types import Dim, Value, is_float, working_dtype
from tessera_tvm.schedules.common import ix, vec
from tessera_tvm.schedules.families.paged_attention.operator import COUNT, FIRST_PAGE, LENGTH, Layer


def reference(call: ir.Call) -> Value:
    layer, own = Layer(call), builder.dtype(call)
    wide = working_dtype(own)

    def operand(name: str, x: Value) -> Value:
        """Widens an operand, except for the pool, which is large and is widened as it is read."""
        dtype = builder.dtype(x)
        return R.astype(x, wide) if is_float(dtype) and dtype != wide and name != "pool" else x

    def write(loops: Loops, *arrays: tirx.Buffer) -> None:
        named = dict(zip([*layer.operands, "result"], arrays, strict=True))
        with loops.range(layer.tokens * layer.heads, "query", parallel=True) as query:
            token, head = map(loops.let, ix.unravel(query, (layer.tokens, layer.heads)))
            _Query(loops, layer, named, token, head).attend()

    operands = [operand(*item) for item in layer.operands.items()]
    (result,) = custom_kernel("paged_attention", operands, [(builder.shape(call), wide)], write)
    return result if own == wide else R.astype(result, own)


class _Query:
    """Emits an online softmax that takes one key at a time."""

    def __init__(
        self, loops: Loops, layer: Layer, arrays: dict[str, tirx.Buffer], token: Dim, head: Dim
    ) -> None:
        self.loops, self.layer, self.arrays = loops, layer, arrays
        self.token, self.head, self.dtype = token, head, str(arrays["result"].dtype)
        row, first = Variable(loops, "row", 0), Variable(loops, "first", 0)
        with loops.loop_while(first.get() + load(arrays["table"], row.get(), COUNT) <= token):
            first.set(first.get() + load(arrays["table"], row.get(), COUNT))
            row.set(row.get() + 1)
        self.row, self.first = loops.let(row.get(), "row"), loops.let(first.get(), "first")
        self.length = loops.let(load(arrays["table"], self.row, LENGTH), "length")
        self.position = loops.let(self.length + token - self.first, "position")

    def attend(self) -> None:
        loops, layer, arrays = self.loops, self.layer, self.arrays
        zero, one, hidden = (vec.number(x, self.dtype) for x in (0, 1, -math.inf))
        sink = hidden if layer.sinks is None else load(arrays["sinks"], self.head)
        peak = Variable(loops, "peak", sink)
        total = Variable(loops, "total", vec.select(vec.equal(peak.get(), hidden), zero, one))
        with loops.range(layer.value_size, "feature") as feature:
            loops.store(arrays["result"], zero, self.token, self.head, feature)
        keys = layer.keys(load(arrays["table"], self.row, COUNT), self.length)
        start = loops.let(layer.first_seen(self.position), "start")
        with loops.range(ix.max(layer.end_seen(self.position, keys) - start, 0), "key") as n:
            key = loops.let(start + n, "key")
            score, before = self._score(key), Variable(loops, "before", peak.get()).get()
            peak.set(vec.larger(score, before))
            shift = vec.select(vec.equal(peak.get(), hidden), zero, peak.get())
            decay, weight = (Variable(loops, "exp", tirx.exp(x - shift)) for x in (before, score))
            total.set(total.get() * decay.get() + weight.get())
            with loops.range(layer.value_size, "feature") as feature:
                at = self.token, self.head, feature
                term = weight.get() * self._element("value", key, feature)
                loops.store(arrays["result"], load(arrays["result"], *at) * decay.get() + term, *at)
        total.set(vec.select(vec.equal(total.get(), zero), one, total.get()))
        with loops.range(layer.value_size, "feature") as feature:
            at = self.token, self.head, feature
            loops.store(arrays["result"], load(arrays["result"], *at) / total.get(), *at)

    def _score(self, key: Dim) -> ir.Expr:
        layer, score = self.layer, Variable(self.loops, "score", vec.number(0, self.dtype))
        with self.loops.range(layer.key_size, "feature") as feature:
            query = load(self.arrays["query"], self.token, self.head, feature)
            score.set(score.get() + query * self._element("key", key, feature))
        score.set(score.get() * vec.number(layer.scale, self.dtype))
        if layer.softcap:
            cap = vec.number(layer.softcap, self.dtype)
            score.set(cap * tirx.tanh(score.get() / cap))
        if layer.bias is not None:
            index = layer.bias_index(key, self.position)
            score.set(score.get() + load(self.arrays["bias"], self.head, index))
        return score.get()

    def _element(self, name: str, key: Dim, feature: Dim) -> ir.Expr:
        """Reads a feature of a key or a value, from the pool or from the new tokens."""
        layer, arrays, head = self.layer, self.arrays, ix.div(self.head, self.layer.group)
        element = Variable(self.loops, "element", vec.number(0, self.dtype))
        with self.loops.when(key < self.length):
            page = load(arrays["table"], self.row, FIRST_PAGE + ix.div(key, layer.slots))
            column = load(arrays["column"], 0) + layer.head_column(head, is_value=name == "value")
            place = (
                ix.div(feature, layer.unit),
                ix.mod(key, layer.slots),
                ix.mod(feature, layer.unit),
            )
            stored = load(arrays["pool"], page, column + place[0], *place[1:])
            element.set(vec.cast(stored, self.dtype))
        if name in arrays:
            with self.loops.otherwise():
                element.set(load(arrays[name], self.first + key - self.length, head, feature))
        return element.get()
