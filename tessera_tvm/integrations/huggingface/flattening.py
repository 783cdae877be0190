"""Splits a call's arguments or results into leaves and a hashable description of the rest.

PyTorch's pytrees would not do. They cannot hold most key-value caches, and they lose the identity
of a cache or a dict of features, which a model changes in place.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from transformers import Cache
from transformers.utils import ModelOutput

from tessera_tvm.base.errors import LaunchError

Path = tuple[Hashable, ...]
Leaf = torch.Tensor | int

_CONSTANTS = (type(None), bool, int, float, str, type, enum.Enum, torch.dtype, torch.device)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COUNTERS = ("cumulative_length",)  # the ints in a cache that change at every step


class Node(NamedTuple):
    """One value of a nested structure."""

    kind: Literal["leaf", "given", "constant", "tuple", "list", "mapping", "output", "cache"]
    cls: type | None = None
    # The index of a leaf, a constant, or the index of the argument that a container is.
    value: Any = None
    keys: tuple[Hashable, ...] = ()
    children: tuple[Node, ...] = ()


class Flattened:
    """The leaves and the mutable containers of a value, and the `Node` that describes it.

    A result is flattened `after` the call's arguments, and refers to whatever it took from them.
    """

    def __init__(self, value: object, after: Sequence[object] = ()) -> None:
        self.leaves: list[Leaf] = []
        self.paths: list[Path] = []
        self.objects: list[object] = []  # the tensors and the mutable containers
        self._given = {id(x): index for index, x in enumerate(after)}
        self.node = self._visit(value, ())

    def _visit(self, value: Any, path: Path) -> Node:
        given, cls = self._given.get(id(value)), type(value)
        if isinstance(value, torch.Tensor):
            self.objects.append(value)
            return self._leaf(value, path) if given is None else Node("given", None, given)
        if cls in _SYMBOLIC or (cls is int and path and path[-1] in _COUNTERS):
            return self._leaf(value, path)
        if isinstance(value, np.generic):
            return self._visit(value.item(), path)
        if isinstance(value, _CONSTANTS):
            return Node("constant", cls, value)
        kind, items = _contents(value, path)
        if kind not in ("tuple", "output"):
            self.objects.append(value)
        children = tuple(self._visit(item, (*path, key)) for key, item in items.items())
        return Node(kind, cls, given, tuple(items), children)

    def _leaf(self, value: Leaf, path: Path) -> Node:
        self.leaves.append(value)
        self.paths.append(path)
        return Node("leaf", None, len(self.leaves) - 1)


def _contents(value: object, path: Path) -> tuple[Any, Mapping[Any, object]]:
    """Returns a container's kind of `Node`, and its items."""
    if isinstance(value, tuple | list):
        return "tuple" if isinstance(value, tuple) else "list", dict(enumerate(value))
    if isinstance(value, Mapping):
        return "output" if isinstance(value, ModelOutput) else "mapping", value
    if any(x.__module__ == Cache.__module__ for x in type(value).__mro__):
        return "cache", vars(value)
    raise LaunchError(
        f"an accelerated model can neither take nor return a {type(value).__name__}",
        code="E_LAUNCH_INVALID_ARGUMENT",
        where=name_of(path),
        hints='use torch tensors and plain values; a tokenizer needs return_tensors="pt"',
    )


def name_of(path: Path) -> str:
    """Names a leaf of a pair of positional and keyword arguments."""
    named = list(itertools.dropwhile(lambda key: isinstance(key, int), path))
    return "_".join(map(str, named or ("argument", *path[1:])))


def rebuild(node: Node, leaves: Sequence[object], given: Sequence[Any] = ()) -> Any:
    """Undoes a flattening. A container that is one of the `given` objects is changed in place."""
    kind, cls, value, keys, children = node
    if kind in ("leaf", "given"):
        return (leaves if kind == "leaf" else given)[value]
    if kind == "constant" or cls is None:
        return value
    items = [rebuild(child, leaves, given) for child in children]
    if kind == "tuple":
        return cls(*items) if hasattr(cls, "_fields") else cls(items)
    if kind == "list":
        made: Any = [] if value is None else given[value]
        made[:] = items
        return made
    named: dict[Any, object] = dict(zip(keys, items, strict=True))
    if kind == "output":
        fields = getattr(cls, "__dataclass_fields__", named)
        made = cls(**{key: x for key, x in named.items() if key in fields})
    elif value is None:
        made = object.__new__(cls) if kind == "cache" else cls()
    else:
        made = given[value]
    table = vars(made) if kind == "cache" else made
    for key in [key for key in table if key not in named]:
        del table[key]
    for key, item in named.items():
        if key not in table or table[key] is not item:
            table[key] = item
    return made
