"""Stateless random numbers: each is a hash of the seed and of its position."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Protocol

from tessera_tvm.frontends.ops import random, shapes
from tessera_tvm.frontends.ops.promotion import add, mul
from tessera_tvm.ir import builder
from tessera_tvm.ir.types import Value
from tessera_tvm.lang import dims, dtypes
from tessera_tvm.lang.axis_rules import elementwise
from tessera_tvm.lang.dims import Shape, ShapeLike
from tessera_tvm.lang.dtypes import DTypeLike
from tessera_tvm.lang.errors import dtype_error, option_error
from tessera_tvm.lang.operands import as_floats, as_tensor, dtype_of, operator
from tessera_tvm.lang.operators import Definition, Spec, define
from tessera_tvm.lang.ops.creation import zeros
from tessera_tvm.lang.ops.elementwise import where
from tessera_tvm.lang.ops.shapes import broadcast_to
from tessera_tvm.lang.tensors import Tensor, TensorLike, apply, cast


class BatchSlice(Protocol):
    """The examples that a pipeline's stage is working on, if they are only part of the batch."""

    def check_random_shape(self, shape: Shape) -> None:
        """Raises if every micro-batch would draw the same numbers for its examples."""

    def share_of(self, draw: Callable[[Shape], Tensor], shape: Shape) -> Tensor:
        """Returns these examples' part of what `draw` gives for the whole batch."""


MICRO_BATCH: ContextVar[BatchSlice | None] = ContextVar("micro-batch", default=None)


@define(infer=lambda _, x, dtype, **__: Spec(dtype, x.shape), stops_gradient=True, axes=elementwise)
def _random(seed: Value, like: Value, kind: str, dtype: str, whole: Shape, start: Shape) -> Value:
    """Draws the shard that begins at `start`, with the numbers it has in the `whole` tensor."""
    sizes, positions = builder.shape(like), None
    if any(type(n) is int and n != size for n, size in zip(whole, sizes, strict=True)):
        positions = builder.scalar(0, "int64")
        for axis, (n, size, first) in enumerate(zip(whole, sizes, start, strict=True)):
            own = add(shapes.iota(size, len(sizes) - 1 - axis), first)
            positions = add(mul(positions, n if type(n) is int else size), own)
    return getattr(random, kind)(random.derive(seed, 0), sizes, dtype, positions)


_FOR_DROPOUT = replace(_random, name="dropout")  # pipelines refuse "random", but allow this


def _draw(
    source: Definition, kind: str, shape: ShapeLike, seed: TensorLike, dtype: DTypeLike
) -> Tensor:
    key, name = as_tensor(seed), dtypes.canonical(dtype)
    if key.shape or dtypes.KINDS[dtype_of(key)] != dtypes.INTEGER:
        raise option_error(f"a seed is one integer, not {key._node.spec}", "use the step's number")
    if dtypes.KINDS[name] != dtypes.FLOAT or name in dtypes.FP8:
        message = f"random numbers cannot be {dtypes.NAMES[name]}"
        raise dtype_error(message, "draw fp32, and convert")
    like = broadcast_to(zeros((), "bool"), dims.as_shape(shape))
    if source is _random and (batch := MICRO_BATCH.get()):
        batch.check_random_shape(like.shape)
    key = cast(key, "int64")
    return apply(source, key, like, kind=kind, dtype=name, whole=like.shape, start=())


@operator
def random_uniform(shape: ShapeLike, seed: TensorLike, dtype: DTypeLike = "fp32") -> Tensor:
    """Draws numbers in [0, 1). The same seed gives the same numbers on any device."""
    return _draw(_random, "uniform", shape, seed, dtype)


@operator
def random_normal(shape: ShapeLike, seed: TensorLike, dtype: DTypeLike = "fp32") -> Tensor:
    return _draw(_random, "normal", shape, seed, dtype)


@operator
def dropout(x: TensorLike, rate: float, seed: TensorLike) -> Tensor:
    """Zeroes each element with probability `rate`, and scales the others to keep the mean."""
    (x,), batch = as_floats("dropout", x), MICRO_BATCH.get()
    if not 0 <= rate < 1:
        raise option_error(f"dropout cannot have the rate {rate}", "use one from 0 up to 1")

    def draw(shape: Shape) -> Tensor:
        return _draw(_FOR_DROPOUT, "uniform", shape, seed, "fp32")

    keep = (batch.share_of(draw, x.shape) if batch else draw(x.shape)) >= rate
    return where(keep, x / (1 - rate), 0)
