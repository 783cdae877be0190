"""Presents a source model as a list of operators, from which smaller models can be extracted."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tessera_tvm.base.errors import Location
from tessera_tvm.base.tensors import is_torch, to_numpy
from tessera_tvm.verify.model_under_test import Source


@dataclass(frozen=True)
class Operator:
    kind: str
    location: Location
    reads: tuple[str, ...]
    writes: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.kind} ({self.location})"


class OperatorGraph(ABC):
    """A model's operators in order, and the values that they give on one sample."""

    operators: list[Operator]
    results: list[str]

    @property
    @abstractmethod
    def _evaluation(self) -> tuple[dict[str, object], int]:
        """Each value in the source framework, and how many operators ran without an error."""

    @abstractmethod
    def extract(self, chosen: Sequence[int]) -> Source:
        """Makes a model of the chosen operators. The others' results become inputs and weights."""

    @property
    def values(self) -> dict[str, object]:
        return self._evaluation[0]

    @property
    def reachable(self) -> int:
        """How many operators, from the first, have real values for their operands."""
        return min(self._evaluation[1] + 1, len(self.operators))

    def outputs_of(self, chosen: Sequence[int]) -> list[str]:
        """Names the values that leave the chosen operators. The others stay free to be fused."""
        inside = set(chosen)
        read_inside = {name for n in chosen for name in self.operators[n].reads}
        others = (op for n, op in enumerate(self.operators) if n not in inside)
        read_outside = {*self.results, *(name for op in others for name in op.reads)}
        written = (name for n in chosen for name in self.operators[n].writes)
        return [name for name in written if name in read_outside or name not in read_inside]

    def first_with_nan(self) -> Operator | None:
        for operator in self.operators[: self._evaluation[1]]:
            values = (self.values[name] for name in operator.writes)
            arrays = (to_numpy(x) for x in values if is_torch(x) or isinstance(x, np.ndarray))
            if any(array.dtype != object and np.isnan(array).any() for array in arrays):
                return operator
        return None
