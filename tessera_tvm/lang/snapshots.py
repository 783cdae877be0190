"""Saves the Python variables that a module can reach, so that tracing can restore them."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tessera_tvm.lang.reachability import attributes_of, names_in, reachable

Values = dict[object, object]
ABSENT = object()


class _Container(NamedTuple):
    """Reads and writes a list, a dict, an object, a closure's cell or a function's globals."""

    read: Callable[[], Values]
    write: Callable[[Values], None]


class Change(NamedTuple):
    name: object
    before: object
    after: object


def _write_list(items: list[object], values: Values) -> None:
    items[:] = values.values()


def _read_table(table: Values, keys: tuple[str, ...] | None) -> Values:
    return dict(table) if keys is None else {key: table[key] for key in keys if key in table}


def _write_table(table: Values, keys: tuple[str, ...] | None, values: Values) -> None:
    for key in _read_table(table, keys).keys() - values.keys():
        del table[key]
    for key, value in values.items():
        table[key] = value


def _read_attribute(owner: object, attribute: str, name: str) -> Values:
    with contextlib.suppress(AttributeError, ValueError):  # an empty slot, or an empty cell
        return {name: getattr(owner, attribute)}
    return {}


def _write_attribute(owner: object, attribute: str, values: Values) -> None:
    if values:
        setattr(owner, attribute, *values.values())
    else:
        delattr(owner, attribute)


def _table(table: Values, keys: tuple[str, ...] | None = None) -> _Container:
    return _Container(partial(_read_table, table, keys), partial(_write_table, table, keys))


def _attribute(owner: object, attribute: str, name: str) -> _Container:
    read = partial(_read_attribute, owner, attribute, name)
    return _Container(read, partial(_write_attribute, owner, attribute))


def _containers(item: object) -> Iterator[_Container]:
    if isinstance(item, list):
        yield _Container(lambda: dict(enumerate(item)), partial(_write_list, item))
    elif isinstance(item, dict):
        yield _table(item)
    elif isinstance(item, types.FunctionType):
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            yield _attribute(cell, "cell_contents", name)
        yield _table(item.__globals__, names_in(item.__code__, "STORE_GLOBAL"))  # type: ignore[arg-type]
    else:
        table, slots = attributes_of(item)
        yield _table(table)  # type: ignore[arg-type]
        yield from (_attribute(item, name, name) for name in slots)


def _changes(before: Values, after: Values) -> list[Change]:
    every = (Change(key, before.get(key, ABSENT), after.get(key, ABSENT)) for key in before | after)
    return [x for x in every if x.before is not x.after]


class Snapshot:
    """Records the present value of each variable that `root` can reach."""

    def __init__(self, root: object) -> None:
        self._saved = [(x, x.read()) for item in reachable(root) for x in _containers(item)]

    def changes(self) -> list[Change]:
        return [x for container, saved in self._saved for x in _changes(saved, container.read())]

    def restore(self, chosen: Callable[[Change], bool] = lambda _: True) -> None:
        """Undoes the `chosen` changes since the snapshot was taken."""
        for container, saved in self._saved:
            now = container.read()
            if undone := {x.name: x.before for x in _changes(saved, now) if chosen(x)}:
                container.write({key: x for key, x in (now | undone).items() if x is not ABSENT})
