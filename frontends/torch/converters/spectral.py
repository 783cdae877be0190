"""QR, Hermitian eigenvalues, the SVD, and what is built on them, for real and complex matrices."""

import torch
from torch import Tensor

from tessera_tvm.frontends.ops import householder, shapes, spectral
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.matrix_loops import stacked, unstacked
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.complex import TAKES_COMPLEX, Complex, flat_parts
from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Call, converts, overloads
from tessera_tvm.frontends.torch.tensors import dtype_name
from tessera_tvm.frontends.torch.tracing import least_squares
from tessera_tvm.ir.builder import shape
from tessera_tvm.ir.types import Value, is_empty

Operand = Value | Complex


@torch.library.custom_op("tessera::geqrf", mutates_args=())
def _geqrf(x: Tensor) -> tuple[Tensor, Tensor]:
    """Stands for `torch.geqrf`, which has no shape rule for symbolic sizes."""
    return torch.geqrf(x)


@_geqrf.register_fake
def _geqrf_shapes(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(*x.shape[:-2], torch.sym_min(*x.shape[-2:]))


_WITH_KERNELS = aten.geqrf, torch.ops.tessera.geqrf, aten.ormqr, aten._linalg_eigh, aten._linalg_svd
TAKES_COMPLEX.update(op for packet in _WITH_KERNELS for op in overloads(packet))


def matrices(x: Operand) -> Value:
    return stacked(flat_parts([x]))


def result(stack: Value | None, example: Tensor, call: Call) -> Operand:
    """Gives a stack the shape and dtype of one of the call's results. None stands for zeros."""
    sizes, dtype = call.sizes.shape(example), dtype_name(example.dtype.to_real())
    if stack is None:
        parts = [shapes.full(sizes, 0, dtype)] * (1 + example.is_complex())
    else:
        parts = unstacked(stack, sizes, dtype)
    return Complex(*parts) if example.is_complex() else parts[0]


def _as_rows(x: Operand) -> Value:
    return stacked([shapes.unsqueeze(part, -2) for part in flat_parts([x])])


@converts(aten.geqrf, torch.ops.tessera.geqrf)
def geqrf(x: Operand, *, call: Call) -> list[Operand]:
    pairs = zip(householder.factor(matrices(x)), call.result, strict=True)
    return [result(*pair, call) for pair in pairs]


@converts(aten.ormqr)
def ormqr(
    packed: Operand, taus: Operand, other: Operand, left: bool, transpose: bool, *, call: Call
) -> Operand:
    x = matrices(other) if left else spectral.adjoint(matrices(other))
    y = householder.multiply(matrices(packed), _as_rows(taus), x, adjoint=transpose == left)
    return result(y if left else spectral.adjoint(y), call.result, call)


def _columns_of_q(packed: Tensor, taus: Tensor, count: int) -> Tensor:
    rows = packed.shape[-2]
    identity = (torch.arange(rows)[:, None] == torch.arange(count)).to(packed.dtype)
    return torch.ormqr(packed, taus, identity.expand(*packed.shape[:-2], rows, count))


@decomposes(aten.linalg_householder_product)
def householder_product(packed: Tensor, taus: Tensor) -> Tensor:
    return _columns_of_q(packed, taus, packed.shape[-1])


@decomposes(aten.linalg_qr)
def qr(x: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    packed, taus = _geqrf(x)
    count = x.shape[-2] if mode == "complete" else taus.shape[-1]
    q = x.new_empty(0) if mode == "r" else _columns_of_q(packed, taus, count)
    return q, packed[..., torch.arange(count), :].triu()


@converts(aten._linalg_eigh)
def eigh(x: Operand, half: str, with_vectors: bool, *, call: Call) -> list[Operand]:
    stack = matrices(x) if half.upper() == "L" else spectral.adjoint(matrices(x))
    values, vectors = spectral.eigh(stack, with_vectors)
    values = P.cast(shapes.reshape(values, call.shape), call.dtype)
    return [values, result(vectors, call.result[1], call)]


@converts(aten._linalg_svd)
def svd(x: Operand, full_matrices: bool, with_vectors: bool, *, call: Call) -> list[Operand]:
    stack, (u_example, s_example, vh_example) = matrices(x), call.result
    rows, columns = shape(stack)[2:]
    if is_empty(shape(stack)):
        raise Unsupported("for a matrix without elements")
    # A wide matrix is transposed. If that is known only at run time, zeros make it tall instead.
    is_wide = call.sizes.proves(rows < columns)
    tall = spectral.adjoint(stack) if is_wide else stack
    if is_padded := not (is_wide or call.sizes.proves(rows >= columns)):
        missing = shapes.replaced(shape(stack), 2, shapes.max_dim(columns - rows, 0))
        tall = shapes.concat([stack, shapes.full(missing, 0, "float64")], 2)
    count = shape(tall)[2 if full_matrices else 3]
    u, values, v = spectral.svd(tall, count, is_precise=s_example.dtype == torch.float64)
    u, v = (v, u) if is_wide else (u, v)
    if is_padded:  # the reflectors leave the rows of zeros alone
        fewer = shapes.min_dim(rows, columns)
        u = shapes.narrow(shapes.narrow(u, 2, 0, rows), 3, 0, rows if full_matrices else fewer)
        v = v if full_matrices else shapes.narrow(v, 3, 0, fewer)
        values = shapes.narrow(values, 1, 0, fewer)
    return [
        result(u if with_vectors else None, u_example, call),
        result(shapes.unsqueeze(values, 1), s_example, call),
        result(spectral.adjoint(v) if with_vectors else None, vh_example, call),
    ]


decomposes(aten.linalg_pinv.atol_rtol_tensor)(least_squares.pinv)
decomposes(aten.linalg_lstsq)(least_squares.lstsq)
