"""Our own decompositions, for operators that PyTorch cannot decompose in a way that we can use."""

import math
from collections.abc import Sequence
from types import NotImplementedType

import torch
from torch import Tensor

from tessera_tvm.frontends.torch.decompose import BY_NAME, decomposes
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.tracing.shape_rules import pad_sequence, take_along_dim


@decomposes(aten.addbmm)
def addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    left, right = a.transpose(0, 1).flatten(1), b.flatten(0, 1)
    return torch.addmm(bias, left, right, beta=beta, alpha=alpha)


@decomposes(aten.angle)
def angle(x: Tensor) -> Tensor:
    x = x * 1.0
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@decomposes(aten.bilinear)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = ((a[..., None, None, :] @ weight).squeeze(-2) * b[..., None, :]).sum(-1)
    return product if bias is None else product + bias


decomposes(aten.take_along_dim.default)(take_along_dim)
decomposes(aten.pad_sequence)(pad_sequence)


@decomposes(aten.cosine_similarity)
def cosine_similarity(a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    dtype = torch.result_type(a, b)
    pair = torch.broadcast_tensors(a.to(dtype), b.to(dtype))
    a, b = (x / torch.linalg.vector_norm(x, 2, dim, True).clamp(min=eps) for x in pair)
    return (a * b).sum(dim)


@decomposes(aten.diagonal_scatter)
def diagonal_scatter(x: Tensor, source: Tensor, *diagonal: int, **named: int) -> Tensor:
    positions = torch.arange(x.numel()).reshape(x.shape).diagonal(*diagonal, **named)
    return x.put(positions, source.to(x.dtype))


@decomposes(aten._pdist_forward)
def pdist(x: Tensor, p: float = 2) -> Tensor:
    count, rows = x.shape[0], torch.arange(x.shape[0])
    starts, pairs = rows * (2 * count - rows - 1) // 2, torch.arange(count * (count - 1) // 2)
    first = torch.searchsorted(starts, pairs, right=True) - 1
    second = pairs - starts[first] + first + 1
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


@decomposes(aten._cdist_forward)
def cdist(a: Tensor, b: Tensor, p: float, _mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@decomposes(aten.resize)
def resize(
    x: Tensor, sizes: Sequence[int], *, memory_format: torch.memory_format | None = None
) -> Tensor:
    if not x.is_contiguous() or memory_format not in (None, torch.contiguous_format):
        raise NotImplementedError
    return aten.constant_pad_nd(x.flatten(), (0, math.prod(sizes) - x.numel())).reshape(sizes)


@decomposes(aten.frexp.Tensor)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.double()
    shift = (wide.abs() < 1) * 64  # so that subnormal numbers have an exponent field too
    bits = torch.where(shift > 0, wide * 2.0**64, wide).view(torch.int64)
    plain = x.isfinite() & (x != 0)
    mantissa = ((bits & ~(0x7FF << 52)) | (1022 << 52)).view(torch.float64)
    exponent = ((bits >> 52) & 0x7FF) - 1022 - shift
    return torch.where(plain, mantissa.to(x.dtype), x), (exponent * plain).int()


@decomposes(aten.lcm.default)
def lcm(a: Tensor, b: Tensor) -> Tensor:
    divisor = a.gcd(b)
    return a.div(divisor + (divisor == 0), rounding_mode="trunc").abs() * b.abs()


@decomposes(aten._unsafe_masked_index)
def masked_index(x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], fill: float) -> Tensor:
    return aten.index(x, _clamped(x, indices)).masked_fill(~mask, fill)


@decomposes(aten._unsafe_masked_index_put_accumulate)
def masked_accumulate(
    x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], values: Tensor
) -> Tensor:
    return aten.index_put(x, _clamped(x, indices), values.masked_fill(~mask, 0), True)


def _clamped(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    pairs = zip(indices, x.shape, strict=False)
    return [index if index is None else index.clamp(-size, size - 1) for index, size in pairs]


@decomposes(aten.linspace)
def linspace(
    start: float | Tensor,
    end: float | Tensor,
    steps: int,
    *,
    dtype: torch.dtype | None = None,
    **options: object,
) -> Tensor | NotImplementedType:
    """Truncates the ends of an integer range, as eager PyTorch does and its decomposition omits."""
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return NotImplemented
    start, end = (torch.as_tensor(x, dtype=torch.float64).trunc() for x in (start, end))
    step, index = (end - start) / max(steps - 1, 1), torch.arange(steps)
    from_start = (index < steps // 2) | (index == 0)
    return torch.where(from_start, start + step * index, end - step * (steps - 1 - index)).to(dtype)


@decomposes(aten.hash_tensor)
def hash_tensor(
    x: Tensor, dim: Sequence[int] = (), *, keepdim: bool = False, mode: int = 0
) -> Tensor:
    """Takes the exclusive or of the elements' 64 bits, as the parity of each bit's count."""
    words = x.double().view(torch.int64) if x.is_floating_point() else x.long()
    places = torch.arange(64)
    counts = words[..., None] >> places & 1
    if x.ndim:
        counts = counts.sum([n % x.ndim for n in dim or range(x.ndim)], keepdim)
    return ((counts & 1) << places).sum(-1).view(torch.uint64)


def _chunked_losses(
    x: Tensor,
    table: Tensor,
    target: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    ignored: int,
    *_: object,
) -> Tensor:
    logits = torch.nn.functional.linear(x, table, bias)
    return torch.nn.functional.cross_entropy(
        logits, target, weight, ignore_index=ignored, reduction="none"
    )


def _chunked_loss(
    x: Tensor,
    table: Tensor,
    target: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    ignored: int,
    smoothing: float,
    *others: object,
) -> tuple[Tensor, ...] | NotImplementedType:
    if any(others[-3:]):  # its gradients are wanted too
        return NotImplemented
    logits = torch.nn.functional.linear(x, table, bias)
    options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
    loss = torch.nn.functional.cross_entropy(logits, target, weight, **options)  # type: ignore[arg-type]
    return loss, x.new_empty(0, 0), x.new_empty(0, 0), x.new_empty(0)


BY_NAME["torch_nn::_linear_cross_entropy_batch_chunked"] = _chunked_loss
BY_NAME["torch_nn::_linear_cross_entropy_batch_chunked_no_reduction"] = _chunked_losses
