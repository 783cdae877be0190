"""Shapes and dtypes of Relax values. A static size is a Python int, and a dtype is its name."""

import math
import threading
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.nodes import CachedType

Value: TypeAlias = ir.Expr  # a Relax expression
Dim: TypeAlias = int | ir.Expr  # an int, or an int64 expression over symbolic sizes
Shape: TypeAlias = tuple[Dim, ...]

HALF_FLOATS = ("float16", "bfloat16")
WIDE_FLOATS = ("float32", "float64")
DTYPES = {"bool", *HALF_FLOATS, *WIDE_FLOATS}  # every dtype that a tensor may have in Graph IR
DTYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


class _PerThread(threading.local):
    """Holds an analyzer for each thread, since one keeps state while it runs without the GIL."""

    def __init__(self) -> None:
        self.analyzer = tvm.sym.Analyzer()


_THREAD = _PerThread()


def as_dim(size: Dim) -> Dim:
    """Returns a literal size as a Python int, and a symbolic one unchanged."""
    if type(size) is int:
        return size
    if isinstance(size, tirx.IntImm):
        return int(size.value)
    return int(size) if isinstance(size, np.integer) else size


def as_expr(size: Dim) -> ir.Expr:
    """Returns a Python int as an int64 literal, and an expression unchanged."""
    return tirx.IntImm("int64", int(size)) if isinstance(size, int | np.integer) else size


def simplify(size: Dim) -> Dim:
    return size if isinstance(size, int) else as_dim(_THREAD.analyzer.simplify(as_expr(size)))


def same_dim(a: Dim, b: Dim) -> bool:
    """Returns whether two sizes are provably equal."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return a is b or bool(_THREAD.analyzer.can_prove_equal(as_expr(a), as_expr(b)))


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return a is b or (len(a) == len(b) and all(map(same_dim, a, b)))


def is_one(size: Dim) -> bool:
    return isinstance(size, int) and size == 1


def is_static(shape: Iterable[Dim]) -> bool:
    return all(isinstance(size, int) for size in shape)


def is_empty(shape: Iterable[Dim]) -> bool:
    """Returns whether a tensor of this shape has no elements, whatever its symbolic sizes are."""
    return any(isinstance(size, int) and size == 0 for size in shape)


def numel(shape: Iterable[Dim]) -> Dim:
    return as_dim(math.prod(shape))


def matching_axes(a: Shape, b: Shape) -> list[tuple[slice, slice]]:
    """Splits the two shapes of a reshape into the shortest runs of axes that have equal sizes."""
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


def symbols_in(node: ir.Expr | ir.Type | Sequence[ir.Expr | ir.Type]) -> list[ir.Var]:
    """Returns the symbolic sizes that `node` mentions, in order of first appearance."""
    found: dict[ir.Var, None] = {}

    def visit(var: ir.Var) -> None:
        if isinstance(var.ty, ir.PrimType):
            found[var] = None

    tvm_ffi.structural_walk(tvm_ffi.convert(node), (ir.Var, visit))
    return list(found)


def tensor_type(shape: Iterable[Dim], dtype: str) -> relax.TensorType:
    return relax.TensorType([as_expr(size) for size in shape], dtype)


def type_shape(ty: relax.TensorType) -> Shape:
    return ty.sizes if type(ty) is CachedType else tuple(map(as_dim, ty.shape.values[:]))


def type_dtype(ty: relax.TensorType) -> str:
    return ty.dtype_name if type(ty) is CachedType else str(ty.dtype)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_integer(dtype: str) -> bool:
    return "int" in dtype


def working_dtype(dtype: str) -> str:
    """Returns the dtype in which a chain of operators on `dtype` keeps its intermediate values."""
    return "float32" if dtype in HALF_FLOATS else dtype


def nbytes(shape: Iterable[Dim], dtype: str) -> Dim:
    return as_dim(numel(shape) * numpy_dtype(dtype).itemsize)


def type_nbytes(ty: relax.TensorType) -> Dim:
    return nbytes(type_shape(ty), type_dtype(ty))


def lowest(dtype: str) -> float | int:
    """Returns the smallest value of `dtype`, which is the identity of max."""
    return -math.inf if is_float(dtype) else 0 if dtype == "bool" else int(np.iinfo(dtype).min)


def highest(dtype: str) -> float | int:
    """Returns the largest value of `dtype`, which is the identity of min."""
    return math.inf if is_float(dtype) else 1 if dtype == "bool" else int(np.iinfo(dtype).max)
