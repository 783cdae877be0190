"""Least squares and the pseudo-inverse, by the SVD. PyTorch cannot trace its own `lstsq`."""

import torch
from torch import Tensor


def _inverted(values: Tensor, atol: Tensor | float, rtol: Tensor | float) -> Tensor:
    """Inverts the singular values or eigenvalues above the tolerance, and zeros the rest."""
    limit = (values.abs().amax(-1) * rtol).clamp(min=atol)
    return torch.where(values.abs() > limit[..., None], values.reciprocal(), 0)


def _default_tolerance(x: Tensor) -> Tensor:
    return torch.full((), torch.sym_max(*x.shape[-2:])) * torch.finfo(x.dtype).eps


def pinv(
    x: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    if rtol is None:
        rtol = _default_tolerance(x) * (1 if atol is None else atol <= 0)
    if hermitian:
        values, u = torch.linalg.eigh(x)
        vh = u.mH
    else:
        u, values, vh = torch.linalg.svd(x, full_matrices=False)
    inverted = _inverted(values, 0 if atol is None else atol, rtol).to(values.dtype)
    return (vh.mH * inverted[..., None, :]) @ u.mH


def lstsq(
    a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    """Every driver gets the solution of least norm, by the SVD. Only the extra results differ."""
    driver, (rows, columns) = (driver or "gelsy").lower(), a.shape[-2:]
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    right = b[..., None] if is_vector else b
    a = a.expand(*torch.broadcast_shapes(a.shape[:-2], right.shape[:-2]), rows, columns)
    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    tolerance = _default_tolerance(a) if rcond is None else rcond
    tolerance = torch.finfo(a.dtype).eps / 2 if rcond is not None and rcond < 0 else tolerance
    inverted = _inverted(values, 0, 0 if driver == "gels" else tolerance)
    x, rank = vh.mH @ (inverted[..., None] * (u.mH @ right)), (inverted != 0).sum(-1)
    residuals, has_values = values.new_empty(0), driver in ("gelsd", "gelss")
    if driver != "gelsy" and rows > columns:
        residuals = (a @ x - right).abs().square().sum(-2)
        if has_values:  # there are none unless every matrix has full rank
            residuals = residuals[(rank == columns).all().expand(residuals.shape[0])]
    rank = rank.new_empty(0) if driver == "gels" else rank
    return (
        x[..., 0] if is_vector else x,
        residuals,
        rank,
        values if has_values else values.new_empty(0),
    )
