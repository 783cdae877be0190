"""Finds what a model does to the lists, dicts, dataclasses and caches that it is given."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch import pytrees
from tessera_tvm.frontends.torch.capture import accessors
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.runtime.signature import Assignment, Tree

Keys = tuple[str | int, ...]
Contents = dict[Any, object]


def _contents(value: object) -> Contents:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        fields: Contents = {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
        return fields | getattr(value, "__dict__", {})
    return dict(enumerate(pytree.tree_leaves(value)))


class ArgumentSnapshot:
    """Remembers the arguments of a traced call as they were before it."""

    def __init__(self, named: Mapping[str, object]) -> None:
        self._paths: dict[int, Keys] = {}
        self._containers: list[tuple[object, Contents]] = []
        for name, value in named.items():
            self._visit((name,), value)

    def _visit(self, path: Keys, value: object) -> None:
        if isinstance(value, torch.Tensor):
            self._paths[id(value)] = path
        elif not pytree.tree_is_leaf(value):
            self._paths[id(value)] = path
            self._containers.append((value, contents := _contents(value)))
            for key, item in () if pytrees.is_cache(value) else contents.items():
                self._visit((*path, key), item)

    def assignments(self, output: Callable[[object], int]) -> Iterator[Assignment]:
        """Yields the new contents of each container that changed. `output` numbers a new value."""
        for container, before in self._containers:
            if not accessors.same(before, after := _contents(container)):
                yield Assignment(self._paths[id(container)], self._tree(container, after, output))

    def _tree(self, container: object, contents: Contents, output: Callable[[object], int]) -> Tree:
        if pytrees.is_cache(container):
            return self._value(container, output, is_known=lambda _: False)
        is_named = not isinstance(container, list)
        is_usual = isinstance(container, Mapping | list) or dataclasses.is_dataclass(container)
        if not is_usual or not all(isinstance(key, str | int) for key in contents):
            raise ExportError(
                f"the model changes the {type(container).__name__} that it is given as "
                f"{self._paths[id(container)][0]}",
                hints=["return the new values, or keep them in a list, a dict or a dataclass"],
            )
        items = (self._value(x, output, lambda y: id(y) in self._paths) for x in contents.values())
        return Tree("dict" if is_named else "list", None, tuple(items), (*contents,) * is_named)

    def _value(
        self, value: object, output: Callable[[object], int], is_known: Callable[[object], bool]
    ) -> Tree:
        pytrees.register_classes(value)
        leaves, spec = pytree.tree_flatten(value, is_known)
        parts = (
            Tree("argument", keys=self._paths[id(x)]) if is_known(x) else Tree("tensor", output(x))
            for x in leaves
        )
        return pytrees.tree(spec, parts, "a result")
