"""Reads and replaces the contents of each kind of mutable Python object, always as a dict."""

import copy
import pickle
import random
import threading
import types
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tessera_tvm.frontends.torch import internals

Items = dict[Hashable, Any]

RAW_KEY = "__bytes__"  # the only key of an object whose contents are `RawContents`
_BULK_ITEMS = 1000  # a container with this many numbers or strings is treated as one value


class Accessor(NamedTuple):
    read: Callable[[], Items]
    write: Callable[[Items], None]


class RawContents(bytes):
    """The contents of an array or a random generator, which tracing cannot follow item by item."""

    copied: Any  # for a large container, whose bytes are only the ids of its items


def same(first: Items, second: Items) -> bool:
    """Whether two dicts have the same objects under the same keys, in the same order."""
    return list(first) == list(second) and all(map(_is_same, first.values(), second.values()))


def _is_same(a: object, b: object) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple) and a is not b:
        return type(a) is type(b) and len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (isinstance(a, RawContents) and isinstance(b, RawContents) and a == b)


def of_dict(target: dict[Any, object]) -> Accessor:
    """Edits a dict through its base class, since a subclass may forbid edits."""
    base = OrderedDict if isinstance(target, OrderedDict) else dict

    def read() -> Items:
        return dict(base.items(target))

    def write(items: Items) -> None:
        """Keys that stay in order are never removed, since other threads may be reading them."""
        now = read()
        kept = [key for key in now if key in items]
        is_in_order = kept == list(items)[: len(kept)]
        for key in now.keys() - kept if is_in_order else now:
            base.__delitem__(target, key)
        for key, value in items.items():
            base.__setitem__(target, key, value)

    return Accessor(read, write)


def of_sequence(target: list[object] | deque[object]) -> Accessor:
    def write(items: Items) -> None:
        target.clear()
        target.extend(items.values())

    return Accessor(lambda: dict(enumerate(list(target))), write)


def _of_set(target: set[Hashable]) -> Accessor:
    def write(items: Items) -> None:
        target.clear()
        target.update(items)

    return Accessor(lambda: dict.fromkeys(sorted(target, key=hash)), write)


def of_cell(target: types.CellType, key: str = "__value__") -> Accessor:
    def read() -> Items:
        try:
            return {key: target.cell_contents}
        except ValueError:  # the variable has not been assigned yet
            return {}

    def write(items: Items) -> None:
        if items:
            target.cell_contents = items[key]
        else:
            del target.cell_contents

    return Accessor(read, write)


def of_class(target: type) -> Accessor:
    def write(items: Items) -> None:
        now = dict(vars(target))
        for name in now.keys() - items.keys():
            delattr(target, name)
        for key, value in items.items():
            if key not in now or now[str(key)] is not value:
                setattr(target, str(key), value)

    return Accessor(lambda: dict(vars(target).items()), write)


def _of_slots(target: object, members: list[types.MemberDescriptorType]) -> Accessor:
    def read() -> Items:
        items: Items = {}
        for member in members:
            with suppress(AttributeError):  # an empty slot, which `hasattr` may find in the class
                items[member.__name__] = member.__get__(target)
        return items

    def write(items: Items) -> None:
        now = read()
        for member in members:
            if member.__name__ in items:
                member.__set__(target, items[member.__name__])
            elif member.__name__ in now:
                member.__delete__(target)

    return Accessor(read, write)


def _of_bytes(dump: Callable[[], bytes], load: Callable[[bytes], object]) -> Accessor:
    def write(items: Items) -> None:
        load(items[RAW_KEY])

    return Accessor(lambda: {RAW_KEY: RawContents(dump())}, write)


def _of_array(target: np.ndarray) -> Accessor:
    def load(data: bytes) -> None:
        target[...] = np.frombuffer(data, target.dtype).reshape(target.shape)

    return _of_bytes(target.tobytes, load)


def _of_pickled(get_state: Callable[[], object], set_state: Callable[..., None]) -> Accessor:
    return _of_bytes(lambda: pickle.dumps(get_state()), lambda data: set_state(pickle.loads(data)))


def _of_torch_generator(target: torch.Generator) -> Accessor:
    @internals.disable_modes()
    def dump() -> bytes:
        return target.get_state().numpy().tobytes()

    @internals.disable_modes()
    def load(data: bytes) -> None:
        target.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    return _of_bytes(dump, load)


def _of_bulk(target: Any) -> Accessor:
    """Treats a buffer, or a large container of plain values such as a vocabulary, as one value."""

    def read() -> Items:
        copied = copy.copy(target)
        parts = (*copied, *copied.values()) if isinstance(copied, dict) else copied
        is_buffer = isinstance(copied, array | bytearray)
        contents = RawContents(copied if is_buffer else array("Q", map(id, parts)))
        contents.copied = copied
        return {RAW_KEY: contents}

    def write(items: Items) -> None:
        if isinstance(target, dict):
            of_dict(target).write(items[RAW_KEY].copied)
        else:
            target[:] = items[RAW_KEY].copied

    return Accessor(read, write)


def _is_bulk(value: Any) -> bool:
    if type(value) not in (list, dict) or len(value) < _BULK_ITEMS:
        return isinstance(value, array | bytearray)
    return set(map(type, value.values() if isinstance(value, dict) else value)) <= {int, float, str}


def global_generators() -> tuple[object, ...]:
    """Returns the generators behind the functions of `random` and `numpy.random`."""
    return random.random.__self__, np.random.get_bit_generator()  # type: ignore[attr-defined]


def of_contents(value: object) -> Accessor | None:
    """Returns the accessor of a container's items, or None if the value is no container."""
    if _is_bulk(value):
        return _of_bulk(value)
    if isinstance(value, dict):
        return of_dict(value)
    if isinstance(value, list | deque):
        return of_sequence(value)
    if isinstance(value, set):
        return _of_set(value)
    if isinstance(value, types.CellType):
        return of_cell(value)
    if type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject:
        return _of_array(value) if value.nbytes else None
    if type(value) is torch.Generator and value is not torch.default_generator:
        return _of_torch_generator(value)
    if type(value) is random.Random:
        return _of_pickled(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        return of_contents(value.bit_generator)
    if isinstance(value, np.random.RandomState):
        return of_contents(value._bit_generator)
    if isinstance(value, np.random.BitGenerator):
        return _of_pickled(partial(getattr, value, "state"), partial(setattr, value, "state"))
    return None


def of_attributes(value: object) -> Iterator[Accessor]:
    """Yields the accessors of an instance's `__dict__` and `__slots__`."""
    try:
        reader = threading.local if isinstance(value, threading.local) else object
        attributes = reader.__getattribute__(value, "__dict__")  # type: ignore[arg-type]
    except (AttributeError, TypeError):
        attributes = None
    if isinstance(attributes, dict):
        yield of_dict(attributes)
    if slots := _slots_of(type(value)):
        yield _of_slots(value, slots)


def _slots_of(kind: type) -> list[types.MemberDescriptorType]:
    slotted = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [x for own in slotted for x in own.values() if isinstance(x, types.MemberDescriptorType)]
