"""Describes a graph's inputs and outputs as ONNX Runtime's `NodeArg` does."""

import math
from dataclasses import dataclass

import onnx
from onnx import helper

_SMALL = 1024  # an initializer of up to this many elements may hold sizes


@dataclass(frozen=True)
class NodeArg:
    """An input or output. Each size is a number, a name or None; an unknown rank gives `[]`."""

    name: str
    type: str
    shape: list[int | str | None]


def describe(info: onnx.ValueInfoProto) -> NodeArg:
    tensor = info.type.tensor_type
    kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    return NodeArg(info.name, f"tensor({kind})", [_size(dim) for dim in tensor.shape.dim])


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return dim.dim_param or None


def describe_outputs(model: onnx.ModelProto) -> list[NodeArg]:
    """Describes the outputs after shape inference, which runs on a copy without large weights."""
    graph, listed = model.graph, {x.name for x in model.graph.input}
    small = [x for x in graph.initializer if math.prod(x.dims) <= _SMALL]
    unlisted = [x for x in graph.initializer if math.prod(x.dims) > _SMALL and x.name not in listed]
    large = [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in unlisted]
    inputs = [*graph.input, *large]
    stripped = helper.make_model(
        helper.make_graph(graph.node, "", inputs, graph.output, small, value_info=graph.value_info),
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
        functions=model.functions,
    )
    for info in (*stripped.graph.input, *stripped.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_value < 0:
                dim.ClearField("dim_value")
    try:
        outputs = onnx.shape_inference.infer_shapes(stripped).graph.output
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        outputs = graph.output
    infos = (*graph.input, *graph.output, *graph.value_info)
    names = {dim.dim_param for x in infos for dim in x.type.tensor_type.shape.dim}
    for dim in (dim for x in outputs for dim in x.type.tensor_type.shape.dim):
        if dim.dim_param not in names:  # shape inference invented this name
            dim.ClearField("dim_param")
    return list(map(describe, outputs))
