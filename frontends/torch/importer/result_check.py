"""Checks each converter's result against the dtype and shape that PyTorch traced for it."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.promotion import cast, is_tensor
from tessera_tvm.frontends.torch.complex import Complex, part_like
from tessera_tvm.frontends.torch.internals import sympy_expr
from tessera_tvm.frontends.torch.symbolic_sizes import Sizes
from tessera_tvm.frontends.torch.tensors import dtype_name
from tessera_tvm.ir import builder
from tessera_tvm.ir.types import Dim, Value

# The value of an FX node in IR. A number may be a Python number, a size or a 0-d tensor.
Converted: TypeAlias = Value | Dim | float | Complex | Sequence["Converted"] | None

REPORT_HINT = "if the model runs on these inputs in PyTorch, outside autocast, please report this"


def check_result(value: Any, example: object, sizes: Sizes) -> Converted:
    """Checks a converter's result, and rewrites its sizes with PyTorch's formulas for them."""
    if value is None or example is None:
        return None
    if isinstance(example, tuple | list):
        if not isinstance(value, tuple | list):  # one Relax call with several results
            value = [builder.emit(builder.emit(value)[i]) for i in range(len(example))]
        return [check_result(*pair, sizes) for pair in zip(value, example, strict=True)]
    if not isinstance(example, torch.Tensor):
        return _number(value, example, sizes) if is_tensor(value) else value
    if isinstance(value, Complex):
        return value.map(lambda part: check_result(part, part_like(example), sizes))
    value = builder.emit(value)
    if not is_tensor(value):
        raise TypeError(f"its converter gave {value!r}, which is not a tensor")
    got, dtype = builder.shape(value), builder.dtype(value)
    pairs = list(zip(got, example.shape, strict=False))
    differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    if differ or len(got) != example.ndim or dtype != dtype_name(example.dtype):
        raise ModelImportError(
            f"a converter gave {dtype}{list(got)} where PyTorch has "
            f"{dtype_name(example.dtype)}{list(example.shape)}",
            code="E_SHAPE_MISMATCH",
            hints=[REPORT_HINT],
        )
    if all(isinstance(size, int) for pair in pairs for size in pair):
        return value
    return shapes.reshape(value, [sizes.unify(*pair) for pair in pairs])


def _number(x: Value, example: object, sizes: Sizes) -> Converted:
    """Converts a one-element tensor to the number `example`, whose symbol it may define."""
    x = shapes.reshape(x, ())
    if isinstance(example, int | float):  # it was read from a constant
        return example
    if isinstance(example, torch.SymInt):
        return sizes.unify(sizes.read(x), example)
    is_float = isinstance(example, torch.SymFloat)
    x = cast(x, "float64" if is_float else "bool")
    for symbol in sizes.unknown(sympy_expr(example)):
        if is_float:
            sizes.define_float(symbol, x)
        else:
            sizes.unify(sizes.read(x), symbol)
    return x
