"""Random operators. They follow ONNX's distributions, but match no other runtime's numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import random_state, sizes
from tessera_tvm.frontends.onnx.dtypes import dtype_name
from tessera_tvm.frontends.onnx.registry import Node, converts
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import random, shapes
from tessera_tvm.ir import builder
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.types import Shape, Value

_INT32 = onnx.TensorProto.INT32


def _draw(
    distribution: Callable[[Value, Shape, str], Value],
    like: Value | None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    seed: float | None = None,
) -> Value:
    """Draws a tensor of the shape and dtype of `like`, or of those that the attributes give."""
    dims = tuple(sizes.read(shape)) if like is None else builder.shape(like)
    default = "float32" if like is None else builder.dtype(like)
    return distribution(random_state.key(seed), dims, dtype_name(dtype) if dtype else default)


@converts("RandomUniform", "RandomUniformLike", attributes_of=_draw)
def uniform(
    like: Value | None = None, *, low: float = 0.0, high: float = 1.0, **attributes: Any
) -> Value:
    return P.add(P.mul(_draw(random.uniform, like, **attributes), high - low), low)


@converts("RandomNormal", "RandomNormalLike", attributes_of=_draw)
def normal(
    like: Value | None = None, *, mean: float = 0.0, scale: float = 1.0, **attributes: Any
) -> Value:
    return P.add(P.mul(_draw(random.normal, like, **attributes), scale), mean)


@converts("Bernoulli")
def bernoulli(chances: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    draws = random.uniform(random_state.key(seed), shape(chances), "float64")
    return P.cast(P.lt(draws, chances), dtype_name(dtype) if dtype else builder.dtype(chances))


@converts("Multinomial")
def multinomial(
    logits: Value, *, dtype: int = _INT32, sample_size: int = 1, seed: float | None = None
) -> Value:
    weights = emit(R.nn.softmax(P.cast(logits, "float64"), 1))
    classes = random.categorical(random_state.key(seed), (shape(logits)[0], sample_size), weights)
    return P.cast(classes, dtype_name(dtype))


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
