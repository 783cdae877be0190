"""Makes up the values of one input, so that they show faults and the model still accepts them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tessera_tvm.base.tensors import numpy_dtype

_SMALL_INTEGERS = 10


@dataclass(frozen=True)
class Domain:
    """The integers from `low` to `high`, both included."""

    low: int
    high: int
    is_size: bool = False  # they set a tensor's shape, so larger ones cost memory

    def __and__(self, other: Domain) -> Domain:
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Domain(low, high, self.is_size or other.is_size) if low <= high else self


class Caution(IntEnum):
    """Each level gives up one more kind of value, in case the reference refuses it."""

    NONE = 0
    SMALL_INTEGERS = 1  # integers that index nothing are 0 or 1
    POSITIVE = 2  # floats and those integers are positive
    UNPADDED = 3
    PLAIN = 4  # the example's own values; or without one, the lowest ids


@dataclass(frozen=True)
class Request:
    """What is known of an input."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    domain: Domain | None = None
    example: np.ndarray | None = None
    is_beside_ids: bool = False  # another input of its shape indexes a table


def random_array(
    shape: Sequence[int],
    dtype: str,
    seed: int | np.random.Generator | None,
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


def make_values(request: Request, caution: Caution, random: np.random.Generator) -> np.ndarray:
    example = request.example
    if example is None or not example.size or example.ndim != len(request.shape):
        values = _from_nothing(request, caution, random)
    else:
        values = _like(example, request, caution, random)
    return np.array(np.broadcast_to(values, request.shape), request.dtype, order="C")


def _from_nothing(request: Request, caution: Caution, random: np.random.Generator) -> np.ndarray:
    name, shape, dtype = request.name.lower(), request.shape, request.dtype
    is_float, is_kind = "float" in dtype.name, "type" in name or "segment" in name
    if "position" in name and shape and not is_float:
        return _positions(shape, request.domain)
    is_mask = "mask" in name or (dtype.kind == "b" and len(shape) > 1)
    if is_mask or (request.is_beside_ids and not (request.domain or is_float or is_kind)):
        return _mask(shape, not (dtype.kind == "b" and "pad" in name), caution, random)
    if request.domain and not (is_float and request.domain.is_size):
        return _indices(request, request.domain, caution, random)
    if is_float:
        is_positive = caution >= Caution.POSITIVE or request.domain
        return random.uniform(0.5, 1, shape) if is_positive else random.standard_normal(shape)
    if caution >= Caution.POSITIVE:
        return np.full(shape, not is_kind)
    if dtype.kind in "iu" and dtype.itemsize == 1 and not caution:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
    is_binary = caution or is_kind or dtype.kind == "b"
    return random.integers(2 if is_binary else _SMALL_INTEGERS, size=shape)


def _like(
    example: np.ndarray, request: Request, caution: Caution, random: np.random.Generator
) -> np.ndarray:
    """Values with the example's signs, magnitudes and order, unless it is a placeholder."""
    name, shape, domain = request.name.lower(), request.shape, request.domain
    is_float, wide = "float" in example.dtype.name, example.astype(np.float64)
    resized = _resized(example, shape, random)
    is_whole = not is_float or bool((wide == np.round(wide)).all())
    if caution == Caution.PLAIN or (domain and domain.is_size):
        return resized
    if "position" in name and shape and not is_float:
        return _positions(shape, domain)
    if shape and np.isin(wide, (0, 1)).all() and _is_mask(wide, request):
        if caution >= Caution.UNPADDED:
            return resized
        return _mask(shape, bool(wide[..., 0].mean() >= 0.5), caution, random)
    is_uniform = wide.min() == wide.max()
    if domain and is_whole:
        values = _indices(request, domain, caution, random)
    elif is_uniform and not is_float and wide.size > 1 and not caution and wide.min() >= 0:
        most = int(example.flat[0])  # a placeholder, or lengths that leave no padding
        return _indices(request, Domain(1, most) if most > 1 else Domain(0, 1), caution, random)
    elif not shape or "mask" in name or (is_whole and not (is_float and is_uniform)):
        return resized
    elif is_uniform and is_whole and wide.size > 1:
        return _from_nothing(request, caution, random)
    else:  # scaled, so that repeated rows neither tie nor hide a wrong row
        spread = 0.01 if caution else 0.5
        values = resized.astype(np.float64) * random.uniform(1 - spread, 1, shape)
    is_sorted = shape and wide.shape[-1] > 1 and (wide[..., 1:] >= wide[..., :-1]).all()
    return np.sort(values) if is_sorted and not is_uniform else values


def _is_mask(example: np.ndarray, request: Request) -> bool:
    """Whether an example that holds only 0 and 1 marks padding."""
    if "mask" in request.name.lower():
        return True
    if "float" in request.dtype.name:
        return request.is_beside_ids and bool(example.all())
    return not request.domain and (request.dtype.kind == "b" or example.ndim > 1)


def _resized(
    example: np.ndarray, shape: tuple[int, ...], random: np.random.Generator
) -> np.ndarray:
    """Rows of the example, in their order and with its first one, along each axis that changes."""
    for axis, (old, new) in enumerate(zip(example.shape, shape, strict=True)):
        if old != new:
            rows = np.concatenate([[0], 1 + random.permutation(old - 1)])
            example = example.take(np.sort(np.resize(rows, new)), axis)
    return example


def _positions(shape: tuple[int, ...], domain: Domain | None) -> np.ndarray:
    steps = np.arange(shape[-1])
    return domain.low + steps % (domain.high - domain.low + 1) if domain else steps


def _mask(
    shape: tuple[int, ...], kept: bool, caution: Caution, random: np.random.Generator
) -> np.ndarray:
    """Rows that end in padding of different lengths. The last of several rows has none."""
    if caution >= Caution.UNPADDED or not shape or shape[-1] < 2:
        return np.array(kept)
    lengths = random.integers(1, shape[-1], (*shape[:-1], 1))
    if lengths.size > 1:
        lengths.flat[-1] = shape[-1]
    return (np.arange(shape[-1]) < lengths) == kept


def _indices(
    request: Request, domain: Domain, caution: Caution, random: np.random.Generator
) -> np.ndarray:
    """Integers from the whole domain, among them its last and its first."""
    dtype = request.dtype
    if dtype.kind in "iu":
        largest = int(np.iinfo(dtype).max)
    else:  # the last whole number that the dtype holds together with its neighbours
        largest = 1 if dtype.kind == "b" else 1 << {2: 8, 4: 24}.get(dtype.itemsize, 53)
    low = min(domain.low, largest)
    high = low if caution == Caution.PLAIN else min(domain.high, largest)
    values = np.asarray(random.integers(low, high, request.shape, endpoint=True))
    if values.size > 1:
        values.flat[random.choice(values.size, 2, replace=False)] = low, high
    elif random.random() < 0.5:
        values[...] = high
    return values
