"""Compares a compiled model's outputs with those of the framework that it came from."""

from __future__ import annotations

import importlib.util
import math
import zipfile
from typing import Any

import numpy as np

from tessera_tvm.cli.feeds import as_arguments
from tessera_tvm.cli.report import Facts
from tessera_tvm.cli.sources import Source, user_code
from tessera_tvm.errors import TesseraError
from tessera_tvm.runtime.signature import Parameter, Signature
from tessera_tvm.runtime.structure import flatten_arguments, leaves
from tessera_tvm.runtime.tensors import to_numpy, to_torch

_TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2}
_COARSE_TOLERANCE = 5e-2  # for bfloat16 and narrower floats


def named_outputs(signature: Signature, result: Any) -> dict[str, np.ndarray]:
    """The tensors of a result, in order, each under a name of its own."""
    flat: list[Any] = [None] * len(signature.outputs)
    flatten_arguments([Parameter("result", signature.result)], [result], {}, flat)
    outputs: dict[str, np.ndarray] = {}
    for position, leaf in enumerate(leaves(signature.result)):
        name = signature.outputs[leaf.value].name
        outputs[f"{name}_{position}" if name in outputs else name] = to_numpy(flat[leaf.value])
    return outputs


def verify(
    source: Source,
    signature: Signature,
    inputs: dict[int, np.ndarray],
    outputs: dict[str, np.ndarray],
    tolerance: float | None,
) -> Facts:
    """Raise an error unless the outputs agree with the reference's for these inputs."""
    is_onnx = source.is_file and not zipfile.is_zipfile(source.model)
    with user_code("the reference", phase="verify"):
        reference, expected = (_run_onnx if is_onnx else _run_torch)(source, signature, inputs)
    worst = 0.0
    for (name, actual), wanted in zip(outputs.items(), expected, strict=True):
        if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
            came, due = (f"{array.dtype}{list(array.shape)}" for array in (actual, wanted))
            raise _mismatch(f"output '{name}' is {came}, but {reference} gives {due}")
        error = relative_error(actual, wanted)
        allowed = _default_tolerance(wanted.dtype) if tolerance is None else tolerance
        if not error <= allowed:
            raise _mismatch(
                f"output '{name}' differs from that of {reference} by {error:.1e} of its largest "
                f"value, and {allowed:g} is allowed"
            )
        worst = max(worst, error)
    return {"reference": reference, "error": worst}


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest expected value. NaN and infinity must match."""
    if np.array_equal(actual, expected):
        return 0.0
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(want) & np.isfinite(got)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    difference = np.abs(got[finite] - want[finite]).max(initial=0.0)
    if expected.dtype.kind in "iu":  # float64 cannot tell large neighbours apart
        difference = max(difference, 1.0)
    return float(difference / (np.abs(want[finite]).max(initial=0.0) or 1.0))


def _default_tolerance(dtype: np.dtype) -> float:
    return _TOLERANCES.get(dtype.name, _COARSE_TOLERANCE) if "float" in dtype.name else 0.0


def _mismatch(message: str) -> TesseraError:
    hints = [
        "if it passes with -O 0, an optimisation is the cause: find it with --disable-pass",
        "a model that draws random numbers cannot match",
    ]
    return TesseraError(message, code="E_VERIFY_MISMATCH", phase="verify", hints=hints)


def _run_torch(
    source: Source, signature: Signature, inputs: dict[int, np.ndarray]
) -> tuple[str, list[np.ndarray]]:
    import torch

    model = source.model
    if source.is_file:
        with open(model, "rb") as file:
            model = torch.export.load(file).module()
    args, named = as_arguments(signature, inputs, to_torch)
    with torch.no_grad():
        return "PyTorch", list(named_outputs(signature, model(*args, **named)).values())


def _run_onnx(
    source: Source, signature: Signature, inputs: dict[int, np.ndarray]
) -> tuple[str, list[np.ndarray]]:
    feed = {signature.inputs[index].name: array for index, array in inputs.items()}
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        session = onnxruntime.InferenceSession(source.model, providers=["CPUExecutionProvider"])
        return "ONNX Runtime", list(map(np.asarray, session.run(None, feed)))
    import onnx
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(onnx.load(source.model, format="protobuf"))
    return "ONNX's reference evaluator", list(map(np.asarray, evaluator.run(None, feed)))
