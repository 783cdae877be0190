"""Saves the Python variables that a module can reach, so that tracing can restore them."""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from tessera_tvm.frontends.torch.capture import accessors
from tessera_tvm.frontends.torch.capture.accessors import Accessor, Items
from tessera_tvm.lang.reachability import is_user_object, names_in, reachable

_ABSENT = object()


class Change(NamedTuple):
    name: Hashable
    before: object
    after: object


def _of_assigned_globals(function: types.FunctionType) -> Accessor:
    """Covers only the globals that the function assigns, since other threads may use the rest."""
    code: types.CodeType = function.__code__
    table, names = function.__globals__, names_in(code, "STORE_GLOBAL")

    def write(items: Items) -> None:
        for name in names:
            if name in items:
                table[name] = items[name]
            else:
                table.pop(name, None)

    return Accessor(lambda: {name: table[name] for name in names if name in table}, write)


def _accessors(item: object) -> Iterator[Accessor]:
    if isinstance(item, list):
        yield accessors.of_sequence(item)
    elif isinstance(item, dict):
        yield accessors.of_dict(item)
    elif isinstance(item, types.FunctionType):
        yield from map(accessors.of_cell, item.__closure__ or (), item.__code__.co_freevars)
        yield _of_assigned_globals(item)
    elif is_user_object(item):
        yield from accessors.of_attributes(item)


def _changes(old: Items, new: Items) -> list[Change]:
    every = (Change(key, old.get(key, _ABSENT), new.get(key, _ABSENT)) for key in old | new)
    return [x for x in every if x.before is not x.after]


class Snapshot:
    """Records the present value of each variable that `root` can reach."""

    def __init__(self, root: object) -> None:
        self._saved = [(x, x.read()) for item in reachable(root) for x in _accessors(item)]

    def changes(self) -> list[Change]:
        return [x for accessor, saved in self._saved for x in _changes(saved, accessor.read())]

    def restore(self, chosen: Callable[[Change], bool] = lambda _: True) -> None:
        """Undoes the `chosen` changes since the snapshot was taken."""
        for accessor, saved in self._saved:
            now = accessor.read()
            if undone := {x.name: x.before for x in _changes(saved, now) if chosen(x)}:
                accessor.write({key: x for key, x in (now | undone).items() if x is not _ABSENT})
