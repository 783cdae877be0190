"""Derivatives in space: exact ones for a function of coordinates, and differences on a grid."""

from __future__ import annotations

import functools
import math
import operator as arithmetic
from typing import Any

import torch

from tessera_tvm.lang import autodiff, axis_tracking, primitives
from tessera_tvm.lang.dtypes import FLOAT
from tessera_tvm.lang.nodes import Node, history
from tessera_tvm.lang.operands import alike, as_tensor, axis_of, floats, operator
from tessera_tvm.lang.operators import defined
from tessera_tvm.lang.scope import mistake, scoped, wrong_option
from tessera_tvm.lang.tape import is_step, record
from tessera_tvm.lang.tensors import Tensor, apply

_GRID_AXES = {"x": 0, "y": 1, "z": 2}


@operator
def coordinate(values: Any, name: str) -> Tensor:
    """Positions along the axis `name`, for `op.grad` and `op.laplacian` of what is made of them."""
    (x,) = floats("coordinate", values)
    made = apply(primitives.identity, x)
    made._node.coordinate, made._node.from_coordinate = str(name), True
    return made


def _is_fixed(node: Node) -> bool:
    """A parameter does not vary in space, although it was trained on coordinates."""
    return node.is_update or node.is_gradient


def _coordinates(u: Tensor, is_grid: bool) -> dict[str, list[Node]]:
    """A grid's values may have been assigned from a function of coordinates."""
    found: dict[str, list[Node]] = {}
    for node in history([u._node], lambda x: _is_fixed(x) or (is_grid and x.is_assigned)):
        if node.coordinate:
            found.setdefault(node.coordinate, []).append(node)
        elif node.from_coordinate and not node.inputs and not (is_grid and node.is_assigned):
            raise mistake(
                f"a {node.spec} from {node.place.location()} was computed from coordinates, but"
                " no longer has that history",
                "take the derivative where it is computed; for differences, use tensor.from_numpy",
                "E_GRAPH_INVALID",
            )
    return found


def _is_pointwise(u: Tensor, along: Node) -> bool:
    """Whether `u` provably has one value for each point, in order. Combining points is refused."""

    def is_given(node: Node) -> bool:
        return node.serial <= along.serial or _is_fixed(node) or not is_step(node)

    steps = [x for x in history([u._node], is_given) if not is_given(x)]
    tape, _ = record(steps, [u._node], [along])
    ours, theirs = (
        [n for n, size in enumerate(x.spec.shape) if size != 1] for x in (along, u._node)
    )
    states = [axis_tracking.follow(tape, 1, axis, differentiably=True)[0] for axis in ours]
    if (
        states
        and isinstance(first := states[0], axis_tracking.Mixed)
        and len(set(map(type, states))) == 1
    ):
        raise mistake(
            f"a value of this {u._node.spec} depends on several points, which {first.name} at"
            f" {first.place.location()} combines",
            "use op.stop_gradient on what is taken over all the points",
            "E_GRAPH_INVALID",
        )
    return states == list(map(axis_tracking.Followed, theirs)) and u.size == math.prod(
        along.spec.shape
    )


def _derivative(u: Tensor, along: list[Node]) -> Tensor:
    """Each value of `u` depends on one point, so one product with the Jacobian gives them all."""
    pointwise = [_is_pointwise(u, x) for x in along]
    if pointwise == [True] and u._node.spec.dtype == along[0].spec.dtype:  # which is cheaper
        found = autodiff.pull_back([u], along, [autodiff.filled(u._node, 1)], _is_fixed)
        return found[0].reshape(u.shape) if found else autodiff.filled(u._node, 0)
    ones = [autodiff.filled(x, 1) for x in along]
    return autodiff.push_forward([u], along, ones, stops=_is_fixed)[0]


def _stencil(u: Any, axis: int, inner: Any, edge: Any, far_sign: int) -> Any:
    """Central weights inside, and one-sided ones of the same order at each end."""
    length = u.shape[axis]
    if length < len(edge):
        raise ValueError(f"axis {axis} needs {len(edge)} points, or make u of tensor.coordinate")

    def weighted(terms: Any, size: Any) -> Any:
        return functools.reduce(torch.add, (w * u.narrow(axis, at, size) for at, w in terms if w))

    last = ((length - 1 - n, far_sign * w) for n, w in enumerate(edge))
    return torch.cat(
        [weighted(enumerate(edge), 1), weighted(enumerate(inner), length - 2), weighted(last, 1)],
        axis,
    )


_FIRST = defined(
    functools.partial(_stencil, inner=(-0.5, 0, 0.5), edge=(-1.5, 2, -0.5), far_sign=-1), "grad"
)
_SECOND = defined(
    functools.partial(_stencil, inner=(1, -2, 1), edge=(2, -5, 4, -1), far_sign=1), "laplacian"
)


def _along(u: Tensor, axis: Any, spacing: Any, order: int, known: dict[str, list[Node]]) -> Tensor:
    if isinstance(axis, Tensor) or (known and isinstance(axis, str)):
        if spacing is not None:
            message = f"this {u._node.spec} is a function of coordinates, and has no spacing"
            raise wrong_option(message, "leave it out; for differences, use tensor.from_numpy(u)")
        if not isinstance(axis, Tensor) and axis not in known:
            message = f"this {u._node.spec} is a function of {', '.join(known)}, and not of {axis}"
            raise mistake(message, "name one of those", "E_GRAPH_INVALID")
        nodes = [axis._node] if isinstance(axis, Tensor) else known[axis]
        for _ in range(order):
            u = _derivative(u, nodes)
        return u
    index = axis_of(u, _GRID_AXES.get(axis, axis))
    if isinstance(spacing, tuple | list) and not index < len(spacing) <= u.ndim:
        raise mistake(
            f"{spacing} is no spacing for {u._node.spec}", "give one number, or one an axis"
        )
    step = spacing[index] if isinstance(spacing, tuple | list) else spacing
    step = 1.0 if step is None else step
    return apply(_SECOND if order == 2 else _FIRST, u, axis=index) / step**order


def _derivatives(name: str, given: Any, axes: Any, spacing: Any, order: int) -> list[Tensor]:
    (u,), _ = alike(name, [as_tensor(given)], FLOAT)
    known = _coordinates(u, is_grid=spacing is not None)
    if axes is None:
        axes = [x for x in known if x != "t" or order == 1] if known else list(range(u.ndim))
    if not (axes := axes if isinstance(axes, tuple | list) else [axes]):
        raise mistake(f"{u._node.spec} has no axis in space", "name the axes")
    with scoped(is_nested=True):
        return [_along(u, axis, spacing, order, known) for axis in axes]


@operator
def grad(u: Any, axis: Any = None, spacing: Any = None) -> Any:
    """The derivative along an axis; for several axes, or by default all, a list of them.

    If `u` was computed from `tensor.coordinate`s, `axis` names one, or is the tensor itself.
    Otherwise `u` is a grid whose axes 0, 1 and 2 are "x", "y" and "z", with a `spacing` of 1 by
    default.
    """
    found = _derivatives("grad", u, axis, spacing, 1)
    return found if isinstance(axis, tuple | list | None) else found[0]


@operator
def laplacian(u: Any, axes: Any = None, spacing: Any = None) -> Tensor:
    """The sum of second derivatives, as `grad` takes them. By default, along all axes but "t"."""
    return functools.reduce(arithmetic.add, _derivatives("laplacian", u, axes, spacing, 2))
