"""Reads ONNX's operator schemas: the input types that they allow, and their function bodies."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx
from onnx.defs import OpSchema

from tessera_tvm.frontends.onnx.dtypes import dtype_code
from tessera_tvm.frontends.onnx.loading import invalid_model
from tessera_tvm.frontends.onnx.values import OnnxValue, is_tensor
from tessera_tvm.frontends.ops import narrow
from tessera_tvm.ir.builder import shape


@cache
def schema_of(domain: str, name: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None


# ONNX's type stubs leave out the members of OpSchema that concern function bodies.
def has_body(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def check_inputs(schema: OpSchema, inputs: Sequence[OnnxValue]) -> None:
    """Refuses missing inputs, and mixed dtypes where the schema needs one. ONNX never promotes."""
    bound: dict[str, str] = {}
    formals = list(schema.inputs)
    for i, value in enumerate(inputs if formals else ()):
        formal = formals[min(i, len(formals) - 1)]
        problem = ""
        if value is None and formal.option == OpSchema.FormalParameterOption.Single:
            may_be_empty = any(option.startswith("optional") for option in formal.types)
            problem = "" if may_be_empty else f"lacks its input {formal.name}"
        elif is_tensor(value) and formal.is_homogeneous and "(" not in formal.type_str:
            found = narrow.element_type(value)
            if bound.setdefault(formal.type_str, found) != found:
                problem = f"needs inputs of one type, and has {bound[formal.type_str]} and {found}"
        if problem:
            raise invalid_model(f"{schema.name} {problem}")


def function_body(
    schema: Any, opset: int, node: onnx.NodeProto, inputs: Sequence[OnnxValue]
) -> onnx.FunctionProto:
    """Returns the operator's expansion into simpler ones for these inputs. It may be empty."""

    def closest(versions: Sequence[int]) -> int:
        return max((v for v in versions if v <= opset), default=min(versions))

    if schema.has_context_dependent_function:
        body = schema.get_context_dependent_function_with_opset_version(
            closest(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [_type_proto(value).SerializeToString() for value in inputs],
        )
    else:
        body = schema.get_function_with_opset_version(closest(schema.function_opset_versions))
    function = onnx.FunctionProto.FromString(body)
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            function.attribute_proto.append(attribute.default_value)
            function.attribute_proto[-1].name = name
    return function


def _type_proto(value: OnnxValue) -> onnx.TypeProto:
    if not is_tensor(value):
        return onnx.TypeProto()
    sizes = [size if isinstance(size, int) else None for size in shape(narrow.stored(value))]
    return onnx.helper.make_tensor_type_proto(dtype_code(narrow.element_type(value)), sizes)
