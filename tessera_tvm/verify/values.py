"""Makes the random values of one input, for every part of Tessera that needs them.

`random_array` gives safe values, for running and timing. `varied_array` gives bolder ones, for
verification: they should expose faults, and still be valid for the model.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.random import Generator

from tessera_tvm.base.tensors import numpy_dtype

_SMALL_INTEGERS = 10


@dataclass(frozen=True)
class ValueRange:
    """The integers from `low` to `high`, both included."""

    low: int
    high: int
    is_size: bool = False  # the values set a tensor's shape, so larger ones cost memory

    def __and__(self, other: ValueRange) -> ValueRange:
        low, high = max(self.low, other.low), min(self.high, other.high)
        return ValueRange(low, high, self.is_size or other.is_size) if low <= high else self


class Restriction(IntEnum):
    """Each level rules out one more kind of value, in case the reference refuses that kind."""

    NONE = 0
    SMALL_INTEGERS = 1  # integers that index nothing are 0 or 1
    POSITIVE = 2  # floats and those integers are positive
    UNPADDED = 3  # masks hide nothing
    PLAIN = 4  # the example's own values, or else the lowest valid indices


@dataclass(frozen=True)
class InputInfo:
    """Everything that is known about an input whose values are to be made."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    valid: ValueRange | None = None
    example: np.ndarray | None = None
    matches_indices: bool = False  # an input of the same shape indexes a table


def random_array(
    shape: Sequence[int],
    dtype: str,
    seed: int | Generator | None,
    *,
    name: str = "",
    limit: int | None = None,
) -> np.ndarray:
    """Returns values that a model is likely to accept, without knowing anything of the model.

    Floats are standard normal. Integers lie below `limit`; by default they are 0 or 1, which can
    index any table, except that uint8 takes its whole range. An input whose `name` shows it to be
    a mask, token types or positions gets the usual values. A `seed` of None gives new values.
    """
    random, kind, name = np.random.default_rng(seed), numpy_dtype(dtype), name.lower()
    if "mask" in name:
        return np.ones(shape, kind)
    if "float" in kind.name:
        return random.standard_normal(shape).astype(kind)
    if "type" in name or "segment" in name:
        return np.zeros(shape, kind)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(kind, order="C")
    if not limit or kind == np.bool_:
        limit = 256 if kind == np.uint8 else 2
    return random.integers(limit, size=shape).astype(kind)


def varied_array(info: InputInfo, restriction: Restriction, random: Generator) -> np.ndarray:
    """Follows the table of samples in docs/debugging.md."""
    example = info.example
    if example is None or not example.size or example.ndim != len(info.shape):
        values = _without_example(info, restriction, random)
    else:
        values = _like_example(example, info, restriction, random)
    return np.array(np.broadcast_to(values, info.shape), info.dtype, order="C")


def _without_example(info: InputInfo, restriction: Restriction, random: Generator) -> np.ndarray:
    name, shape, dtype = info.name.lower(), info.shape, info.dtype
    is_float, is_type_id = "float" in dtype.name, "type" in name or "segment" in name
    if "position" in name and shape and not is_float:
        return _positions(shape, info.valid)
    is_mask = "mask" in name or (dtype.kind == "b" and len(shape) > 1)
    if is_mask or (info.matches_indices and not (info.valid or is_float or is_type_id)):
        return _mask(shape, not (dtype.kind == "b" and "pad" in name), restriction, random)
    if info.valid and not (is_float and info.valid.is_size):
        return _indices(info, info.valid, restriction, random)
    if is_float:
        is_positive = restriction >= Restriction.POSITIVE or info.valid
        return random.uniform(0.5, 1, shape) if is_positive else random.standard_normal(shape)
    if restriction >= Restriction.POSITIVE:
        return np.full(shape, not is_type_id)
    if dtype.kind in "iu" and dtype.itemsize == 1 and not restriction:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
    is_binary = restriction or is_type_id or dtype.kind == "b"
    return random.integers(2 if is_binary else _SMALL_INTEGERS, size=shape)


def _like_example(
    example: np.ndarray, info: InputInfo, restriction: Restriction, random: Generator
) -> np.ndarray:
    """Keeps the example's signs, magnitudes and order, unless it is only a constant filler."""
    name, shape, valid = info.name.lower(), info.shape, info.valid
    is_float, wide = "float" in example.dtype.name, example.astype(np.float64)
    resized = _resized(example, shape, random)
    is_whole = not is_float or bool((wide == np.round(wide)).all())
    if restriction == Restriction.PLAIN or (valid and valid.is_size):
        return resized
    if "position" in name and shape and not is_float:
        return _positions(shape, valid)
    if shape and np.isin(wide, (0, 1)).all() and _is_mask(wide, info):
        if restriction >= Restriction.UNPADDED:
            return resized
        return _mask(shape, bool(wide[..., 0].mean() >= 0.5), restriction, random)
    is_uniform = wide.min() == wide.max()
    if valid and is_whole:
        values = _indices(info, valid, restriction, random)
    elif is_uniform and not is_float and wide.size > 1 and not restriction and wide.min() >= 0:
        most = int(example.flat[0])  # a filler, or lengths that leave no padding
        return _indices(info, ValueRange(int(most > 1), max(most, 1)), restriction, random)
    elif not shape or "mask" in name or (is_whole and not (is_float and is_uniform)):
        return resized
    elif is_uniform and is_whole and wide.size > 1:
        return _without_example(info, restriction, random)
    else:  # scaled, so that repeated rows neither tie nor hide a wrong row
        spread = 0.01 if restriction else 0.5
        values = resized.astype(np.float64) * random.uniform(1 - spread, 1, shape)
    is_sorted = shape and wide.shape[-1] > 1 and (wide[..., 1:] >= wide[..., :-1]).all()
    return np.sort(values) if is_sorted and not is_uniform else values


def _is_mask(example: np.ndarray, info: InputInfo) -> bool:
    """Tells whether an example that holds only 0 and 1 is a padding mask."""
    if "mask" in info.name.lower():
        return True
    if "float" in info.dtype.name:
        return info.matches_indices and bool(example.all())
    return not info.valid and (info.dtype.kind == "b" or example.ndim > 1)


def _resized(example: np.ndarray, shape: tuple[int, ...], random: Generator) -> np.ndarray:
    """Repeats or drops rows along each axis that changes, keeping the first row and the order."""
    for axis, (old, new) in enumerate(zip(example.shape, shape, strict=True)):
        if old != new:
            rows = np.concatenate([[0], 1 + random.permutation(old - 1)])
            example = example.take(np.sort(np.resize(rows, new)), axis)
    return example


def _positions(shape: tuple[int, ...], valid: ValueRange | None) -> np.ndarray:
    steps = np.arange(shape[-1])
    return valid.low + steps % (valid.high - valid.low + 1) if valid else steps


def _mask(
    shape: tuple[int, ...], kept: bool, restriction: Restriction, random: Generator
) -> np.ndarray:
    """Makes rows that end in padding of different lengths. The last of several has no padding."""
    if restriction >= Restriction.UNPADDED or not shape or shape[-1] < 2:
        return np.array(kept)
    lengths = random.integers(1, shape[-1], (*shape[:-1], 1))
    if lengths.size > 1:
        lengths.flat[-1] = shape[-1]
    return (np.arange(shape[-1]) < lengths) == kept


def _indices(
    info: InputInfo, valid: ValueRange, restriction: Restriction, random: Generator
) -> np.ndarray:
    """Draws integers from the whole valid range, including both of its ends."""
    dtype = info.dtype
    if dtype.kind in "iu":
        largest = int(np.iinfo(dtype).max)
    else:  # the dtype holds every integer up to this one exactly
        largest = 1 if dtype.kind == "b" else 1 << {2: 8, 4: 24}.get(dtype.itemsize, 53)
    low = min(valid.low, largest)
    high = low if restriction == Restriction.PLAIN else min(valid.high, largest)
    values = np.asarray(random.integers(low, high, info.shape, endpoint=True))
    if values.size > 1:
        values.flat[random.choice(values.size, 2, replace=False)] = low, high
    elif random.random() < 0.5:
        values[...] = high
    return values
