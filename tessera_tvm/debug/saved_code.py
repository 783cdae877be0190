"""Saves the user's passes and converters in a crash dump, and loads them for a replay.

Whatever a module defines is saved by name, with a copy of the module. Closures, and whatever a
script or a notebook defines, are saved by value with cloudpickle, so that no script runs again.
"""

from __future__ import annotations

import contextlib
import dis
import importlib
import inspect
import json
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

from tessera_tvm.base.errors import ArtifactError, OptionError, TesseraError
from tessera_tvm.debug import user_modules
from tessera_tvm.debug.pass_callbacks import KINDS, callback_of, kind_of
from tessera_tvm.frontends.user_converters import UserConverter

_MANIFEST, _MODULES = "code.json", "modules"
_FORMAT, _VERSION = "tessera-code", 1
_PYTHON = "{}.{}".format(*sys.version_info)
_Reference = tuple[Any, ...]  # a module's name, then attributes and indices
_WRAPPED = "<wrapped>"  # in a reference, the class that one of TVM's decorators was given


def save(
    folder: Path,
    passes: Sequence[Pass],
    converters: Sequence[UserConverter],
    operators: Sequence[str],
    plugins: Sequence[ModuleType],
) -> list[str]:
    """Writes the code, and returns what a replay will lack. Call this in a child process.

    `operators` are the names of the model's custom PyTorch operators.
    """
    saver = _Saver(folder, plugins)
    manifest = {
        "format": _FORMAT,
        "version": _VERSION,
        "plugins": [module.__name__ for module in plugins],
        "passes": [saver.save("pass", str(x.info.name), x) for x in passes],
        "converters": [saver.save("converter", x.name, x) for x in converters],
        "imports": sorted({x for name in operators if (x := saver.module_of_operator(name))}),
    }
    needed = saver.modules - {module.__name__ for module in plugins}
    for file in (Path(module.__file__ or "") for module in plugins):
        needed.update(user_modules.imports_of(file) if file.is_file() else ())
    manifest["modules"] = user_modules.copy(needed, folder / _MODULES)
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return saver.caveats


class _Saver:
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
        self._scripts = [loaded[name] for name in scripts]

    def save(self, kind: str, name: str, value: object) -> dict[str, object]:
        """Pickles a pass or a converter, and returns its entry in the manifest."""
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
            self.caveats.append(f"the dump cannot replay by itself: {problem}")
            return {"name": name, "problem": problem}
        return {"name": name, "file": file.name, "python": _PYTHON if self.has_bytecode else None}

    def module_of_operator(self, operator: str) -> str | None:
        """Finds the module that defines a `torch.library.custom_op`, whose reference needs it."""
        kind = sys.modules["torch"].library.CustomOpDef
        for name, module in self.importable.items():
            if any(type(x) is kind and f"({operator})" in repr(x) for x in vars(module).values()):
                self.modules.add(name)
                return name
        self.caveats.append(
            f"a replay can compile {operator}, but verifying it needs a plugin that defines it"
        )
        return None

    def reference(self, value: object) -> _Reference | None:
        """Returns where an importable module keeps a value, and notes the modules that it needs."""
        if isinstance(value, CodeType):
            self.has_bytecode = True
            steps = dis.get_instructions(value)
            self.modules.update(x.argval for x in steps if x.opname == "IMPORT_NAME")
        if type(value) is ModuleType and value not in self._scripts:
            self.modules.add(value.__name__)
            return (value.__name__,) if value.__name__ in self.importable else None
        if not isinstance(value, type | FunctionType) or value.__module__ not in self.importable:
            return None
        self.modules.add(value.__module__)
        named = vars(self.importable[value.__module__]).get(value.__name__)
        if named is value:
            return value.__module__, value.__name__
        return (value.__module__, value.__name__, _WRAPPED) if _wrapped(named) is value else None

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
    def __init__(self, file: IO[bytes], saver: _Saver) -> None:
        super().__init__(file)
        self._saver = saver

    def persistent_id(self, value: object) -> _Reference | None:
        return self._saver.reference(value)

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, tvm.transform.Pass):
            return self._saver.reduce_pass(value)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    plugins: dict[str, ModuleType]  # by the names that they had when they were saved

    def persistent_load(self, reference: _Reference) -> object:
        name, *path = reference
        return _follow(self.plugins.get(name) or importlib.import_module(name), *path)


class SavedCode:
    """The code in a dump's folder. Nothing runs until it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with self._reading("the dump's code"):
            self._manifest = json.loads((folder / _MANIFEST).read_bytes())
            if (self._manifest["format"], self._manifest["version"]) != (_FORMAT, _VERSION):
                raise ValueError(f"this release reads version {_VERSION} of {_MANIFEST}")
            self.modules = user_modules.CopiedModules(folder / _MODULES, self._manifest["modules"])

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / _MANIFEST).is_file()

    def passes(self, plugins: Sequence[ModuleType], fallback: Callable[[str], Pass]) -> list[Pass]:
        """Loads the passes. `fallback` finds one by name, if it cannot be loaded."""
        found = []
        for entry in self._manifest["passes"]:
            if problem := self._problem("pass", entry):
                with contextlib.suppress(OptionError):
                    found.append(fallback(entry["name"]))
                    continue
                hint = "give the passes as extra_passes, or in a file with --plugin"
                raise OptionError(f"the dump cannot replay: {problem}", hints=hint)
            with self.modules.active():
                found.append(self._load("pass", entry, plugins))
        return found

    def import_operators(self) -> None:
        """Imports the modules that define the model's custom operators."""
        for name in set(self._manifest["imports"]) - set(self._manifest["plugins"]):
            with self._reading(f"the module {name}"), self.modules.active():
                importlib.import_module(name)

    def converters(self, plugins: Sequence[ModuleType], is_replaced: bool) -> list[UserConverter]:
        """Loads the converters. One that cannot be loaded is an error, unless it `is_replaced`."""
        found = []
        for entry in self._manifest["converters"]:
            if not (problem := self._problem("converter", entry)):
                with self.modules.active():
                    found.append(UserConverter(*self._load("converter", entry, plugins)))
            elif not is_replaced:
                hint = "give the converter in a file, with --plugin"
                raise OptionError(f"the dump cannot replay: {problem}", hints=hint)
        return found

    @staticmethod
    def _problem(kind: str, entry: dict[str, Any]) -> str | None:
        if entry.get("python") not in (None, _PYTHON):
            return f"the {kind} {entry['name']} was saved as bytecode of Python {entry['python']}"
        return entry.get("problem")

    def _load(self, kind: str, entry: dict[str, Any], plugins: Sequence[ModuleType]) -> Any:
        file = self._folder / Path(entry["file"]).name
        with self._reading(f"the {kind} {entry['name']}"), file.open("rb") as stream:
            unpickler = _Unpickler(stream)
            unpickler.plugins = dict(zip(self._manifest["plugins"], plugins, strict=False))
            return unpickler.load()

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except TesseraError:
            raise
        except Exception as error:  # the user's modules may raise anything
            raise ArtifactError(
                f"{what} cannot be loaded: {type(error).__name__}: {error}",
                where=str(self._folder),
                hints="copy the whole folder again, and install the packages that its code imports",
            ) from error
