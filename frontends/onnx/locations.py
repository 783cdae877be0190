"""Recovers the source location of a node, as far as its exporter recorded it."""

import re

import onnx

from tessera_tvm.base.errors import Location

_FRAME = re.compile(r'^\s*File "(.+\.py)", line (\d{1,9})', re.MULTILINE)
_TORCHSCRIPT_FRAME = re.compile(r"^(.+\.py)\((\d{1,9})\): ", re.MULTILINE)
_TORCH = re.compile(r"-packages[/\\]torch[/\\]")


def node_location(node: onnx.NodeProto) -> Location:
    """Returns the innermost source line outside PyTorch, the submodule and the node's name."""
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    frames = _FRAME.findall(metadata.get("pkg.torch.onnx.stack_trace", ""))[::-1]
    frames = frames or _TORCHSCRIPT_FRAME.findall(node.doc_string)
    file, line = next((frame for frame in frames if not _TORCH.search(frame[0])), ("", "0"))
    # The scopes are the text of a Python list. Its last entry is the operator, not a module.
    scopes = re.findall(r"'([^']*)'", metadata.get("pkg.torch.onnx.name_scopes", ""))
    name = node.name or f"{node.op_type} -> {next(iter(node.output), '')}"
    return Location(file, int(line), scopes[-2] if len(scopes) > 1 else "", name)
