"""Shapes and dtypes of Relax values, as plain Python where they are static."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from tessera_tvm.base.tensors import numpy_dtype

Value: TypeAlias = ir.Expr  # a Relax expression
Dim: TypeAlias = int | ir.Expr  # an int, or an int64 expression over symbolic sizes
Shape: TypeAlias = tuple[Dim, ...]

_ANALYZER = tvm.sym.Analyzer()

HALF_FLOATS = ("float16", "bfloat16")
# The dtypes that a tensor may have in Graph IR.
DTYPES = {"bool", *HALF_FLOATS, "float32", "float64"}
DTYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def as_dim(size: Dim) -> Dim:
    """A Python int if the size is a literal, else the expression."""
    if isinstance(size, tirx.IntImm):
        return int(size.value)
    return int(size) if isinstance(size, np.integer) else size


def as_expr(size: Dim) -> Any:
    """The size as an int64 expression."""
    return tirx.IntImm("int64", int(size)) if isinstance(size, int | np.integer) else size


def simplify(size: Dim) -> Dim:
    return size if isinstance(size, int) else as_dim(_ANALYZER.simplify(as_expr(size)))


def same_dim(a: Dim, b: Dim) -> bool:
    """Whether two sizes are provably equal."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return bool(_ANALYZER.can_prove_equal(as_expr(a), as_expr(b)))


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(same_dim, a, b))


def is_one(size: Dim) -> bool:
    return isinstance(size, int) and size == 1


def is_static(shape: Iterable[Dim]) -> bool:
    return all(isinstance(size, int) for size in shape)


def is_empty(shape: Iterable[Dim]) -> bool:
    """Whether a tensor of this shape never has any element."""
    return any(isinstance(size, int) and size == 0 for size in shape)


def numel(shape: Iterable[Dim]) -> Dim:
    return as_dim(math.prod(shape))


def matching_axes(a: Shape, b: Shape) -> list[tuple[slice, slice]]:
    """Cut two shapes of one size into the shortest runs of axes that have equal products."""
    runs, i, j = [], 0, 0
    while i < len(a) and j < len(b):
        ends = ((p, q) for p in range(i + 1, len(a) + 1) for q in range(j + 1, len(b) + 1))
        end = next(((p, q) for p, q in ends if same_dim(numel(a[i:p]), numel(b[j:q]))), None)
        if end is None:
            break
        runs.append((slice(i, end[0]), slice(j, end[1])))
        i, j = end
    if i < len(a) or j < len(b):
        runs.append((slice(i, len(a)), slice(j, len(b))))
    return runs


def symbols_in(node: Any) -> list[Any]:
    """The symbolic sizes that an expression, a type or a list of them mentions, in order."""
    found: dict[Any, None] = {}

    def visit(var: Any) -> None:
        if isinstance(var.ty, ir.PrimType):
            found[var] = None

    tvm_ffi.structural_walk(tvm_ffi.convert(node), (ir.Var, visit))
    return list(found)


def tensor_type(shape: Iterable[Dim], dtype: str) -> Any:
    return relax.TensorType([as_expr(size) for size in shape], dtype)


def type_shape(ty: Any) -> Shape:
    return tuple(as_dim(size) for size in ty.shape.values)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_integer(dtype: str) -> bool:
    return "int" in dtype


def working_dtype(dtype: str) -> str:
    """That in which a chain of operators keeps its intermediate values."""
    return "float32" if dtype in HALF_FLOATS else dtype


def nbytes(shape: Iterable[Dim], dtype: str) -> Dim:
    return as_dim(numel(shape) * numpy_dtype(dtype).itemsize)


def lowest(dtype: str) -> float | int:
    """The identity of max."""
    return -math.inf if is_float(dtype) else 0 if dtype == "bool" else int(np.iinfo(dtype).min)


def highest(dtype: str) -> float | int:
    """The identity of min."""
    return math.inf if is_float(dtype) else 1 if dtype == "bool" else int(np.iinfo(dtype).max)
