"""Describes how sequences and absent optionals pass in and out of a model that takes only tensors.

This module imports neither ONNX nor TVM, so that a cached model can be called without them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tessera_tvm.base.tensors import numpy_dtype

MAX_ELEMENT_RANK = 8  # in a sequence whose length is known only at run time
Template = tuple[int | None, ...]  # a shape, with None for each size that may vary


@dataclass(frozen=True)
class Form:
    """What is fixed at compile time about an input that is a sequence, or is absent.

    A "list" passes each element as a tensor, and has a template for each. A "packed" sequence has
    any length and one template. It passes as two tensors: all the elements' data, and their shapes.
    """

    kind: Literal["absent", "list", "packed"]
    dtype: str = ""
    templates: tuple[Template, ...] = ()

    def tensors(self, name: str) -> dict[str, tuple[str, Template]]:
        """Returns the name, dtype and shape of each tensor that stands for the input `name`."""
        if self.kind == "packed":
            dims = "int64", (None, MAX_ELEMENT_RANK)
            return {f"{name}[data]": (self.dtype, (None,)), f"{name}[dims]": dims}
        return {f"{name}[{n}]": (self.dtype, x) for n, x in enumerate(self.templates)}

    def arrays(self, name: str, elements: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the values of `tensors` for a sequence of this form."""
        if self.kind == "packed":
            data = np.concatenate([np.empty(0, numpy_dtype(self.dtype)), *map(np.ravel, elements)])
            dims = np.ones((len(elements), MAX_ELEMENT_RANK), np.int64)
            for row, element in zip(dims, elements, strict=True):
                row[: element.ndim] = element.shape
            elements = data, dims
        return dict(zip(self.tensors(name), elements, strict=True))


def unpack(
    data: np.ndarray,
    dims: np.ndarray | None = None,
    rank: int | None = None,
    keys: Sequence[int | str] = (),
) -> Any:
    """Returns a map for each row, a tensor of the shape `dims`, or a packed sequence's elements."""
    if dims is None:
        return [dict(zip(keys, row, strict=True)) for row in data.tolist()]
    if rank is None:
        return data.reshape(dims)
    elements, start = [], 0
    for shape in dims[:, :rank].tolist():
        elements.append(data[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return elements
