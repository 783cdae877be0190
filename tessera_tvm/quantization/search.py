"""Finds the layers that must stay in float32 for a model to meet a tolerance."""

import copy
import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, SupportsFloat, cast

from tessera_tvm.base.errors import NumericsError, OptionError
from tessera_tvm.base.options import check_number, require
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.compiler.assemble import assemble, check_toolchain
from tessera_tvm.compiler.calibration import calibrate
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.compiler.program import import_model
from tessera_tvm.ir.weights import Weight
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.calibration import check_calibration
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.runtime.signature import Signature
from tessera_tvm.verify.calls import writes_inputs
from tessera_tvm.verify.compare import named_outputs, relative_error
from tessera_tvm.verify.inputs import Example, split_example
from tessera_tvm.verify.samples import check_samples

Metric = Callable[[Any, Any], SupportsFloat]

_METRIC_HINT = "give a function of (result, expected) that returns a number; lower must be better"


@dataclass(frozen=True)
class MixedPrecision:
    """The result of `mix_precision`. Its `precision` and `keep_float32` suit `compile`."""

    model: CompiledModel
    precision: str
    keep_float32: tuple[str, ...]
    error: float  # on the samples: by the metric, or relative to an output's largest value
    sensitivity: Mapping[str, float]  # the error from narrowing each layer alone, largest first


def _results(artifact: Artifact, calls: Sequence[Example], threads: int | None) -> list[object]:
    model = CompiledModel(artifact, threads)  # a new model starts from the initial state
    copies = map(copy.deepcopy, calls) if writes_inputs(model.signature) else calls
    return [model(*args, **named) for args, named in map(split_example, copies)]


def _largest_error(signature: Signature, results: list[object], expected: list[object]) -> float:
    ours, theirs = (
        [x for result in side for x in named_outputs(signature, result).values()]
        for side in (results, expected)
    )
    return max(map(relative_error, ours, theirs), default=0.0)


def _mean_error(metric: Metric, results: list[object], expected: list[object]) -> float:
    """Averages the user's metric over the samples. NaN counts as the worst error."""
    errors = []
    for n, (result, wanted) in enumerate(zip(results, expected, strict=True), 1):
        try:
            error = metric(result, copy.deepcopy(wanted))  # the metric may change its arguments
        except Exception as failure:
            message = f"the metric raised {type(failure).__name__} on sample {n}: {failure}"
            raise OptionError(message, where="metric", hints=_METRIC_HINT) from failure
        number = to_numpy(error) if isinstance(error, Real) or hasattr(error, "shape") else None
        if number is None or number.size != 1 or number.dtype.kind not in "biufV":
            kind = type(error).__name__ + ("" if number is None else str(list(number.shape)))
            message = f"the metric returned a {kind} for sample {n}, which is not one number"
            raise OptionError(message, where="metric", hints=_METRIC_HINT)
        errors.append(float(number.item()))
    return math.inf if math.isnan(mean := sum(errors) / len(errors)) else mean


def _check_metric(metric: object) -> None:
    require(callable(metric), "metric", metric, _METRIC_HINT)
    try:
        inspect.signature(cast(Metric, metric)).bind(None, None)
    except TypeError as mismatch:
        message = f"the metric cannot be called with two arguments: {mismatch}"
        raise OptionError(message, where="metric", hints=_METRIC_HINT) from None
    except ValueError:  # a built-in function may have no signature
        pass


def mix_precision(
    source: object,
    samples: Sequence[Example],
    *,
    precision: str,
    tolerance: float,
    metric: Metric | None = None,
    calibration: object = None,
    dynamic_shapes: object = None,
    **options: Any,
) -> MixedPrecision:
    """Compiles a model at `precision`, keeping in float32 the fewest layers that accuracy needs.

    Args:
        samples: A list of calls, each a tuple or a dict of arguments. The first is the example.
        tolerance: The largest error that the samples may show. Without a `metric`, that is their
            largest difference from float32, relative to an output's largest value.
        metric: A function `metric(result, expected)` that returns the error of one sample, given
            what the narrowed and the float32 model return for it. The errors are averaged.
        calibration: As `compile` takes it.
        options: Further arguments for `compile`.
    """
    if not (calls := [call.example or () for call in check_samples(samples)]):
        raise OptionError("there are no samples", where="samples", hints="give at least one call")
    check_number("tolerance", tolerance, 0, finite=False)
    if metric is not None:
        _check_metric(metric)
    try:
        checked, threads = check_options(precision=precision, **options), options.get("threads")
    except TypeError as unknown:
        raise OptionError(str(unknown), hints="the options are compile's") from None
    is_real_gpu = isinstance(checked.target, GpuTarget) and not checked.target.emulated
    if precision in (None, "tf32") or is_real_gpu:
        raise OptionError("the search needs a CPU or the emulator, and a narrower dtype than tf32")
    checked.calibration = check_calibration(calibration, precision)
    check_toolchain(checked.target)
    imported = import_model(source, calls[0], dynamic_shapes=dynamic_shapes)._imported
    checked.input_moments = calibrate(imported, checked)

    # One build holds each layer in both precisions. A gate, a byte among the weights, selects one.
    gates: dict[str, Weight] = {}
    lowering = Lowering(imported, dataclasses.replace(checked, gates=gates))
    gated, offsets = assemble(lowering), lowering.code().layout.weights
    gates = {layer: gate for layer, gate in gates.items() if gate in offsets}

    def run(kept: Collection[str]) -> list[object]:
        for layer, gate in gates.items():
            gated.weights[offsets[gate]] = layer not in kept
        return _results(gated, calls, threads)

    expected = run(gates)
    measure = partial(_mean_error, metric) if metric else partial(_largest_error, gated.signature)
    if metric and (least := measure(run(gates), expected)) > tolerance:
        message = f"the metric gives {least:.3g} for float32 itself, which is over the tolerance"
        raise OptionError(message, where="metric", hints=_METRIC_HINT)
    alone = {layer: measure(run(set(gates) - {layer}), expected) for layer in gates}
    order = sorted(alone, key=lambda layer: -alone[layer])
    kept: list[str] = []
    while measure(run(kept), expected) > tolerance and len(kept) < len(order):
        kept.append(order[len(kept)])
    for layer in kept[-2::-1]:  # errors may cancel, or a layer that was added later may suffice
        fewer = [other for other in kept if other != layer]
        kept = fewer if measure(run(fewer), expected) <= tolerance else kept

    while True:  # the final build fuses differently, and so rounds a little differently
        names = (*checked.keep_float32, *kept)
        artifact = assemble(Lowering(imported, dataclasses.replace(checked, keep_float32=names)))
        error = measure(_results(artifact, calls, threads), expected)
        if error <= tolerance:
            model, sensitivity = CompiledModel(artifact, threads), {x: alone[x] for x in order}
            return MixedPrecision(model, precision, names, error, sensitivity)
        if len(kept) == len(order):
            message = f"float32 itself rounds by {error:.1e}, which is over the tolerance"
            raise NumericsError(message, hints="raise the tolerance")
        kept.append(next(layer for layer in order if layer not in kept))
