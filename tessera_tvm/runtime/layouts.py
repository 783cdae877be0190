"""Describes a tensor's memory layout independently of its sizes, and checks inputs against it."""

from collections.abc import Sequence

import numpy as np

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.base.tensors import is_torch
from tessera_tvm.runtime.signature import Layout

Axes = tuple[int, ...]

_BROADCAST, _DENSE, _GAPPED = range(3)


def describe(shape: Sequence[int], strides: Sequence[int]) -> tuple[Axes, Axes]:
    """Returns the `order` and `steps` of a `Layout`, for strides that count elements."""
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
    """Returns the strides of a tensor that has this layout and this shape."""
    result, extent = [0] * len(shape), 1
    for axis, step in zip(reversed(order), reversed(steps), strict=True):
        result[axis] = extent * step
        extent = result[axis] * max(shape[axis], 1) or extent
    return result


def _significant(shape: Sequence[int], actual: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the (axis, step) pairs of a layout, without the axes whose stride has no effect."""
    return [pair for pair in zip(*describe(shape, actual), strict=True) if shape[pair[0]] > 1]


def check(layout: Layout, value: object, name: str) -> None:
    """Refuses an input whose layout would make the original model alias memory differently."""
    if is_torch(value):
        shape, actual = tuple(value.shape), list(value.stride())
    elif isinstance(value, np.ndarray):
        shape, actual = value.shape, [stride // value.itemsize for stride in value.strides]
    else:
        return
    wanted = strides(layout.order, layout.steps, shape)
    if _significant(shape, actual) != _significant(shape, wanted):
        problem = f"has the strides {actual}, where the example's layout would give {wanted}"
    elif shape and layout.from_start and is_torch(value) and value.storage_offset():
        problem = "does not begin at the start of its storage"
    else:
        return
    raise LaunchError(
        f"the model's results depend on the layout of input '{name}', which {problem}",
        code="E_LAUNCH_BAD_LAYOUT",
        hints="give it the example input's layout, or compile with an example in this layout",
    )
