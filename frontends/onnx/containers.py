"""Builds a model's sequences and optionals from its tensor inputs, and flattens its outputs."""

from collections.abc import Mapping, Sequence

import onnx

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.frontends.onnx.dynamic_sequences import DynamicSequence, EmptySequence
from tessera_tvm.frontends.onnx.forms import Form
from tessera_tvm.frontends.onnx.loading import invalid_model
from tessera_tvm.frontends.onnx.values import AnyRank, OnnxValue, RowMaps, is_tensor
from tessera_tvm.frontends.ops import narrow
from tessera_tvm.ir.builder import emit
from tessera_tvm.runtime.signature import Tree


def assemble_inputs(
    tensors: Mapping[str, narrow.Tensor], forms: Mapping[str, Form]
) -> dict[str, OnnxValue]:
    """Returns the graph's inputs, in which each of the `forms` replaces its own tensors."""
    inputs: dict[str, OnnxValue] = dict(tensors)
    for name, form in forms.items():
        parts = [inputs.pop(part) for part in form.tensors(name)]
        if form.kind == "absent":
            inputs[name] = None
        elif narrow.is_narrow(form.dtype):
            message, hint = f"input '{name}' is a sequence of {form.dtype}", "use a wider type"
            raise ModelImportError(message, code="E_UNSUPPORTED_OP", hints=hint)
        elif form.kind == "packed":
            inputs[name] = DynamicSequence(parts[0], parts[1], form.templates[0])
        else:
            inputs[name] = parts or EmptySequence(form.dtype)
    return inputs


def flatten_outputs(
    infos: Sequence[onnx.ValueInfoProto], values: Sequence[OnnxValue], allows_containers: bool
) -> tuple[list[tuple[str, narrow.Tensor]], Tree]:
    """Returns the named tensors that the model computes, and how its result is built from them.

    An output that the run gives its form becomes a dict of the arguments of `forms.unpack`.
    """
    tensors: list[tuple[str, narrow.Tensor]] = []

    def leaf(name: str, tensor: narrow.Tensor) -> Tree:
        tensors.append((name, tensor if isinstance(tensor, narrow.Narrow) else emit(tensor)))
        return Tree("tensor", len(tensors) - 1)

    def tree(info: onnx.ValueInfoProto, value: OnnxValue) -> Tree:
        name = info.name
        if is_tensor(value):
            return leaf(name, value)
        if isinstance(value, AnyRank):
            both = leaf(f"{name}[data]", value.data), leaf(f"{name}[dims]", value.dims)
            return Tree("dict", children=both, keys=("data", "dims"))
        if info.type.HasField("tensor_type"):
            found = "absent" if value is None else "a sequence"
            raise invalid_model(f"output '{name}' is {found}, but the file declares a tensor")
        if not allows_containers:
            raise ModelImportError(
                f"output '{name}' is a sequence, a map or an empty optional",
                code="E_UNSUPPORTED_OP",
                hints="use tessera_tvm.InferenceSession, or join a sequence by ConcatFromSequence",
            )
        if value is None:
            return Tree("constant", None)
        if isinstance(value, RowMaps):
            keys = Tree("tuple", children=tuple(Tree("constant", key) for key in value.keys))
            return Tree("dict", children=(leaf(name, value.rows), keys), keys=("data", "keys"))
        if isinstance(value, DynamicSequence):
            rank = Tree("constant", len(value.template or ()))
            parts = leaf(f"{name}[data]", value.data), leaf(f"{name}[dims]", value.dims), rank
            return Tree("dict", children=parts, keys=("data", "dims", "rank"))
        elements = enumerate(value if isinstance(value, list) else ())
        return Tree("list", children=tuple(leaf(f"{name}[{n}]", x) for n, x in elements))

    trees = tuple(map(tree, infos, values))
    return tensors, trees[0] if len(trees) == 1 else Tree("tuple", children=trees)
