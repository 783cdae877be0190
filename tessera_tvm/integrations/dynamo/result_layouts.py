"""Gives results the strides, the shared memory and the autograd state that eager PyTorch would.

Compiled code returns dense tensors of their own, and the code after a graph break can tell.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.utils._sympy.printers import PythonPrinter

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.frontends.torch.internals import pytree, sympy_expr
from tessera_tvm.integrations.dynamo import autograd_barrier
from tessera_tvm.integrations.dynamo.aliased_inputs import reach
from tessera_tvm.integrations.dynamo.captured_graph import Captured, example, place


@dataclass(frozen=True)
class _Layout:
    """Where one result lies in its storage."""

    position: int
    like: Any  # the result in Dynamo's trace
    geometry: Callable[[dict[str, int]], Any]  # its shape, strides and offset in bytes, by symbols
    root: int | None  # the argument that it is a view of


def _storage(value: Any) -> int | None:
    if not isinstance(value, torch.Tensor):
        return None
    value = torch.func.debug_unwrap(value)  # as it is outside vmap and grad
    return value.untyped_storage()._cdata if value.layout == torch.strided else None


def _origin(node: Node) -> Node:
    """The node whose memory a view lies in."""
    storage = _storage(example(node))
    while True:
        for source in node.all_input_nodes:
            if storage in map(_storage, pytree.tree_leaves(example(source))):
                node = source
                break
        else:
            return node


def _numbers(x: Any) -> list[Any]:
    """The shape, the strides and the offset in bytes of a traced tensor, in SymPy."""
    offset = sympy_expr(x.storage_offset()) * x.itemsize
    return [*map(sympy_expr, (*x.shape, *x.stride())), offset]


def _symbols(values: Sequence[Any]) -> dict[str, tuple[int, int | None]]:
    """For each symbol that is an integer among `values` or a size of one: which, and its axis."""
    found: dict[str, tuple[int, int | None]] = {}
    for n, x in enumerate(values):
        sizes = enumerate(x.shape) if isinstance(x, torch.Tensor) else [(None, x)]
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and sympy_expr(size).is_Symbol:
                found.setdefault(sympy_expr(size).name, (n, axis))
    return found


class Results:
    def __init__(self, captured: Captured) -> None:
        self._captured = captured
        nodes, examples = captured.results, [example(x) for x in captured.results]
        origins = {n: _origin(nodes[n]) for n, x in enumerate(examples) if _storage(x)}
        roots = {n: captured.nodes.index(x) for n, x in origins.items() if x.op == "placeholder"}
        self.computed = [n for n in range(len(nodes)) if n not in roots]
        given = [example(x) for x in captured.nodes]
        self._symbols = _symbols([*given, *(examples[n] for n in self.computed)])

        self._same = {n: root for n, root in roots.items() if examples[n] is given[root]}
        self._views = [self._layout(n, root) for n, root in roots.items() if n not in self._same]
        groups: dict[int | None, list[int]] = {}
        for n in origins.keys() - roots.keys():
            groups.setdefault(_storage(examples[n]), []).append(n)
        alone = [x[0] for x in groups.values() if len(x) == 1 and _is_dense(examples[x[0]])]
        self._groups = [list(map(self._layout, x)) for x in groups.values() if x[0] not in alone]
        self._devices = {n: examples[n].device for n in alone if not examples[n].is_cpu}
        self._learned = [n for n in alone if examples[n].requires_grad]
        self._tainted = {n for n in captured.tensors if given[n].grad_fn is not None}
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
                where=place(node),
                hints="return a clone of it",
            )
        texts = [f"{PythonPrinter().doprint(x)}," for x in numbers]
        text = f"({''.join(texts[:rank])}), ({''.join(texts[rank:-1])}), {texts[-1]}"
        geometry = partial(eval, compile(text, "<sizes>", "eval"), {"math": math, "torch": torch})
        return _Layout(position, example(node), geometry, root)

    def assemble(self, args: Sequence[Any], values: Sequence[Any], written: Collection[int]) -> Any:
        """The graph's results, given compiled code's `values` for those in `computed`."""
        captured = self._captured
        results = dict(zip(self.computed, values, strict=True))
        results |= {n: args[root] for n, root in self._same.items()}
        results |= {n: results[n].to(device) for n, device in self._devices.items()}
        learned = [results[n] for n in self._learned]
        if written and (torch.is_grad_enabled() or any(captured.grad_modes)):
            changed = (args[n] for n in self._tainted.intersection(written))
            learned += [x for x in changed if not (x.is_leaf and x.requires_grad)]
        views: list[tuple[_Layout, Any, Any]] = []
        if self._views or self._groups:
            known = (*args, *values)
            sizes = {
                name: known[n] if axis is None else known[n].shape[axis]
                for name, (n, axis) in self._symbols.items()
            }
            views += [(x, args[x.root], x.geometry(sizes)) for x in self._views]  # type: ignore[index]
            for group in self._groups:
                places = [x.geometry(sizes) for x in group]
                base = _gathered(group, places, [results[x.position] for x in group])
                views += [(x, base, at) for x, at in zip(group, places, strict=True)]
                learned += [base] if any(x.like.requires_grad for x in group) else []
        sources = [args[n] for n in captured.learned]
        if learned:
            autograd_barrier.block(learned, sources, captured.place)
        for layout, base, at in views:
            with torch.set_grad_enabled(layout.like.requires_grad):
                view = _view(base, layout.like, *at)
            if not layout.like.requires_grad:
                view = view.detach() if view.requires_grad else view
            elif not view.requires_grad:
                autograd_barrier.block([view], sources, captured.place)
            elif self._has_own_backward:  # which a plain view would skip
                view.register_hook(partial(autograd_barrier.refuse, captured.place))
            results[layout.position] = view
        return tuple(results[n] for n in range(len(results)))


def _is_dense(x: Any) -> bool:
    """Whether a traced tensor lies as compiled code would return it, for any sizes."""
    stride = 1
    for size, actual in zip(x.shape[::-1], x.stride()[::-1], strict=True):
        if sympy_expr(size) != 1 and _at_least_one(sympy_expr(actual)) != stride:
            return False
        stride = _at_least_one(stride * sympy_expr(size))
    return sympy_expr(x.storage_offset()) == 0 and not (x.is_conj() or x.is_neg())


def _at_least_one(number: Any) -> Any:
    """A stride without the `Max(1, size)` that only matters for a tensor with no elements."""
    is_floor = lambda x: type(x).__name__ == "Max" and len(x.args) == 2 and x.args[0] == 1  # noqa: E731
    return number.replace(is_floor, lambda x: x.args[1]).expand()


def _view(base: Any, like: Any, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    offset = (offset + base.storage_offset() * base.itemsize) // like.itemsize
    if (base.dtype, base.is_conj(), base.is_neg()) == (like.dtype, like.is_conj(), like.is_neg()):
        return base.as_strided(shape, strides, offset)
    view = base.new_empty(0, dtype=like.dtype).set_(base.untyped_storage(), offset, shape, strides)
    return view.conj() if like.is_conj() else view._neg_view() if like.is_neg() else view


def _gathered(group: list[_Layout], places: list[Any], values: list[Any]) -> torch.Tensor:
    """One flat tensor, with each of `values` in its place."""
    ends = [at[2] + reach(*at[:2]) * x.like.itemsize for x, at in zip(group, places, strict=True)]
    first = next((v for x, v in zip(group, values, strict=True) if x.like.requires_grad), values[0])
    base = first.new_empty(-(-max(ends) // first.itemsize), device=group[0].like.device)
    for layout, (shape, strides, offset), value in zip(group, places, values, strict=True):
        once = tuple(slice(None if stride else 1) for stride in strides)  # of a broadcast axis
        _view(base, layout.like, shape, strides, offset)[once].copy_(value[once])
    return base
