"""Opens what a user names as a model, and runs their code without letting it raise."""

from __future__ import annotations

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from tessera_tvm.base.errors import ExportError, Location, OptionError, TesseraError
from tessera_tvm.base.user_code import is_user_code
from tessera_tvm.runtime.container import is_artifact
from tessera_tvm.runtime.model import CompiledModel, load

# Each is a function in examples.py.
EXAMPLES = {"example:resnet18": "resnet18", "example:bert": "bert"}


@dataclass(frozen=True)
class Source:
    """A model or its file, with what it takes to export it."""

    name: str
    model: Any
    example_inputs: tuple[Any, ...] | dict[str, Any] | None = None
    dynamic_shapes: Any = None
    placeholders: tuple[object, ...] = ()  # those of the example inputs whose values were made up

    @staticmethod
    def of(model: Any, example_inputs: Any, dynamic_shapes: Any) -> Source:
        if isinstance(model, str | os.PathLike):
            return Source(Path(model).name, Path(model), example_inputs, dynamic_shapes)
        name = str(getattr(model, "__name__", type(model).__name__)).strip("<>")
        return Source(name, model, example_inputs, dynamic_shapes)

    def load(self, threads: int | None = None) -> CompiledModel:
        """The model, if it `is_compiled`."""
        return load(self.model, threads) if self.is_file else self.model

    @property
    def is_file(self) -> bool:
        return isinstance(self.model, Path)

    @property
    def is_compiled(self) -> bool:
        if not self.is_file:
            return isinstance(self.model, CompiledModel)
        # A file too damaged to recognise is still best explained by the loader.
        return is_artifact(self.model) or self.model.suffix.lower() == ".tessera"


def open_source(argument: str) -> Source:
    if argument.startswith("example:"):
        return _open_example(argument)
    file, _, name = argument.rpartition(":")
    if file.lower().endswith(".py"):
        return _open_python(Path(file), name)
    path = Path(argument)
    return _open_python(path, "model") if path.suffix.lower() == ".py" else Source(path.stem, path)


def _open_example(argument: str) -> Source:
    if argument not in EXAMPLES:
        raise OptionError(f"there is no {argument}", hints=f"use one of {', '.join(EXAMPLES)}")
    from tessera_tvm.zoo import architectures

    return Source(EXAMPLES[argument], *getattr(architectures, EXAMPLES[argument])())


def _open_python(path: Path, name: str) -> Source:
    if not path.is_file():
        raise ExportError(f"there is no file {path}", hints="check the path")
    import torch

    with user_code(f"running {path}"):
        names = vars(execute(path))
        if name not in names:
            raise ExportError(
                f"{path} defines nothing named '{name}'",
                hints=f"name the module, class or function to compile, as in {path}:Net",
            )
        model, inputs = names[name], names.get("example_inputs")
        if _is_factory(model):
            model = model()
        if isinstance(model, tuple) and len(model) == 2:
            model, inputs = model
        if callable(inputs):
            inputs = inputs()
    if not callable(model):
        raise ExportError(
            f"'{name}' in {path} gives a {type(model).__name__}, which is not a model",
            hints="it must be a module or a function, or make one when called with no arguments",
        )
    if isinstance(model, torch.nn.Module):
        model.eval()
    if isinstance(inputs, torch.Tensor):
        inputs = (inputs,)
    inputs = tuple(inputs) if isinstance(inputs, list) else inputs
    return Source(path.stem, model, inputs, names.get("dynamic_shapes"))


def execute(path: Path) -> ModuleType:
    """Import the file, letting it import its neighbours as a script could."""
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_model"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    if spec is None or spec.loader is None:
        raise ExportError(f"{path} cannot be imported", hints="give it the extension .py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    spec.loader.exec_module(module)
    return module


def _is_factory(value: Any) -> bool:
    """Whether this is a class, or a function that needs no arguments and so cannot be the model."""
    if not inspect.isfunction(value):
        return inspect.isclass(value)
    return all(p.default is not p.empty for p in inspect.signature(value).parameters.values())


def innermost_user_line(frames: Iterable[tuple[str, int]]) -> Location | str:
    """The last (file, line) that is not Python's, Tessera's, TVM's or PyTorch's own."""
    places = [Location(file, line) for file, line in frames if is_user_code(file)]
    return places[-1] if places else ""


@contextmanager
def user_code(action: str, phase: str = "export", code: str = "E_EXPORT_FAILED") -> Iterator[None]:
    """Report a failure in code that is not ours as an error with a place, not as a traceback."""
    try:
        yield
    except TesseraError:
        raise
    except (Exception, SystemExit) as error:
        frames = [(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError) and error.filename:
            frames.append((error.filename, error.lineno or 0))
        raise (ExportError if code == "E_EXPORT_FAILED" else TesseraError)(
            f"{action} raised {type(error).__name__}: {error}",
            code="E_OOM" if isinstance(error, MemoryError) else code,
            where=innermost_user_line(frames),
            hints="the traceback is in a report's details, and --traceback shows it",
            phase=phase,
        ) from error
