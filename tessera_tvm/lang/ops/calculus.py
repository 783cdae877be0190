"""Derivatives in space: exact ones for a function of coordinates, and differences on a grid."""

from __future__ import annotations

import functools
import operator as arithmetic
from typing import Any

import torch

from tessera_tvm.lang import autodiff, primitives
from tessera_tvm.lang.dtypes import FLOAT
from tessera_tvm.lang.nodes import Node, history
from tessera_tvm.lang.operands import alike, as_tensor, axis_of, floats, operator
from tessera_tvm.lang.operators import defined
from tessera_tvm.lang.places import mistake, scoped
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


def _coordinates(u: Tensor) -> dict[str, list[Node]]:
    found: dict[str, list[Node]] = {}
    for node in history([u._node], _is_fixed):
        if node.coordinate:
            found.setdefault(node.coordinate, []).append(node)
        elif node.from_coordinate and not node.inputs:
            raise mistake(
                f"a {node.spec} from {node.place.location()} was computed from coordinates, but"
                " no longer has that history",
                "take the derivative where it is computed; for differences, use tensor.from_numpy",
                "E_GRAPH_INVALID",
            )
    return found


def _derivative(u: Tensor, along: list[Node]) -> Tensor:
    """Each value of `u` depends on one point, so one product with the Jacobian gives them all."""
    spec, first = u._node.spec, along[0].spec
    is_one_to_one = [n for n in first.shape if n != 1] == [n for n in spec.shape if n != 1]
    if len(along) == 1 and is_one_to_one and spec.dtype == first.dtype:  # which is cheaper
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
        if not isinstance(axis, Tensor) and axis not in known:
            message = f"this {u._node.spec} is a function of {', '.join(known)}, and not of {axis}"
            raise mistake(message, "name one of those", "E_GRAPH_INVALID")
        nodes = [axis._node] if isinstance(axis, Tensor) else known[axis]
        for _ in range(order):
            u = _derivative(u, nodes)
        return u
    index = axis_of(u, _GRID_AXES.get(axis, axis))
    if isinstance(spacing, tuple | list) and index >= len(spacing):
        raise mistake(f"there is no spacing for axis {index}", "give one number, or one an axis")
    step = spacing[index] if isinstance(spacing, tuple | list) else spacing
    return apply(_SECOND if order == 2 else _FIRST, u, axis=index) / step**order


def _derivatives(name: str, given: Any, axes: Any, spacing: Any, order: int) -> list[Tensor]:
    (u,), _ = alike(name, [as_tensor(given)], FLOAT)
    known = _coordinates(u)
    if axes is None:
        axes = [x for x in known if x != "t" or order == 1] if known else list(range(u.ndim))
    if not (axes := axes if isinstance(axes, tuple | list) else [axes]):
        raise mistake(f"{u._node.spec} has no axis in space", "name the axes")
    with scoped(is_nested=True):
        return [_along(u, axis, spacing, order, known) for axis in axes]


@operator
def grad(u: Any, axis: Any = None, spacing: Any = 1.0) -> Any:
    """The derivative along an axis; for several axes, or by default all, a list of them.

    If `u` was computed from `tensor.coordinate`s, `axis` names one, or is the tensor itself.
    Otherwise `u` is a grid with that `spacing`, whose axes 0, 1 and 2 are "x", "y" and "z".
    """
    found = _derivatives("grad", u, axis, spacing, 1)
    return found if isinstance(axis, tuple | list | None) else found[0]


@operator
def laplacian(u: Any, axes: Any = None, spacing: Any = 1.0) -> Tensor:
    """The sum of second derivatives, as `grad` takes them. By default, along all axes but "t"."""
    return functools.reduce(arithmetic.add, _derivatives("laplacian", u, axes, spacing, 2))
