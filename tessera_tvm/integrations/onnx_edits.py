"""Edits a copy of an ONNX model, to make the variant that one kind of feed needs."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tessera_tvm.base.errors import OptionError
from tessera_tvm.frontends.onnx.dtypes import dtype_code
from tessera_tvm.frontends.onnx.forms import Form


def flatten_inputs(graph: onnx.GraphProto, forms: Mapping[str, Form]) -> None:
    """Lists the tensors of each form in place of its input, and makes other optionals tensors."""
    inputs = []
    for info in graph.input:
        if info.name in forms:
            tensors = forms[info.name].tensors(info.name).items()
            inputs += [helper.make_tensor_value_info(n, dtype_code(t), s) for n, (t, s) in tensors]
        else:
            is_optional = info.type.HasField("optional_type")
            ty = info.type.optional_type.elem_type if is_optional else info.type
            inputs.append(helper.make_value_info(info.name, ty))
    del graph.input[:]
    graph.input.extend(inputs)


def untie_dimensions(graph: onnx.GraphProto) -> None:
    """Lets the inputs' dimensions differ even if they share a name."""
    for dim in (dim for info in graph.input for dim in info.type.tensor_type.shape.dim):
        dim.ClearField("dim_param")


def remove_initializers(graph: onnx.GraphProto, names: Collection[str]) -> None:
    for tensors in graph.initializer, graph.sparse_initializer:
        for n in reversed(range(len(tensors))):
            if getattr(tensors[n], "values", tensors[n]).name in names:  # type: ignore[union-attr]
                del tensors[n]


def replace_initializers(graph: onnx.GraphProto, arrays: Mapping[str, np.ndarray]) -> None:
    """Gives some initializers other values, of the same shapes and dtypes."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for name, array in arrays.items():
        old, new = stored.get(name), numpy_helper.from_array(array, name)
        if old is None or (old.data_type, old.dims) != (new.data_type, new.dims):
            message = f"the model has no initializer {name!r} of {array.dtype}{list(array.shape)}"
            hint = "give the name, dtype and shape that the file has"
            raise OptionError(message, where="sess_options", hints=hint)
        old.CopyFrom(new)
