"""Finds the layers that must stay in float32 for a model to meet a tolerance."""

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tessera_tvm.base.errors import NumericsError, OptionError
from tessera_tvm.base.options import check_number
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.compiler.assemble import assemble, check_toolchain
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.compiler.program import import_model
from tessera_tvm.ir.weights import Weight
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.verify.calls import writes_inputs
from tessera_tvm.verify.compare import named_outputs, relative_error
from tessera_tvm.verify.inputs import Example, split_example
from tessera_tvm.verify.samples import check_samples


@dataclass(frozen=True)
class MixedPrecision:
    """The result of `mix_precision`. Its `precision` and `keep_float32` suit `compile`."""

    model: CompiledModel
    precision: str
    keep_float32: tuple[str, ...]
    error: float  # on the samples, relative to an output's largest value
    sensitivity: Mapping[str, float]  # the error from narrowing each layer alone, largest first


def _outputs(artifact: Artifact, calls: Sequence[Example], threads: int | None) -> list[np.ndarray]:
    model = CompiledModel(artifact, threads)  # a new model starts from the initial state
    copies = map(copy.deepcopy, calls) if writes_inputs(model.signature) else calls
    results = (model(*args, **named) for args, named in map(split_example, copies))
    return [x for result in results for x in named_outputs(model.signature, result).values()]


def _error(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    return max(map(relative_error, outputs, expected), default=0.0)


def mix_precision(
    source: object,
    samples: Sequence[Example],
    *,
    precision: str,
    tolerance: float,
    dynamic_shapes: object = None,
    **options: Any,
) -> MixedPrecision:
    """Compiles a model at `precision`, keeping in float32 the fewest layers that accuracy needs.

    Args:
        samples: A list of calls, each a tuple or a dict of arguments. The first is the example.
        tolerance: The largest difference from float32 that the samples may show, relative to an
            output's largest value.
        options: Further arguments for `compile`.
    """
    if not (calls := [call.example or () for call in check_samples(samples)]):
        raise OptionError("there are no samples", where="samples", hints="give at least one call")
    check_number("tolerance", tolerance, 0, finite=False)
    try:
        checked, threads = check_options(precision=precision, **options), options.get("threads")
    except TypeError as unknown:
        raise OptionError(str(unknown), hints="the options are compile's") from None
    is_real_gpu = isinstance(checked.target, GpuTarget) and not checked.target.emulated
    if precision in (None, "tf32") or is_real_gpu:
        raise OptionError("the search needs a CPU or the emulator, and a narrower dtype than tf32")
    check_toolchain(checked.target)
    imported = import_model(source, calls[0], dynamic_shapes=dynamic_shapes)._imported

    # One build holds each layer in both precisions. A gate, a byte among the weights, selects one.
    gates: dict[str, Weight] = {}
    lowering = Lowering(imported, dataclasses.replace(checked, gates=gates))
    gated, offsets = assemble(lowering), lowering.code().layout.weights
    gates = {layer: gate for layer, gate in gates.items() if gate in offsets}

    def run(kept: Collection[str]) -> list[np.ndarray]:
        for layer, gate in gates.items():
            gated.weights[offsets[gate]] = layer not in kept
        return _outputs(gated, calls, threads)

    expected = run(gates)
    alone = {layer: _error(run(set(gates) - {layer}), expected) for layer in gates}
    order = sorted(alone, key=lambda layer: -alone[layer])
    kept: list[str] = []
    while _error(run(kept), expected) > tolerance and len(kept) < len(order):
        kept.append(order[len(kept)])
    for layer in kept[-2::-1]:  # errors may cancel, or a layer that was added later may suffice
        fewer = [other for other in kept if other != layer]
        kept = fewer if _error(run(fewer), expected) <= tolerance else kept

    while True:  # the final build fuses differently, and so rounds a little differently
        names = (*checked.keep_float32, *kept)
        artifact = assemble(Lowering(imported, dataclasses.replace(checked, keep_float32=names)))
        error = _error(_outputs(artifact, calls, threads), expected)
        if error <= tolerance:
            model, sensitivity = CompiledModel(artifact, threads), {x: alone[x] for x in order}
            return MixedPrecision(model, precision, names, error, sensitivity)
        if len(kept) == len(order):
            message = f"float32 itself rounds by {error:.1e}, which is over the tolerance"
            raise NumericsError(message, hints="raise the tolerance")
        kept.append(next(layer for layer in order if layer not in kept))
