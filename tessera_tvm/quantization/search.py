"""Finds the layers that must stay in float32 for a model to meet a tolerance."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from tessera_tvm.base.errors import NumericsError, OptionError
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.compiler.assemble import assemble, check_toolchain
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.compiler.program import import_model
from tessera_tvm.ir.weights import Weight
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.verify.calls import writes_inputs
from tessera_tvm.verify.compare import named_outputs


@dataclass(frozen=True)
class MixedPrecision:
    """`compile(..., precision=precision, keep_float32=keep_float32)` gives `model` again."""

    model: CompiledModel
    precision: str
    keep_float32: tuple[str, ...]
    error: float  # on the samples, relative to an output's largest value
    sensitivity: Mapping[str, float]  # each layer's error if it alone is lowered, from the largest


def _outputs(artifact: Artifact, samples: Sequence[Any], threads: int | None) -> list[np.ndarray]:
    model = CompiledModel(artifact, threads)  # a new one, for any state to start afresh
    calls = map(copy.deepcopy, samples) if writes_inputs(model.signature) else samples
    results = (model(**x) if isinstance(x, Mapping) else model(*x) for x in calls)
    return [x for result in results for x in named_outputs(model.signature, result).values()]


def _error(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    worst = 0.0
    for actual, wanted in zip(outputs, expected, strict=True):
        if actual.shape != wanted.shape:
            return float("inf")
        actual, wanted = actual.astype("f8"), wanted.astype("f8")
        differs = (actual != wanted) & ~(np.isnan(actual) & np.isnan(wanted))
        gap = np.nan_to_num(np.abs(actual[differs] - wanted[differs]), nan=np.inf, posinf=np.inf)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-30)
        worst = max(worst, float(gap.max(initial=0) / largest))
    return worst


def mix_precision(
    source: Any,
    samples: Sequence[Any],
    *,
    precision: str,
    tolerance: float,
    dynamic_shapes: Any = None,
    **options: Any,
) -> MixedPrecision:
    """Compile a model at `precision`, less the fewest layers that it takes to stay accurate.

    Args:
        samples: A list of calls, each a tuple or a dict of arguments. The first is the example.
        tolerance: The largest difference from float32 that the samples may show, relative to an
            output's largest value.
        options: As `compile` takes them.
    """
    if not (
        isinstance(samples, list)
        and samples
        and all(isinstance(x, tuple | Mapping) for x in samples)
    ):
        hint = "give a list of calls, each a tuple or a dict: [(x,), (y,)]"
        raise OptionError("these are not samples", where="samples", hints=hint)
    if not isinstance(tolerance, Real) or not float(tolerance) >= 0:
        raise OptionError(f"the tolerance cannot be {tolerance!r}", hints="give a number from 0 up")
    try:
        checked, threads = check_options(precision=precision, **options), options.get("threads")
    except TypeError as error:
        raise OptionError(str(error), hints="the options are compile's") from None
    if precision in (None, "tf32") or (
        isinstance(checked.target, GpuTarget) and not checked.target.emulated
    ):
        raise OptionError("the search needs a CPU or the emulator, and a narrower dtype than tf32")
    check_toolchain(checked.target)
    imported = import_model(source, samples[0], dynamic_shapes=dynamic_shapes)._imported

    # One build holds each layer both ways, and a byte among its weights chooses.
    gates: dict[str, Weight] = {}
    lowering = Lowering(imported, dataclasses.replace(checked, gates=gates))
    probe, offsets = assemble(lowering), lowering.code().layout.weights
    gates = {layer: gate for layer, gate in gates.items() if gate in offsets}

    def run(kept: Collection[str]) -> list[np.ndarray]:
        for layer, gate in gates.items():
            probe.weights[offsets[gate]] = layer not in kept
        return _outputs(probe, samples, threads)

    expected = run(gates)
    alone = {layer: _error(run(set(gates) - {layer}), expected) for layer in gates}
    order = sorted(alone, key=lambda layer: -alone[layer])
    kept: list[str] = []
    while _error(run(kept), expected) > tolerance and len(kept) < len(order):
        kept.append(order[len(kept)])
    for layer in kept[-2::-1]:  # errors may cancel, or a later layer may have been the one
        fewer = [other for other in kept if other != layer]
        kept = fewer if _error(run(fewer), expected) <= tolerance else kept

    while True:  # the real build fuses otherwise, and so rounds a little differently
        names = (*checked.keep_float32, *kept)
        artifact = assemble(Lowering(imported, dataclasses.replace(checked, keep_float32=names)))
        error = _error(_outputs(artifact, samples, threads), expected)
        if error <= tolerance:
            sensitivity = {layer: alone[layer] for layer in order}
            return MixedPrecision(
                CompiledModel(artifact, threads), precision, names, error, sensitivity
            )
        if len(kept) == len(order):
            raise NumericsError(
                f"float32 itself rounds by {error:.1e}, which is over the tolerance",
                hints="raise the tolerance",
            )
        kept.append(next(layer for layer in order if layer not in kept))
