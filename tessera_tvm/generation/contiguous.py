"""Runs a saved generator whose step takes each layer's cache as one contiguous input.

Release 1045fc8 saved its generators in that form. The step serves one sequence in a call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.runtime.model import CompiledModel

_CHUNK = 512  # the most tokens in one call, which bounds the mask and the intermediate values


@dataclass(eq=False)
class ContiguousSequence:
    entries: np.ndarray  # (layer, position, key or value, head, feature)
    length: int = 0


@dataclass
class ContiguousCache:
    """Has the methods of `PagedCache` that a generator uses."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def add(self) -> ContiguousSequence:
        return ContiguousSequence(np.zeros(self.shape, self.dtype))  # untouched pages cost nothing

    def truncate(self, sequence: ContiguousSequence, length: int) -> None:
        sequence.entries[:, length : sequence.length] = 0  # or a pickle would hold forgotten text
        sequence.length = length

    def free(self, sequence: ContiguousSequence) -> None:
        sequence.entries, sequence.length = sequence.entries[:, :0].copy(), 0


class ContiguousDecoder:
    """Has the members of `Decoder` that a generator uses."""

    def __init__(self, model: CompiledModel) -> None:
        signature = model.signature
        self.model, layers = model, signature.inputs[1:]
        self.max_length = next(x.high or 0 for x in signature.symbols if x.name == "count")
        (self.vocabulary,) = (n for n in signature.outputs[0].shape if isinstance(n, int))
        shape = len(layers), self.max_length, *(n for n in layers[0].shape if isinstance(n, int))
        self.cache = ContiguousCache(shape, numpy_dtype(layers[0].dtype))

    @staticmethod
    def accepts(model: object) -> bool:
        if not isinstance(model, CompiledModel):
            return False
        return {symbol.name for symbol in model.signature.symbols} == {"count", "past"}

    def run(self, work: Sequence[tuple[ContiguousSequence, np.ndarray]]) -> np.ndarray:
        """Adds tokens to each sequence, and returns the logits of each one's last token."""
        rows = []
        for sequence, ids in work:
            for first in range(0, ids.size, _CHUNK):
                end = sequence.length + first
                logits, new = self.model(ids[first : first + _CHUNK], *sequence.entries[:, :end])
                sequence.entries[:, end : end + new.shape[1]] = new
            rows.append(logits)
        for sequence, ids in work:  # only now, so that a failure leaves them all as they were
            sequence.length += ids.size
        return np.stack(rows)
