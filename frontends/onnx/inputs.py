"""Works out the shape and dtype of each model input, from the file and the user's examples."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike

from tessera_tvm.base.errors import ModelImportError, OptionError
from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.dtypes import dtype_name
from tessera_tvm.frontends.onnx.initializers import check_size
from tessera_tvm.frontends.onnx.loading import initializers
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.types import Dim, Shape

_ANONYMOUS = ("", "?", "None", "-1")  # names that do not tie two sizes together


def declared_inputs(graph: onnx.GraphProto, examples: object) -> dict[str, tuple[Shape, str]]:
    """Returns the shape and dtype of each input. Inputs with initializers are weights instead."""
    weights = initializers(graph)
    infos = [info for info in graph.input if info.name not in weights]
    given = _by_name([info.name for info in infos], examples)
    symbols: dict[str, Dim] = {}
    inputs = {x.name: (_shape(x, given.get(x.name), symbols), declared_dtype(x)) for x in infos}
    _check_examples(inputs, given)
    return inputs


def _by_name(names: Sequence[str], examples: object) -> dict[str, ArrayLike]:
    if examples is None:
        return {}
    if not isinstance(examples, Mapping):
        examples = examples if isinstance(examples, tuple | list) else (examples,)
        if len(examples) != len(names):
            message = f"{len(examples)} example inputs were given, and the model takes {len(names)}"
            raise OptionError(message, phase="import", hints=f"its inputs are {', '.join(names)}")
        examples = dict(zip(names, examples, strict=True))
    if unknown := [name for name in examples if name not in names]:
        message = f"the model has no input named '{unknown[0]}'"
        raise OptionError(message, phase="import", hints=f"its inputs are {', '.join(names)}")
    return dict(examples)


def declared_dtype(info: onnx.ValueInfoProto) -> str:
    try:
        if (kind := info.type.WhichOneof("value")) != "tensor_type":
            raise Unsupported(f"with {kind or 'no type'}")
        return dtype_name(info.type.tensor_type.elem_type)
    except Unsupported as refusal:
        raise ModelImportError(
            f"input '{info.name}' is not supported {refusal}",
            code="E_UNSUPPORTED_OP",
            hints=[
                "a model's inputs and outputs must be tensors of real numbers or bools",
                "tessera_tvm.InferenceSession also takes sequences and optionals of them",
            ],
        ) from None


def _shape(info: onnx.ValueInfoProto, example: ArrayLike | None, symbols: dict[str, Dim]) -> Shape:
    declared_dtype(info)  # refuses an input that is not a tensor
    if not info.type.tensor_type.HasField("shape"):
        if example is None:
            message = f"the file does not give the rank of input '{info.name}'"
            raise ModelImportError(message, hints="pass example_inputs")
        return tuple(sizes.symbol(f"{info.name}_{i}") for i in range(len(np.shape(example))))
    result = []
    for axis, dim in enumerate(info.type.tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            result.append(dim.dim_value)
        elif dim.dim_param in _ANONYMOUS:
            result.append(sizes.symbol(f"{info.name}_{axis}"))
        else:
            if dim.dim_param not in symbols:
                symbols[dim.dim_param] = sizes.symbol(dim.dim_param)
            result.append(symbols[dim.dim_param])
    check_size(info.name, [size if isinstance(size, int) else 1 for size in result])
    return tuple(result)


def _check_examples(
    inputs: Mapping[str, tuple[Shape, str]], given: Mapping[str, ArrayLike]
) -> None:
    seen: dict[str, int] = {}
    for name, example in given.items():
        (wanted, dtype), found = inputs[name], tuple(np.shape(example))
        found_dtype = str(getattr(example, "dtype", dtype)).removeprefix("torch.")
        fits = len(found) == len(wanted) and all(
            size == (want if isinstance(want, int) else seen.setdefault(want.name, size))
            for size, want in zip(found, wanted, strict=True)
        )
        if not fits or found_dtype != dtype:
            text = ", ".join(str(n if isinstance(n, int) else n.name) for n in wanted)
            raise OptionError(
                f"example input '{name}' is {found_dtype}{list(found)}, "
                f"and the model takes {dtype}[{text}]",
                phase="import",
                hints="an ONNX file needs no example inputs unless it omits an input's rank",
            )
