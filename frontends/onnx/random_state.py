"""Keys for the random operators. A counter in the model's state makes every call differ."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
from tvm import relax

from tessera_tvm.base.errors import Location
from tessera_tvm.frontends.ops import random, shapes
from tessera_tvm.ir import builder
from tessera_tvm.ir.location import location
from tessera_tvm.ir.types import Value, tensor_type


@dataclass
class Source:
    counter: Value | None = None  # an input of the function, once an operator has needed it
    draws: int = 0
    drawn_at: Location | None = None  # first
    iterations: list[Value] = field(default_factory=list)  # of the enclosing loops


_SOURCE: ContextVar[Source] = ContextVar("entropy")


@contextmanager
def tracking() -> Iterator[Source]:
    """The scope of one model's import."""
    token = _SOURCE.set(Source())
    try:
        yield _SOURCE.get()
    finally:
        _SOURCE.reset(token)


@contextmanager
def iteration(number: Value) -> Iterator[None]:
    """The scope of a loop's body, which draws other numbers each time round."""
    iterations = _SOURCE.get().iterations
    iterations.append(number)
    try:
        yield
    finally:
        iterations.pop()


def key(seed: float | None) -> Value:
    """The key for one operator. Operators with the same `seed` draw the same numbers."""
    source = _SOURCE.get()
    if source.counter is None:
        source.counter = relax.Var("random.counter", tensor_type((1,), "int64"))
    source.draws += 1
    source.drawn_at = source.drawn_at or location(builder.current().span)
    stream = source.draws << 32 if seed is None else int(np.float32(seed).view(np.uint32))
    start = shapes.reshape(source.counter, ())
    return functools.reduce(random.derive, [0, stream, *source.iterations], start)
