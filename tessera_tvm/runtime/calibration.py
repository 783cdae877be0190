"""The `calibration` option of `compile`: the calls on which a model's activations are measured."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tessera_tvm.base import hashing
from tessera_tvm.base.errors import OptionError, TesseraError
from tessera_tvm.base.tensors import is_torch, to_numpy
from tessera_tvm.runtime.model import CompiledModel

UNKEYED = "its calibration holds objects other than tensors and plain values"

_HINT = "give a list of calls, each a tuple or a dict of arguments: [(x,), (y,)]"


@dataclass(frozen=True)
class Calibration:
    """`run` makes typical calls of the model that it is given, which is called as the final one is.

    `key` identifies those calls in the cache's key, or is None if nothing can.
    """

    run: Callable[[CompiledModel], object] = field(repr=False)
    key: str | None


def check_calibration(given: object, precision: str | None) -> Calibration | None:
    """Validates the option, and reads the calls if they come from an iterator."""
    if given is None:
        return None
    if precision != "int4-weights":
        message = f"calibration has no effect with precision={precision!r}"
        raise calibration_error(message, 'leave it out, or give precision="int4-weights"')
    if isinstance(given, Calibration):
        return given
    if not isinstance(given, Iterable) or isinstance(given, str | Mapping) or _is_tensor(given):
        raise calibration_error(f"calibration cannot be a {type(given).__name__}", _HINT)
    if not (calls := list(given)):
        raise calibration_error("there are no calls to calibrate on", _HINT)
    for n, call in enumerate(calls, 1):
        if not isinstance(call, tuple | list | Mapping):
            message = f"calibration sample {n} is a {type(call).__name__}, which is not a call"
            raise calibration_error(message, _HINT)
    return Calibration(partial(_make_calls, calls), key_of(calls))


def calibration_error(message: str, hint: str) -> OptionError:
    return OptionError(message, where="calibration", hints=hint)


def key_of(data: object) -> str | None:
    """Hashes tensors and plain values in any nest of containers. Anything else gives None."""
    parts = list(_described(data))
    return None if None in parts else hashing.digest(repr(parts).encode())


def _is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_torch(value)


def _described(data: object) -> Iterator[str | None]:
    if _is_tensor(data):
        yield hashing.array_digest(to_numpy(data))
    elif isinstance(data, tuple | list | Mapping):
        yield f"{isinstance(data, Mapping)} {len(data)}"
        for item in data.items() if isinstance(data, Mapping) else data:
            yield from _described(item)
    else:
        yield repr(data) if isinstance(data, str | int | float | None) else None


def _make_calls(
    calls: Sequence[Sequence[object] | Mapping[str, object]], model: CompiledModel
) -> None:
    may_write = model.signature.updates or model.signature.assignments
    for n, call in enumerate(map(copy.deepcopy, calls) if may_write else calls, 1):
        try:
            model(**call) if isinstance(call, Mapping) else model(*call)
        except TesseraError as error:
            error.message = f"in calibration sample {n}, {error.message}"
            raise
