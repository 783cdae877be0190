"""Holds the values of a model's weights, which the IR sees only as trailing parameters.

This module must not import TVM, since benchmark kits compute weights on machines without it.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from operator import attrgetter

import numpy as np

from tessera_tvm.base.scopes import scoped
from tessera_tvm.base.tensors import numpy_dtype

_EAGER_ELEMENTS = 1 << 14
_name_of = cache(attrgetter("name"))  # NumPy works out a dtype's name anew each time, slowly


@dataclass(frozen=True, eq=False)
class Weight:
    """A constant array, given as a recipe: the function `make`, applied to other weights.

    The result is cast to `dtype`. Constant folding and packing only extend recipes, which run a few
    at a time when the artifact is written, so no intermediate copy of the whole model ever exists.
    """

    shape: tuple[int, ...]
    dtype: str
    make: Callable[..., np.ndarray]
    operands: tuple[Weight, ...] = ()

    @staticmethod
    def of(array: np.ndarray) -> Weight:
        return Weight(array.shape, _name_of(array.dtype), lambda: array)

    @staticmethod
    def derived(
        shape: tuple[int, ...], dtype: str, make: Callable[..., np.ndarray], *operands: Weight
    ) -> Weight:
        """Returns the weight `make(*operands)`. It is computed at once if all of them are small."""
        weight = Weight(shape, dtype, make, operands)
        small = all(math.prod(w.shape) <= _EAGER_ELEMENTS for w in (weight, *operands))
        return Weight.of(weight.array()) if small else weight

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    def array(self) -> np.ndarray:
        """Computes the value. It may be a view of the user's own memory, so never write to it."""
        return next(compute([self]))[1] if self.operands else self._apply()

    def _apply(self, *operands: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(self.make(*operands)).astype(numpy_dtype(self.dtype), copy=False)


def recipe_steps(
    weights: Sequence[Weight], is_last: Callable[[Weight], bool] = lambda step: False
) -> list[Weight]:
    """Returns the weights and all that they are made from, each after its operands.

    The operands of a step for which `is_last` holds are not followed.
    """
    order: dict[Weight, None] = {}
    stack = list(reversed(weights))
    while stack:
        pending = [x for x in stack[-1].operands if x not in order]
        if pending and not is_last(stack[-1]):
            stack += pending
        else:
            order[stack.pop()] = None
    return list(order)


def compute(weights: Sequence[Weight]) -> Iterator[tuple[Weight, np.ndarray]]:
    """Yields each weight with its value. A step runs once, and is freed after its last reader."""
    steps, wanted = recipe_steps(weights), set(weights)
    readers = Counter(operand for step in steps for operand in step.operands)
    values: dict[Weight, np.ndarray] = {}
    for step in steps:
        values[step] = step._apply(*(values[x] for x in step.operands))
        readers.subtract(step.operands)
        if step in wanted:
            yield step, values[step]
        for unread in {x for x in (step, *step.operands) if not readers[x]}:
            del values[unread]


class Weights(dict[str, Weight]):
    """A model's weights, keyed by the names of the parameters that stand for them."""

    def add(self, hint: str, weight: Weight) -> str:
        """Stores `weight` under an unused name that resembles `hint`, and returns that name."""
        name = re.sub(r"\W|^(?=\d)", "_", hint, flags=re.ASCII)  # TVMScript needs an identifier
        stem, serial = re.sub(r"__\d+$", "", name), len(self)
        while name in self:
            name, serial = f"{stem}__{serial}", serial + 1
        self[name] = weight
        return name

    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.values())

    def active(self) -> AbstractContextManager[Weights]:
        """Makes these the weights that builders and passes read and add to, inside the block."""
        return scoped(_ACTIVE, self)


_ACTIVE: ContextVar[Weights] = ContextVar("weights")


def active_weights() -> Weights:
    return _ACTIVE.get()
