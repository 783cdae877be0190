"""Decompositions of the core ATen backward operators that PyTorch does not decompose."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tessera_tvm.frontends.torch.converters.convolution import per_axis
from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.operators import aten


def _filter_gradient(
    image: Tensor, grad: Tensor, weight: Tensor, geometry: Sequence[list[int]], groups: int
) -> Tensor:
    """Computes the weight's gradient, as a convolution of the image that sums over the batch."""
    stride, padding, dilation = geometry
    image = image.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    options = (dilation, padding, stride, False, [0] * len(stride), groups)
    taps = torch.convolution(image, grad.transpose(0, 1), None, *options).transpose(0, 1)
    return taps[tuple(map(slice, weight.shape))]


@decomposes(aten.convolution_backward)
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    _bias_sizes: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    geometry = [per_axis(part, x.ndim - 2) for part in (stride, padding, dilation)]
    # This output padding covers any input positions that the strides left over.
    extra = [0 if transposed else step - 1 for step in geometry[0]]
    input_gradient = aten.convolution(grad, weight, None, *geometry, not transposed, extra, groups)
    results = (
        input_gradient[tuple(map(slice, x.shape))],
        _filter_gradient(*((grad, x) if transposed else (x, grad)), weight, geometry, groups),
        grad.sum([0, *range(2, grad.ndim)]),
    )
    return tuple(part if keep else None for part, keep in zip(results, wanted, strict=True))


# Average pooling multiplies by one matrix for each axis: the result of pooling the identity.


@decomposes(aten._adaptive_avg_pool2d_backward)
def adaptive_average_pool_backward(grad: Tensor, x: Tensor) -> Tensor:
    rows, columns = (
        F.adaptive_avg_pool1d(torch.eye(x.shape[axis], dtype=x.dtype), grad.shape[axis])
        for axis in (-2, -1)
    )
    return rows @ grad @ columns.mT


@decomposes(aten.avg_pool2d_backward)
def average_pool_backward(
    grad: Tensor,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    def matrix(size: int, window: int, step: int, pad: int) -> Tensor:
        identity = torch.eye(size, dtype=x.dtype)
        shares = F.avg_pool1d(identity, window, step, pad, ceil_mode, count_padding)
        return shares if divisor is None else shares.sign()

    geometry = (per_axis(part, 2) for part in (kernel, stride or kernel, padding))
    rows, columns = map(matrix, x.shape[-2:], *geometry)
    return rows @ grad @ columns.mT / (divisor or 1)
