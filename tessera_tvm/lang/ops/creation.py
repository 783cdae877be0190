"""Functions that make tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import numpy as np
import torch

from tessera_tvm.base.tensors import numpy_dtype, to_numpy
from tessera_tvm.lang import dims, dtypes
from tessera_tvm.lang.calls import make_once
from tessera_tvm.lang.dims import ShapeLike
from tessera_tvm.lang.dtypes import DTypeLike
from tessera_tvm.lang.errors import shape_error
from tessera_tvm.lang.nodes import CPU, Device
from tessera_tvm.lang.operands import (
    NUMBER_KINDS,
    as_tensor,
    dtype_of,
    holds_tensors,
    operator,
    scalar,
)
from tessera_tvm.lang.operators import Spec, define
from tessera_tvm.lang.ops.directives import layout_cast, stop_gradient
from tessera_tvm.lang.ops.shapes import broadcast_to
from tessera_tvm.lang.tensors import Tensor, TensorLike, apply, cast, from_array, placeholder

_unnamed = itertools.count()


@operator
def from_numpy(array: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Copies an array, nested lists or a number into a tensor on the CPU."""
    if dtype is None:
        source = as_tensor(array)
        is_copy = source is not array and not source._node.inputs
        return from_array(source._array() if is_copy else source.numpy(), dtype_of(source), CPU)
    name = dtypes.canonical(dtype)
    return from_array(np.array(to_numpy(array), numpy_dtype(name), order="C"), name, CPU)


@operator
def from_dlpack(source: object) -> Tensor:
    """Copies any object that supports DLPack into a tensor on the same device."""
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"a {type(source).__name__} does not support DLPack")
    if isinstance(source, np.ndarray | Tensor):
        return from_numpy(source)
    foreign = source.detach() if isinstance(source, torch.Tensor) else torch.from_dlpack(source)
    if foreign.is_cpu:
        return from_numpy(foreign)
    device = Device("rocm" if torch.version.hip else "cuda", foreign.device.index)
    return from_array(foreign.contiguous().clone(), dtypes.canonical(foreign.dtype), device)


def checked_shape(given: ShapeLike) -> dims.Shape:
    """Converts the shape of a new tensor, in which None or "?" makes a new symbolic size."""
    sizes = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    shape = dims.as_shape(f"size{next(_unnamed)}" if x is None or x == "?" else x for x in sizes)
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise shape_error(f"a tensor cannot have the shape {shape}", 'use "?" for an unknown size')
    return shape


@operator
def tensor(shape: ShapeLike, dtype: DTypeLike = "fp32", layout: str = "row_major") -> Tensor:
    """Returns a tensor of zeros or, if a size is symbolic, a placeholder for an input."""
    spec = Spec(dtypes.canonical(dtype), checked_shape(shape))
    made = zeros(spec.shape, dtype) if spec.is_static else placeholder(spec)
    return made if layout == "row_major" else layout_cast(made, layout)


@operator
def full(shape: ShapeLike, fill: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    fill = as_tensor(fill) if holds_tensors(fill) else fill
    name = dtype_of(as_tensor(fill)) if dtype is None else dtypes.canonical(dtype)
    spec = Spec(name, checked_shape(shape))
    if isinstance(fill, Tensor | dims.Dim) or not spec.is_static:
        filler = scalar(fill, name) if type(fill) in NUMBER_KINDS else cast(as_tensor(fill), name)
        return broadcast_to(filler, spec.shape)
    array = np.zeros(spec.shape, numpy_dtype(name))
    if repr(fill) != "0":  # untouched pages take no memory
        array[...] = fill
    return from_array(array, name, None)


def zeros(shape: ShapeLike, dtype: DTypeLike = "fp32") -> Tensor:
    return full(shape, 0, dtype)


def ones(shape: ShapeLike, dtype: DTypeLike = "fp32") -> Tensor:
    return full(shape, 1, dtype)


@define()
def _arange(count: int, dtype: str) -> torch.Tensor:
    return torch.arange(count).to(dtypes.torch_dtype(dtype))


@operator
def arange(count: dims.SizeLike, dtype: DTypeLike = "int64") -> Tensor:
    """Returns 0, 1, and so on, up to but not including `count`."""
    name = dtypes.canonical(dtype)
    return cast(apply(_arange, count=dims.as_size(count), dtype=dtypes.compute_dtype(name)), name)


@operator
def parameter(array: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Makes a tensor to train: `parameters()` finds it, and `p -= step` is an update."""

    def make() -> Tensor:
        is_distributed = isinstance(array, Tensor) and array.mesh
        if is_distributed:
            made = as_tensor(array).astype(dtype or dtype_of(as_tensor(array)))
        else:
            made = from_numpy(array, dtype)
        made._is_parameter = True
        return made.assign(stop_gradient(made)) if is_distributed else made

    shape = np.shape(array)  # type: ignore[arg-type]
    return make_once(("parameter", shape, dtype and dtypes.canonical(dtype)), make)
