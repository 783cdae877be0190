"""Opens a model that the user names by a path, by `file.py:name` or by `example:name`."""

import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType

from tessera_tvm.base.errors import ExportError, OptionError
from tessera_tvm.verify.inputs import as_example
from tessera_tvm.verify.model_under_test import Source
from tessera_tvm.verify.user_errors import wrap_errors

# Each value names a function in zoo/architectures.py.
EXAMPLES = {"example:resnet18": "resnet18", "example:bert": "bert"}


def open_source(argument: str) -> Source:
    if argument in EXAMPLES:
        from tessera_tvm.zoo import architectures

        return Source(EXAMPLES[argument], *getattr(architectures, EXAMPLES[argument])())
    if argument.startswith("example:"):
        raise OptionError(f"there is no {argument}", hints=f"use one of {', '.join(EXAMPLES)}")
    file, _, name = argument.rpartition(":")
    if file.lower().endswith(".py"):
        return _open_python(Path(file), name)
    path = Path(argument)
    return _open_python(path, "model") if path.suffix.lower() == ".py" else Source(path.stem, path)


def _open_python(path: Path, name: str) -> Source:
    if not path.is_file():
        raise ExportError(f"there is no file {path}", hints="check the path")
    import torch

    with wrap_errors(f"running {path}"):
        names = vars(import_file(path))
        if name not in names:
            hint = f"name the module, class or function to compile, as in {path}:Net"
            raise ExportError(f"{path} defines nothing named '{name}'", hints=hint)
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
    return Source(path.stem, model, as_example(inputs), names.get("dynamic_shapes"))


def import_file(path: Path) -> ModuleType:
    """Imports a Python file, and lets it import its neighbours as a script could."""
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_model"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    if spec is None or spec.loader is None:
        raise ExportError(f"{path} cannot be imported", hints="give it the extension .py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    spec.loader.exec_module(module)
    return module


def _is_factory(value: object) -> bool:
    """A class makes a model. So does a function without required arguments, which cannot be one."""
    if not inspect.isfunction(value):
        return inspect.isclass(value)
    return all(p.default is not p.empty for p in inspect.signature(value).parameters.values())
