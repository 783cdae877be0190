"""Compares a compiled model's outputs with a reference's.

An output is judged as a whole, against its largest value, and then along its axes, so that a large
column cannot hide a small one. A difference over the tolerance passes only if the reference itself
shows that rounding explains it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from tessera_tvm.base.errors import NumericsError
from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.runtime.signature import Parameter, Signature
from tessera_tvm.runtime.structure import flatten_arguments, leaves

Outputs = Mapping[str, np.ndarray]

_TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2}
_COARSE_TOLERANCE = 5e-2  # for bfloat16 and narrower floats
_LAST_PLACE = {"float16": 2.0**-10, "bfloat16": 2.0**-7}  # what one rounding may change
_MASK_SIZE = 1e4
_UNDERFLOW = 2.0**-120  # a kernel may flush what is about this small to zero
_HEADROOM = 4  # how much smaller than the whole a slice must be to have a scale of its own
_THIN = 16  # a slice with fewer elements may be small by chance
_THIN_LIFT = 25  # how much more is allowed in such a slice, at most, in float32
_ROUNDING_FACTOR = 4  # how many times the reference's own rounding error ours may be
_FLOAT32_FACTOR = 128  # the same within a slice in float32, where sums differ most in their order
_AVERAGE_FACTOR, _FEWEST_AVERAGED = 2.0, 128  # the same for the root mean square


@dataclass(frozen=True)
class Expected:
    """A reference's outputs, and further runs that show its rounding errors, made on demand."""

    reference: str
    outputs: Outputs
    in_float64: Callable[[], Outputs] = dict
    nudged: Callable[[], Sequence[Outputs]] = tuple  # with operands moved by a rounding error
    shaken: Callable[[], Sequence[Outputs]] = tuple  # by many such errors, in opposite pairs
    is_narrow: Callable[[], bool] = bool  # whether it computes in fewer than 32 bits


@dataclass(frozen=True)
class Verdict:
    error: float  # the largest of any output
    by_rounding: bool = False  # an output is outside the tolerance, and rounding explains it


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


def same_bits(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Tells whether two arrays are identical, except in the bits of a NaN, which nothing fixes."""
    is_nan = expected != expected
    return (
        np.array_equal(actual != actual, is_nan)
        and actual[~is_nan].tobytes() == expected[~is_nan].tobytes()
    )


def agrees(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Tells whether `relative_error` is within `tolerance`.

    Arrays that do not hold floats must have the same bits, as must any with a tolerance of 0.
    """
    if tolerance and "float" in expected.dtype.name:
        return relative_error(actual, expected) <= tolerance
    return same_bits(actual, expected)


def default_tolerance(dtype: np.dtype) -> float:
    return _TOLERANCES.get(dtype.name, _COARSE_TOLERANCE) if "float" in dtype.name else 0.0


def compare(outputs: Outputs, expected: Expected, tolerance: float | None) -> Verdict:
    """Raise a `NumericsError` unless the outputs agree, or differ by rounding alone."""
    verdicts = [Verdict(0.0)]
    for name, actual in outputs.items():
        wanted = expected.outputs[name]
        if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
            what = "dtype" if actual.dtype != wanted.dtype else "shape"
            came, due = (getattr(array, what) for array in (actual, wanted))
            raise mismatch(
                f"output '{name}' has {what} {came}, and {expected.reference} gives {due}"
            )
        if not np.array_equal(actual, wanted):
            verdicts.append(_Comparison(name, expected, tolerance).judge(actual))
    return Verdict(max(x.error for x in verdicts), any(x.by_rounding for x in verdicts))


def _gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The absolute differences, with 0 wherever either value is not finite."""
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.abs(a.astype(np.float64) - b.astype(np.float64))
    return np.where(np.isfinite(gap), gap, 0.0)


def _along_axes(sizes: np.ndarray, quantile: float, lift: float = math.inf) -> np.ndarray:
    """For each element, the largest of `sizes` in the smallest slice that it lies in.

    A slice is what one index of one axis selects. A slice that is thin or all zeros counts as at
    least that `quantile` of the slices beside it, but as no more than `lift` times its own size.
    """
    scales = [np.asarray(sizes.max())]
    for axis in (axis for axis, length in enumerate(sizes.shape) if length > 1):
        largest = sizes.max(tuple(set(range(sizes.ndim)) - {axis}), keepdims=True)
        if largest.any():
            floor = np.quantile(largest[largest > 0], quantile, method="lower")
            largest = np.where(largest == 0, floor, largest)
            is_thin = sizes.size < _THIN * largest.size
            scales.append(np.clip(floor, largest, lift * largest) if is_thin else largest)
    return np.broadcast_to(reduce(np.minimum, scales), sizes.shape)


class _Comparison:
    """Judges one output, and asks the reference for no more runs than it needs."""

    def __init__(self, name: str, expected: Expected, tolerance: float | None) -> None:
        self._name, self._expected, self._wanted = name, expected, expected.outputs[name]
        self._is_default, dtype = tolerance is None, self._wanted.dtype.name
        self._is_float = "float" in dtype
        self._allowed = default_tolerance(self._wanted.dtype) if tolerance is None else tolerance
        self._allowed_in_slice = _HEADROOM * self._allowed
        if self._is_default:
            self._allowed_in_slice = _LAST_PLACE.get(dtype, self._allowed_in_slice)

    def judge(self, actual: np.ndarray) -> Verdict:
        error = relative_error(actual, self._wanted)
        problem = self._as_a_whole(actual, error) or self._in_slices(actual)
        if problem and self._is_default and (rest := self._without_jumps(actual)) is not None:
            problem = self._as_a_whole(rest, relative_error(rest, self._wanted))
            problem = problem or self._in_slices(rest)
        if problem:
            raise problem
        return Verdict(error, by_rounding=error > self._allowed)

    def _of(self, runs: Sequence[Outputs]) -> list[np.ndarray]:
        found = (run[self._name] for run in runs if self._name in run)
        return [array for array in found if array.shape == self._wanted.shape]

    @property
    def _lift(self) -> float:
        return _THIN_LIFT if self._is_default and not self._expected.is_narrow() else math.inf

    @cached_property
    def _exact(self) -> np.ndarray | None:
        return next(iter(self._of([self._expected.in_float64()])), None)

    @cached_property
    def _responses(self) -> list[np.ndarray]:
        """How far each nudge moved each element."""
        gaps = (_gap(run, self._wanted) for run in self._of(self._expected.nudged()))
        return [gap for gap in gaps if gap.any()]

    def _as_a_whole(self, actual: np.ndarray, error: float) -> NumericsError | None:
        wanted = self._wanted
        if error <= self._allowed or (self._is_default and self._is_rounding(actual, error)):
            return None
        if count := int(np.sum(np.isfinite(wanted) & ~np.isfinite(actual))):
            message = f"has {count} NaN or infinite values, unlike the reference"
            return mismatch(f"output '{self._name}' {message}", "E_NAN_INF")
        is_shown = self._is_default and self._exact is not None
        return self._differs(
            f"{error:.1e} of its largest value, and {self._allowed:g} is allowed"
            + "; a float64 run shows that this is not rounding" * is_shown
        )

    def _is_rounding(self, actual: np.ndarray, error: float) -> bool:
        wanted, scale = self._wanted, _scale(actual, self._wanted)
        if self._exact is not None:
            masks = (actual == wanted) & (np.abs(wanted.astype("f8")) >= _MASK_SIZE)
            exact = np.where(masks, wanted.astype(self._exact.dtype), self._exact)
            ours, theirs = (relative_error(array, exact, scale) for array in (actual, wanted))
            if ours <= self._allowed or ours <= _ROUNDING_FACTOR * theirs < math.inf:
                return True
            if not self._expected.is_narrow():  # whose reference may round less often than we do
                return False
        if not self._is_float:
            return False
        noise = [gap.max(where=actual != wanted, initial=0.0) for gap in self._responses]
        return error * scale <= _ROUNDING_FACTOR * max(noise, default=0.0)

    def _in_slices(self, actual: np.ndarray) -> NumericsError | None:
        if not self._is_float:
            return None
        gap, sizes = _gap(actual, self._wanted), _gap(self._wanted, np.zeros(()))
        is_mask = (sizes >= _MASK_SIZE) & (gap <= min(self._allowed_in_slice, 2.0**-7) * sizes)
        gap, sizes = np.where(is_mask | (gap < _UNDERFLOW), 0.0, gap), np.where(is_mask, 0.0, sizes)
        scale = _along_axes(sizes, 0.1 if self._is_default else 0.5, self._lift)
        if not scale.all() or not (gap > self._allowed_in_slice * scale).any():
            return None
        errors = gap / scale

        def excess(noises: Sequence[np.ndarray]) -> np.ndarray:
            return self._excess(errors, [np.where(is_mask, 0.0, x) for x in noises], scale)

        if self._responses and not excess(self._responses).any():
            return None
        own = [] if self._exact is None else [_gap(self._wanted, self._exact)]
        if not (over := excess(own + self._responses or [np.zeros_like(gap)])).any():
            return None
        index = [int(n) for n in np.unravel_index(over.argmax(), over.shape)]
        return self._differs(
            f"at least {over.max():.1e} of the largest value in its row or column, at {index},"
            f" and {self._allowed_in_slice:.2g} is allowed; rounding does not explain it"
        )

    def _excess(
        self, errors: np.ndarray, noises: Sequence[np.ndarray], scale: np.ndarray
    ) -> np.ndarray:
        """The errors that neither the tolerance nor the reference's own noise covers, and zeros."""
        noise = _along_axes(reduce(np.maximum, noises), 0.5, self._lift) / scale
        over = np.where(errors > self._allowed_in_slice, errors, 0.0)
        if not self._expected.is_narrow():
            return np.where(errors > _FLOAT32_FACTOR * noise, over, 0.0)
        # An operand that rounds the other way can do so anywhere, so every slice may have one.
        noise = np.maximum(noise, min(noise.max(), _LAST_PLACE["bfloat16"]))
        weights = 1 / np.maximum(noise, self._allowed_in_slice) ** 2
        typical = max(np.sum(weights * (x / scale) ** 2) for x in noises)
        is_typical = np.sum(weights * errors**2) <= _AVERAGE_FACTOR**2 * typical
        if errors.size >= _FEWEST_AVERAGED and not is_typical:
            return over
        return np.where(errors > _ROUNDING_FACTOR * noise, over, 0.0)

    def _without_jumps(self, actual: np.ndarray) -> np.ndarray | None:
        """The output, with the reference's values where the reference itself is about to jump.

        That is where a near tie or a threshold decides. Shaking the operands one way then moves an
        element far, and shaking them the opposite way does not.
        """
        wanted = self._wanted
        gaps = [_gap(run, wanted) for run in self._of(self._expected.shaken())]
        if len(gaps) < 2:
            return None
        largest = reduce(np.maximum, gaps)
        if self._is_float:
            smooth = reduce(np.maximum, map(np.minimum, gaps[::2], gaps[1::2]))
            last_place = _LAST_PLACE.get(wanted.dtype.name, 1e-6) * _scale(actual, wanted)
            jumps = largest > _ROUNDING_FACTOR * np.maximum(_along_axes(smooth, 0.5), last_place)
            jumps &= np.isfinite(actual) & (_gap(actual, wanted) <= _ROUNDING_FACTOR * largest)
        else:
            jumps = largest > 0
            if 50 * np.sum(~jumps & (actual != wanted)) <= np.sum(jumps):  # a few are missed
                return wanted
        return np.where(jumps, wanted, actual) if jumps.any() else None

    def _differs(self, how_much: str) -> NumericsError:
        reference = self._expected.reference
        return mismatch(f"output '{self._name}' differs from that of {reference} by {how_much}")


def mismatch(message: str, code: str = "E_VERIFY_MISMATCH") -> NumericsError:
    hint = "`tessera bisect` finds the pass behind it, and `tessera reduce` a small model"
    return NumericsError(message, code=code, hints=hint)
