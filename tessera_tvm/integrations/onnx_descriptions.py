"""Reads an ONNX model's inputs, outputs and metadata as plain data, which the cache can keep."""

import copy
import math
from collections.abc import Mapping

import onnx
from onnx import helper

from tessera_tvm.caching.store import Json
from tessera_tvm.frontends.onnx.loading import initializers, reads_of

_SMALL = 1024  # an initializer of up to this many elements may hold sizes


def declared(model: onnx.ModelProto) -> Json:
    """Returns the fields of each `Input`, and the names of the outputs."""
    stored = initializers(model.graph)
    read = {name for node in model.graph.node for name in reads_of(node)}
    read.update(x.name for x in model.graph.output)
    # Before IR version 4, every initializer had to be listed as an input.
    role = "overridable" if model.ir_version >= 4 else "constant"
    inputs = [
        {
            "name": x.name,
            "type": _type_name(x.type),
            "shape": [_size(dim) for dim in _tensor_in(x.type).shape.dim],
            "dtype": _dtype(_tensor_in(x.type)),
            "is_unranked": not _tensor_in(x.type).HasField("shape"),
            "is_sequence": _present(x.type).HasField("sequence_type"),
            "is_optional": x.type.HasField("optional_type"),
            "is_read": x.name in read,
            "role": role if x.name in stored else "required",
        }
        for x in model.graph.input
    ]
    return {
        "inputs": inputs,
        "outputs": [x.name for x in model.graph.output],
        # After an `If`, even an output's rank may be left to the run.
        "returns_only_tensors": all(x.type.HasField("tensor_type") for x in model.graph.output)
        and all(node.op_type != "If" for node in model.graph.node),
    }


def metadata(model: onnx.ModelProto) -> Json:
    """Returns the fields of `ModelMetadata`."""
    graph = model.graph
    version = model.model_version if model.HasField("model_version") else 2**63 - 1
    texts = model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string
    return [*texts, version, {x.key: x.value for x in model.metadata_props}]


def fix_dimensions(graph: onnx.GraphProto, sizes: Mapping[str, int]) -> None:
    """Gives each symbolic dimension of an input the value that `sizes` has for its name, if any."""
    for dim in (dim for info in graph.input for dim in _tensor_in(info.type).shape.dim):
        if dim.dim_param and dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]


def _present(ty: onnx.TypeProto) -> onnx.TypeProto:
    """Returns the type that an optional has when it is present, or any other type as it is."""
    return ty.optional_type.elem_type if ty.HasField("optional_type") else ty


def _tensor_in(ty: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """Returns a tensor's type, or that of the tensors in a sequence or an optional."""
    ty = _present(ty)
    return (ty.sequence_type.elem_type if ty.HasField("sequence_type") else ty).tensor_type


def _dtype(tensor: onnx.TypeProto.Tensor) -> str | None:
    try:
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    except KeyError:
        return None
    return None if dtype.hasobject else dtype.name


def _type_name(ty: onnx.TypeProto) -> str:
    if ty.HasField("optional_type"):
        return f"optional({_type_name(ty.optional_type.elem_type)})"
    if ty.HasField("map_type"):
        key = onnx.TensorProto.DataType.Name(ty.map_type.key_type).lower()
        return f"map({key},{_type_name(ty.map_type.value_type)})"
    if ty.HasField("sequence_type"):
        return f"seq({_type_name(ty.sequence_type.elem_type)})"
    return f"tensor({onnx.TensorProto.DataType.Name(ty.tensor_type.elem_type).lower()})"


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
    outputs = _infer(stripped)
    del stripped.graph.value_info[:]
    for info in (x for x in stripped.graph.output if x.type.HasField("tensor_type")):
        info.type.tensor_type.ClearField("shape")
    infos = (*graph.input, *graph.output, *graph.value_info)
    names = {dim.dim_param for x in infos for dim in _tensor_in(x.type).shape.dim}
    return [
        [x.name, _type_name(x.type), _merged_shape(x.type, unaided.type, names)]
        for x, unaided in zip(outputs, _infer(stripped), strict=True)
    ]


def _infer(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    try:
        return list(onnx.shape_inference.infer_shapes(model).graph.output)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return copy.deepcopy(list(model.graph.output))


def _merged_shape(ty: onnx.TypeProto, unaided: onnx.TypeProto, names: set[str]) -> Json:
    """Returns a shape without the sizes that are stale, or whose names shape inference invented.

    `unaided` is the type that follows from the inputs alone, without what the file declares.
    """
    first, second = (_present(x).tensor_type for x in (ty, unaided))
    sizes = [_size(dim) for dim in first.shape.dim]
    sizes = [None if isinstance(size, str) and size not in names else size for size in sizes]
    if not second.HasField("shape"):
        return sizes
    if len(sizes) != len(second.shape.dim):
        return []
    return [
        None if isinstance(a, int) and isinstance(b, int) and a != b else a
        for a, b in zip(sizes, map(_size, second.shape.dim), strict=True)
    ]
