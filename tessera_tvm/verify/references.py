"""What a compiled model is compared with, and the runs that show a reference's rounding errors."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, cached_property

import numpy as np

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.ir.graph import Graph, graph_functions, op_name
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.types import HALF_FLOATS, Value, nbytes
from tessera_tvm.ir.weights import Weight
from tessera_tvm.passes.context import Options
from tessera_tvm.runtime.artifact import Artifact, allocate_weights
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.verify import perturbation as nudges
from tessera_tvm.verify.calls import Caller
from tessera_tvm.verify.compare import Expected, Outputs
from tessera_tvm.verify.domains import MOVES
from tessera_tvm.verify.perturbation import Nudge
from tessera_tvm.verify.samples import Sample


class Reference(ABC):
    """Every run starts from the model's first state, and leaves the model as it was."""

    name: str

    def __init__(self, caller: Caller, imported: Callable[[], ImportedModel]) -> None:
        self.caller, self._imported = caller, imported

    @abstractmethod
    def run(self, sample: Sample, nudge: Nudge | None = None) -> Outputs:
        """The outputs. `nudge` is for the weights that have two or more axes.

        Raises:
            TesseraError: With E_REFERENCE_FAILED, if the reference refuses the sample.
        """

    def in_float64(self, sample: Sample, outputs: Outputs) -> Outputs:
        """Those of `outputs` that can be computed with every float widened."""
        return {}

    def hints(self, sample: Sample, outputs: Outputs) -> list[str]:
        """What else may explain a mismatch."""
        return []

    @cached_property
    def is_narrow(self) -> bool:
        """Whether the model computes with 16-bit floats, and does not only store them."""
        functions = graph_functions(self._imported().module)
        calls = (x for _, function in functions for x in Graph(function).values.values())
        return any(map(_rounds_to_half, calls))

    def nudges(self) -> list[Nudge]:
        return nudges.nudges(self.is_narrow)

    def shakes(self) -> list[Nudge]:
        return nudges.shakes(self.is_narrow)

    def expected(self, sample: Sample, outputs: Outputs) -> Expected:
        """`outputs` are this reference's own, on the sample."""

        def runs(changes: Sequence[Nudge]) -> list[Outputs]:
            try:
                return [self.run(_nudged(sample, nudge), nudge) for nudge in changes]
            except TesseraError:  # the sample lies at the edge of what the model takes
                return []

        return Expected(
            self.name,
            outputs,
            cache(lambda: self.in_float64(sample, outputs)),
            cache(lambda: runs(self.nudges())),
            cache(lambda: runs(self.shakes())),
            lambda: self.is_narrow,
        )


def _rounds_to_half(call: Value) -> bool:
    name = op_name(call)
    if not name or name in MOVES - {"astype"}:
        return False
    values = (call,) if name == "astype" else (call, *call.args)
    return any(str(getattr(x.ty, "dtype", "")) in HALF_FLOATS for x in values)


def _nudged(sample: Sample, nudge: Nudge) -> Sample:
    arrays = {n: nudge(array) for n, array in sample.arrays.items()}
    return dataclasses.replace(sample, arrays=arrays, example=None)


class CompiledReference(Reference):
    """The model as Tessera compiles it with plainer options, which must not pack its weights."""

    def __init__(
        self, name: str, caller: Caller, imported: ImportedModel, options: Options
    ) -> None:
        super().__init__(caller, lambda: imported)
        self.name, self._lowering = name, Lowering(imported, options)

    @cached_property
    def _artifact(self) -> Artifact:
        return assemble(self._lowering)

    def run(self, sample: Sample, nudge: Nudge | None = None) -> Outputs:
        artifact = self._artifact
        if nudge:
            memory = allocate_weights(artifact.weights.nbytes)
            memory[:] = artifact.weights
            for weight, offset in self._lowering.code().layout.weights.items():
                space = memory[offset : offset + nbytes(weight.shape, weight.dtype)]
                values = space.view(numpy_dtype(weight.dtype))
                values[:] = self._nudged_weight(weight, values, nudge)
            artifact = dataclasses.replace(artifact, weights=memory)
        try:
            return self.caller(CompiledModel(artifact), sample)
        except TesseraError as error:
            message = f"{self.name} raised {error.code}: {error.message}"
            place = error.location or error.where
            raise TesseraError(
                message, code="E_REFERENCE_FAILED", where=place, hints=error.hints, phase="verify"
            ) from error

    def _nudged_weight(self, weight: Weight, values: np.ndarray, nudge: Nudge) -> np.ndarray:
        return nudge(values) if len(weight.shape) > 1 else values
