"""Repeats the model's changes to its container arguments: lists, dicts, dataclasses and caches."""

import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.runtime.signature import Assignment, Signature, Tree
from tessera_tvm.runtime.structure import Array, Convert, parts, rebuilder

KeyPath = tuple[str | int, ...]


class Assignments:
    """The container updates of one call. The constructor checks that all of them are possible."""

    def __init__(self, signature: Signature, given: Mapping[str, object]) -> None:
        self._objects: dict[KeyPath, object] = {}
        for parameter in signature.parameters:
            self._objects.update(_walk(parameter.tree, given[parameter.name], (parameter.name,)))
        self._assignments = signature.assignments
        for assignment in self._assignments:
            self._check(assignment)

    def _check(self, assignment: Assignment) -> None:
        target = self._objects[assignment.path]
        if sum(other is target for other in self._objects.values()) > 1:
            problem = "is given twice"
        elif isinstance(target, tuple) or _is_read_only(target):
            problem = f"is a {type(target).__name__}, which cannot be changed"
        else:
            return
        name, *keys = assignment.path
        raise LaunchError(
            f"the model changes input '{name}{''.join(f'[{key!r}]' for key in keys)}', "
            f"but it {problem}",
            code="E_LAUNCH_INVALID_ARGUMENT",
            hints="pass a list or a dict that is not used elsewhere in the call",
        )

    def apply(self, outputs: Sequence[Array], convert: Convert) -> None:
        used: set[int] = set()
        for assignment in self._assignments:
            target, tree = self._objects[assignment.path], self._resolved(assignment.contents)
            if tree.kind == "object":
                _fill_cache(target, rebuilder(tree.children[0], used)(outputs, convert))
            else:
                _fill(target, rebuilder(tree, used)(outputs, convert))

    def _resolved(self, tree: Tree) -> Tree:
        """Replaces each reference to an argument with the object that the caller passed."""
        if tree.kind == "argument":
            return Tree("constant", self._objects[tree.keys])
        return dataclasses.replace(tree, children=tuple(map(self._resolved, tree.children)))


def _walk(tree: Tree, value: object, path: KeyPath) -> Iterator[tuple[KeyPath, object]]:
    yield path, value
    if tree.children:
        keys = tree.keys or range(len(tree.children))
        for key, child, item in zip(keys, tree.children, parts(tree, value, ""), strict=True):
            yield from _walk(child, item, (*path, key))


def _is_read_only(target: object) -> bool:
    return isinstance(target, Mapping) and not isinstance(target, MutableMapping)


def _fill(target: object, contents: Any) -> None:
    if isinstance(target, list):
        target[:] = contents
    elif isinstance(target, MutableMapping):
        if list(target) != list(contents)[: len(target)]:
            target.clear()
        for key, value in contents.items():
            target[key] = value
    else:
        for name, value in contents.items():
            setattr(target, name, value)


def _fill_cache(cache: Any, pairs: Sequence[tuple[Array, Array]]) -> None:
    """Sets the keys and values of each layer of a Hugging Face `DynamicCache`."""
    for number, (keys, values) in enumerate(pairs):
        if number < len(cache.layers) and cache.layers[number].keys is not None:
            cache.layers[number].keys, cache.layers[number].values = keys, values
        else:
            cache.update(keys, values, number)
