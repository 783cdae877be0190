"""Stateless random numbers: each is a hash of the seed and of its position."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from tessera_tvm.frontends.ops import random, shapes
from tessera_tvm.frontends.ops.promotion import add, mul
from tessera_tvm.ir import builder
from tessera_tvm.lang import dims, dtypes
from tessera_tvm.lang.axis_rules import elementwise
from tessera_tvm.lang.micro_batches import repeated_numbers
from tessera_tvm.lang.operands import as_tensor, dtype_of, floats, operator
from tessera_tvm.lang.operators import Definition, Spec, primitive
from tessera_tvm.lang.ops.creation import zeros
from tessera_tvm.lang.ops.elementwise import where
from tessera_tvm.lang.ops.shapes import broadcast_to
from tessera_tvm.lang.scope import SCOPE, here, scoped, wrong_option
from tessera_tvm.lang.tensors import Tensor, apply, cast


@primitive(lambda _, like, dtype, **__: Spec(dtype, like.shape), is_constant=True, axes=elementwise)
def _random(seed: Any, like: Any, kind: str, dtype: str, whole: Any, start: Any) -> Any:
    """A shard, which begins at `start` of the `whole` shape, counts its positions as that does."""
    sizes, positions = builder.shape(like), None
    if any(type(n) is int and n != size for n, size in zip(whole, sizes, strict=True)):
        positions = builder.scalar(0, "int64")
        for axis, (n, size, first) in enumerate(zip(whole, sizes, start, strict=True)):
            own = add(shapes.iota(size, len(sizes) - 1 - axis), first)
            positions = add(mul(positions, n if type(n) is int else size), own)
    return getattr(random, kind)(random.derive(seed, 0), sizes, dtype, positions)


_FOR_DROPOUT = replace(_random, name="dropout")  # which micro-batches share out


def _drawn(kind: str, shape: Any, seed: Any, dtype: Any, source: Definition = _random) -> Tensor:
    key, name = as_tensor(seed), dtypes.named(dtype)
    if key.shape or dtypes.KINDS[dtype_of(key)] != dtypes.INTEGER:
        raise wrong_option(f"a seed is one integer, not {key._node.spec}", "use the step's number")
    if dtypes.KINDS[name] != dtypes.FLOAT or name in dtypes.FP8:
        raise dtypes.wrong_dtype(
            f"random numbers cannot be {dtypes.NAMES[name]}", "draw fp32, and convert"
        )
    like = broadcast_to(zeros((), "bool"), dims.as_shape(shape))
    if (batch := SCOPE.get().micro_batch) and like.shape[:1] == (batch.size,):
        raise repeated_numbers(here())
    return apply(
        source, cast(key, "int64"), like, kind=kind, dtype=name, whole=like.shape, start=()
    )


@operator
def random_uniform(shape: Any, seed: Any, dtype: Any = "fp32") -> Tensor:
    """From 0 up to 1. The same seed gives the same numbers, on any device."""
    return _drawn("uniform", shape, seed, dtype)


@operator
def random_normal(shape: Any, seed: Any, dtype: Any = "fp32") -> Tensor:
    return _drawn("normal", shape, seed, dtype)


def _chances(x: Tensor, seed: Any) -> Tensor:
    """A micro-batch takes its own part of what the whole batch would draw."""
    batch = SCOPE.get().micro_batch
    draw = partial(_drawn, "uniform", seed=seed, dtype="fp32", source=_FOR_DROPOUT)
    with scoped(micro_batch=None):
        if batch and x.shape[:1] == (batch.size,):
            return batch.of(draw((batch.batch, *x.shape[1:])))
        if batch and type(x.size) is int and x.size % batch.size == 0:
            every = draw((batch.batch, x.size // batch.size))
            return batch.of(every).reshape(*x.shape)
        return draw(x.shape)


@operator
def dropout(x: Any, rate: float, seed: Any) -> Tensor:
    """Zero each element with the chance `rate`, and scale the others to keep the mean."""
    (x,) = floats("dropout", x)
    if not 0 <= rate < 1:
        raise wrong_option(f"dropout cannot have the rate {rate}", "use one from 0 up to 1")
    return where(_chances(x, seed) >= rate, x / (1 - rate), 0)
