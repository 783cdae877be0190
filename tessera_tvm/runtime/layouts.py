"""Describes how a tensor lies in memory whatever its sizes, and checks an input against that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.base.tensors import is_torch
from tessera_tvm.runtime.signature import Layout

Axes = tuple[int, ...]

_BROADCAST, _DENSE, _GAPPED = range(3)


def describe(shape: Sequence[int], strides: Sequence[int]) -> tuple[Axes, Axes]:
    """The `order` and `steps` of a `Layout`, for strides that count elements."""
    order = sorted(range(len(shape)), key=lambda axis: (-abs(strides[axis]), shape[axis] < 2))
    steps = _steps(order, shape, strides)
    plain = list(range(len(shape)))
    if 0 in shape or _steps(plain, shape, strides) == (_DENSE,) * len(shape):
        return tuple(plain), (_DENSE,) * len(shape)
    return tuple(order), steps


def _steps(order: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> Axes:
    steps, extent = [], 1
    for axis in reversed(order):
        is_dense = shape[axis] < 2 or strides[axis] == extent
        steps.append(_DENSE if is_dense else _GAPPED if strides[axis] else _BROADCAST)
        if shape[axis] > 1 and strides[axis]:
            extent = abs(strides[axis]) * shape[axis]
    return tuple(reversed(steps))


def strides(order: Axes, steps: Axes, shape: Sequence[int]) -> list[int]:
    """The strides of a tensor that has this layout and this shape."""
    result, extent = [0] * len(shape), 1
    for axis, step in zip(reversed(order), reversed(steps), strict=True):
        result[axis] = extent * step
        extent = result[axis] * max(shape[axis], 1) or extent
    return result


def _essence(shape: Sequence[int], by_axis: Sequence[int]) -> list[tuple[int, int]]:
    return [pair for pair in zip(*describe(shape, by_axis), strict=True) if shape[pair[0]] > 1]


def check(layout: Layout, value: Any, name: str) -> None:
    """Refuse an input of which the original model would make other views than the traced ones."""
    if not getattr(value, "shape", ()) or not (is_torch(value) or hasattr(value, "strides")):
        return
    shape = tuple(value.shape)
    actual = value.stride() if is_torch(value) else [n // value.itemsize for n in value.strides]
    wanted = strides(layout.order, layout.steps, shape)
    if _essence(shape, actual) != _essence(shape, wanted):
        problem = f"has the strides {list(actual)} where the example's would be like {wanted}"
    elif layout.from_start and is_torch(value) and value.storage_offset():
        problem = "does not begin at the start of its storage"
    else:
        return
    raise LaunchError(
        f"the model's results depend on the layout of input '{name}', which {problem}",
        code="E_LAUNCH_BAD_LAYOUT",
        hints="lay it out as the example was, or compile the model with an example like it",
    )
