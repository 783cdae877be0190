"""Holds the values of a model's weights, which the IR sees only as trailing parameters.

This module must not import TVM, since benchmark kits compute weights on machines without it.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from tessera_tvm.base.scopes import scoped
from tessera_tvm.base.tensors import numpy_dtype

_EAGER_ELEMENTS = 1 << 14


@dataclass(frozen=True, eq=False)
class Weight:
    """A constant array, given as a recipe: the function `make`, applied to other weights.

    Constant folding and packing only extend recipes. The recipes run one weight at a time when
    the artifact is written, so no intermediate copy of the whole model ever exists.
    """

    shape: tuple[int, ...]
    dtype: str
    make: Callable[..., np.ndarray]
    operands: tuple[Weight, ...] = ()

    @staticmethod
    def of(array: np.ndarray) -> Weight:
        return Weight(array.shape, array.dtype.name, lambda: array)

    @staticmethod
    def derived(
        shape: tuple[int, ...], dtype: str, make: Callable[..., np.ndarray], *operands: Weight
    ) -> Weight:
        """Returns the weight `make(*operands)`. It is computed at once if all of them are small."""
        weight = Weight(shape, dtype, make, operands)
        small = all(math.prod(w.shape) <= _EAGER_ELEMENTS for w in (weight, *operands))
        return Weight.of(weight.array()) if small else weight

    def array(self) -> np.ndarray:
        """Computes the value. It may be a view of the user's own memory, so never write to it."""
        order = self._topological_order()
        readers = Counter(operand for step in order for operand in step.operands)
        values: dict[Weight, np.ndarray] = {}
        with np.errstate(all="ignore"):
            for step in order:
                values[step] = np.asarray(step.make(*(values[w] for w in step.operands)))
                for operand in step.operands:
                    readers[operand] -= 1
                    if not readers[operand]:
                        del values[operand]
        return values[self]

    def digest(self) -> str:
        contents = np.ascontiguousarray(self.array()).reshape(-1).view(np.uint8)
        return hashlib.sha256(contents.data).hexdigest()

    def sources(self) -> frozenset[Weight]:
        """Returns the large arrays that the recipe starts from."""
        leaves = (step for step in self._topological_order() if not step.operands)
        return frozenset(x for x in leaves if x is self or math.prod(x.shape) > _EAGER_ELEMENTS)

    def _topological_order(self) -> list[Weight]:
        order: dict[Weight, None] = {}
        stack = [self]
        while stack:
            pending = [w for w in stack[-1].operands if w not in order]
            if pending:
                stack += pending
            else:
                order[stack.pop()] = None
        return list(order)


class Weights(dict[str, Weight]):
    """A model's weights, keyed by the names of the parameters that stand for them."""

    def add(self, hint: str, weight: Weight) -> str:
        """Stores `weight` under an unused name that resembles `hint`, and returns that name."""
        name = re.sub(r"\W", "_", hint, flags=re.ASCII)
        stem, serial = re.sub(r"__\d+$", "", name), len(self)
        while name in self:
            name, serial = f"{stem}__{serial}", serial + 1
        self[name] = weight
        return name

    def nbytes(self) -> int:
        return sum(math.prod(x.shape) * numpy_dtype(x.dtype).itemsize for x in self.values())

    def active(self) -> AbstractContextManager[Weights]:
        """Makes these the weights that builders and passes read and add to, inside the block."""
        return scoped(_ACTIVE, self)


_ACTIVE: ContextVar[Weights] = ContextVar("weights")


def active_weights() -> Weights:
    return _ACTIVE.get()
