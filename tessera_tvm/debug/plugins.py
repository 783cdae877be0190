"""Loads plugins: modules that hold a user's own converters and passes.

The passes in a plugin's `extra_passes` list join the pipeline. Its converters are registered only
by `activate`, in the process that does the work, so that they cannot affect a later triage.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tessera_tvm.base.errors import OptionError
from tessera_tvm.debug.model_files import import_file
from tessera_tvm.verify.user_errors import wrap_errors

if TYPE_CHECKING:
    from tvm.transform import Pass

PluginName = str | os.PathLike[str]  # a Python file, or a module that can be imported

_OPENED: dict[bytes, ModuleType] = {}  # by contents, so that a dump's copy is not run again
_CONVERTERS: dict[ModuleType, list[Callable[[], object]]] = {}


def open_all(names: PluginName | Iterable[PluginName] | None) -> list[ModuleType]:
    return list(map(_open, [names] if isinstance(names, str | os.PathLike) else names or ()))


def _open(name: PluginName) -> ModuleType:
    path = Path(name)
    with wrap_errors(f"importing the plugin {path}"):
        if path.suffix != ".py" and Path(f"{name}.py").is_file():
            path = Path(f"{name}.py")
        is_file = path.suffix == ".py"
        if not is_file:
            spec = importlib.util.find_spec(str(name))
            if spec is None or not spec.origin:
                raise ModuleNotFoundError(f"No module named {str(name)!r}")
            path = Path(spec.origin)
        if (contents := path.read_bytes()) not in _OPENED:
            _OPENED[contents] = _load(path if is_file else str(name))
        return _OPENED[contents]


def _load(plugin: Path | str) -> ModuleType:
    """Imports a plugin, but holds back the registration of its converters."""
    from tessera_tvm.frontends.extend import defer_registrations

    deferred: dict[str, list[Callable[[], object]]] = {}
    try:
        with defer_registrations() as deferred:
            module = import_file(plugin) if isinstance(plugin, Path) else import_module(plugin)
        if own := deferred.pop(module.__name__, None):
            _CONVERTERS[module] = own
            del sys.modules[module.__name__]  # so that the user's own import registers them
    finally:
        for register in chain(*deferred.values()):  # the modules that the plugin imported
            register()
    return module


def activate(modules: Iterable[ModuleType]) -> None:
    """Registers the plugins' converters for the rest of this process."""
    for module in modules:
        sys.modules.setdefault(module.__name__, module)
        for register in _CONVERTERS.get(module, ()):
            register()


def passes_of(modules: Iterable[ModuleType]) -> list[Pass]:
    return [extra for module in modules for extra in getattr(module, "extra_passes", ())]


def _passes_in(module: ModuleType) -> Iterator[Pass]:
    import tvm

    listed = vars(module).get("extra_passes")
    values = [*(listed if isinstance(listed, list | tuple) else ()), *vars(module).values()]
    return (value for value in values if issubclass(type(value), tvm.transform.Pass))


def find_pass(name: str, modules: Iterable[ModuleType]) -> Pass:
    """Finds a pass by name in `modules`, or else makes TVM's own with its default arguments."""
    from tvm import relax

    for candidate in (candidate for module in modules for candidate in _passes_in(module)):
        if candidate.info.name == name:
            return candidate
    try:
        return getattr(relax.transform, name)()
    except (AttributeError, TypeError):
        raise OptionError(
            f"the dump needs the pass {name}, which was not defined in a module of its own",
            hints="give it as extra_passes, or in a file with --plugin",
        ) from None
