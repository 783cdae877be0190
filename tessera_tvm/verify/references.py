"""Defines a reference, which a compiled model is compared with, and one that Tessera compiles."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property

import numpy as np

from tessera_tvm.base.errors import NumericsError, TesseraError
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
from tessera_tvm.verify.calls import Caller
from tessera_tvm.verify.compare import Expected, Outputs
from tessera_tvm.verify.perturbation import Perturbation
from tessera_tvm.verify.ranges import DATA_MOVEMENT
from tessera_tvm.verify.samples import Sample
from tessera_tvm.verify.user_errors import wrap_errors

REFERENCE_FAILED = "E_REFERENCE_FAILED"
# An operator of PyTorch or of ONNX's evaluator raises one of these for operands that it refuses.
OPERAND_ERRORS = RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, AssertionError
_ROUNDING_ERROR = 2.0**-22  # about one in float32


class BrokenReferenceError(TesseraError):
    """The reference crashed, or lacks a package or a file. That says nothing about the sample."""

    default_code = REFERENCE_FAILED
    default_phase = "verify"


@contextmanager
def wrap_reference_errors() -> Iterator[None]:
    """Gives a reference's exceptions the code E_REFERENCE_FAILED."""
    try:
        with wrap_errors("the reference", "verify", REFERENCE_FAILED):
            yield
    except TesseraError as error:
        if not isinstance(cause := error.__cause__, ImportError | OSError):
            raise
        where = error.location or error.where
        raise BrokenReferenceError(error.message, where=where, hints=error.hints) from cause


def is_refusal(error: TesseraError) -> bool:
    """Tells whether an error means that a working reference does not accept a sample."""
    return error.code == REFERENCE_FAILED and not isinstance(error, BrokenReferenceError)


class Reference(ABC):
    """A trusted model. Each run starts from its initial state, and leaves it unchanged."""

    name: str
    large_perturbation = 2.0**-14  # it must cross any threshold that rounding could cross

    def __init__(self, caller: Caller, imported: ImportedModel) -> None:
        self.caller, self._imported = caller, imported

    @abstractmethod
    def run(self, sample: Sample, perturb: Perturbation | None = None) -> Outputs:
        """Returns the outputs, with `perturb` applied to the weights that have two or more axes.

        Raises:
            TesseraError: With E_REFERENCE_FAILED, if the reference fails on the sample.
        """

    def in_float64(self, sample: Sample, outputs: Outputs) -> Outputs:
        """Recomputes `outputs` with every float widened. The result is empty if it cannot."""
        return {}

    def hints(self, sample: Sample, outputs: Outputs) -> list[str]:
        """Suggests causes of a mismatch other than the compiler."""
        return []

    @cached_property
    def is_low_precision(self) -> bool:
        """Whether the model computes with 16-bit floats, rather than only storing them."""
        functions = graph_functions(self._imported.module)
        calls = (x for _, function in functions for x in Graph(function).values.values())
        return any(map(_rounds_to_half, calls))

    def expected(self, sample: Sample, outputs: Outputs) -> Expected:
        """Pairs this reference's `outputs` with the further runs that show its rounding errors."""

        def runs(sizes: Sequence[tuple[float, int]], half_units: float) -> list[Outputs]:
            perturbations = (Perturbation(*x, self.is_low_precision, half_units) for x in sizes)
            try:
                return [self.run(_perturbed(sample, x), x) for x in perturbations]
            except TesseraError as error:
                if not (is_refusal(error) or isinstance(error, NumericsError)):
                    raise
                return []  # the sample lies at the edge of what the model accepts

        small = [(_ROUNDING_ERROR, 0), (-_ROUNDING_ERROR, 1)]
        large = [(sign * self.large_perturbation, n) for n in (0, 1) for sign in (1, -1)]
        return Expected(
            self.name,
            outputs,
            cache(lambda: self.in_float64(sample, outputs)),
            cache(lambda: runs(small, half_units=0.5)),
            cache(lambda: runs(large, half_units=4)),
            lambda: self.is_low_precision,
        )


def _rounds_to_half(call: Value) -> bool:
    name = op_name(call)
    if not name or name in DATA_MOVEMENT - {"astype"}:
        return False
    values = (call,) if name == "astype" else (call, *call.args)
    return any(str(getattr(x.ty, "dtype", "")) in HALF_FLOATS for x in values)


def _perturbed(sample: Sample, perturb: Perturbation) -> Sample:
    arrays = {n: perturb(array) for n, array in sample.arrays.items()}
    return dataclasses.replace(sample, arrays=arrays, example=None)


class CompiledReference(Reference):
    """The model compiled with fewer optimizations. `options` must leave its weights unpacked."""

    def __init__(self, name: str, caller: Caller, model: ImportedModel, options: Options) -> None:
        super().__init__(caller, model)
        self.name, self._lowering = name, Lowering(model.unedited(), options)

    @cached_property
    def _artifact(self) -> Artifact:
        return assemble(self._lowering)

    def run(self, sample: Sample, perturb: Perturbation | None = None) -> Outputs:
        artifact = self._artifact
        if perturb:
            memory = allocate_weights(artifact.weights.nbytes)
            memory[:] = artifact.weights
            for weight, offset in self._lowering.code().layout.weights.items():
                space = memory[offset : offset + nbytes(weight.shape, weight.dtype)]
                values = space.view(numpy_dtype(weight.dtype))
                values[:] = self._perturbed_weight(weight, values, perturb)
            artifact = dataclasses.replace(artifact, weights=memory)
        try:
            return self.caller(CompiledModel(artifact), sample)
        except TesseraError as error:
            message = f"{self.name} raised {error.code}: {error.message}"
            where = error.location or error.where
            raise TesseraError(
                message, code=REFERENCE_FAILED, where=where, hints=error.hints, phase="verify"
            ) from error

    def _perturbed_weight(self, weight: Weight, x: np.ndarray, perturb: Perturbation) -> np.ndarray:
        return perturb(x) if len(weight.shape) > 1 else x
