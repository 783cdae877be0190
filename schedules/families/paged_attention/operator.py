"""The operator `tessera.paged_attention`: its operands, its attributes and its costs.

`frontends/torch/paged_attention.py` says what it computes.
"""

from tvm import ir, relax

from tessera_tvm.base.target import Target
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Dim, Value, numel, tensor_type, type_shape
from tessera_tvm.schedules.common import Coord, ix
from tessera_tvm.schedules.family import ShapeOf

COUNT, LENGTH, FIRST_PAGE = range(3)  # the columns of a page table
_MAX_HEAD_SIZE, _MAX_COLUMNS = 1024, 32  # a head's state lives on the stack, and is unrolled


def _result_type(call: ir.Call) -> relax.TensorType:
    query = call.args[0].ty
    return tensor_type((*type_shape(query)[:2], int(call.attrs["value_size"])), str(query.dtype))


OPERATOR = Operator("paged_attention", _result_type)


def paged_attention(operands: dict[str, Value | None], **attributes: float) -> Value:
    """Builds a call from the operands that `Layer` names. The table must have been checked.

    `column` holds the pool's column at which the layer's keys start. It is a tensor and not an
    attribute, so that all the layers of a model share one kernel.
    """
    names = ["query", "pool", "table", "column", "key", "value", "sinks", "bias"]
    given = {name: x for name in names if (x := operands[name]) is not None}
    rows = {"zero_empty_rows": True, "zero_nan_rows": False}  # as `tessera.attention` has them
    return OPERATOR(*given.values(), operands=" ".join(given), **rows, **attributes)


class Layer:
    """The operands, sizes and attributes of one call, and the keys that each query sees."""

    def __init__(self, call: ir.Call) -> None:
        attrs = call.attrs
        self.operands = dict(zip(str(attrs["operands"]).split(), call.args, strict=True))
        self.query, self.pool, self.table, self.column = call.args[:4]
        optional = map(self.operands.get, ("key", "value", "sinks", "bias"))
        self.key, self.value, self.sinks, self.bias = optional
        self.tokens, *sizes = type_shape(self.query.ty)
        self.heads, self.key_size = map(int, sizes)
        self.kv_heads, self.value_size = int(attrs["kv_heads"]), int(attrs["value_size"])
        self.group = self.heads // self.kv_heads  # the query heads for each head of the keys
        self.columns, self.slots, self.unit = map(int, type_shape(self.pool.ty)[1:])
        self.sequences, self.table_width = type_shape(self.table.ty)
        self.scale, self.softcap = float(attrs["scale"]), float(attrs["softcap"])
        self.causal = bool(attrs["causal"])
        self.window, self.chunk = int(attrs["window"]), int(attrs["chunk"])
        self.reach = 0 if self.bias is None else int(type_shape(self.bias.ty)[1]) // 2

    def keys(self, count: Dim, length: Dim) -> Dim:
        """Returns how many keys a sequence has, given its numbers of new and of cached tokens."""
        return length if self.key is None else length + count

    def first_seen(self, position: Dim) -> Dim:
        """Returns the first key that a query sees. It never decreases with the position."""
        first = ix.max(position - (self.window - 1), 0) if self.window else 0
        return ix.max(first, position - ix.mod(position, self.chunk)) if self.chunk else first

    def end_seen(self, position: Dim, keys: Dim) -> Dim:
        """Returns the key after the last that a query sees. It never decreases either."""
        if self.causal:
            return ix.min(position + 1, keys)
        end = ix.min(position + self.window, keys) if self.window else keys
        if self.chunk:
            end = ix.min(end, position - ix.mod(position, self.chunk) + self.chunk)
        return end

    def bias_index(self, key: Coord, position: Coord) -> Dim:
        return ix.clamp(ix.expr(key) - ix.expr(position) + self.reach, 2 * self.reach + 1)

    def head_column(self, head: Dim, *, is_value: bool) -> Dim:
        """Returns where a head's keys or values start, in columns from the layer's first."""
        if not is_value:
            return ix.mul(head, self.key_size // self.unit)
        keys = self.kv_heads * self.key_size // self.unit
        return ix.add(ix.mul(head, self.value_size // self.unit), keys)


def accepts(call: ir.Call, target: Target) -> bool:
    """Declines pages that are not whole vectors of keys, and heads that take too many vectors."""
    layer = Layer(call)
    largest = max(layer.key_size, layer.value_size)
    fits = largest <= _MAX_HEAD_SIZE and largest // layer.unit <= _MAX_COLUMNS
    return fits and layer.slots in (16, 32, 64)


def flops(call: ir.Call, shape_of: ShapeOf) -> Dim:
    """Counts as if every sequence filled its row of the table, and had as many new tokens."""
    layer, query = Layer(call), shape_of(call.args[0].ty)
    sequences, width = shape_of(layer.table.ty)
    new = 0 if layer.key is None else query[0] // ix.max(sequences * (1 + layer.causal), 1)
    keys = (width - FIRST_PAGE) * layer.slots + new
    return 2 * numel(query[:2]) * keys * (layer.key_size + layer.value_size)
