"""Reads an ONNX model, and refuses a damaged or oversized one before memory is allocated for it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tessera_tvm.base import filetypes
from tessera_tvm.base.errors import ExportError, ModelImportError
from tessera_tvm.frontends.onnx import raw_data

MAX_NESTING = 24  # of graphs in graphs, and of functions that call functions
OLDEST_OPSET = 7
CHECKER_HINT = "check the model with onnx.checker"
_PROTOBUF_LIMIT = 2**31


def load(source: onnx.ModelProto | Path, contents: memoryview | None = None) -> onnx.ModelProto:
    """Reads and validates a model, and leaves its external data on disk.

    `contents` are the bytes of the file `source`, if they were read already. Large initializers
    then stay in them, so the result can only be imported along with the same `contents`.
    """
    model = source if isinstance(source, onnx.ModelProto) else _parse_file(source, contents)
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


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """Returns the model's tensors whose data is in other files."""
    tensors = list(_graph_tensors(model.graph))
    for function in model.functions:
        tensors += _attribute_tensors(function.attribute_proto)
        tensors += _attribute_tensors(x for node in function.node for x in node.attribute)
    return [x for x in tensors if x.data_location == onnx.TensorProto.EXTERNAL]


def external_locations(model: onnx.ModelProto) -> list[str]:
    """Returns the sorted names of the files that hold any of the model's tensors."""
    entries = (entry for tensor in external_tensors(model) for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    yield from (part for x in graph.sparse_initializer for part in (x.values, x.indices))
    yield from _attribute_tensors(x for node in graph.node for x in node.attribute)


def _attribute_tensors(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        for field, value in attribute.ListFields():
            for x in value if field.name in ("tensors", "sparse_tensors", "graphs") else [value]:
                if isinstance(x, onnx.TensorProto):
                    yield x
                elif isinstance(x, onnx.SparseTensorProto):
                    yield from (x.values, x.indices)
                elif isinstance(x, onnx.GraphProto):
                    yield from _graph_tensors(x)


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


def read_file(path: Path) -> memoryview:
    """Returns the bytes of a model's file, which no later write to the file can change."""
    try:
        if not path.is_file():
            cause = "is not a file" if path.exists() else "does not exist"
            raise _refusal(path, cause, "check the path")
        _check_file(path, path.stat().st_size, filetypes.identify_file(path))
        return np.fromfile(path, np.uint8).data.toreadonly()
    except OSError as error:
        raise _refusal(path, f"cannot be read: {error.strerror}", "check its permissions") from None


def _check_file(path: Path, size: int, found: filetypes.FileType | None) -> None:
    if found:
        raise _refusal(path, f"is not an ONNX model: it is {found.description}", found.hint)
    if size >= _PROTOBUF_LIMIT:
        hint = "save the model with its weights as external data"
        raise _refusal(path, "is over 2 GiB, which no ONNX file can be", hint)


def _parse_file(path: Path, contents: memoryview | None) -> onnx.ModelProto:
    data = read_file(path) if contents is None else contents
    _check_file(path, len(data), filetypes.identify(bytes(data[: filetypes.START_BYTES])))
    try:
        if contents is not None:
            return raw_data.parse(contents)
        return onnx.ModelProto.FromString(data)  # type: ignore[arg-type]
    except DecodeError:
        if data[0] != 0x08:  # the tag of ir_version
            raise _refusal(path, "is not an ONNX model", "pass an .onnx file") from None
        cause = "is a truncated or damaged ONNX file, or nests graphs too deeply"
        raise _refusal(path, cause, "export or download the model again") from None


def _refusal(path: Path, cause: str, hint: str) -> ExportError:
    return ExportError(f"{path.name} {cause}", where=str(path), hints=hint)
