"""Reads an ONNX model, and refuses a damaged or oversized one before memory is allocated for it."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from tessera_tvm.base import filetypes
from tessera_tvm.base.errors import ExportError, ModelImportError

MAX_NESTING = 24  # of graphs in graphs, and of functions that call functions
OLDEST_OPSET = 7
CHECKER_HINT = "check the model with onnx.checker"
_PROTOBUF_LIMIT = 2**31


def load(source: onnx.ModelProto | Path) -> onnx.ModelProto:
    """Reads and validates a model, and leaves its external data on disk."""
    model = source if isinstance(source, onnx.ModelProto) else _read(source)
    where = "" if model is source else str(source)
    if not model.HasField("graph") or not model.graph.output:
        hint = "it may be truncated, or another kind of file"
        raise ExportError("the ONNX model has no graph with outputs", where=where, hints=hint)
    if not model.opset_import:
        message = "the ONNX model names no operator set"
        raise ExportError(message, where=where, hints="it may be truncated: export it again")
    version, newest = opsets(model).get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if version > newest:
        message = f"the model uses opset {version}, and the installed onnx knows up to {newest}"
        raise ExportError(message, where=where, hints="upgrade onnx, or export for an older opset")
    _check_nesting(model.graph, 0, where)
    return model


def invalid_model(message: str) -> ModelImportError:
    return ModelImportError(message, hints=CHECKER_HINT)


def opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in owner.opset_import}


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def initializers(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    """Returns the graph's dense and sparse initializers by name."""
    dense = {tensor.name: tensor for tensor in graph.initializer}
    return {**dense, **{tensor.values.name: tensor for tensor in graph.sparse_initializer}}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def reads_of(node: onnx.NodeProto) -> Iterator[str]:
    """Yields a node's operands, including the outer values that its subgraphs capture."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {x.name for x in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [x for inner in graph.node for x in reads_of(inner)]
        yield from (name for name in (*read, *(x.name for x in graph.output)) if name not in own)


def _check_nesting(graph: onnx.GraphProto, depth: int, where: str) -> None:
    if depth > MAX_NESTING:
        message = f"the model nests graphs more than {MAX_NESTING} deep"
        raise ExportError(message, where=where, hints="flatten its control flow")
    for node in graph.node:
        for inner in subgraphs(node):
            _check_nesting(inner, depth + 1, where)


def parse(data: bytes) -> onnx.ModelProto:
    if found := filetypes.identify(data[: filetypes.START_BYTES]):
        message = f"the bytes are not an ONNX model: their file is {found.description}"
        raise ExportError(message, where="bytes", hints=found.hint)
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError:
        hint = "pass the whole of an .onnx file, or its path as a str"
        raise ExportError("the bytes are not an ONNX model", where="bytes", hints=hint) from None


def _read(path: Path) -> onnx.ModelProto:
    def refuse(cause: str, hint: str) -> ExportError:
        return ExportError(f"{path.name} {cause}", where=str(path), hints=hint)

    try:
        if not path.is_file():
            raise refuse("is not a file" if path.exists() else "does not exist", "check the path")
        if found := filetypes.identify_file(path):
            raise refuse(f"is not an ONNX model: it is {found.description}", found.hint)
        if path.stat().st_size >= _PROTOBUF_LIMIT:
            hint = "save the model with its weights as external data"
            raise refuse("is over 2 GiB, which no ONNX file can be", hint)
        # Parsing from a mapping leaves protobuf's own copy of the weights as the only one.
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            model = onnx.ModelProto()
            with memoryview(data) as view:
                try:
                    model.ParseFromString(view)  # type: ignore[arg-type]
                    return model
                except DecodeError:
                    starts_like_onnx = data[0] == 0x08  # the tag of ir_version
    except OSError as error:
        raise refuse(f"cannot be read: {error.strerror}", "check its permissions") from None
    if starts_like_onnx:
        cause = "is a truncated or damaged ONNX file, or nests graphs too deeply"
        raise refuse(cause, "export or download the model again")
    raise refuse("is not an ONNX model", "pass an .onnx file")
