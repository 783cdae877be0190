"""Rounds a (K, N) matrix of weights to 8 or 4 bits, with NumPy alone, as steps of weights' recipes.

Each column has a scale that maps its largest weight to 127. With 4 bits, each group of `GROUP`
rows in a column also has a *grid*: the sixteen integers `offset + value * step`, which fit an int8.

An error in row k costs as much as input k is large, so grids are fitted under each row's
*importance*, the mean square of its input. Given the inputs' whole matrix of second moments, each
row also makes up for the errors of the rows before it (Frantar et al., "GPTQ").
"""

from collections.abc import Iterator

import numpy as np

GROUP = 32

_TOP = 15  # the largest 4-bit value
_TINY = 1e-30  # replaces a range of zero, to avoid dividing by it
_CHUNK = 1 << 16  # weights; the search's temporaries for this many stay in L2
_FEEDBACK_ROWS, _FEEDBACK_COLUMNS = 64, 4096
# The grids that are tried: steps beside the one that just spans the group, and offsets in steps.
_STEP_CHANGES = (0, -1, 1, 2)
_SHIFTS = (-0.25, 0.25)


def _columns(matrix: np.ndarray, count: int = 0) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields `count` columns at a time, or a cache's worth, as the rows of a float32 array."""
    count = count or max(_CHUNK // len(matrix), 1)
    for start in range(0, matrix.shape[1], count):
        part = slice(start, start + count)
        yield part, matrix.T[part].astype(np.float32, order="C")


def column_scales(matrix: np.ndarray) -> np.ndarray:
    largest = [np.abs(columns, out=columns).max(1) for _, columns in _columns(matrix)]
    return np.maximum(np.concatenate(largest), np.float32(_TINY)) / np.float32(127)


def round_to_int8(matrix: np.ndarray, scales: np.ndarray) -> np.ndarray:
    values = np.empty(matrix.shape[::-1], np.int8)
    for part, columns in _columns(matrix):
        columns /= scales[part, None]
        values[part] = np.rint(columns, out=columns)
    return values.T


def round_to_int4(matrix: np.ndarray, scales: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Returns K rows of values, then a row of steps and a row of offsets for each group, as uint8.

    `moments` are those of the inputs: their K mean squares, or all K by K of them.
    """
    if moments.ndim == 2:
        return _round_with_feedback(matrix, scales, moments)
    return _round_to_nearest(matrix, scales, moments)


def rows_of(start: int, stop: int, dtype: str, rounded: np.ndarray) -> np.ndarray:
    """Picks the values, the steps or the offsets out of the result of `round_to_int4`."""
    return rounded[start:stop].view(dtype)


def _round_to_nearest(matrix: np.ndarray, scales: np.ndarray, importance: np.ndarray) -> np.ndarray:
    k, n = matrix.shape
    groups, padding = -(-k // GROUP), -k % GROUP
    rounded = np.empty((n, k + 2 * groups), np.uint8)
    shares = np.pad(importance.astype(np.float64), (0, padding)).reshape(groups, GROUP)
    shares = (shares / shares.sum(1, keepdims=True)).astype(np.float32)
    shares = np.tile(shares.T, max(_CHUNK // k, 1))
    for part, columns in _columns(matrix):
        columns /= scales[part, None]
        if padding:
            columns = np.pad(columns, ((0, 0), (0, padding)), "edge")
        # With a group in each lane, every operation runs along long lines.
        weights = np.ascontiguousarray(columns.reshape(-1, GROUP).T)
        steps, offsets = _fit_grids(weights, shares[:, : weights.shape[1]])
        values = _nearest(weights, steps, offsets).astype(np.uint8)
        rounded[part, :k] = values.T.reshape(len(columns), -1)[:, :k]
        rounded[part, k : k + groups] = steps.reshape(-1, groups)
        rounded[part, k + groups :] = offsets.astype(np.int8).view(np.uint8).reshape(-1, groups)
    return rounded.T


def _nearest(weights: np.ndarray, steps: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    values = weights - offsets
    values /= steps
    return np.rint(values, out=values).clip(0, _TOP, out=values)


def _fit_grids(weights: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the step and the offset with the least weighted squared error for each column.

    A candidate's offset is refitted, by least squares, to the values that it rounds to.
    """
    low, high = weights.min(0), weights.max(0)
    spanning, middle = np.rint((high - low) / (_TOP + 0.3)), (low + high) / 2
    # A column with a weight that is not finite keeps this grid. Its scale spoils its results.
    best_steps, best_offsets = np.ones_like(low), np.zeros_like(low)
    least = np.full_like(low, np.inf)
    errors, weighted = np.empty_like(weights), np.empty_like(weights)
    for change in _STEP_CHANGES:
        steps = (spanning + change).clip(1, 255 // _TOP)
        in_steps, highest = weights / steps, 127 - _TOP * steps
        for shift in _SHIFTS:
            start = (middle + (shift - _TOP / 2) * steps).clip(-128, highest)
            np.subtract(in_steps, start / steps, out=errors)
            errors -= np.rint(errors, out=weighted).clip(0, _TOP, out=weighted)
            mean = np.multiply(errors, shares, out=weighted).sum(0) * steps
            offsets = np.rint(start + mean).clip(-128, highest)
            moved = offsets - start
            loss = np.einsum("ij,ij->j", weighted, errors) * steps**2 + moved * (moved - 2 * mean)
            is_better = loss < least
            for best, new in (least, loss), (best_steps, steps), (best_offsets, offsets):
                np.copyto(best, new, where=is_better)
    return best_steps, best_offsets


def _round_with_feedback(matrix: np.ndarray, scales: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Rounds the rows in order of falling importance, on grids that are fixed beforehand.

    In that order the moments are U D U^T, with U unit upper triangular. Column k of U says how much
    of each earlier row's error to add to row k, and D is what row k's own error then costs.
    """
    k, groups = len(matrix), -(-len(matrix) // GROUP)
    rising = np.argsort(moments.diagonal(), stable=True)
    factor = np.linalg.cholesky(moments[np.ix_(rising, rising)].astype(np.float64))
    importance = np.empty(k)
    importance[rising] = factor.diagonal() ** 2
    feedback = (factor / factor.diagonal()).T[::-1, ::-1].astype(np.float32, order="C")
    order, rounded = rising[::-1], _round_to_nearest(matrix, scales, importance)
    for part, columns in _columns(matrix, _FEEDBACK_COLUMNS):
        errors = np.ascontiguousarray(
            (columns / scales[part, None]).T[order]
        )  # the weights, so far
        steps = rounded[k : k + groups, part].astype(np.float32, order="C")
        offsets = rounded[k + groups :, part].view(np.int8).astype(np.float32, order="C")
        values = np.empty(errors.shape, np.uint8)
        for first in range(0, k, _FEEDBACK_ROWS):
            block = slice(first, first + _FEEDBACK_ROWS)
            wanted = errors[block] + feedback[block, :first] @ errors[:first]
            for n, row in enumerate(wanted, first):
                row += feedback[n, first:n] @ errors[first:n]
                step, offset = steps[order[n] // GROUP], offsets[order[n] // GROUP]
                values[order[n]] = chosen = _nearest(row, step, offset)
                errors[n] -= chosen * step + offset
        rounded[:k, part] = values
    return rounded
