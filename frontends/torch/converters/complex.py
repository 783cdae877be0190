"""Arithmetic and data movement on complex tensors, written in PyTorch on their two parts."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tessera_tvm.frontends.torch.complex import Complex, on_parts
from tessera_tvm.frontends.torch.operators import aten, prims
from tessera_tvm.frontends.torch.table import overloads

Operand = Complex | Tensor | complex

# Linear operators, which act on the real and the imaginary part separately. Each key gives the
# positions of the arguments that hold data.
_LINEAR = {
    (0,): """alias clone contiguous detach lift_fresh_copy resolve_conj resolve_neg view.default
        _unsafe_view reshape squeeze unsqueeze expand permute transpose.int t select.int
        slice.Tensor index.Tensor index_select gather flip roll repeat diagonal.default unfold neg
        sum mean cumsum cat stack tril triu take unfold_backward reflection_pad1d reflection_pad2d
        reflection_pad3d replication_pad1d replication_pad2d replication_pad3d im2col col2im""",
    (0, 1): "copy.default slice_scatter select_scatter",
    (0, 2): "index_put put masked_scatter masked_fill",
    (0, 3): "scatter.src scatter.value scatter_add index_copy index_fill",
    (1, 2): "where.self",
}
# These only ask whether a number is zero.
_ON_TRUTH = """any all nonzero nonzero_static count_nonzero logical_not logical_and logical_or
    logical_xor"""


def parts(x: object) -> Complex:
    """Converts a tensor or a number to a `Complex`, and a list of them to a `Complex` of lists."""
    if isinstance(x, list | tuple):
        return Complex([parts(y).real for y in x], [parts(y).imag for y in x])
    if isinstance(x, Tensor):
        return Complex(x, torch.zeros_like(x))
    return Complex(x.real, x.imag) if isinstance(x, Complex | complex) else Complex(x, 0)


def _linear(
    op: Callable[..., Tensor], data: tuple[int, ...], *args: object, **kwargs: Any
) -> Complex:
    if any(isinstance(x, complex) for x in kwargs.values()):
        raise NotImplementedError
    if kwargs.get("dtype"):
        kwargs["dtype"] = kwargs["dtype"].to_real()

    def apply_to(name: str) -> Tensor:
        own = (getattr(parts(x), name) if i in data else x for i, x in enumerate(args))
        return op(*own, **kwargs)

    return Complex(apply_to("real"), apply_to("imag"))


for _data, _names in _LINEAR.items():
    for _op in (op for name in _names.split() for op in overloads(f"aten.{name}")):
        on_parts(_op)(partial(_linear, _op, _data))


def bilinear(multiply: Callable[..., Tensor], a: Operand, b: Operand) -> Complex:
    """Applies a bilinear operator, such as mul or matmul, of which either operand may be real."""
    if not isinstance(a, Complex | complex):
        return parts(b).map(partial(multiply, a))
    if not isinstance(b, Complex | complex):
        return parts(a).map(lambda part: multiply(part, b))
    return Complex(
        multiply(a.real, b.real) - multiply(a.imag, b.imag),
        multiply(a.real, b.imag) + multiply(a.imag, b.real),
    )


def _sum(op: Callable[..., Tensor], a: Operand, b: Operand, alpha: complex = 1) -> Complex:
    if isinstance(alpha, complex):
        return _linear(op, (0, 1), a, bilinear(operator.mul, parts(b), alpha))
    return _linear(op, (0, 1), a, b, alpha=alpha)


@on_parts(aten.index_add.default)
def index_add(x: Complex, axis: int, index: Tensor, source: Complex, alpha: complex = 1) -> Complex:
    return _linear(aten.index_add, (0, 3), x, axis, index, bilinear(operator.mul, source, alpha))


@on_parts(aten.convolution.default)
def convolution(x: Complex, weight: Complex, bias: Complex | None, *geometry: object) -> Complex:
    y = bilinear(lambda a, b: aten.convolution(a, b, None, *geometry), x, weight)
    if bias is None:
        return y
    return _sum(torch.add, y, bias.map(lambda part: part.reshape(-1, *[1] * (y.real.ndim - 2))))


def _is_nonzero(x: Operand) -> Tensor:
    return (x.real != 0) | (x.imag != 0) if isinstance(x, Complex) else x != 0  # type: ignore[return-value]


def _on_truth(op: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    return op(*(_is_nonzero(x) if isinstance(x, Complex) else x for x in args), **kwargs)


for _name in _ON_TRUTH.split():
    for _op in overloads(f"aten.{_name}"):
        on_parts(_op)(partial(_on_truth, _op))

on_parts(aten.add.Tensor, aten.add.Scalar)(partial(_sum, torch.add))
on_parts(aten.sub.Tensor, aten.sub.Scalar)(partial(_sum, torch.sub))
on_parts(aten.mul.Tensor, aten.mul.Scalar)(partial(bilinear, operator.mul))
on_parts(aten.matmul, aten.mm.default, aten.bmm.default)(partial(bilinear, torch.matmul))
on_parts(aten.complex.default)(Complex)
on_parts(aten.view_as_complex)(lambda x: Complex(x[..., 0], x[..., 1]))
on_parts(aten.view_as_real)(lambda x: torch.stack([x.real, x.imag], -1))
on_parts(aten.polar.default)(lambda size, angle: Complex(size * angle.cos(), size * angle.sin()))
on_parts(aten.conj, aten._conj)(lambda x: Complex(x.real, -x.imag))
on_parts(aten.conj_physical, aten._conj_physical)(lambda x: Complex(x.real, -x.imag))
on_parts(aten.real)(lambda x: x.real)
on_parts(aten.imag)(lambda x: x.imag)
on_parts(aten.abs)(lambda x: torch.hypot(x.real, x.imag))
on_parts(aten.angle.default)(lambda x: torch.atan2(x.imag, x.real))
_ZEROS = aten.zeros, aten.zeros_like, aten.new_zeros, aten._efficientzerotensor
on_parts(*_ZEROS, aten.empty, aten.empty_like, aten.new_empty)(lambda *_, **__: Complex(0, 0))
on_parts(aten.ones, aten.ones_like, aten.new_ones)(lambda *_, **__: Complex(1, 0))
on_parts(aten.full, aten.full_like, aten.fill, aten.scalar_tensor)(lambda *xs, **_: parts(xs[-1]))


@on_parts(aten.eq.Tensor, aten.eq.Scalar)
def equal(a: Operand, b: Operand) -> Tensor:
    return (parts(a).real == parts(b).real) & (parts(a).imag == parts(b).imag)


on_parts(aten.ne.Tensor, aten.ne.Scalar)(lambda a, b: ~equal(a, b))
on_parts(aten.isnan.default)(lambda x: x.real.isnan() | x.imag.isnan())


@on_parts(aten.constant_pad_nd)
def pad(x: Complex, widths: Sequence[int], value: complex = 0) -> Complex:
    return _linear(aten.constant_pad_nd, (0, 2), x, widths, value)


@on_parts(aten._to_copy, prims.convert_element_type)
def convert(x: Complex, dtype: torch.dtype | None = None, **_storage: object) -> Complex | Tensor:
    if dtype == torch.bool:
        return _is_nonzero(x)
    return parts(x) if dtype is None or dtype.is_complex else x.real
