"""Measures the inputs of a model's layers, by compiling a probe: a copy that also returns them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tessera_tvm.base import progress
from tessera_tvm.base.target import resolve
from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.passes.context import Options
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.calibration import calibration_error
from tessera_tvm.runtime.model import CompiledModel, resolve_threads
from tessera_tvm.runtime.signature import TensorSpec
from tessera_tvm.runtime.structure import Array, Convert

# Few rows show correlations that are not there, so the diagonal gains this share of itself, and
# `_DOUBT` times as much as there are features for each row.
_DAMPING, _DOUBT = 0.02, 0.25
_FLOOR = 0.01  # of a typical feature's mean square, for those that the samples leave at zero


def calibrate(imported: ImportedModel, options: Options) -> dict[int, np.ndarray]:
    """Returns the second moments of each layer's inputs, on the calls of `options.calibration`."""
    if options.calibration is None:
        return {}
    probes: list[list[int]] = []
    host, level = resolve("cpu", resolve_threads(None)), min(options.opt_level, 2)
    probing = replace(options, target=host, opt_level=level, probes=probes, gates=None)
    lowering = Lowering(imported.unedited(), probing)
    lowering.module("graph")
    if not probes and options.is_part:
        return {}
    if not probes:
        message = "calibration would change nothing, since no layer to round lies outside a loop"
        raise calibration_error(message, "leave it out")
    specs = (TensorSpec(f"probe {n}", "float32", (None, None)) for n in range(len(probes)))
    signature = replace(imported.signature, outputs=(*imported.signature.outputs, *specs))
    lowering.imported = replace(lowering.imported, signature=signature)
    meters = [_Meter() for _ in probes]
    probe = _Probe(assemble(lowering), [meter.add for meter in meters])
    progress.report("compile", "calibrate")
    with progress.timed("calibration"):
        options.calibration.run(probe)
        by_layer = defaultdict(list)
        for layers, meter in zip(probes, meters, strict=True):
            if (moments := meter.finish()) is not None:
                for layer in layers:
                    by_layer[layer].append(moments)
    if not by_layer:
        message = "every layer's inputs were empty, zero or not finite during calibration"
        raise calibration_error(message, "give samples like those that the model will get")
    return {layer: sum(parts[1:], parts[0]) for layer, parts in by_layer.items()}


class _Probe(CompiledModel):
    """Hands each of the last results to a reader, and returns the others as the model does."""

    def __init__(self, artifact: Artifact, readers: Sequence[Callable[[np.ndarray], None]]) -> None:
        super().__init__(artifact)
        rebuild = self._rebuild

        def read_and_rebuild(results: Sequence[Array], convert: Convert) -> object:
            for read, result in zip(readers, results[-len(readers) :], strict=True):
                read(to_numpy(result))
            return rebuild(results, convert)

        self._rebuild = read_and_rebuild


class _Meter:
    """Sums the outer products of rows. Rows wait until they take as much memory as their sum."""

    def __init__(self) -> None:
        self._waiting: list[np.ndarray] = []
        self._total: np.ndarray | None = None
        self._seen = self._summed = 0

    def add(self, rows: np.ndarray) -> None:
        self._waiting.append(rows[(np.abs(rows) < 1e12).all(1)])  # the sums must stay finite
        self._seen += len(self._waiting[-1])
        if self._seen - self._summed >= rows.shape[1]:
            self._sum_waiting()

    def _sum_waiting(self) -> None:
        if self._seen > self._summed:
            rows, self._waiting, self._summed = np.concatenate(self._waiting), [], self._seen
            product = rows.T @ rows
            self._total = product if self._total is None else np.add(product, self._total, product)

    def finish(self) -> np.ndarray | None:
        """Returns the mean, damped so that it is positive definite, or None if all was zero."""
        self._sum_waiting()
        if self._total is None or not (squares := self._total.diagonal().copy()).any():
            return None
        damping = _DAMPING + _DOUBT * len(squares) / self._seen
        floor = np.median(squares[squares > 0]) * (_FLOOR + 1 / self._seen)
        np.fill_diagonal(self._total, squares * (1 + damping) + floor)
        return np.divide(self._total, floor, self._total)
