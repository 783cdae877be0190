"""Checks one model's results on several back ends."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tessera_tvm.base.display import Document, Table
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.modes import NUMERICS, Choice
from tessera_tvm.compiler.program import import_model
from tessera_tvm.driver.api import compile
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.verify.compare import named_outputs, relative_error, same_bits
from tessera_tvm.verify.inputs import as_arguments, make_inputs

_TARGETS = {"ptx": "cuda", "amdgcn": "rocm", "avx2": "cpu:x86-64-v3", "avx512": "cpu:x86-64-v4"}
_CANNOT_RUN = ("E_DRIVER", "E_ARTIFACT_WRONG_MACHINE")


@dataclass(frozen=True)
class Outcome:
    """The comparison of one back end's results with this CPU's."""

    status: str  # "run" or "emulated"; or, with nothing to compare, "compiled" or "failed"
    identical: bool | None = None
    error: float | None = None  # the largest difference, relative to the largest value
    reason: str = ""


class Validation(Document):
    """A report whose `results` hold an `Outcome` for each back end."""

    def __init__(self, name: str, profile: str, results: dict[str, Outcome]) -> None:
        self.results = results
        bits = {True: "the same", False: "differ", None: "not compared"}
        rows = [
            [backend, x.status, bits[x.identical], f"{x.error:.1e}" if x.error else "", x.reason]
            for backend, x in results.items()
        ]
        table = Table(["back end", "status", "bits", "error", "note"], rows)
        super().__init__(f"{name} against this CPU, under the {profile} profile", table)

    @property
    def ok(self) -> bool:
        """Tells whether every back end ran, and gave the same bits as this CPU."""
        return all(x.identical for x in self.results.values())


def validate_cross_hardware(
    model: object,
    example_inputs: object = None,
    *,
    backends: Iterable[str] = ("avx2", "avx512", "ptx", "rocm"),
    profile: str = "strict",
    emulate: bool = True,
) -> Validation:
    """Compiles a model for each back end, and compares its results with this CPU's.

    Args:
        model: Anything that `compile` takes. A module that was called needs no example inputs.
        backends: "avx2", "avx512", "ptx", "rocm", or any `target`.
        profile: The numerics profile. Under any but "strict", expect small differences.
        emulate: Whether to emulate a GPU that this machine lacks.
    """
    if example_inputs is not None and not isinstance(example_inputs, tuple | dict):
        listed = example_inputs if isinstance(example_inputs, list) else [example_inputs]
        example_inputs = tuple(listed)
    with Choice(NUMERICS, profile):
        program = import_model(model, example_inputs)
        arrays = make_inputs(program.signature, (), example_inputs, 0)

        def results(built: CompiledModel) -> list[np.ndarray]:
            args, named = as_arguments(program.signature, arrays)
            return list(named_outputs(program.signature, built(*args, **named)).values())

        def outcome(target: str) -> Outcome:
            status, built = "run", compile(program, target=target)
            try:
                found = results(built)
            except TesseraError as error:
                if error.code not in _CANNOT_RUN:
                    raise
                if not (emulate and built._artifact.device):
                    return Outcome("compiled", reason=error.message)
                status, found = "emulated", results(compile(program, target=target, emulate=True))
            same = all(map(same_bits, found, expected))
            return Outcome(status, same, 0.0 if same else max(map(relative_error, found, expected)))

        expected, outcomes = results(compile(program)), {}
        for backend in [backends] if isinstance(backends, str) else backends:
            try:
                outcomes[backend] = outcome(_TARGETS.get(backend, backend))
            except TesseraError as error:
                if error.code == "E_INVALID_OPTION":
                    raise
                outcomes[backend] = Outcome("failed", reason=f"{error.code}: {error.message}")
    return Validation(program._imported.name, profile, outcomes)
