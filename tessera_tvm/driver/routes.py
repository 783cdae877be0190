"""Takes each kind of source to an artifact, and asks the cache at the earliest point that it can.

A file is looked up by its contents, and a PyTorch model by its trace. Only a miss imports the
compiler. Whatever has neither key is looked up once it has been imported.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tessera_tvm.base import progress
from tessera_tvm.caching.files import file_digest
from tessera_tvm.caching.keys import Parts, Uncached
from tessera_tvm.caching.lookup import cached
from tessera_tvm.caching.onnx_source import OnnxSource
from tessera_tvm.driver.request import Request
from tessera_tvm.frontends import extend, sources
from tessera_tvm.runtime.artifact import Artifact

if TYPE_CHECKING:
    import onnx

    from tessera_tvm.frontends.onnx.forms import Form
    from tessera_tvm.frontends.torch.exported_model import ExportedModel


def from_source(source: object, examples: object, shapes: object, request: Request) -> Artifact:
    """Compiles anything that `compile` takes. `shapes` are its `dynamic_shapes`."""
    if isinstance(source, str | os.PathLike) and shapes is None:
        if sources.file_kind(path := Path(source)) == "onnx":
            return from_onnx(OnnxSource.read(path), examples, request)
        return _from_pt2(path, examples, request)
    if sources.is_torch_model(source):
        return _from_trace(_export(source, examples, shapes), examples, request)
    wanted = request.options()
    from tessera_tvm.compiler.program import import_model
    from tessera_tvm.driver.build import build

    return build(import_model(source, examples, dynamic_shapes=shapes), wanted, examples, False)


def from_onnx(
    source: OnnxSource,
    examples: object,
    request: Request,
    edited: tuple[object, Callable[[], onnx.ModelProto]] | None = None,
    forms: Mapping[str, Form] | None = None,
) -> Artifact:
    """Compiles an ONNX model. `edited` names some edits, and makes a copy that has them.

    `forms` are as for `import_onnx`.
    """
    edits, read_model = edited or (None, source.model)

    def parts() -> Parts:
        inputs = {"the session's inputs": (edits, forms)}
        return {**request.key_parts(), **source.key_parts(examples), **inputs}

    def compile_model(is_keyed: bool) -> Artifact:
        wanted, model = request.options(), read_model()
        from tessera_tvm.compiler.program import convert
        from tessera_tvm.driver.build import build

        program = convert(lambda: source.convert(model, examples, forms))
        return build(program, wanted, examples, is_keyed)

    artifact = cached(source.subject, parts, compile_model)
    source.drop_model()
    return replace(artifact, name=source.path.stem) if source.path else artifact


def _from_pt2(path: Path, examples: object, request: Request) -> Artifact:
    from tessera_tvm.frontends.torch.settings import changed_settings

    obstacles: list[str] = []  # known only once the file has been read

    def parts() -> Parts:
        _check_torch_converters()
        if obstacles:
            raise Uncached(obstacles[0])
        file = {"the file's contents": file_digest(path), "PyTorch's settings": changed_settings()}
        return {**request.key_parts(), **file}

    def compile_model(is_keyed: bool) -> Artifact:
        from tessera_tvm.frontends.torch.cache_key import is_self_contained

        exported = _export(path, examples, None)
        if not is_self_contained(exported):
            obstacles.append("it depends on code outside the file")
        return _build_exported(exported, examples, request, is_keyed, obstacles)

    return replace(cached(str(path.absolute()), parts, compile_model), name=path.stem)


def _from_trace(exported: ExportedModel, examples: object, request: Request) -> Artifact:
    from tessera_tvm.frontends.torch.cache_key import trace_key, with_live_classes

    obstacles: list[str] = []
    first: dict[str, str] = {}

    def parts() -> Parts:
        _check_torch_converters()
        options = request.key_parts()
        if obstacles:
            raise Uncached(obstacles[0])
        if (trace := trace_key(exported)) is None:
            raise Uncached("its trace depends on code outside PyTorch")
        # The import adds guards to the trace, so after it only the weights can be compared.
        first.update(first or trace)
        return {**options, **first, "weights": trace["weights"]}

    def compile_model(is_keyed: bool) -> Artifact:
        return _build_exported(exported, examples, request, is_keyed, obstacles)

    artifact = cached(exported.name, parts, compile_model)
    signature = with_live_classes(artifact.signature, exported)
    return replace(artifact, name=exported.name, signature=signature)


def _check_torch_converters() -> None:
    if extend.is_extended("torch"):
        raise Uncached("a converter of your own may take part")


def _export(source: object, examples: object, shapes: object) -> ExportedModel:
    from tessera_tvm.frontends.torch.export import export

    progress.report("export", "read or trace the model")
    with progress.timed("export"):
        return export(source, examples, shapes)


def _build_exported(
    exported: ExportedModel,
    examples: object,
    request: Request,
    is_keyed: bool,
    obstacles: list[str],
) -> Artifact:
    """Imports and builds a PyTorch model, and adds to the `obstacles` to its key."""
    wanted = request.options()
    from tessera_tvm.compiler.program import convert
    from tessera_tvm.driver.build import build
    from tessera_tvm.frontends.torch.importer.program import import_program

    program = convert(lambda: import_program(exported))
    if program._imported.random_op_location:
        obstacles.append("its random numbers start from PyTorch's seed")
    return build(program, wanted, examples, is_keyed and not obstacles)
