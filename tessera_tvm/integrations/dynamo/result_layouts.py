"""Gives results the strides, the shared memory and the autograd state that eager PyTorch would.

Compiled code returns dense tensors that share no memory, and the code after a graph break could
tell the difference.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.internals import pytree, sympy_expr
from tessera_tvm.integrations.dynamo import autograd_barrier
from tessera_tvm.integrations.dynamo.aliased_inputs import storage_extent
from tessera_tvm.integrations.dynamo.captured_graph import Args, CapturedGraph, example, location_of

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset in bytes


@dataclass(frozen=True)
class _Layout:
    """Says where one result lies in its storage."""

    position: int
    like: Tensor  # the result in Dynamo's trace
    geometry: Callable[[dict[str, int]], Geometry]  # takes the value of each symbol
    root: int | None  # the argument that the result is a view of


def _storage(value: object) -> int | None:
    if not isinstance(value, torch.Tensor):
        return None
    value = torch.func.debug_unwrap(value)  # removes the wrappers of vmap and grad
    return internals.storage_id(value) if value.layout == torch.strided else None


def _origin(node: Node) -> Node:
    """Finds the node that owns the memory of a view."""
    storage = _storage(example(node))
    while True:
        for source in node.all_input_nodes:
            if storage in map(_storage, pytree.tree_leaves(example(source))):
                node = source
                break
        else:
            return node


def _numbers(x: Tensor) -> list[sympy.Expr]:
    """Returns the shape, the strides and the offset in bytes of a traced tensor, in SymPy."""
    offset = sympy_expr(x.storage_offset()) * x.itemsize
    return [*map(sympy_expr, (*x.shape, *x.stride())), offset]


def _symbols(values: Args) -> dict[str, tuple[int, int | None]]:
    """Maps each symbol to where a call holds it: a position in `values`, and an axis or None."""
    found: dict[str, tuple[int, int | None]] = {}
    for n, x in enumerate(values):
        sizes = enumerate(x.shape) if isinstance(x, torch.Tensor) else [(None, x)]
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and sympy_expr(size).is_Symbol:
                found.setdefault(sympy_expr(size).name, (n, axis))
    return found


class ResultAssembler:
    def __init__(self, captured: CapturedGraph) -> None:
        self._captured = captured
        nodes, examples = captured.results, [example(x) for x in captured.results]
        origins = {n: _origin(nodes[n]) for n, x in enumerate(examples) if _storage(x)}
        roots = {n: captured.nodes.index(x) for n, x in origins.items() if x.op == "placeholder"}
        self.computed = [n for n in range(len(nodes)) if n not in roots]
        given = [example(x) for x in captured.nodes]
        self._symbols = _symbols([*given, *(examples[n] for n in self.computed)])

        # A result is an argument itself, a view of one, one of a group that shares new memory, or
        # a dense tensor that is alone in its memory.
        self._same = {n: root for n, root in roots.items() if examples[n] is given[root]}
        self._views = [self._layout(n, root) for n, root in roots.items() if n not in self._same]
        groups: dict[int | None, list[int]] = {}
        for n in origins.keys() - roots.keys():
            groups.setdefault(_storage(examples[n]), []).append(n)
        alone = [x[0] for x in groups.values() if len(x) == 1 and _is_dense(examples[x[0]])]
        self._groups = [list(map(self._layout, x)) for x in groups.values() if x[0] not in alone]
        self._devices = {n: examples[n].device for n in alone if not examples[n].is_cpu}
        self._needing_grad = [n for n in alone if examples[n].requires_grad]
        self._non_leaves = {n for n in captured.tensors if given[n].grad_fn is not None}
        custom = torch.ops.higher_order.autograd_function_apply
        self._has_own_backward = any(x.target is custom for x in captured.module.graph.nodes)

    def _layout(self, position: int, root: int | None = None) -> _Layout:
        node = self._captured.results[position]
        numbers, rank = _numbers(example(node)), example(node).ndim
        if root is not None:
            numbers[-1] -= _numbers(example(self._captured.nodes[root]))[-1]
        if any(symbol.name not in self._symbols for x in numbers for symbol in x.free_symbols):
            raise ModelImportError(
                "a result is a view whose place in memory depends on data",
                code="E_UNSUPPORTED_OP",
                where=location_of(node),
                hints="return a clone of it",
            )
        texts = [f"{internals.python_source(x)}," for x in numbers]
        text = f"({''.join(texts[:rank])}), ({''.join(texts[rank:-1])}), {texts[-1]}"
        geometry = partial(eval, compile(text, "<sizes>", "eval"), {"math": math, "torch": torch})
        return _Layout(position, example(node), geometry, root)

    def assemble(self, args: Args, values: Args, written: Collection[int]) -> tuple[object, ...]:
        """Builds the graph's results from the `values` that compiled code gave for `computed`."""
        captured = self._captured
        results = dict(zip(self.computed, values, strict=True))
        results |= {n: args[root] for n, root in self._same.items()}
        results |= {n: results[n].to(device) for n, device in self._devices.items()}
        needing_grad = [results[n] for n in self._needing_grad]
        if written and (torch.is_grad_enabled() or any(captured.grad_modes)):
            changed = (args[n] for n in self._non_leaves.intersection(written))
            needing_grad += [x for x in changed if not (x.is_leaf and x.requires_grad)]
        views: list[tuple[_Layout, Tensor, Geometry]] = []
        if self._views or self._groups:
            known = (*args, *values)
            sizes = {
                name: int(known[n]) if axis is None else known[n].shape[axis]
                for name, (n, axis) in self._symbols.items()
            }
            views += [(x, args[x.root], x.geometry(sizes)) for x in self._views]  # type: ignore[index]
            for group in self._groups:
                places = [x.geometry(sizes) for x in group]
                base = _gathered(group, places, [results[x.position] for x in group])
                views += [(x, base, at) for x, at in zip(group, places, strict=True)]
                needing_grad += [base] if any(x.like.requires_grad for x in group) else []
        sources = [args[n] for n in captured.needing_grad]
        if needing_grad:
            autograd_barrier.block(needing_grad, sources, captured.location)
        for layout, base, at in views:
            with torch.set_grad_enabled(layout.like.requires_grad):
                view = _view(base, layout.like, at)
            if not layout.like.requires_grad:
                view = view.detach() if view.requires_grad else view
            elif not view.requires_grad:
                autograd_barrier.block([view], sources, captured.location)
            elif self._has_own_backward:  # a plain view's gradient would bypass it
                view.register_hook(partial(autograd_barrier.refuse, captured.location))
            results[layout.position] = view
        return tuple(results[n] for n in range(len(results)))


def _is_dense(x: Tensor) -> bool:
    """Whether a traced tensor has the layout in which compiled code returns it, for any sizes."""
    stride = 1
    for size, actual in zip(x.shape[::-1], x.stride()[::-1], strict=True):
        if sympy_expr(size) != 1 and _without_max(sympy_expr(actual)) != stride:
            return False
        stride = _without_max(stride * sympy_expr(size))
    return sympy_expr(x.storage_offset()) == 0 and not (x.is_conj() or x.is_neg())


def _without_max(number: sympy.Expr) -> sympy.Expr:
    """Removes from a stride each `Max(1, size)`, which only matters for an empty tensor."""

    def is_floor(x: sympy.Basic) -> bool:
        return type(x).__name__ == "Max" and len(x.args) == 2 and x.args[0] == 1

    return number.replace(is_floor, lambda x: x.args[1]).expand()


def _view(base: Tensor, like: Tensor, geometry: Geometry) -> Tensor:
    shape, strides, offset = geometry
    offset = (offset + int(base.storage_offset()) * base.itemsize) // like.itemsize
    if (base.dtype, base.is_conj(), base.is_neg()) == (like.dtype, like.is_conj(), like.is_neg()):
        return base.as_strided(shape, strides, offset)
    view = base.new_empty(0, dtype=like.dtype).set_(base.untyped_storage(), offset, shape, strides)
    if like.is_conj():
        return view.conj()
    return internals.negated_view(view) if like.is_neg() else view


def _gathered(group: list[_Layout], places: list[Geometry], values: list[Tensor]) -> Tensor:
    """Copies results that share memory into one flat tensor, each at its own place."""
    ends = [
        at[2] + storage_extent(*at[:2]) * x.like.itemsize
        for x, at in zip(group, places, strict=True)
    ]
    first = next((v for x, v in zip(group, values, strict=True) if x.like.requires_grad), values[0])
    base = first.new_empty(-(-max(ends) // first.itemsize), device=group[0].like.device)
    for layout, at, value in zip(group, places, values, strict=True):
        # An axis that is broadcast, and so has a stride of 0, is written only once.
        first_only = tuple(slice(None if stride else 1) for stride in at[1])
        _view(base, layout.like, at)[first_only].copy_(value[first_only])
    return base
