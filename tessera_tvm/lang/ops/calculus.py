"""Derivatives in space: exact ones for a function of coordinates, and differences on a grid."""

from __future__ import annotations

import math
import operator as arithmetic
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from tessera_tvm.lang import autodiff, axis_tracking, primitives
from tessera_tvm.lang.dtypes import FLOAT
from tessera_tvm.lang.errors import graph_error, option_error, shape_error
from tessera_tvm.lang.nodes import Node, history, steps_behind
from tessera_tvm.lang.operands import as_floats, as_tensor, axis_of, operator, promote
from tessera_tvm.lang.operators import Definition
from tessera_tvm.lang.scope import deferred
from tessera_tvm.lang.tape import record
from tessera_tvm.lang.tensors import Tensor, TensorLike, apply

Axis = int | str | Tensor
Axes = Axis | list[Axis] | tuple[Axis, ...] | None
Spacing = float | Tensor | list[float] | tuple[float, ...] | None
Coordinates = dict[str, list[Node]]  # by name

_GRID_AXES: dict[object, int] = {"x": 0, "y": 1, "z": 2}


@operator
def coordinate(values: TensorLike, name: str) -> Tensor:
    """Marks values as positions along the axis `name`, for `op.grad` and `op.laplacian`."""
    (x,) = as_floats("coordinate", values)
    made = apply(primitives.identity, x)
    made._node.coordinate, made._node.from_coordinate = str(name), True
    return made


def _is_fixed(node: Node) -> bool:
    """Tells whether a node is constant in space, as a parameter trained on coordinates is."""
    return node.is_update or node.is_gradient


def _coordinates(u: Tensor, is_grid: bool) -> Coordinates:
    """Finds the coordinates behind `u`. For a grid, those behind an assignment do not count."""
    found: Coordinates = {}
    for node in history([u._node], lambda x: _is_fixed(x) or (is_grid and x.is_assigned)):
        if node.coordinate:
            found.setdefault(node.coordinate, []).append(node)
        elif node.from_coordinate and not node.inputs and not (is_grid and node.is_assigned):
            raise graph_error(
                f"a {node.spec} from {node.site.location()} was computed from coordinates, but"
                " no longer has that history",
                "take the derivative where it is computed; for differences, use tensor.from_numpy",
            )
    return found


def _is_pointwise(u: Tensor, along: Node) -> bool:
    """Tells whether `u` provably has one value for each point, in order. Raises if points mix."""
    steps = steps_behind([u._node], lambda x: x.serial <= along.serial or _is_fixed(x))
    tape, _ = record(steps, [u._node], [along])
    point_axes = [axis for axis, size in enumerate(along.spec.shape) if size != 1]
    states = [axis_tracking.track(tape, 1, axis, differentiably=True)[0] for axis in point_axes]
    first = states[0] if states else None
    if isinstance(first, axis_tracking.Mixed) and len(set(map(type, states))) == 1:
        raise graph_error(
            f"a value of this {u._node.spec} depends on several points, which {first.name} at"
            f" {first.site.location()} combines",
            "use op.stop_gradient on what is taken over all the points",
        )
    in_order = [axis_tracking.Tracked(axis) for axis, size in enumerate(u.shape) if size != 1]
    return states == in_order and u.size == math.prod(along.spec.shape)


def _derivative(u: Tensor, along: list[Node]) -> Tensor:
    """Each value of `u` depends on one point, so a single VJP or JVP gives every derivative."""
    pointwise = [_is_pointwise(u, x) for x in along]
    if pointwise == [True] and u._node.spec.dtype == along[0].spec.dtype:  # a VJP is cheaper
        found = autodiff.vjp([u], along, [autodiff.filled_gradient(u._node, 1)], _is_fixed)
        return found[0].reshape(u.shape) if found else autodiff.filled_gradient(u._node, 0)
    ones = [autodiff.filled_gradient(x, 1) for x in along]
    return autodiff.jvp([u], along, ones, stops=_is_fixed)[0]


def _stencil(
    inner: Sequence[float], edge: Sequence[float], far_sign: int, u: torch.Tensor, axis: int
) -> torch.Tensor:
    """Takes central differences inside, and one-sided ones of the same order at each end."""
    length = u.shape[axis]
    if length < len(edge):
        raise ValueError(f"axis {axis} needs {len(edge)} points, or make u of tensor.coordinate")

    def weighted(terms: Iterable[tuple[int, float]], size: int) -> torch.Tensor:
        return reduce(torch.add, (w * u.narrow(axis, at, size) for at, w in terms if w))

    last = ((length - 1 - n, far_sign * w) for n, w in enumerate(edge))
    parts = weighted(enumerate(edge), 1), weighted(enumerate(inner), length - 2), weighted(last, 1)
    return torch.cat(parts, axis)


_FIRST = Definition(partial(_stencil, (-0.5, 0, 0.5), (-1.5, 2, -0.5), -1), "grad")
_SECOND = Definition(partial(_stencil, (1, -2, 1), (2, -5, 4, -1), 1), "laplacian")


def _along(u: Tensor, axis: Axis, spacing: Spacing, order: int, known: Coordinates) -> Tensor:
    """Differentiates `order` times along one axis: exactly for a coordinate, else on the grid."""
    if isinstance(axis, Tensor) or (known and isinstance(axis, str)):
        if spacing is not None:
            message = f"this {u._node.spec} is a function of coordinates, and has no spacing"
            raise option_error(message, "leave it out; for differences, use tensor.from_numpy(u)")
        if not isinstance(axis, Tensor) and axis not in known:
            message = f"this {u._node.spec} is a function of {', '.join(known)}, and not of {axis}"
            raise graph_error(message, "name one of those")
        nodes = [axis._node] if isinstance(axis, Tensor) else known[str(axis)]
        for _ in range(order):
            u = _derivative(u, nodes)
        return u
    index = axis_of(u, _GRID_AXES.get(axis, axis))
    if isinstance(spacing, tuple | list) and not index < len(spacing) <= u.ndim:
        message = f"{spacing} is not a spacing for {u._node.spec}"
        raise shape_error(message, "give one number, or one for each axis")
    step = spacing[index] if isinstance(spacing, tuple | list) else spacing
    step = 1.0 if step is None else step
    return apply(_SECOND if order == 2 else _FIRST, u, axis=index) / step**order


def _derivatives(
    name: str, given: TensorLike, axes: Axes, spacing: Spacing, order: int
) -> list[Tensor]:
    (u,), _ = promote(name, [as_tensor(given)], FLOAT)
    known = _coordinates(u, is_grid=spacing is not None)
    if axes is None:
        axes = [x for x in known if x != "t" or order == 1] if known else list(range(u.ndim))
    if not (axes := axes if isinstance(axes, tuple | list) else [axes]):
        raise shape_error(f"{u._node.spec} has no axis in space", "name the axes")
    with deferred():
        return [_along(u, axis, spacing, order, known) for axis in axes]


@operator
def grad(u: TensorLike, axis: Axes = None, spacing: Spacing = None) -> Any:
    """Returns the derivative along an axis, or a list of them for several axes, by default all.

    If `u` was computed from `tensor.coordinate`s, `axis` names one, or is the tensor itself.
    Otherwise `u` is a grid whose axes 0, 1 and 2 are "x", "y" and "z", with a `spacing` of 1 by
    default.
    """
    found = _derivatives("grad", u, axis, spacing, 1)
    return found if isinstance(axis, tuple | list | None) else found[0]


@operator
def laplacian(u: TensorLike, axes: Axes = None, spacing: Spacing = None) -> Tensor:
    """Sums second derivatives, taken as in `grad`, along `axes` or else along all but "t"."""
    return reduce(arithmetic.add, _derivatives("laplacian", u, axes, spacing, 2))
