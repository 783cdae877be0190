"""Reads an ONNX model's inputs, outputs and metadata as plain data, which the cache can keep."""

import math
from collections.abc import Mapping

import onnx
from onnx import helper

from tessera_tvm.caching.store import Json
from tessera_tvm.frontends.onnx.loading import initializers

_SMALL = 1024  # an initializer of up to this many elements may hold sizes


def declared(model: onnx.ModelProto) -> Json:
    """Returns the fields of each `Input`, and the names of the outputs."""
    stored = initializers(model.graph)
    # Before IR version 4, every initializer had to be listed as an input.
    role = "overridable" if model.ir_version >= 4 else "constant"
    inputs = [
        dict(zip(("name", "type", "shape"), _node_arg(x), strict=True))
        | {
            "dtype": _dtype(x.type),
            "is_unranked": x.type.HasField("tensor_type")
            and not x.type.tensor_type.HasField("shape"),
            "role": role if x.name in stored else "required",
        }
        for x in model.graph.input
    ]
    return {"inputs": inputs, "outputs": [x.name for x in model.graph.output]}


def metadata(model: onnx.ModelProto) -> Json:
    """Returns the fields of `ModelMetadata`."""
    graph = model.graph
    version = model.model_version if model.HasField("model_version") else 2**63 - 1
    texts = model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string
    return [*texts, version, {x.key: x.value for x in model.metadata_props}]


def fix_dimensions(graph: onnx.GraphProto, sizes: Mapping[str, int]) -> None:
    """Gives each symbolic dimension of an input the value that `sizes` has for its name, if any."""
    for dim in (dim for info in graph.input for dim in info.type.tensor_type.shape.dim):
        if dim.dim_param and dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]


def _dtype(ty: onnx.TypeProto) -> str | None:
    try:
        dtype = helper.tensor_dtype_to_np_dtype(ty.tensor_type.elem_type)
    except KeyError:
        return None
    return None if dtype.hasobject else dtype.name


def _node_arg(info: onnx.ValueInfoProto) -> Json:
    tensor = info.type.tensor_type
    kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    return [info.name, f"tensor({kind})", [_size(dim) for dim in tensor.shape.dim]]


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return dim.dim_param or None


def inferred_outputs(model: onnx.ModelProto, sizes: Mapping[str, int]) -> Json:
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
    fix_dimensions(stripped.graph, sizes)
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
    return list(map(_node_arg, outputs))
