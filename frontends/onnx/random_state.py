"""Derives the keys of the random operators. A counter in the model's state varies them by call."""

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
class RandomState:
    counter: Value | None = None  # an input of the function, once an operator has needed it
    draws: int = 0
    first_location: Location | None = None  # of the first random operator
    iterations: list[Value] = field(default_factory=list)  # the counters of the enclosing loops


_STATE: ContextVar[RandomState] = ContextVar("random_state")


@contextmanager
def import_scope() -> Iterator[RandomState]:
    """Holds the random state for the import of one model."""
    token = _STATE.set(RandomState())
    try:
        yield _STATE.get()
    finally:
        _STATE.reset(token)


@contextmanager
def loop_scope(number: Value) -> Iterator[None]:
    """Makes the keys derived inside depend on a loop's iteration `number`."""
    iterations = _STATE.get().iterations
    iterations.append(number)
    try:
        yield
    finally:
        iterations.pop()


def key(seed: float | None) -> Value:
    """Returns the key for one operator. Operators with the same `seed` draw the same numbers."""
    state = _STATE.get()
    if state.counter is None:
        state.counter = relax.Var("random.counter", tensor_type((1,), "int64"))
    state.draws += 1
    state.first_location = state.first_location or location(builder.current().span)
    stream = state.draws << 32 if seed is None else int(np.float32(seed).view(np.uint32))
    start = shapes.reshape(state.counter, ())
    return functools.reduce(random.derive, [0, stream, *state.iterations], start)
