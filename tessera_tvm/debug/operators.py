"""A source model as a list of operators, from which smaller models can be cut."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tessera_tvm.base.errors import Location


@dataclass(frozen=True)
class Operator:
    kind: str
    location: Location
    reads: tuple[str, ...]
    writes: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.kind} ({self.location})"


@dataclass(frozen=True)
class Piece:
    """A model, and what `compile` needs with it."""

    source: Any
    inputs: tuple[Any, ...]
    dynamic_shapes: Any = None


class OperatorGraph(ABC):
    operators: list[Operator]
    results: list[str]

    @abstractmethod
    def _evaluate(self) -> tuple[dict[str, Any], int]:
        """Every value in the source framework, and how many operators ran without an error."""

    @abstractmethod
    def extract(self, chosen: Sequence[int]) -> Piece:
        """The chosen operators as a model. What the others gave them becomes inputs and weights."""

    @abstractmethod
    def in_float64(self) -> list[np.ndarray]:
        """The model's results, with every float widened."""

    @abstractmethod
    def as_array(self, value: Any) -> np.ndarray | None:
        """A value as an array, if it is a tensor."""

    @cached_property
    def _evaluated(self) -> tuple[dict[str, Any], int]:
        return self._evaluate()

    @property
    def values(self) -> dict[str, Any]:
        return self._evaluated[0]

    @property
    def reachable(self) -> int:
        """How many operators, from the first, have real values for their operands."""
        return min(self._evaluated[1] + 1, len(self.operators))

    @property
    def fails(self) -> bool:
        """Whether the source's framework refuses to run one of the operators."""
        return self._evaluated[1] < len(self.operators)

    def outputs_of(self, chosen: Sequence[int]) -> list[str]:
        """What the chosen operators give to the rest. Anything else stays free to be fused."""
        inside = set(chosen)
        own = {name for n in chosen for name in self.operators[n].reads}
        others = (op for n, op in enumerate(self.operators) if n not in inside)
        wanted = {*self.results, *(name for op in others for name in op.reads)}
        written = (name for n in chosen for name in self.operators[n].writes)
        return [name for name in written if name in wanted or name not in own]

    def first_with_nan(self) -> Operator | None:
        for operator in self.operators[: self._evaluated[1]]:
            arrays = (self.as_array(self.values[name]) for name in operator.writes)
            if any(array is not None and np.isnan(array).any() for array in arrays):
                return operator
        return None
