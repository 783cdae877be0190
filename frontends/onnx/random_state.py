"""Derives the keys of the random operators. A counter in the model's state varies them by call."""

import functools
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
from tvm import relax

from tessera_tvm.base.errors import Location
from tessera_tvm.base.scopes import scoped
from tessera_tvm.frontends.ops import random, shapes
from tessera_tvm.ir import builder
from tessera_tvm.ir.location import location
from tessera_tvm.ir.types import Value, tensor_type


@dataclass
class RandomState:
    counter: Value | None = None  # an input of the function, once an operator has needed it
    draws: int = 0
    first_location: Location | None = None  # of the first random operator


_STATE: ContextVar[RandomState] = ContextVar("random_state")
_ITERATIONS: ContextVar[tuple[Value, ...]] = ContextVar("loop_iterations", default=())


def import_scope() -> AbstractContextManager[RandomState]:
    """Holds the random state for the import of one model."""
    return scoped(_STATE, RandomState())


def loop_scope(number: Value) -> AbstractContextManager[object]:
    """Makes the keys derived inside depend on a loop's iteration `number`."""
    return scoped(_ITERATIONS, (*_ITERATIONS.get(), number))


def draws() -> int:
    """Returns how many keys were derived so far."""
    return _STATE.get().draws


def key(seed: float | None) -> Value:
    """Returns the key for one operator. Operators with the same `seed` draw the same numbers."""
    state = _STATE.get()
    if state.counter is None:
        state.counter = relax.Var("random.counter", tensor_type((1,), "int64"))
    state.draws += 1
    state.first_location = state.first_location or location(builder.current().span)
    stream = state.draws << 32 if seed is None else int(np.float32(seed).view(np.uint32))
    start = shapes.reshape(state.counter, ())
    return functools.reduce(random.derive, [0, stream, *_ITERATIONS.get()], start)
