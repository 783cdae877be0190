"""Snapshots of the Python objects that a model can reach, to see what it changes and to undo that.

The walk follows every attribute of an `nn.Module`, and the contents of containers and closures. In
other objects, classes and global namespaces it follows only the names that the reachable code
mentions. So it leaves alone what merely lives beside the model, which other threads may be using.
The globals and class attributes of installed packages count only where they hold tensors or
numbers, since the rest are registries that a first call fills.
"""

from __future__ import annotations

import functools
import gc
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tessera_tvm.base.user_code import is_library, is_user_code
from tessera_tvm.frontends.torch.capture import accessors
from tessera_tvm.frontends.torch.capture.accessors import Accessor, Items
from tessera_tvm.frontends.torch.capture.opaque_values import is_opaque
from tessera_tvm.frontends.torch.internals import MODULE_TABLES, FakeTensor, pytree

Path = tuple[Hashable, ...]
Substitute = Callable[[Path, object], object]

_ABSENT = object()
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_CACHED = type(functools.cache(print))
_CACHE_DEPTH = 6
_CONTAINERS = (OrderedDict, dict, set, list)
_CODE = (type, types.FunctionType, types.ModuleType)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_DYNAMIC_ACCESS = frozenset({"getattr", "setattr", "vars", "__dict__"})
# The walk does not enter instances of these packages' classes, except in these parts of PyTorch.
_CLOSED_PACKAGES = frozenset(
    {"_pytest", "asyncio", "concurrent", "logging", "sympy", "tessera_tvm", "threading", "tvm"}
)
# These keep their state in modules alone. Their code is not followed, since it mentions the names
# of most of transformers, and of progress bars that other threads change.
_STATELESS_PACKAGES = frozenset({"sentence_transformers"})
_OPEN_PARTS_OF_TORCH = ("torch.ao", "torch.distributions", "torch.optim", "torch.nn.utils")
_RANDOM_MODULES = ("numpy", "numpy.random", "random")
# The attributes through which each kind of callable reaches the code and values that it wraps.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    _CACHED: ("__wrapped__",),
}


@dataclass(frozen=True)
class Container:
    """A snapshot's entry for an object whose contents have entries of their own."""

    kind: type
    target: object
    keys: tuple[Hashable, ...] = ()  # of its items, in order


@dataclass(frozen=True)
class Revisit:
    """A snapshot's entry for an object that was first reached by another path."""

    path: Path


def name_of(path: Path) -> str:
    """Writes a path as the user would, such as `decoder.cache.0`."""
    parts = [str(part) for part in path if part not in MODULE_TABLES]
    return ".".join(part for part in parts if not part.startswith("__")) or "state"


def map_tuples(function: Substitute, path: Path, value: object) -> object:
    """Applies `function` to a value, or to the items of nested tuples."""
    if not isinstance(value, tuple):
        return function(path, value)
    items = [map_tuples(function, (*path, n), item) for n, item in enumerate(value)]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    if type(value) is torch.Size or pytree.is_structseq_instance(value):
        return type(value)(items)
    made = tuple.__new__(type(value), items)
    getattr(made, "__dict__", {}).update(getattr(value, "__dict__", {}))
    return made


def _unchanged(_: Path, value: object) -> object:
    return value


def _file_of(kind: type) -> str | None:
    """Returns the file of a class's module: None for a builtin, and "" for an interactive one."""
    if kind.__module__ in sys.builtin_module_names:
        return None
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""


def _is_closed(kind: type) -> bool:
    """Whether a class's instances are infrastructure, which holds none of a model's state."""
    package = kind.__module__.partition(".")[0]
    if package == "torch":
        return not kind.__module__.startswith(_OPEN_PARTS_OF_TORCH)
    return package in _CLOSED_PACKAGES


def _is_stateless(code: type | types.FunctionType) -> bool:
    return str(code.__module__).partition(".")[0] in _STATELESS_PACKAGES


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return frozenset(code.co_names).union(*inner, (x for x in code.co_consts if isinstance(x, str)))


def _is_bare(value: object) -> bool:
    """Whether a value is a standard container with no items and no attributes."""
    return type(value) in _CONTAINERS and not value and not getattr(value, "__dict__", None)


def _is_data(value: object) -> bool:
    return isinstance(value, torch.Tensor) or type(value) in _NUMBERS


def _holds_data(value: object) -> bool:
    return any(map(_is_data, pytree.tree_leaves(value)))


def _holds_fake(cache: object) -> bool:
    found = gc.get_referents(cache)
    for _ in range(_CACHE_DEPTH):
        if any(isinstance(x, FakeTensor) for x in found):
            return True
        found = gc.get_referents(*(x for x in found if not isinstance(x, _CODE)))
    return False


class _Names:
    """The attribute and global names that the model's code mentions."""

    def __init__(self) -> None:
        self.known = {"forward"}
        self.is_dynamic = False  # whether the user's code computes the names of attributes

    def __contains__(self, name: object) -> bool:
        return name in self.known


class _Saved(NamedTuple):
    """An object's accessor, and the items that it had. If `names` is given, only those count."""

    path: Path
    accessor: Accessor
    items: Items
    names: _Names | None
    is_installed: bool

    def items_to_restore(self, substitute: Substitute) -> Items | None:
        """Returns the items to write to restore the object, or None if it needs no restoring."""
        now = self.accessor.read()
        if not (now or self.items) or (
            substitute is _unchanged and accessors.same(now, self.items)
        ):
            return None
        items = {
            key: map_tuples(substitute, (*self.path, key), value) if self._watches(key) else value
            for key, value in self.items.items()
        }
        if self.names is not None or self.is_installed:
            for key in now.keys() | items.keys():
                pair = now.get(key, _ABSENT), items.get(key, _ABSENT)
                if pair[0] is not pair[1] and not self._is_model_state(key, pair):
                    items[key] = pair[0]
            items = {key: value for key, value in items.items() if value is not _ABSENT}
        return None if accessors.same(now, items) else items

    def _watches(self, key: Hashable) -> bool:
        return self.names is None or key in self.names

    def _is_model_state(self, key: Hashable, change: tuple[object, object]) -> bool:
        """Whether a change can be the model's state, and not that of a package or a thread."""
        return self._watches(key) and (not self.is_installed or _holds_data(change))


class Snapshot:
    """Records the objects that `root` can reach, so that they can be compared and restored.

    `entries` has every value by its shortest path, after `substitute`. A snapshot that is taken
    `after` another follows the same names as that one.
    """

    def __init__(
        self, root: object, after: Snapshot | None = None, substitute: Substitute = _unchanged
    ) -> None:
        self.root = root
        self._names: _Names = after._names if after else _Walk.names_for(root)
        walk = _Walk(root, self._names, substitute, after.originals if after else None)
        self.entries, self._saved, self._caches = walk.entries, walk.saved, walk.caches
        self.namespaces = walk.namespaces  # the globals of the model's code
        self.fixed = walk.fixed  # the values that cannot be replaced, such as a default argument
        self.originals: frozenset[int] = after.originals if after else frozenset(walk.seen)

    def is_current(self, substitute: Substitute = _unchanged) -> bool:
        """Whether the objects are as `restore(substitute)` would leave them."""
        return all(saved.items_to_restore(substitute) is None for saved in self._saved)

    def restore(self, substitute: Substitute = _unchanged) -> None:
        """Gives every object its recorded contents back, each passed through `substitute`."""
        for saved in self._saved:
            if (items := saved.items_to_restore(substitute)) is not None:
                saved.accessor.write(items)
        for cache, misses in self._caches:  # an lru_cache cannot be edited, but refills itself
            if cache.cache_info().misses != misses and _holds_fake(cache):
                cache.cache_clear()


class _Walk:
    """A breadth-first pass over the objects. `is_installed` marks those of installed packages."""

    def __init__(
        self,
        root: object,
        names: _Names,
        substitute: Substitute = _unchanged,
        originals: frozenset[int] | None = None,
        is_learning: bool = False,
    ) -> None:
        self.entries: dict[Path, object] = {}
        self.fixed: dict[Path, object] = {}
        self.namespaces: list[dict[str, object]] = []
        self.saved: list[_Saved] = []
        self.caches: list[tuple[functools._lru_cache_wrapper[object], int]] = []
        self.seen: dict[int, Path] = {}
        self._names, self._substitute, self._originals = names, substitute, originals
        self._is_learning = is_learning
        self._classes: set[int] = set()  # those that are queued already
        self._waiting: dict[Hashable, list[tuple[Path, object, bool]]] = defaultdict(list)
        self._queue: deque[tuple[Path, object, bool]] = deque([((), root, False)])
        while self._queue:
            self._visit(*self._queue.popleft())

    @staticmethod
    def names_for(root: object) -> _Names:
        """Walks to collect the names alone. A value is not entered until some code mentions it."""
        names = _Names()
        _Walk(root, names, is_learning=True)
        if names.is_dynamic:  # objects that were met before this was known must be entered in full
            _Walk(root, names, is_learning=True)
        return names

    def _visit(self, path: Path, value: object, is_installed: bool) -> None:
        entry = value
        if type(value) in _ATOMS or type(value) in _NUMBERS or is_opaque(value):
            pass
        elif isinstance(value, torch.Tensor):
            if type(value) is torch.Tensor and not is_installed:
                self._save((*path, "__dict__"), accessors.of_dict(vars(value)), self._names, False)
        elif isinstance(value, tuple):
            entry = Container(type(value), None, (*range(len(value)),))
            self._queue += (((*path, n), item, is_installed) for n, item in enumerate(value))
        elif self._is_learning and _is_bare(value):  # a module has a dozen, for its hooks
            pass
        elif id(value) in self.seen:
            entry = Revisit(self.seen[id(value)])
        elif self._enter(path, value, is_installed):
            keys = (*contents.read(),) if (contents := accessors.of_contents(value)) else ()
            self.seen[id(value)], entry = path, Container(type(value), value, keys)
        if not is_installed or _is_data(value):
            self.entries[path] = entry

    def _enter(self, path: Path, value: object, is_installed: bool) -> bool:
        """Queues what an object refers to. Returns False if the walk does not look inside it."""
        if isinstance(value, type | types.FunctionType) and _is_stateless(value):
            return False
        if isinstance(value, types.FunctionType):
            self._enter_function(path, value, is_installed)
        elif isinstance(value, type):
            return self._enter_class(path, value)
        elif isinstance(value, types.ModuleType):
            file = vars(value).get("__file__") or ""
            if not is_library(file) and value.__name__ not in sys.builtin_module_names:
                self._enter_namespace(path, vars(value), False)
            elif value.__name__ in _RANDOM_MODULES and not is_installed:
                self._follow(path, {"__generators__": accessors.global_generators()}, False)
        elif isinstance(value, weakref.ref):
            self._follow(path, {"__referent__": value()}, is_installed)
        elif wrapped := _WRAPPERS.get(type(value)):
            if isinstance(value, _CACHED):
                self.caches.append((value, value.cache_info().misses))
            parts = {f"__{name}": getattr(value, name) for name in wrapped}
            self._follow(path, parts, is_installed)
        else:
            return self._enter_instance(path, value, is_installed)
        return True

    def _enter_instance(self, path: Path, value: object, is_installed: bool) -> bool:
        if contents := accessors.of_contents(value):
            self._save(path, contents, None, is_installed)
        is_module = isinstance(value, torch.nn.Module)
        if not is_module and _is_closed(type(value)):
            return bool(contents)
        is_new = self._originals is not None and id(value) not in self._originals
        is_whole = is_module or is_new or self._names.is_dynamic or _is_standard(type(value))
        is_open = is_whole and not is_installed
        attributes = list(accessors.of_attributes(value))
        for accessor in attributes:
            place = (*path, "__dict__") if contents else path
            self._save(place, accessor, None if is_open else self._names, is_installed)
        if attributes and not is_installed and id(type(value)) not in self._classes:
            self._classes.add(id(type(value)))
            self._queue.append(((*path, "__class__"), type(value), True))
        return bool(contents or attributes)

    def _enter_function(self, path: Path, function: types.FunctionType, is_installed: bool) -> None:
        code = function.__code__
        if is_user_code(code.co_filename):
            self._learn(code)
            in_package = is_library(code.co_filename)
            self._enter_namespace((*path, "__globals__"), function.__globals__, in_package)
            imports = () if in_package else sorted(_names_in(code) & sys.modules.keys())
            self._follow(path, {f"__{name}": sys.modules[name] for name in imports}, False)
            is_installed &= in_package  # a closure belongs to whoever holds the function
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        defaults = {"__defaults__": function.__defaults__, "__keywords__": function.__kwdefaults__}
        self._follow(path, {**cells, **defaults}, is_installed)
        if vars(function) or not is_installed:
            self._save((*path, "__dict__"), accessors.of_dict(vars(function)), None, is_installed)

    def _enter_class(self, path: Path, kind: type) -> bool:
        file = _file_of(kind)
        if file is None or not is_user_code(file):
            return False
        self._save(path, accessors.of_class(kind), self._names, is_library(file))
        special = {k: v for k, v in vars(kind).items() if k.startswith("__") and callable(v)}
        special.pop("__init__", None)
        self._follow((*path, "__methods__"), special | {"__bases__": kind.__bases__}, True)
        return True

    def _enter_namespace(self, path: Path, names: dict[str, object], is_installed: bool) -> None:
        if id(names) not in self.seen:
            self.seen[id(names)] = path
            self.namespaces.append(names)
            self._save(path, accessors.of_dict(names), self._names, is_installed)

    def _save(
        self, path: Path, accessor: Accessor, names: _Names | None, is_installed: bool
    ) -> None:
        items = accessor.read()
        if self._substitute is not _unchanged:
            items = {k: map_tuples(self._substitute, (*path, k), v) for k, v in items.items()}
        self.saved.append(_Saved(path, accessor, items, names, is_installed))
        for key, value in items.items():
            if names is None or key in names:
                self._queue.append(((*path, key), value, is_installed))
            elif self._is_learning:
                self._waiting[key].append(((*path, key), value, is_installed))

    def _follow(self, path: Path, parts: dict[str, object], is_installed: bool) -> None:
        """Queues values that cannot be replaced, such as default arguments."""
        for key, value in parts.items():
            place = (*path, key)
            map_tuples(self._note_fixed, place, value)
            self._queue.append((place, map_tuples(self._substitute, place, value), is_installed))

    def _note_fixed(self, path: Path, value: object) -> object:
        self.fixed[path] = value
        return value

    def _learn(self, code: types.CodeType) -> None:
        if not self._is_learning:
            return
        names = _names_in(code)
        if not is_library(code.co_filename) and not _DYNAMIC_ACCESS.isdisjoint(names):
            self._names.is_dynamic = True
        for name in names - self._names.known:
            self._queue += self._waiting.pop(name, ())
        self._names.known |= names


def _is_standard(kind: type) -> bool:
    """Whether a class is Python's or PyTorch's, whose attribute names no model mentions."""
    package = kind.__module__.partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names or _file_of(kind) is None
