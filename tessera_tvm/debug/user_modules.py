"""Copies the user's own Python modules into a crash dump, and imports them from there."""

import ast
import contextlib
import importlib.util
import shutil
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

from tessera_tvm.base.user_code import is_library
from tessera_tvm.frontends.extend import defer_registrations


def scripts() -> list[str]:
    """Names the modules whose top level is still running. Importing one would redo its work."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    running = {id(x.f_globals) for x in frames if x.f_code.co_name == "<module>"}
    running.add(id(vars(sys.modules["__main__"])))
    return [name for name, module in loaded().items() if id(vars(module)) in running]


def loaded() -> dict[str, ModuleType]:
    """Returns the imported modules, except lazy ones, which would load if they were read."""
    return {name: x for name, x in list(sys.modules.items()) if type(x) is ModuleType}


def file_of(name: str) -> Path | None:
    """Returns the source of a user's module, or None for one that is installed or missing."""
    file = None
    if name in sys.modules:
        file = vars(sys.modules[name]).get("__file__")
    elif (parent := name.rpartition(".")[0]) == "" or _is_local_package(parent):
        with contextlib.suppress(Exception):  # this imports its package, which may raise anything
            file = getattr(importlib.util.find_spec(name), "origin", None)
    is_own = isinstance(file, str) and file.endswith(".py") and not is_library(file)
    return Path(str(file)) if is_own and Path(str(file)).is_file() else None


def _is_local_package(name: str) -> bool:
    if (parent := name.rpartition(".")[0]) and not _is_local_package(parent):
        return False
    with contextlib.suppress(Exception):
        folders = getattr(importlib.util.find_spec(name), "submodule_search_locations", None)
        return any(not is_library(f"{folder}/") for folder in folders or ())
    return False


def imports_of(file: Path, package: str = "") -> Iterator[str]:
    """Yields the names that a file may import as modules, inside its functions too."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # importing it would fail before it imported anything
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            with contextlib.suppress(ImportError):  # it reaches above its top package
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def copy(names: Iterable[str], folder: Path) -> list[str]:
    """Copies modules with the user's modules that they import, and returns the copies' paths."""
    pending, seen, copies = list(names), {"", "__main__", "__mp_main__"}, []
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        if file := file_of(name):
            is_package = file.name == "__init__.py"
            path = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / path)
            copies.append(path)
            pending += imports_of(file, name if is_package else parent)
        pending.append(parent)
    return sorted(copies)


class CopiedModules:
    """A dump's modules. They take the place of any others of their names only while `active`."""

    def __init__(self, folder: Path, paths: Sequence[str]) -> None:
        self._folder = folder.resolve()
        names = (x.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for x in paths)
        self._files = {name: self._folder / path for name, path in zip(names, paths, strict=True)}
        self._tops = {name.partition(".")[0] for name in self._files}
        # Modules that are imported already serve if they are equal, and do not run a second time.
        present = (name for name in self._files if name in sys.modules)
        self._own = self._imported() if all(map(self._is_equal, present)) else {}

    def _is_equal(self, name: str) -> bool:
        file = file_of(name)
        return file is not None and file.read_bytes() == self._files[name].read_bytes()

    def _imported(self) -> dict[str, ModuleType]:
        return {k: x for k, x in list(sys.modules.items()) if k.partition(".")[0] in self._tops}

    def _swap(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        replaced = {name: sys.modules.pop(name) for name in self._imported()}
        sys.modules.update(modules)
        return replaced

    def activate(self) -> dict[str, ModuleType]:
        """Makes imports find the copies, and returns the modules that this hides."""
        sys.path.insert(0, str(self._folder))
        importlib.invalidate_caches()
        return self._swap(self._own)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Activates the copies for a block. Their converters, which a dump lists, stay unused."""
        hidden = self.activate()
        try:
            with defer_registrations() as deferred:
                yield
        finally:
            self._own = self._swap(hidden)
            sys.path.remove(str(self._folder))
            for name in deferred.keys() - self._files.keys():
                for register in deferred[name]:
                    register()
