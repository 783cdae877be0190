"""One level of a compilation as a TVM module, with the values of its weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from tvm import ir

from tessera_tvm.base.errors import OptionError
from tessera_tvm.ir.edited_text import did_you_mean
from tessera_tvm.ir.imported import bind_weights
from tessera_tvm.ir.transformed import handed_out
from tessera_tvm.ir.weight_layout import weights_of
from tessera_tvm.ir.weights import Weight, Weights
from tessera_tvm.ir.workloads import with_workloads


class WeightValues(Mapping[str, np.ndarray]):
    """Weights by the names of their parameters. Each lookup computes a read-only copy."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._weights:
            error = KeyError(name)
            for hint in did_you_mean(str(name), self):
                error.add_note(hint)
            raise error
        array = np.array(self._weights[name].array(), order="C")
        array.flags.writeable = False
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __repr__(self) -> str:
        items = (f"{name!r}: {x.dtype}{list(x.shape)}" for name, x in self._weights.items())
        return f"{{{', '.join(items)}}}"


@dataclass(frozen=True)
class LevelIR:
    """What a `Listing` offers beyond its text."""

    level: str
    _module: ir.IRModule
    _weights: Weights | None  # a compiled model no longer has those of Graph IR
    _schedule: ir.IRModule | None = None  # lets MetaSchedule extract the tasks of Tile IR
    editor: Callable[[object, Mapping[str, object]], object] | None = None

    def module(self) -> ir.IRModule:
        return self._handed_out(self._module)

    def weights(self) -> WeightValues:
        return WeightValues(weights_of(self._module, self._known_weights()))

    def with_constants(self) -> ir.IRModule:
        return self._handed_out(bind_weights(self._module, self._known_weights()))

    def _handed_out(self, module: ir.IRModule) -> ir.IRModule:
        module = handed_out(module, self.level)
        return module if self._schedule is None else with_workloads(module, self._schedule)

    def _known_weights(self) -> Weights:
        if self._weights is None:
            raise OptionError(
                "a compiled model keeps its weights only as its kernels read them",
                where=self.level,
                hints='use inspect("schedule"), or tessera.import_model(...).lower("graph")',
            )
        return self._weights
