"""Rotary position embeddings."""

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.converters import multihead
from tessera_tvm.frontends.onnx.registry import choice, converts
from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Value


def rotate(x: Value, cos: Value, sin: Value, interleaved: bool, width: int = 0) -> Value:
    """Rotates the first `width` features of each head. The tables are (batch, position, angle)."""
    batch, length, heads, features = shape(x)
    width = width or 2 * shape(cos)[-1]
    half = sizes.quotient(width, 2, "the number of rotated features")
    sizes.require_at_most(width, features, "more features are rotated than a head has")
    cos, sin = (
        shapes.unsqueeze(sizes.align(P.widen(table), (batch, length, half), "a rotary table"), -2)
        for table in (cos, sin)
    )
    rotated, rest = shapes.split(P.widen(x), 3, [width, features - width])
    if interleaved:
        pairs = shapes.reshape(rotated, (batch, length, heads, half, 2))
        a, b = (shapes.select(pairs, 4, i) for i in (0, 1))
    else:
        a, b = shapes.split(rotated, 3, [half, half])
    parts = [P.sub(P.mul(a, cos), P.mul(b, sin)), P.add(P.mul(a, sin), P.mul(b, cos))]
    if interleaved:
        parts = [shapes.reshape(shapes.stack(parts, 4), shape(rotated))]
    return P.cast(shapes.concat([*parts, rest], 3), dtype(x))


def lookup_angles(positions: Value, *tables: Value) -> list[Value]:
    return [indexing.take(table, positions, 0, wrap=False) for table in tables]


@converts("RotaryEmbedding")
def rotary(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    split = multihead.from_input(x, num_heads)
    cos, sin = (cos, sin) if positions is None else lookup_angles(positions, cos, sin)
    y = rotate(split, cos, sin, bool(interleaved), rotary_embedding_dim or shape(split)[3])
    return multihead.merge(y) if rank(x) == 3 else multihead.transpose(y)


@converts("com.microsoft::RotaryEmbedding")
def rotary_from_offset(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    choice("is_packed_batching", is_packed_batching, 0)
    choice("scale", scale, 1.0)
    if rank(positions) < 2:
        positions = P.add(sizes.scalar(positions, "the first position"), shapes.iota(shape(x)[-2]))
    width = rotary_embedding_dim or 2 * shape(cos)[1]
    sizes.require_at_most(width // 2, shape(cos)[1], "the rotary tables are too narrow")
    cos, sin = (shapes.narrow(table, 1, 0, width // 2) for table in (cos, sin))
    count = num_heads or shape(x)[-1] // width
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary(x, cos, sin, positions, num_heads=count, **attributes)
