"""Convolutions and transposed convolutions over one to three spatial axes, channels first."""

from collections.abc import Sequence
from functools import partial

from tvm.relax import op as R

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.padding import pad
from tessera_tvm.frontends.ops.positions import along
from tessera_tvm.frontends.ops.shapes import reshape
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import emit, rank, shape
from tessera_tvm.ir.types import Dim, Value, is_one, is_static, simplify
from tessera_tvm.schedules.families.transposed import CONV_TRANSPOSE

Pads = Sequence[tuple[Dim, Dim]]  # (before, after) for each spatial axis

_CONVOLUTIONS = {1: R.nn.conv1d, 2: R.nn.conv2d, 3: R.nn.conv3d}


def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    *,
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    groups: int = 1,
) -> Value:
    """Convolves `x` with a `weight` of shape (output channel, input channel in group, *kernel)."""
    x, weight = emit(x), emit(weight)
    _require_supported_rank(x)
    flat = [before for before, _ in pads] + [after for _, after in pads]
    if not is_static(flat) or min(flat) < 0:
        x, flat = pad(x, pads), [0] * len(flat)
    y = _CONVOLUTIONS[rank(x) - 2](x, weight, list(strides), flat, list(dilations), groups)
    return _add_bias(emit(y), bias)


def transposed_convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    *,
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    output_padding: Sequence[int],
    groups: int = 1,
) -> Value:
    """Takes a `weight` of (input channel, output channel in group, *kernel). `pads` crop."""
    x, weight = emit(x), emit(weight)
    _require_supported_rank(x)
    channels, per_group, *kernel = shape(weight)
    if not is_static(kernel):
        raise Unsupported("with a symbolic kernel size")
    spatial = range(len(kernel))
    grouped = reshape(weight, (groups, channels // groups, per_group, *kernel))
    weight = R.permute_dims(grouped, [0, 2, 1, *(3 + i for i in spatial)])
    weight = reshape(weight, (groups * per_group, channels // groups, *kernel))
    # Along an axis of one element the stride has no effect, so each tap can be a phase of its own.
    axes = zip(shape(x)[2:], kernel, strides, dilations, strict=True)
    strides = [k if is_one(n) and d == 1 else s for n, k, s, d in axes]
    before = [crop for crop, _ in pads]
    after = [simplify(crop - extra) for (_, crop), extra in zip(pads, output_padding, strict=True)]
    if max(strides) == 1:
        reach = [(kernel[i] - 1) * dilations[i] for i in spatial]
        pads = [(reach[i] - before[i], reach[i] - after[i]) for i in spatial]
        for axis in spatial:
            weight = emit(R.flip(weight, 2 + axis))
        return convolution(
            x, weight, bias, strides=strides, pads=pads, dilations=dilations, groups=groups
        )
    transpose = partial(CONV_TRANSPOSE, x, weight, strides=strides, dilation=list(dilations))
    if is_static((*before, *after)) and min(before) >= 0:
        return _add_bias(emit(transpose(groups=groups, before=before, after=after)), bias)
    whole = transpose(groups=groups, before=[0] * len(kernel), after=[0] * len(kernel))
    return _add_bias(pad(whole, [(0 - before[i], 0 - after[i]) for i in spatial]), bias)


def _require_supported_rank(x: Value) -> None:
    if rank(x) - 2 not in _CONVOLUTIONS:
        message = f"a convolution over {rank(x) - 2} axes is not supported, only over 1 to 3"
        raise ModelImportError(message, code="E_UNSUPPORTED_OP")


def _add_bias(y: Value, bias: Value | None) -> Value:
    return y if bias is None else P.add(y, along(bias, 1, rank(y)))
