"""Finds the weights that have equal values, without running any recipe that does arithmetic."""

import math
import pickle
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from tessera_tvm.base.hashing import array_digest
from tessera_tvm.base.parallel import parallel_map
from tessera_tvm.ir.weights import Weight, recipe_steps
from tessera_tvm.runtime.weight_ops import Transpose, copy

_HASHED_BYTES = 64 << 10  # a larger array is sampled
_SAMPLES = 61
_BLOCK_BYTES = 1 << 20  # arrays are compared this much at a time


class EqualWeights:
    """Sorts weights into classes whose values are equal, bit for bit.

    A model's own arrays and their transposes are compared by their contents. Other weights are
    equal if they apply the same function to equal operands.
    """

    def __init__(self) -> None:
        self._first: dict[Weight, Weight] = {}
        self._by_sample: dict[Hashable, list[Weight]] = defaultdict(list)
        self._by_recipe: dict[Hashable, Weight] = {}

    def first(self, weight: Weight) -> Weight:
        """Returns the weight that stands for this one's class, which is the first that was seen."""
        for step in recipe_steps([weight], lambda x: x in self._first or _is_free(x)):
            if step not in self._first:
                self._first[step] = self._by_value(step) if _is_free(step) else self._by_make(step)
        return self._first[weight]

    def _by_value(self, weight: Weight) -> Weight:
        array = weight.array()
        similar = self._by_sample[weight.shape, array_digest(_sample(array))]
        equal = next((x for x in similar if _have_same_bits(x.array(), array)), weight)
        if equal is weight:
            similar.append(weight)
        return equal

    def _by_make(self, weight: Weight) -> Weight:
        try:
            function = pickle.dumps(weight.make)
        except (pickle.PicklingError, AttributeError, TypeError):  # it is a closure
            return weight
        key = weight.shape, weight.dtype, function, *(self._first[x] for x in weight.operands)
        return self._by_recipe.setdefault(key, weight)


def _is_free(weight: Weight) -> bool:
    """Tells whether a weight is one of the model's own arrays, or a transposed view of one."""
    while isinstance(weight.make, Transpose):
        (weight,) = weight.operands
    return not weight.operands


def _sample(array: np.ndarray) -> np.ndarray:
    if array.nbytes <= _HASHED_BYTES:
        return array
    return array.flat[np.linspace(0, array.size - 1, _SAMPLES, dtype=np.int64)]


def _have_same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    """Compares arrays of one shape and dtype, and stops soon after a difference."""
    if a.nbytes <= _HASHED_BYTES:
        return a.tobytes() == b.tobytes()
    if (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides):
        return True
    order = np.argsort([-abs(stride) for stride in a.strides], stable=True)
    a, b = (x.view(f"u{x.itemsize}").transpose(order).squeeze() for x in (a, b))
    rows = math.ceil(_BLOCK_BYTES / a[0].nbytes)
    differing: list[int] = []

    def compare(start: int) -> None:
        if not differing:
            ours = a[start : start + rows]
            copy(theirs := np.empty(ours.shape, ours.dtype), b[start : start + rows])
            if not np.array_equal(ours, theirs):
                differing.append(start)

    parallel_map(compare, range(0, len(a), rows))
    return not differing
