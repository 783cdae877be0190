"""Softmax, normalization and cross-entropy. The last two have handwritten VJPs, which fuse well."""

import torch
import torch.nn.functional as F

from tessera_tvm.lang import dtypes
from tessera_tvm.lang.axis_rules import per_example, rowwise
from tessera_tvm.lang.errors import one_of, option_error, shape_error
from tessera_tvm.lang.operands import as_floats, as_tensor, axis_of, dtype_of, operator, widen
from tessera_tvm.lang.operators import Definition, define
from tessera_tvm.lang.ops.elementwise import where
from tessera_tvm.lang.ops.shapes import as_indices
from tessera_tvm.lang.tensors import Tensor, TensorLike, apply, cast

_SOFTMAX, _LOG_SOFTMAX = (Definition(x, axes=rowwise) for x in (torch.softmax, torch.log_softmax))


@operator
def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """Computes the softmax, subtracting the largest value first so that nothing overflows."""
    (x,) = as_floats("softmax", x)
    return apply(_SOFTMAX, x, dim=axis_of(x, axis))


@operator
def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    (x,) = as_floats("log_softmax", x)
    return apply(_LOG_SOFTMAX, x, dim=axis_of(x, axis))


@define(axes=rowwise)
def _layernorm(x: torch.Tensor, eps: float) -> torch.Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=eps)


@_layernorm.define_vjp
def _layernorm_vjp(gradient: torch.Tensor, x: torch.Tensor, eps: float) -> list[torch.Tensor]:
    centred = x - x.mean(-1, True)
    scale = ((centred * centred).mean(-1, True) + eps).rsqrt()
    projection = (gradient * centred).mean(-1, True) * scale * scale
    return [(gradient - gradient.mean(-1, True) - centred * projection) * scale]


@operator
def layernorm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes over the last axis."""
    (x,) = as_floats("layernorm", x)
    axis_of(x, -1)  # raises for a scalar
    if isinstance(eps, Tensor):
        raise option_error("eps is compiled in, and cannot be a tensor", "give a number")
    result = cast(apply(_layernorm, widen(x), eps=float(eps)), dtype_of(x))
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


@define(axes=per_example)
def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return -logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


@_cross_entropy.define_vjp
def _cross_entropy_vjp(
    gradient: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor
) -> list[torch.Tensor]:
    predicted, is_label = logits.softmax(-1), labels[..., None] == torch.arange(logits.shape[-1])
    return [torch.where(is_label, predicted - 1, predicted) * gradient[..., None]]


@operator
def cross_entropy(logits: TensorLike, labels: TensorLike, reduction: str = "mean") -> Tensor:
    """Computes the loss over classes along the last axis, for class indices or probabilities.

    The result is at least fp32. It is the "mean", the "sum", or with "none" each example's loss.
    """
    (logits,), labels = as_floats("cross_entropy", logits), as_tensor(labels)
    one_of("reduction", reduction, ("mean", "sum", "none"))
    is_soft, classes = dtypes.is_inexact(dtype_of(labels)), logits.shape[axis_of(logits, -1)]
    if labels.shape != (logits.shape if is_soft else logits.shape[:-1]):
        raise shape_error(
            f"cross_entropy cannot take logits {logits._node.spec} and labels {labels._node.spec}",
            "probabilities have the logits' shape, and integer labels lack its last axis",
        )
    if is_soft:
        logs = log_softmax(widen(logits))
        is_masked = (labels == 0) & (logs == -float("inf"))  # where 0 * -inf would give NaN
        losses = -(where(is_masked, 0, logs) * widen(labels)).sum(-1)
    else:
        labels = as_indices("cross_entropy", labels, classes, allow_negative=False)
        losses = apply(_cross_entropy, widen(logits), labels)
    return losses if reduction == "none" else getattr(losses, reduction)()
