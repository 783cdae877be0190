"""Pickles a user's passes, converters and custom operators, which plain pickle cannot.

Whatever a module defines is saved by name. Closures, and whatever a script or a notebook defines,
are saved by value with cloudpickle, so that no script has to run again.
"""

from __future__ import annotations

import dis
import importlib
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle
import tvm
from tvm import relax
from tvm.ir.transform import Pass, Sequential
from tvm.ir.utils import derived_object

from tessera_tvm.debug import user_modules
from tessera_tvm.debug.pass_callbacks import KINDS, callback_of, kind_of
from tessera_tvm.frontends.user_converters import UserConverter

PYTHON = "{}.{}".format(*sys.version_info)
_Reference = tuple[Any, ...]  # a module's name, then attributes and indices
_WRAPPED = "<wrapped>"  # in a reference, the class that one of TVM's decorators was given


class Saver:
    """Writes one pickle for each object, and notes the modules that they need."""

    def __init__(self, folder: Path, plugins: Sequence[ModuleType]) -> None:
        self._folder, self._count = folder, 0
        self.modules: set[str] = set()  # the names of those that the saved code needs
        self.caveats: list[str] = []
        self.has_bytecode = False  # whether the latest object has any
        scripts, loaded = user_modules.scripts(), user_modules.loaded()
        for name in scripts:
            cloudpickle.register_pickle_by_value(loaded[name])
        own = {k: x for k, x in loaded.items() if k not in scripts and user_modules.file_of(k)}
        self.importable = {module.__name__: module for module in plugins} | own
        self._script_names = scripts

    def save(self, kind: str, name: str, value: object) -> dict[str, object]:
        """Pickles a pass, a converter or an operator, and returns its entry in the manifest."""
        file, self.has_bytecode = self._folder / f"{kind}-{self._count}.pickle", False
        self._count += 1
        if isinstance(value, UserConverter):
            value = value.function, value.front_end, value.operators, value.since
        try:
            with file.open("wb") as stream:
                _Pickler(stream, self).dump(value)
        except Exception as error:  # pickling runs the code of any class
            file.unlink()
            problem = f"the {kind} {name} could not be saved ({type(error).__name__}: {error})"
            self.caveats.append(f"the dump cannot replay without a --plugin: {problem}")
            return {"name": name, "problem": problem}
        return {"name": name, "file": file.name, "python": PYTHON if self.has_bytecode else None}

    def save_operator(self, operator: str) -> dict[str, object] | None:
        """Saves a `torch.library.custom_op`, which the reference needs, or its module's name."""
        from torch.library import CustomOpDef

        from tessera_tvm.frontends.torch.internals import custom_op_parts

        if (parts := custom_op_parts(operator)) is None:
            self.caveats.append(f"to verify {operator}, a replay needs a plugin that defines it")
            return None
        if (home := getattr(parts[0], "__module__", "")) not in self._script_names:
            values = vars(sys.modules[home]).values() if home in sys.modules else ()
            if any(type(x) is CustomOpDef and f"({operator})" in repr(x) for x in values):
                self.modules.add(home)
                return {"name": operator, "module": home}
        return self.save("operator", operator, parts)

    def reference(self, value: object) -> _Reference | None:
        """Returns where an importable module keeps a value, and notes the modules that it needs."""
        for name in ("environ", "environb"):  # which may hold credentials
            if value is getattr(os, name):
                return "os", name
        if isinstance(value, CodeType):
            self.has_bytecode = True
            steps = dis.get_instructions(value)
            self.modules.update(x.argval for x in steps if x.opname == "IMPORT_NAME")
        if type(value) is ModuleType and value.__name__ in self._script_names:
            raise pickle.PicklingError(f"it would take every global of {value.__name__} with it")
        if type(value) is ModuleType:
            self.modules.add(value.__name__)
            return (value.__name__,) if value.__name__ in self.importable else None
        if not isinstance(value, type | FunctionType) or value.__module__ not in self.importable:
            return None
        self.modules.add(value.__module__)
        named = vars(self.importable[value.__module__]).get(value.__name__)
        path = value.__module__, value.__name__
        if named is value:
            return path
        return (*path, _WRAPPED) if _wrapped(named) is value else None

    def reduce_pass(self, value: Pass) -> tuple[Callable[..., object], tuple[object, ...]]:
        """Says how to make a pass again: from its members, its function or its name."""
        info = value.info
        name, required = str(info.name), list(map(str, info.required))
        if isinstance(value, Sequential):
            return Sequential, (list(value.passes), int(info.opt_level), name, required)
        callback = callback_of(value)
        # Any module may hold a pass in C++. One in Python is looked for only where it is defined.
        homes = [callback.func.__module__] if callback else list(self.importable)
        for home in (x for x in homes if x in self.importable):
            for path in _paths_to(value, vars(self.importable[home])):
                self.modules.add(home)
                return _follow, (self.importable[home], *path)
        if callback:
            return _make_pass, (kind_of(value), callback, int(info.opt_level), name, required)
        factory = getattr(relax.transform, name)
        factory()
        if inspect.signature(factory).parameters:
            self.caveats.append(
                f"TVM does not reveal the arguments of {name}, so a replay uses its defaults; "
                "to keep them, make the pass in a module of its own"
            )
        return factory, ()


def _paths_to(wanted: Pass, holder: object, depth: int = 4) -> Iterator[_Reference]:
    """Yields the keys that lead to a pass, through dicts, lists and sequences of passes."""
    kind = type(holder)
    if issubclass(kind, Pass) and wanted.same_as(holder):
        yield ()
    elif issubclass(kind, Sequential):
        members = list(holder.passes)  # type: ignore[attr-defined]
        yield from (("passes", *path) for path in _paths_to(wanted, members, depth + 1))
    elif depth > 3 and isinstance(holder, dict):
        for name, item in list(holder.items()):
            yield from ((name, *path) for path in _paths_to(wanted, item, 1))
    elif depth and isinstance(holder, list | tuple):
        for n, item in enumerate(holder):
            yield from ((n, *path) for path in _paths_to(wanted, item, depth - 1))


def _wrapped(wrapper: object) -> object:
    """Returns the class inside one that `function_pass` or a similar decorator made, or None."""
    if not (isinstance(wrapper, type) and issubclass(wrapper, Pass)):
        return None
    constructor = vars(wrapper).get("__init__")
    return inspect.getclosurevars(constructor).nonlocals.get("pass_cls") if constructor else None


# Dumps name the next two functions, so they must stay in this module.
def _follow(value: Any, *path: str | int) -> object:
    for key in path:
        if key == _WRAPPED:
            value = _wrapped(value)
        else:
            value = value[key] if isinstance(key, int) else getattr(value, key)
    return value


def _make_pass(
    kind: type, callback: partial[object], opt_level: int, name: str, required: list[str]
) -> Pass:
    def run(*args: object) -> object:  # TVM takes only a plain function
        return callback(*args)

    return KINDS[kind][0](run, opt_level=opt_level, name=name, required=required)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes], saver: Saver) -> None:
        super().__init__(file)
        self._saver = saver

    def persistent_id(self, value: object) -> _Reference | None:
        return self._saver.reference(value)

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, tvm.transform.Pass):
            return self._saver.reduce_pass(value)
        if isinstance(value, type) and vars(value).get("_type") == "TVMDerivedObject":
            return derived_object, (vars(value)["_cls"],)  # a mutator or a visitor
        return super().reducer_override(value)


class Unpickler(pickle.Unpickler):
    plugins: dict[str, ModuleType]  # by the names that they had when they were saved

    def persistent_load(self, reference: _Reference) -> object:
        name, *path = reference
        return _follow(self.plugins.get(name) or importlib.import_module(name), *path)
