"""Making tensors."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch

from tessera_tvm.base.tensors import numpy_dtype, to_numpy
from tessera_tvm.lang import dims, dtypes
from tessera_tvm.lang.modules import owned
from tessera_tvm.lang.nodes import CPU, Device
from tessera_tvm.lang.operands import (
    NUMBER_KINDS,
    as_tensor,
    dtype_of,
    holds_tensors,
    number,
    operator,
)
from tessera_tvm.lang.operators import Spec, defined, torch_dtype
from tessera_tvm.lang.ops.directives import layout_cast, stop_gradient
from tessera_tvm.lang.ops.shapes import broadcast_to
from tessera_tvm.lang.scope import mistake
from tessera_tvm.lang.tensors import Tensor, apply, cast, stand_in, value

_unnamed = itertools.count()


@operator
def from_numpy(array: Any, dtype: Any = None) -> Tensor:
    """A copy of an array, of nested lists or of a number."""
    if dtype is None:
        source = as_tensor(array)
        is_copy = source is not array and not source._node.inputs
        return value(source._node.data if is_copy else source.numpy(), dtype_of(source), CPU)
    name = dtypes.named(dtype)
    return value(np.array(to_numpy(array), numpy_dtype(name), order="C"), name, CPU)


@operator
def from_dlpack(source: Any) -> Tensor:
    """A copy of anything that DLPack describes, on the device where that lies."""
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"a {type(source).__name__} does not support DLPack")
    if isinstance(source, np.ndarray | Tensor):
        return from_numpy(source)
    foreign = source.detach() if isinstance(source, torch.Tensor) else torch.from_dlpack(source)
    if foreign.is_cpu:
        return from_numpy(foreign)
    device = Device("rocm" if torch.version.hip else "cuda", foreign.device.index)
    return value(foreign.contiguous().clone(), dtypes.named(foreign.dtype), device)


def checked_shape(given: Any) -> tuple[Any, ...]:
    sizes = [given] if isinstance(given, str) or not hasattr(given, "__iter__") else given
    shape = dims.as_shape(f"size{next(_unnamed)}" if x is None or x == "?" else x for x in sizes)
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise mistake(f"a tensor cannot have the shape {shape}", 'use "?" for an unknown size')
    return shape


@operator
def tensor(shape: Any, dtype: Any = "fp32", layout: str = "row_major") -> Tensor:
    """A tensor whose values do not matter. With a symbolic size, it stands for an input."""
    spec = Spec(dtypes.named(dtype), checked_shape(shape))
    made = zeros(spec.shape, dtype) if spec.is_static else stand_in(spec)
    return made if layout == "row_major" else layout_cast(made, layout)


@operator
def full(shape: Any, fill: Any, dtype: Any = None) -> Tensor:
    fill = as_tensor(fill) if isinstance(fill, list | tuple) and holds_tensors(fill) else fill
    name = dtype_of(as_tensor(fill)) if dtype is None else dtypes.named(dtype)
    spec = Spec(name, checked_shape(shape))
    if isinstance(fill, Tensor | dims.Dim) or not spec.is_static:
        filler = number(fill, name) if type(fill) in NUMBER_KINDS else cast(as_tensor(fill), name)
        return broadcast_to(filler, spec.shape)
    array = np.zeros(spec.shape, numpy_dtype(name))
    if repr(fill) != "0":  # untouched pages take no memory
        array[...] = fill
    return value(array, name, None)


def zeros(shape: Any, dtype: Any = "fp32") -> Tensor:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = "fp32") -> Tensor:
    return full(shape, 1, dtype)


@defined
def _arange(count: Any, dtype: str) -> Any:
    return torch.arange(count).to(torch_dtype(dtype))


@operator
def arange(count: Any, dtype: Any = "int64") -> Tensor:
    """0, 1, and so on, up to but not including `count`."""
    name = dtypes.named(dtype)
    return cast(apply(_arange, count=dims.as_size(count), dtype=dtypes.carrier(name)), name)


@operator
def parameter(array: Any, dtype: Any = None) -> Tensor:
    """A tensor to train: `parameters()` finds it, and `p -= step` is an update."""

    def make() -> Tensor:
        if isinstance(array, Tensor) and array.mesh:
            made = array.astype(dtype or array.dtype)
            made._is_parameter = True
            made.assign(stop_gradient(made))
        else:
            made = from_numpy(array, dtype)
        made._is_parameter = True
        return made

    return owned(("parameter", np.shape(array), dtype and dtypes.named(dtype)), make)


@operator
def like(model: Tensor, given: Any) -> Tensor:
    """What `assign` was given, as a tensor. A number fills the shape."""
    if type(given) in NUMBER_KINDS:
        return full(model.shape, given, model.dtype)
    return as_tensor(given)
