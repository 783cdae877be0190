"""Compares a compiled model's outputs with a reference's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tessera_tvm.errors import NumericsError
from tessera_tvm.runtime.signature import Parameter, Signature
from tessera_tvm.runtime.structure import flatten_arguments, leaves
from tessera_tvm.runtime.tensors import to_numpy

_TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2}
_COARSE_TOLERANCE = 5e-2  # for bfloat16 and narrower floats
_MASK_SIZE = 1e4
_ROUNDING_FACTOR = 4  # how much further from the float64 result than the reference we may be


@dataclass(frozen=True)
class Expected:
    reference: str
    outputs: Sequence[np.ndarray]
    is_stand_in: bool = False  # for a source framework that cannot run the model


@dataclass(frozen=True)
class Verdict:
    error: float  # the largest of any output
    by_rounding: bool  # an output is outside the tolerance, and rounding explains it


def named_outputs(signature: Signature, result: Any) -> dict[str, np.ndarray]:
    """The tensors of a result, in order, each under a name of its own."""
    flat: list[Any] = [None] * len(signature.outputs)
    flatten_arguments([Parameter("result", signature.result)], [result], {}, flat)
    outputs: dict[str, np.ndarray] = {}
    for position, leaf in enumerate(leaves(signature.result)):
        name = signature.outputs[leaf.value].name
        outputs[f"{name}_{position}" if name in outputs else name] = to_numpy(flat[leaf.value])
    return outputs


def _scale(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest expected value. Huge ones that match exactly are masks, and would hide errors."""
    size = np.abs(expected.astype(np.float64))
    counted = np.isfinite(size) & ((size < _MASK_SIZE) | (actual != expected))
    return float(size.max(where=counted, initial=0.0)) or 1.0


def relative_error(actual: np.ndarray, expected: np.ndarray, scale: float | None = None) -> float:
    """The largest difference over the largest expected value. NaN and infinity must match."""
    if np.array_equal(actual, expected):
        return 0.0
    if actual.shape != expected.shape:
        return math.inf
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(want) & np.isfinite(got)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    difference = np.abs(got[finite] - want[finite]).max(initial=0.0)
    if expected.dtype.kind in "iu":  # float64 cannot tell large neighbours apart
        difference = max(difference, 1.0)
    return float(difference / (scale or _scale(actual, expected)))


def _is_rounding(actual: np.ndarray, wanted: np.ndarray, exact: np.ndarray, allowed: float) -> bool:
    if exact.shape != wanted.shape:
        return False
    scale, masks = (
        _scale(actual, wanted),
        (actual == wanted) & (np.abs(wanted.astype("f8")) >= _MASK_SIZE),
    )
    exact = np.where(masks, wanted.astype(exact.dtype), exact)
    ours, theirs = (relative_error(array, exact, scale) for array in (actual, wanted))
    return ours <= allowed or (math.isfinite(theirs) and ours <= _ROUNDING_FACTOR * theirs)


def compare(
    outputs: dict[str, np.ndarray],
    expected: Expected,
    tolerance: float | None,
    in_float64: Callable[[], Sequence[np.ndarray] | None],
) -> Verdict:
    """Raise a `NumericsError` unless the outputs agree, or differ by rounding alone."""
    worst, by_rounding, exact_outputs = 0.0, False, cache(in_float64)
    for n, ((name, actual), wanted) in enumerate(
        zip(outputs.items(), expected.outputs, strict=True)
    ):
        if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
            what = "dtype" if actual.dtype != wanted.dtype else "shape"
            came, due = (getattr(array, what) for array in (actual, wanted))
            raise _mismatch(
                f"output '{name}' has {what} {came}, and {expected.reference} gives {due}"
            )
        error = relative_error(actual, wanted)
        allowed = _default_tolerance(wanted.dtype) if tolerance is None else tolerance
        worst = max(worst, error)
        if error <= allowed:
            continue
        exact = (exact_outputs() if tolerance is None else None) or ()
        if n < len(exact) and _is_rounding(actual, wanted, exact[n], allowed):
            by_rounding = True
            continue
        if count := int(np.sum(np.isfinite(wanted) & ~np.isfinite(actual))):
            message = f"output '{name}' has {count} NaN or infinite values, unlike the reference"
            raise _mismatch(message, "E_NAN_INF")
        raise _mismatch(
            f"output '{name}' differs from that of {expected.reference} by {error:.1e} of its "
            f"largest value, and {allowed:g} is allowed"
            + ("" if n >= len(exact) else "; a float64 run shows that this is not rounding")
        )
    return Verdict(worst, by_rounding)


def _default_tolerance(dtype: np.dtype) -> float:
    return _TOLERANCES.get(dtype.name, _COARSE_TOLERANCE) if "float" in dtype.name else 0.0


def _mismatch(message: str, code: str = "E_VERIFY_MISMATCH") -> NumericsError:
    hint = "`tessera bisect` finds the pass behind it, and `tessera reduce` a small model"
    return NumericsError(message, code=code, hints=hint)
