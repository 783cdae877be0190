"""Picks the front end for a model or a file. Each front end is imported only when it is needed."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tessera_tvm.base import filetypes
from tessera_tvm.base.errors import ExportError, OptionError
from tessera_tvm.runtime.model import CompiledModel

if TYPE_CHECKING:
    from tessera_tvm.ir.imported import ImportedModel

_KINDS = (
    "give a torch.nn.Module, a function, an ExportedProgram, an ONNX model, a Relax module, "
    "or the path of a .pt2 or .onnx file"
)


@dataclass(frozen=True)
class ExportedSource:
    """The result of the export phase: a model in its framework's form, and how to import it."""

    kind: str  # "torch", "onnx", "relax" or "language"
    model: Any
    convert: Callable[[], ImportedModel]
    has_branches: bool = False  # if so, `model` is only one of several traces


def export_source(source: Any, example_inputs: object, dynamic_shapes: object) -> ExportedSource:
    if isinstance(source, str | os.PathLike):
        source = Path(source)
    kind = file_kind(source) if isinstance(source, Path) else _object_kind(source)
    if kind == "torch":
        from tessera_tvm.frontends.torch.export import export
        from tessera_tvm.frontends.torch.importer.program import import_program

        exported = export(source, example_inputs, dynamic_shapes)
        convert = partial(import_program, exported)
        return ExportedSource(kind, exported.program, convert, len(exported.cases) > 1)
    if dynamic_shapes is not None:
        raise OptionError(
            "dynamic_shapes applies only to PyTorch models",
            where="dynamic_shapes",
            hints=["leave it out: the model's own symbolic dimensions stay symbolic"],
        )
    if kind == "language":
        return ExportedSource(kind, source, source._import_into_tessera(example_inputs))
    if kind == "onnx":
        from tessera_tvm.frontends.onnx.importer import import_onnx

        return ExportedSource(kind, source, partial(import_onnx, source, example_inputs))
    from tessera_tvm.frontends.relax import import_source

    return ExportedSource(kind, source, partial(import_source, source))


def is_torch_model(source: object) -> bool:
    """Tests for a module, a function or an exported program, without importing any framework."""
    if hasattr(type(source), "_import_into_tessera") or isinstance(source, CompiledModel):
        return False
    if _is_instance(source, "tvm", "IRModule"):
        return False
    # The front end explains what is wrong with a bare state dict.
    is_program = _is_instance(source, "torch.export", "ExportedProgram")
    return is_program or callable(source) or isinstance(source, Mapping)


def _is_instance(source: object, module: str, name: str) -> bool:
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def _object_kind(source: object) -> str:
    if is_torch_model(source):
        return "torch"
    if hasattr(type(source), "_import_into_tessera"):
        return "language"
    if _is_instance(source, "tvm", "IRModule"):
        return "relax"
    if _is_instance(source, "onnx", "ModelProto"):
        return "onnx"
    if isinstance(source, CompiledModel):
        raise _compiled_already("this model")
    raise ExportError(f"cannot compile a {type(source).__name__}", where="source", hints=[_KINDS])


def file_kind(path: Path) -> str:
    """Identifies a model file by its content, whatever its name."""
    if os.path.isdir(path):
        raise _folder_error(path)
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for its writer
            raise OSError(errno.EINVAL, "it is not a regular file")
        with path.open("rb") as file:
            found = filetypes.identify(file.read(filetypes.START_BYTES))
    except (OSError, ValueError) as error:
        message = f"cannot read {path}: {getattr(error, 'strerror', error)}"
        raise ExportError(message, where=str(path), hints=[_KINDS]) from None
    if found is filetypes.ARTIFACT:
        raise _compiled_already(str(path))
    if found in (filetypes.ZIP, filetypes.PICKLE):
        return "torch"
    if found:
        message = f"{path.name} is {found.description}"
        raise ExportError(message, where=str(path), hints=found.hint)
    return "onnx"


def _folder_error(path: Path) -> ExportError:
    hint = _KINDS
    if models := sorted([*path.glob("*.onnx"), *path.glob("*/*.onnx"), *path.glob("*.pt2")]):
        hint = f"name a model in it, such as {models[0]}"
    elif os.path.isfile(path / "config.json"):
        hint = "load it with transformers' from_pretrained, and give the module"
    return ExportError(f"{path} is a folder, not a model", where=str(path), hints=hint)


def _compiled_already(what: str) -> ExportError:
    hint = "call it, or open a saved one with tessera_tvm.load"
    return ExportError(f"{what} is compiled already", where="source", hints=hint)
