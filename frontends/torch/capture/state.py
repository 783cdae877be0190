"""Turns the changes that a model makes to its own objects into stages and slots.

A stage is one arrangement of the objects. Whatever may differ between two calls in the same stage
is a slot, which the graph reads as an input and writes as an output. A tensor becomes a slot as
soon as it changes. A number or a size does so at its third value, so that a flag or a cache that is
set once costs nothing. Anything else that keeps changing is replaced by a stand-in.
"""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from tessera_tvm.base.errors import ExportError, Location
from tessera_tvm.frontends.torch.capture import opaque_values
from tessera_tvm.frontends.torch.capture.dynamic_inputs import Leaf, Point, new_integer, new_size
from tessera_tvm.frontends.torch.capture.opaque_values import Unread
from tessera_tvm.frontends.torch.capture.snapshots import (
    Container,
    Path,
    Revisit,
    Snapshot,
    Substitute,
    name_of,
)
from tessera_tvm.frontends.torch.exported_model import Slot
from tessera_tvm.frontends.torch.internals import is_fake
from tessera_tvm.frontends.torch.tensors import is_plain, strided_like

_INTS, _FLOATS = (int, torch.SymInt), (float, np.float64, torch.SymFloat)
_BY_VALUE = (type(None), bool, int, str, bytes, range, torch.dtype, torch.device, Revisit)
_SOME_SIZE = 2  # the example for a size that depends on data
STATE_HINT = "keep it in a tensor or an int, or pass it in as an argument and return its new value"


def refusal(problem: str, path: Path, hint: str = STATE_HINT) -> ExportError:
    name = name_of(path)
    return ExportError(problem.format(name=name), where=Location(module=name), hints=[hint])


def hint_of(size: int | torch.SymInt) -> int:
    return optimization_hint(size, fallback=_SOME_SIZE)


@dataclass(frozen=True, eq=False)
class Stage:
    objects: Snapshot
    key: Mapping[Path, Hashable]  # what is at each path, which is equal in equal stages
    slots: Mapping[Slot, Any]  # with the values that they had when the stage was reached

    def leaves(self) -> list[Leaf]:
        """The slots as inputs. A float goes in a tensor, since export would fix its value."""
        return [_leaf(slot, value) for slot, value in self.slots.items()]

    def point(self) -> Point:
        pairs = ((x.symbol, value) for x, value in self.slots.items() if x.symbol)
        sizes = (
            pair
            for x, value in self.slots.items()
            if x.shape
            for pair in zip(x.shape, value.shape, strict=True)
        )
        return {x: hint_of(value) for x, value in (*pairs, *sizes) if not isinstance(x, int)}


def _leaf(slot: Slot, value: Any) -> Leaf:
    if slot.symbol is not None:
        return Leaf(0, {None: slot.symbol})
    if slot.kind is float:
        return Leaf(torch.zeros((), dtype=slot.dtype))
    axes = enumerate(slot.shape)
    sizes: dict[int | None, sympy.Expr] = {n: x for n, x in axes if not isinstance(x, int)}
    return Leaf(strided_like(value, [hint_of(size) for size in value.shape]), sizes)


class State:
    """What has been learnt about a model's state. Traces from before `version` rose are void."""

    def __init__(self, root: object) -> None:
        self.origin = Snapshot(root)
        self.version = 0
        self._tensors: set[int] = set()  # the model's own that it replaces or writes to, by id
        self._numbers: set[Path] = set()
        self._axes: dict[tuple[Path, int], set[int]] = defaultdict(set)  # by path and rank
        self._unread: set[Path] = set()
        self._literal = set(self.origin.fixed)  # these need, or cannot lose, their real values
        self.keeps_len = False  # whether `len` must give a real int
        self._seen: dict[Path, list[Hashable]] = {}
        self._symbols: dict[tuple[Path, int, int], sympy.Symbol] = {}

    def first_stage(self) -> Stage:
        hides = any(self.hide(*entry) is not entry[1] for entry in self.origin.entries.items())
        is_whole = not self._unread and not hides
        return self.stage(self.origin if is_whole else self.snapshot(self.hide))

    def snapshot(self, substitute: Substitute) -> Snapshot:
        return Snapshot(self.origin.root, self.origin, substitute)

    def hide(self, path: Path, value: object) -> object:
        """A stand-in for a value that no trace may read, or else the value."""
        if opaque_values.is_stand_in(value) or value is None:
            return value
        if path in self._unread:
            return Unread(path, name_of(path), value)
        if opaque_values.is_consumed_by_reading(value):
            return Unread((), f"the iterator {name_of(path)}", value)
        return value

    def stage(self, objects: Snapshot) -> Stage:
        key: dict[Path, Hashable] = {}
        slots: dict[Slot, Any] = {}
        known: dict[int, Slot] = {}
        for path, value in objects.entries.items():
            if slot := known.get(id(value)) or self._slot(path, value):
                key[path], slots[slot] = slot, value
                known |= {id(value): slot} if slot.kind is torch.Tensor else {}
            else:
                key[path] = _description(value)
        return Stage(objects, key, slots)

    def _slot(self, path: Path, value: Any) -> Slot | None:
        kind, name = type(value), name_of
        if kind is torch.SymInt or (kind is int and path in self._numbers):
            return Slot(name(path), path, int, torch.int64, symbol=self._symbol(path, -1, 0))
        if kind is torch.SymFloat or (kind in _FLOATS and path in self._numbers):
            return Slot(name(path), path, float, torch.float64)
        if not isinstance(value, torch.Tensor) or not (
            id(value) in self._tensors or is_fake(value)
        ):
            return None
        axes = self._axes.get((path, value.ndim), ())
        shape = tuple(
            self._symbol(path, value.ndim, axis)
            if axis in axes or _is_symbolic(size)
            else int(size)
            for axis, size in enumerate(value.shape)
        )
        return Slot(name(path), path, torch.Tensor, value.dtype, shape)

    def _symbol(self, path: Path, rank: int, axis: int) -> sympy.Symbol:
        if (path, rank, axis) not in self._symbols:
            name = name_of(path)
            new = new_integer(name) if rank < 0 else new_size(f"axis {axis} of {name}")
            self._symbols[path, rank, axis] = new
        return self._symbols[path, rank, axis]

    def learn(self, before: Stage, after: Stage) -> None:
        """Take in one call's changes."""
        for path in changed_paths(before, after):
            old, new = before.objects.entries.get(path), after.key.get(path)
            if isinstance(old, torch.Tensor) and isinstance(new, Slot):
                self._vary(old, before.key[path])
            if isinstance(new, Slot):
                self._follow(path, before.key.get(path), new)
            seen = self._seen.setdefault(path, [before.key.get(path)])
            seen += [] if new in seen else [new]
            self._generalize(path, [x for x in seen if x is not None])

    def _vary(self, old: torch.Tensor, was: Hashable) -> None:
        """A tensor that is replaced is a slot from the start, which spares the model a stage."""
        if not isinstance(was, Slot) and is_plain(old) and not old.is_complex():
            self._add(self._tensors, [id(old)])

    def _follow(self, path: Path, old: Hashable, new: Slot) -> None:
        """What is symbolic after a call is made symbolic before it too."""
        if new.kind is not torch.Tensor:
            self._add(self._numbers, [path], voids=_number_kind(old) is new.kind)
        else:
            axes = [axis for axis, size in enumerate(new.shape) if not isinstance(size, int)]
            is_alike = isinstance(old, Slot) and len(old.shape) == len(new.shape)
            self._add(self._axes[path, len(new.shape)], axes, voids=is_alike)

    def _generalize(self, path: Path, seen: list[Hashable]) -> None:
        if len(seen) < 3 or path in self._literal:
            return
        shapes = [x.shape for x in seen if isinstance(x, Slot) and x.kind is torch.Tensor]
        shapes = list(dict.fromkeys(x for x in shapes if len(x) == len(shapes[-1])))
        numbers = [x for x in seen if _number_kind(x)]
        others = [x for x in seen if not isinstance(x, Slot) and not _number_kind(x)]
        if len(shapes) > 2:
            axes = [n for n, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
            self._add(self._axes[path, len(shapes[0])], axes)
        elif len(numbers) > 2:
            self._add(self._numbers, [path])
        elif len(others) > 2:
            self._add(self._unread, [path[:-1] if path[-1:] == ("__bytes__",) else path])

    def _add(self, known: set[Any], found: Iterable[Any], voids: bool = True) -> None:
        if new := set(found) - known - self._literal:
            known |= new
            self.version += voids

    def stop_reading(self, paths: list[Path]) -> bool:
        """Put stand-ins at these paths from now on. False if one of them is known to be read."""
        is_possible = self._literal.isdisjoint(paths) and not self._unread.issuperset(paths)
        self._add(self._unread, paths if is_possible else [])
        return is_possible

    def keep_len(self) -> bool:
        """Give up the `len` that keeps a size symbolic. False if that was done before."""
        self.version += (is_new := not self.keeps_len)
        self.keeps_len = True
        return is_new

    def note_written(self, tensor: torch.Tensor) -> bool:
        """Make a slot of a tensor that the model writes to. False if it cannot be reached."""
        found = [id(x) for _, x in self.originals() if _is_same_memory(x, tensor)]
        self._add(self._tensors, found)
        return bool(found)

    def originals(self) -> Iterator[tuple[Path, torch.Tensor]]:
        entries = self.origin.entries.items()
        return ((path, x) for path, x in entries if is_plain(x))

    def keep_literal(self, paths: Iterable[Path]) -> bool:
        """Give up the stand-ins and symbols that a trace failed on. False if there are none."""
        guilty = set(paths) & (self._unread | self._numbers)
        self._literal |= guilty
        self._unread -= guilty
        self._numbers -= guilty
        self.version += bool(guilty)
        return bool(guilty)


def changed_paths(before: Stage, after: Stage) -> list[Path]:
    if before.key is after.key:
        return []
    return [x for x in {**before.key, **after.key} if before.key.get(x) != after.key.get(x)]


def _is_symbolic(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def _is_same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or (
        (a.data_ptr(), a.shape, a.stride(), a.dtype) == (b.data_ptr(), b.shape, b.stride(), b.dtype)
    )


def _number_kind(description: Hashable) -> type | None:
    kind = description[0] if isinstance(description, tuple) else None
    return int if kind is int else float if kind in _FLOATS else None


def _description(value: Any) -> Hashable:
    """What a trace can tell about an entry, apart from the entries beneath it."""
    kind: Any = type(value)
    if kind is Container:
        is_code = isinstance(value.target, type | types.ModuleType)
        code = value.target.__code__ if value.kind is types.FunctionType else None
        return value.kind, value.keys, id(value.target) if is_code else code
    if opaque_values.is_stand_in(value):
        return (Unread,)
    if kind in _FLOATS or kind is complex or isinstance(value, np.generic):
        return kind, repr(value)  # for the sake of NaN and -0.0
    return (kind, value) if isinstance(value, _BY_VALUE) else (object, id(value))
