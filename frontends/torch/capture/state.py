"""Turns the changes that a model makes to its own objects into stages and slots.

A stage is one arrangement of the objects. Whatever may differ between two calls in the same stage
is a slot, which the graph reads as an input and writes as an output. A tensor becomes a slot as
soon as it changes. A number or a size does so at its third value, so that a flag or a cache that is
set once costs nothing. Anything else that keeps changing is replaced by an opaque value.
"""

import types
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import sympy
import torch

from tessera_tvm.base.errors import ExportError, Location
from tessera_tvm.frontends.torch.capture import opaque_values
from tessera_tvm.frontends.torch.capture.accessors import RAW_KEY
from tessera_tvm.frontends.torch.capture.dynamic_inputs import Leaf, Point, new_integer, new_size
from tessera_tvm.frontends.torch.capture.opaque_values import OpaqueValue
from tessera_tvm.frontends.torch.capture.snapshots import (
    Container,
    Path,
    Revisit,
    Snapshot,
    Substitute,
    name_of,
)
from tessera_tvm.frontends.torch.exported_model import Slot
from tessera_tvm.frontends.torch.internals import example_size, is_fake, sympy_expr
from tessera_tvm.frontends.torch.tensors import is_plain, memory_key, strided_like

T = TypeVar("T")

_FLOATS = (float, np.float64, torch.SymFloat)
_BY_VALUE = (type(None), bool, int, str, bytes, range, torch.dtype, torch.device, Revisit)
STATE_HINT = "keep it in a tensor or an int, or pass it in as an argument and return its new value"


def refusal(problem: str, path: Path, hint: str = STATE_HINT) -> ExportError:
    name = name_of(path)
    return ExportError(problem.format(name=name), where=Location(module=name), hints=[hint])


@dataclass(frozen=True, eq=False)
class Stage:
    """One arrangement of the model's objects."""

    objects: Snapshot
    key: Mapping[Path, Hashable]  # describes what is at each path; equal stages have equal keys
    slots: Mapping[Slot, Any]  # with the values that they had when the stage was reached

    def leaves(self) -> list[Leaf]:
        """Describes the slots as inputs. A float goes in a tensor, or export would fix it."""
        return [_leaf(slot, value) for slot, value in self.slots.items()]

    def point(self) -> Point:
        """Returns the values that the slots' variables had when the stage was reached."""
        pairs = [(slot.symbol, value) for slot, value in self.slots.items() if slot.symbol]
        for slot, value in self.slots.items():
            pairs += zip(slot.shape, value.shape, strict=True) if slot.shape else ()
        return {x: example_size(value) for x, value in pairs if not isinstance(x, int)}


def _leaf(slot: Slot, value: torch.Tensor) -> Leaf:
    if slot.symbol is not None:
        return Leaf(0, {None: slot.symbol})
    if slot.kind is float:
        return Leaf(torch.zeros((), dtype=slot.dtype))
    axes = enumerate(slot.shape)
    sizes: dict[int | None, sympy.Expr] = {n: x for n, x in axes if not isinstance(x, int)}
    return Leaf(strided_like(value, [example_size(size) for size in value.shape]), sizes)


class State:
    """Holds what is known of a model's state. When `version` rises, earlier traces are invalid."""

    def __init__(self, root: object) -> None:
        self.origin = Snapshot(root)
        self.version = 0
        self._tensors: set[int] = set()  # the ids of the tensors that are replaced or written to
        self._numbers: set[Path] = set()  # the paths of the numbers that are slots
        # The dynamic axes of the tensor at each path, for each rank that it has had.
        self._axes: dict[tuple[Path, int], set[int]] = defaultdict(set)
        self._opaque: set[Path] = set()
        self._literal = set(self.origin.fixed)  # these must keep their real values
        self.keeps_len = False  # whether `len` must give a real int
        self._seen: dict[Path, list[Hashable]] = {}  # the different values that each path has had
        self._symbols: dict[tuple[Path, int, int], sympy.Symbol] = {}

    def first_stage(self) -> Stage:
        hides = any(self.hide(*entry) is not entry[1] for entry in self.origin.entries.items())
        is_whole = not self._opaque and not hides
        return self.stage(None if is_whole else self.hide)

    def hide(self, path: Path, value: object) -> object:
        """Returns an opaque value for one that no trace may read, and any other as it is."""
        if opaque_values.is_opaque(value) or value is None:
            return value
        if path in self._opaque:
            return OpaqueValue(path, name_of(path), value)
        if opaque_values.is_consumed_by_reading(value):
            return OpaqueValue((), f"the iterator {name_of(path)}", value)
        return value

    def stage(self, substitute: Substitute | None) -> Stage:
        """Describes the objects as they are, through `substitute`, or else as they first were."""
        objects = Snapshot(self.origin.root, self.origin, substitute) if substitute else self.origin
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

    def _slot(self, path: Path, value: object) -> Slot | None:
        kind = type(value)
        if kind is torch.SymInt or (kind is int and path in self._numbers):
            return Slot(name_of(path), path, int, torch.int64, symbol=self._symbol(path, -1, 0))
        if kind is torch.SymFloat or (kind in _FLOATS and path in self._numbers):
            return Slot(name_of(path), path, float, torch.float64)
        is_changed = id(value) in self._tensors
        if not isinstance(value, torch.Tensor) or not (is_changed or is_fake(value)):
            return None
        axes = self._axes.get((path, value.ndim), ())
        shape = tuple(
            self._symbol(path, value.ndim, n) if n in axes or _is_symbolic(size) else int(size)
            for n, size in enumerate(value.shape)
        )
        return Slot(name_of(path), path, torch.Tensor, value.dtype, shape)

    def _symbol(self, path: Path, rank: int, axis: int) -> sympy.Symbol:
        if (path, rank, axis) not in self._symbols:
            name = name_of(path)
            new = new_integer(name) if rank < 0 else new_size(f"axis {axis} of {name}")
            self._symbols[path, rank, axis] = new
        return self._symbols[path, rank, axis]

    def learn(self, before: Stage, after: Stage) -> None:
        """Updates what is known with the changes that one call made."""
        for path in changed_paths(before, after):
            old, new = before.objects.entries.get(path), after.key.get(path)
            if isinstance(old, torch.Tensor) and isinstance(new, Slot):
                self._make_slot(old, before.key[path])
            if isinstance(new, Slot):
                self._propagate_symbols(path, before.key.get(path), new)
            seen = self._seen.setdefault(path, [before.key.get(path)])
            seen += [] if new in seen else [new]
            self._generalize(path, [x for x in seen if x is not None])

    def _make_slot(self, old: torch.Tensor, was: Hashable) -> None:
        """Makes a tensor that is replaced a slot from the start, which saves the model a stage."""
        if not isinstance(was, Slot) and is_plain(old) and not old.is_complex():
            self._add(self._tensors, [id(old)])

    def _propagate_symbols(self, path: Path, old: Hashable, new: Slot) -> None:
        """Makes a number or an axis symbolic on entry to a call, if it is symbolic on exit."""
        if new.kind is not torch.Tensor:
            self._add(self._numbers, [path], invalidates=_number_kind(old) is new.kind)
        else:
            axes = [axis for axis, size in enumerate(new.shape) if not isinstance(size, int)]
            is_alike = isinstance(old, Slot) and len(old.shape) == len(new.shape)
            self._add(self._axes[path, len(new.shape)], axes, invalidates=is_alike)

    def _generalize(self, path: Path, seen: list[Hashable]) -> None:
        """Makes a size or a number symbolic, or anything else opaque, once it has three values."""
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
            self._add(self._opaque, [path[:-1] if path[-1:] == (RAW_KEY,) else path])

    def _add(self, known: set[T], found: Iterable[T], invalidates: bool = True) -> None:
        if new := set(found) - known - self._literal:
            known |= new
            self.version += invalidates

    def make_opaque(self, paths: list[Path]) -> bool:
        """Makes these paths opaque. Returns False if one is read, or all are opaque already."""
        is_possible = self._literal.isdisjoint(paths) and not self._opaque.issuperset(paths)
        self._add(self._opaque, paths if is_possible else [])
        return is_possible

    def keep_len(self) -> bool:
        """Stops replacing the builtin `len` in traces. Returns False if it had stopped."""
        self.version += (is_new := not self.keeps_len)
        self.keeps_len = True
        return is_new

    def note_written(self, tensor: torch.Tensor) -> bool:
        """Makes a slot of a tensor that is written to. Returns False if no object holds it."""
        originals = filter(is_plain, self.origin.entries.values())
        found = [id(x) for x in originals if x is tensor or memory_key(x) == memory_key(tensor)]
        self._add(self._tensors, found)
        return bool(found)

    def keep_literal(self, paths: Iterable[Path]) -> bool:
        """Gives opaque and symbolic paths their real values back. False if there are none."""
        suspects = set(paths) & (self._opaque | self._numbers)
        self._literal |= suspects
        self._opaque -= suspects
        self._numbers -= suspects
        self.version += bool(suspects)
        return bool(suspects)


def changed_paths(before: Stage, after: Stage) -> list[Path]:
    if before.key is after.key:
        return []
    return [x for x in {**before.key, **after.key} if before.key.get(x) != after.key.get(x)]


def _is_symbolic(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and bool(sympy_expr(size).free_symbols)


def _number_kind(description: Hashable) -> type | None:
    kind = description[0] if isinstance(description, tuple) else None
    return int if kind is int else float if kind in _FLOATS else None


def _description(value: Any) -> Hashable:
    """Returns all that a trace can tell about an entry, apart from the entries beneath it."""
    kind: Any = type(value)
    if kind is Container:
        is_code = isinstance(value.target, type | types.ModuleType)
        code = value.target.__code__ if value.kind is types.FunctionType else None
        return value.kind, value.keys, id(value.target) if is_code else code
    if opaque_values.is_opaque(value):
        return (OpaqueValue,)
    if kind in _FLOATS or kind is complex or isinstance(value, np.generic):
        return kind, repr(value)  # as text, so that NaN and -0.0 compare correctly
    return (kind, value) if isinstance(value, _BY_VALUE) else (object, id(value))
