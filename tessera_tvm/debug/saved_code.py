"""Saves the user's passes and converters in a crash dump, and loads them for a replay."""

from __future__ import annotations

import contextlib
import importlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from tvm.ir.transform import Pass

from tessera_tvm.base.errors import ArtifactError, OptionError, TesseraError
from tessera_tvm.debug import user_modules
from tessera_tvm.debug.pickling import PYTHON, Saver, Unpickler
from tessera_tvm.frontends.user_converters import UserConverter

_MANIFEST, _MODULES = "code.json", "modules"
_FORMAT, _VERSION = "tessera-code", 1


def save(
    folder: Path,
    passes: Sequence[Pass],
    converters: Sequence[UserConverter],
    operators: Sequence[str],
    plugins: Sequence[ModuleType],
) -> list[str]:
    """Writes the code, in a child process. Returns notes on what was copied or left out.

    `operators` are the names of the model's custom PyTorch operators.
    """
    saver = Saver(folder, plugins)
    manifest = {
        "format": _FORMAT,
        "version": _VERSION,
        "plugins": [module.__name__ for module in plugins],
        "passes": [saver.save("pass", str(x.info.name), x) for x in passes],
        "converters": [saver.save("converter", x.name, x) for x in converters],
        "operators": [x for name in operators if (x := saver.save_operator(name))],
    }
    needed = saver.modules - {module.__name__ for module in plugins}
    for file in (Path(module.__file__ or "") for module in plugins):
        needed.update(user_modules.imports_of(file) if file.is_file() else ())
    manifest["modules"] = copies = user_modules.copy(needed, folder / _MODULES)
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    note = f"the dump holds copies of your files {', '.join(copies)}"
    return [*saver.caveats, note] if copies else saver.caveats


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

    def define_operators(self, plugins: Sequence[ModuleType]) -> None:
        """Defines the model's custom PyTorch operators, for the rest of this process."""
        for entry in self._manifest["operators"]:
            from tessera_tvm.debug.torch_graph import define_operator

            with self._reading(f"the operator {entry['name']}"), self.modules.active():
                if "module" in entry:
                    if entry["module"] not in self._manifest["plugins"]:
                        importlib.import_module(entry["module"])
                elif not self._problem("operator", entry):
                    define_operator(entry["name"], *self._load("operator", entry, plugins))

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
        if entry.get("python") not in (None, PYTHON):
            return f"the {kind} {entry['name']} was saved as bytecode of Python {entry['python']}"
        return entry.get("problem")

    def _load(self, kind: str, entry: dict[str, Any], plugins: Sequence[ModuleType]) -> Any:
        file = self._folder / Path(entry["file"]).name
        with self._reading(f"the {kind} {entry['name']}"), file.open("rb") as stream:
            unpickler = Unpickler(stream)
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
