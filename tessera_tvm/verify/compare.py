"""Compares two models' outputs, for verification, tuning and every other check of results.

`relative_error`, `same_bits` and `agrees` compare two arrays. `compare` is verification's stricter
test: an output is judged as a whole, against its largest value, and then along its axes, so that a
large column cannot hide a small one. A difference over the tolerance passes only if further runs
of the reference show that rounding explains it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from tessera_tvm.base.errors import NumericsError
from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.runtime.signature import Parameter, Signature
from tessera_tvm.runtime.structure import flatten_arguments, leaves

Outputs = Mapping[str, np.ndarray]

_TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2}
_COARSE_TOLERANCE = 5e-2  # for bfloat16 and narrower floats
_ULP = {"float16": 2.0**-10, "bfloat16": 2.0**-7}  # a unit in the last place, at 1
_MASK_SIZE = 1e4  # a value this large that both sides agree on is taken for an additive mask
_UNDERFLOW = 2.0**-120  # a kernel may flush values of about this size to zero
_HEADROOM = 4  # how much smaller than the whole a slice must be to have a scale of its own
_FEW_ELEMENTS = 16  # a slice with fewer elements may be small by chance
_MAX_BOOST = 25  # in float32, such a slice's scale is raised by at most this factor
_ROUNDING_FACTOR = 4  # an error may be this multiple of the reference's own rounding error
_FLOAT32_FACTOR = 128  # the multiple within a float32 slice, where the order of sums matters most
_AVERAGE_FACTOR, _FEWEST_AVERAGED = 2.0, 128  # the multiple for the root mean square of errors


@dataclass(frozen=True)
class Expected:
    """A reference's outputs, and functions for the further runs that show its rounding errors."""

    reference: str
    outputs: Outputs
    in_float64: Callable[[], Outputs] = dict
    perturbed: Callable[[], Sequence[Outputs]] = tuple  # operands move by one rounding error
    strongly_perturbed: Callable[[], Sequence[Outputs]] = tuple  # by many, in opposite pairs
    is_low_precision: Callable[[], bool] = bool  # whether it computes in fewer than 32 bits


@dataclass(frozen=True)
class Verdict:
    error: float  # the largest relative error of any output
    by_rounding: bool = False  # an output is outside the tolerance, and rounding explains it


def named_outputs(signature: Signature, result: object) -> dict[str, np.ndarray]:
    """Returns the tensors of a result in order, each under a unique name."""
    flat: list[object] = [None] * len(signature.outputs)
    flatten_arguments([Parameter("result", signature.result)], [result], {}, flat)
    outputs: dict[str, np.ndarray] = {}
    for position, leaf in enumerate(leaves(signature.result)):
        name = signature.outputs[leaf.value].name
        outputs[f"{name}_{position}" if name in outputs else name] = to_numpy(flat[leaf.value])
    return outputs


def _scale(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest expected value, leaving out masks, which would hide every error."""
    size = np.abs(expected.astype(np.float64))
    counted = np.isfinite(size) & ((size < _MASK_SIZE) | (actual != expected))
    return float(size.max(where=counted, initial=0.0)) or 1.0


def relative_error(actual: np.ndarray, expected: np.ndarray, scale: float | None = None) -> float:
    """Divides the largest difference by the largest expected value. NaN and infinity must match."""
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
    """Tells whether two arrays are identical, except in a NaN's bits, which are unspecified."""
    if not np.array_equal(actual == actual, is_number := expected == expected):
        return False
    return actual[is_number].tobytes() == expected[is_number].tobytes()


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
    """Raises a `NumericsError` unless the outputs agree, or differ by rounding alone."""
    verdicts = [Verdict(0.0)]
    for name, actual in outputs.items():
        wanted = expected.outputs[name]
        if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
            what = "dtype" if actual.dtype != wanted.dtype else "shape"
            got, want = (getattr(array, what) for array in (actual, wanted))
            reference = expected.reference
            raise mismatch(f"output '{name}' has {what} {got}, and {reference} gives {want}")
        if not np.array_equal(actual, wanted):
            verdicts.append(_Comparison(name, expected, tolerance).judge(actual))
    return Verdict(max(x.error for x in verdicts), any(x.by_rounding for x in verdicts))


def _difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the absolute differences, with 0 wherever either value is not finite."""
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.abs(a.astype(np.float64) - b.astype(np.float64))
    return np.where(np.isfinite(gap), gap, 0.0)


def _slice_scales(sizes: np.ndarray, quantile: float, max_boost: float = math.inf) -> np.ndarray:
    """Gives each element the smallest maximum of `sizes` among the slices that contain it.

    A slice is what one index of one axis selects. The maximum of a slice that has few elements, or
    only zeros, is raised to that `quantile` of its neighbours', but by no more than `max_boost`.
    """
    scales = [np.asarray(sizes.max())]
    for axis in (axis for axis, length in enumerate(sizes.shape) if length > 1):
        largest = sizes.max(tuple(set(range(sizes.ndim)) - {axis}), keepdims=True)
        if largest.any():
            floor = np.quantile(largest[largest > 0], quantile, method="lower")
            largest = np.where(largest == 0, floor, largest)
            has_few = sizes.size < _FEW_ELEMENTS * largest.size
            scales.append(np.clip(floor, largest, max_boost * largest) if has_few else largest)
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
            self._allowed_in_slice = _ULP.get(dtype, self._allowed_in_slice)

    def judge(self, actual: np.ndarray) -> Verdict:
        error = relative_error(actual, self._wanted)
        problem = self._check_whole(actual, error) or self._check_slices(actual)
        rest = self._excuse_discontinuities(actual) if problem and self._is_default else None
        if rest is not None:
            problem = self._check_whole(rest, relative_error(rest, self._wanted))
            problem = problem or self._check_slices(rest)
        if problem:
            raise problem
        return Verdict(error, by_rounding=error > self._allowed)

    def _this_output(self, runs: Sequence[Outputs]) -> list[np.ndarray]:
        found = (run[self._name] for run in runs if self._name in run)
        return [array for array in found if array.shape == self._wanted.shape]

    def _distances(self, runs: Sequence[Outputs]) -> list[np.ndarray]:
        """Returns how far each of the reference's other runs moved each element."""
        return [_difference(run, self._wanted) for run in self._this_output(runs)]

    @property
    def _max_boost(self) -> float:
        is_limited = self._is_default and not self._expected.is_low_precision()
        return _MAX_BOOST if is_limited else math.inf

    @cached_property
    def _in_float64(self) -> np.ndarray | None:
        return next(iter(self._this_output([self._expected.in_float64()])), None)

    @cached_property
    def _sensitivity(self) -> list[np.ndarray]:
        return [gap for gap in self._distances(self._expected.perturbed()) if gap.any()]

    def _check_whole(self, actual: np.ndarray, error: float) -> NumericsError | None:
        wanted = self._wanted
        if error <= self._allowed or (self._is_default and self._is_rounding(actual, error)):
            return None
        if count := int(np.sum(np.isfinite(wanted) & ~np.isfinite(actual))):
            message = f"has {count} NaN or infinite values, unlike the reference"
            return mismatch(f"output '{self._name}' {message}", "E_NAN_INF")
        is_shown = self._is_default and self._in_float64 is not None
        return self._mismatch(
            f"{error:.1e} of its largest value, and {self._allowed:g} is allowed"
            + "; a float64 run shows that this is not rounding" * is_shown
        )

    def _is_rounding(self, actual: np.ndarray, error: float) -> bool:
        wanted, scale = self._wanted, _scale(actual, self._wanted)
        if self._in_float64 is not None:
            masks = (actual == wanted) & (np.abs(wanted.astype("f8")) >= _MASK_SIZE)
            exact = np.where(masks, wanted.astype(self._in_float64.dtype), self._in_float64)
            ours, theirs = (relative_error(array, exact, scale) for array in (actual, wanted))
            if ours <= self._allowed or ours <= _ROUNDING_FACTOR * theirs < math.inf:
                return True
            if not self._expected.is_low_precision():  # else the reference may round less often
                return False
        if not self._is_float:
            return False
        noise = [gap.max(where=actual != wanted, initial=0.0) for gap in self._sensitivity]
        return error * scale <= _ROUNDING_FACTOR * max(noise, default=0.0)

    def _check_slices(self, actual: np.ndarray) -> NumericsError | None:
        if not self._is_float:
            return None
        gap, sizes = _difference(actual, self._wanted), _difference(self._wanted, np.zeros(()))
        is_mask = (sizes >= _MASK_SIZE) & (gap <= min(self._allowed_in_slice, 2.0**-7) * sizes)
        gap, sizes = np.where(is_mask | (gap < _UNDERFLOW), 0.0, gap), np.where(is_mask, 0.0, sizes)
        scale = _slice_scales(sizes, 0.1 if self._is_default else 0.5, self._max_boost)
        if not scale.all() or not (gap > self._allowed_in_slice * scale).any():
            return None
        errors = gap / scale

        def unexplained(noises: Sequence[np.ndarray]) -> np.ndarray:
            return self._unexplained(errors, [np.where(is_mask, 0.0, x) for x in noises], scale)

        if self._sensitivity and not unexplained(self._sensitivity).any():
            return None
        own = [] if self._in_float64 is None else [_difference(self._wanted, self._in_float64)]
        if not (over := unexplained(own + self._sensitivity or [np.zeros_like(gap)])).any():
            return None
        index = [int(n) for n in np.unravel_index(over.argmax(), over.shape)]
        return self._mismatch(
            f"at least {over.max():.1e} of the largest value in its row or column, at {index},"
            f" and {self._allowed_in_slice:.2g} is allowed; rounding does not explain it"
        )

    def _unexplained(
        self, errors: np.ndarray, noises: Sequence[np.ndarray], scale: np.ndarray
    ) -> np.ndarray:
        """Zeroes the errors that the tolerance or the reference's own rounding noise covers."""
        noise = _slice_scales(reduce(np.maximum, noises), 0.5, self._max_boost) / scale
        over = np.where(errors > self._allowed_in_slice, errors, 0.0)
        if not self._expected.is_low_precision():
            return np.where(errors > _FLOAT32_FACTOR * noise, over, 0.0)
        # An operand can round the other way anywhere, so every slice is allowed that much noise.
        noise = np.maximum(noise, min(noise.max(), _ULP["bfloat16"]))
        weights = 1 / np.maximum(noise, self._allowed_in_slice) ** 2
        typical = max(np.sum(weights * (x / scale) ** 2) for x in noises)
        is_typical = np.sum(weights * errors**2) <= _AVERAGE_FACTOR**2 * typical
        if errors.size >= _FEWEST_AVERAGED and not is_typical:
            return over
        return np.where(errors > _ROUNDING_FACTOR * noise, over, 0.0)

    def _excuse_discontinuities(self, actual: np.ndarray) -> np.ndarray | None:
        """Returns the output with the reference's values wherever the reference is discontinuous.

        There a near tie or a threshold decides the result: perturbing the operands one way moves
        an element far, and the opposite way does not. None means that there is no such element.
        """
        wanted, gaps = self._wanted, self._distances(self._expected.strongly_perturbed())
        if len(gaps) < 2:
            return None
        largest = reduce(np.maximum, gaps)
        if self._is_float:
            smooth = reduce(np.maximum, map(np.minimum, gaps[::2], gaps[1::2]))
            ulp = _ULP.get(wanted.dtype.name, 1e-6) * _scale(actual, wanted)
            jumps = largest > _ROUNDING_FACTOR * np.maximum(_slice_scales(smooth, 0.5), ulp)
            is_within_jump = _difference(actual, wanted) <= _ROUNDING_FACTOR * largest
            jumps &= np.isfinite(actual) & is_within_jump
        else:
            jumps = largest > 0
            if 50 * np.sum(~jumps & (actual != wanted)) <= np.sum(jumps):  # the runs miss a few
                return wanted
        return np.where(jumps, wanted, actual) if jumps.any() else None

    def _mismatch(self, how_much: str) -> NumericsError:
        reference = self._expected.reference
        return mismatch(f"output '{self._name}' differs from that of {reference} by {how_much}")


def mismatch(message: str, code: str = "E_VERIFY_MISMATCH") -> NumericsError:
    hints = [
        "`tessera bisect` finds the pass or the converter behind it",
        "`tessera reduce`, or tessera.minimize, finds a small model that fails in the same way",
    ]
    return NumericsError(message, code=code, hints=hints)
