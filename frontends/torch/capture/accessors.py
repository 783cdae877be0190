"""Reads and replaces the contents of each kind of mutable Python object, always as a dict."""

from __future__ import annotations

import copy
import pickle
import random
import threading
import types
from array import array
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

Items = dict[Hashable, object]

_BULK_ITEMS = 1000


class Holder(Protocol):
    def read(self) -> Items: ...
    def write(self, items: Items) -> None: ...


class Opaque(bytes):
    """The contents of a NumPy array or a random generator, which tracing cannot follow."""


def same(first: Items, second: Items) -> bool:
    """Whether two dicts have the same objects under the same keys, in the same order."""
    return list(first) == list(second) and all(map(_is_same, first.values(), second.values()))


def _is_same(a: object, b: object) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple) and a is not b:
        return type(a) is type(b) and len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (isinstance(a, Opaque) and isinstance(b, Opaque) and a == b)


@dataclass(frozen=True)
class Mapping:
    """A dict. It is edited through its base class, since a subclass may forbid that."""

    target: dict[Any, Any]

    @property
    def _base(self) -> Any:
        return OrderedDict if isinstance(self.target, OrderedDict) else dict

    def read(self) -> Items:
        return dict(self._base.items(self.target))

    def write(self, items: Items) -> None:
        """Keys that stay in order are never absent, since other threads may be reading them."""
        now = self.read()
        kept = [key for key in now if key in items]
        is_in_order = kept == list(items)[: len(kept)]
        for key in now.keys() - kept if is_in_order else now:
            self._base.__delitem__(self.target, key)
        for key, value in items.items():
            self._base.__setitem__(self.target, key, value)


@dataclass(frozen=True)
class _Sequence:
    target: list[Any] | deque[Any]

    def read(self) -> Items:
        return dict(enumerate(list(self.target)))

    def write(self, items: Items) -> None:
        self.target.clear()
        self.target.extend(items.values())


@dataclass(frozen=True)
class _Set:
    target: set[Any]

    def read(self) -> Items:
        return dict.fromkeys(sorted(self.target, key=hash))

    def write(self, items: Items) -> None:
        self.target.clear()
        self.target.update(items)


@dataclass(frozen=True)
class _Cell:
    target: types.CellType

    def read(self) -> Items:
        try:
            return {"__value__": self.target.cell_contents}
        except ValueError:  # the variable has not been assigned yet
            return {}

    def write(self, items: Items) -> None:
        if items:
            self.target.cell_contents = items["__value__"]
        else:
            del self.target.cell_contents


@dataclass(frozen=True)
class ClassAttributes:
    target: type

    def read(self) -> Items:
        return dict(vars(self.target).items())

    def write(self, items: Items) -> None:
        now = self.read()
        for name in now.keys() - items.keys():
            delattr(self.target, str(name))
        for name, value in items.items():
            if name not in now or now[name] is not value:
                setattr(self.target, str(name), value)


@dataclass(frozen=True)
class _Slots:
    target: object
    members: tuple[types.MemberDescriptorType, ...]

    def read(self) -> Items:
        present = (x for x in self.members if hasattr(self.target, x.__name__))
        return {x.__name__: x.__get__(self.target) for x in present}

    def write(self, items: Items) -> None:
        now = self.read()
        for member in self.members:
            if member.__name__ in items:
                member.__set__(self.target, items[member.__name__])
            elif member.__name__ in now:
                member.__delete__(self.target)


@dataclass(frozen=True)
class _Array:
    target: np.ndarray

    def read(self) -> Items:
        return {"__bytes__": Opaque(self.target.tobytes())}

    def write(self, items: Any) -> None:
        values = np.frombuffer(items["__bytes__"], self.target.dtype)
        self.target[...] = values.reshape(self.target.shape)


class _Copied(Opaque):
    contents: Any


@dataclass(frozen=True)
class _Bulk:
    """A buffer, or a large container of plain values such as a vocabulary, taken as one value."""

    target: Any

    def read(self) -> Items:
        contents = copy.copy(self.target)
        if isinstance(contents, array | bytearray):
            copied = _Copied(contents)
        else:
            parts = (*contents, *contents.values()) if isinstance(contents, dict) else contents
            copied = _Copied(array("Q", map(id, parts)))
        copied.contents = contents
        return {"__bytes__": copied}

    def write(self, items: Any) -> None:
        contents = items["__bytes__"].contents
        if isinstance(contents, dict):
            Mapping(self.target).write(contents)
        else:
            self.target[:] = contents


def _is_bulk(value: Any) -> bool:
    if type(value) not in (list, dict) or len(value) < _BULK_ITEMS:
        return isinstance(value, array | bytearray)
    return set(map(type, value.values() if isinstance(value, dict) else value)) <= {int, float, str}


@dataclass(frozen=True)
class _Generator:
    target: Any

    def read(self) -> Items:
        target = self.target
        state = target.getstate() if isinstance(target, random.Random) else target.state
        return {"__bytes__": Opaque(pickle.dumps(state))}

    def write(self, items: Any) -> None:
        state = pickle.loads(items["__bytes__"])
        if isinstance(self.target, random.Random):
            self.target.setstate(state)
        else:
            self.target.state = state


@dataclass(frozen=True)
class _TorchGenerator:
    target: torch.Generator

    def read(self) -> Items:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return {"__bytes__": Opaque(self.target.get_state().numpy().tobytes())}

    def write(self, items: Any) -> None:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            self.target.set_state(
                torch.frombuffer(bytearray(items["__bytes__"]), dtype=torch.uint8)
            )


def global_generators() -> tuple[object, ...]:
    """The generators behind the functions of `random` and `numpy.random`."""
    return random.random.__self__, np.random.get_bit_generator()  # type: ignore[attr-defined]


def of_contents(value: object) -> Holder | None:
    """The holder of a container's items, if `value` is one."""
    if _is_bulk(value):
        return _Bulk(value)
    if isinstance(value, dict):
        return Mapping(value)
    if isinstance(value, list | deque):
        return _Sequence(value)
    if isinstance(value, set):
        return _Set(value)
    if isinstance(value, types.CellType):
        return _Cell(value)
    if type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject:
        return _Array(value) if value.nbytes else None
    if type(value) is torch.Generator and value is not torch.default_generator:
        return _TorchGenerator(value)
    if isinstance(value, np.random.Generator):
        return _Generator(value.bit_generator)
    if isinstance(value, np.random.RandomState):
        return _Generator(value._bit_generator)
    if isinstance(value, np.random.BitGenerator) or type(value) is random.Random:
        return _Generator(value)
    return None


def of_attributes(value: object) -> Iterator[Holder]:
    """The holders of an instance's `__dict__` and `__slots__`."""
    try:
        reader = threading.local if isinstance(value, threading.local) else object
        attributes = reader.__getattribute__(value, "__dict__")  # type: ignore[arg-type]
    except (AttributeError, TypeError):
        attributes = None
    if isinstance(attributes, dict):
        yield Mapping(attributes)
    slotted = (kind for kind in type(value).__mro__ if "__slots__" in vars(kind))
    members = (x for kind in slotted for x in vars(kind).values())
    if slots := tuple(x for x in members if isinstance(x, types.MemberDescriptorType)):
        yield _Slots(value, slots)
