"""Random operators. They follow ONNX's distributions, but no other runtime's sequence."""

from __future__ import annotations

import onnx
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import random_state, sizes
from tessera_tvm.frontends.onnx.dtypes import dtype_name
from tessera_tvm.frontends.onnx.registry import Node, converts
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import random, reduction, shapes, sorting
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.types import Shape, Value

_FLOAT, _INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32


def _result(like: Value | None, stated: list[int] | None, code: int | None) -> tuple[Shape, str]:
    if like is None:
        return tuple(sizes.read(stated or [])), dtype_name(code or _FLOAT)
    return shape(like), dtype_name(code) if code else dtype(like)


@converts("RandomUniform", "RandomUniformLike")
def uniform(
    like: Value | None = None,
    *,
    shape: list[int] | None = None,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return P.add(
        P.mul(random.uniform(random_state.key(seed), *_result(like, shape, dtype)), high - low), low
    )


@converts("RandomNormal", "RandomNormalLike")
def normal(
    like: Value | None = None,
    *,
    shape: list[int] | None = None,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return P.add(
        P.mul(random.normal(random_state.key(seed), *_result(like, shape, dtype)), scale), mean
    )


@converts("Bernoulli")
def bernoulli(chances: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    wanted, of = _result(chances, None, dtype)
    return P.cast(P.lt(random.uniform(random_state.key(seed), wanted, "float64"), chances), of)


@converts("Multinomial")
def multinomial(
    logits: Value, *, dtype: int = _INT32, sample_size: int = 1, seed: float | None = None
) -> Value:
    ends = reduction.scan("sum", R.nn.softmax(P.cast(logits, "float64"), 1), 1)
    draws = random.uniform(random_state.key(seed), (shape(logits)[0], sample_size), "float64")
    draws = P.mul(draws, reduction.reduce("max", ends, [1], True))
    return P.cast(sorting.search_sorted(ends, draws, True), dtype_name(dtype))


@converts("Dropout")
def dropout(
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
    node: Node,
) -> tuple[Value, Value]:
    if training is None or sizes.static(training) == [False]:
        return x, shapes.full(shape(x), 1, "bool" if node.opset >= 10 else dtype(x))
    rate = P.cast(ratio if rate is None else sizes.scalar(rate, "the ratio"), "float32")
    rate = P.where(sizes.scalar(training, "training_mode"), rate, 0)
    kept = P.ge(random.uniform(random_state.key(seed), shape(x), "float32"), rate)
    factor = P.div(P.cast(kept, "float32"), P.sub(1, rate))
    return P.cast(P.mul(P.widen(x), factor), dtype(x)), kept
