"""Softmax, normalization and cross-entropy. Their gradients are spelled out, to fuse well."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from tessera_tvm.lang import dtypes
from tessera_tvm.lang.axis_rules import divided, examples, rows
from tessera_tvm.lang.operands import as_tensor, axis_of, dtype_of, floats, operator, widened
from tessera_tvm.lang.operators import defined
from tessera_tvm.lang.ops.elementwise import where
from tessera_tvm.lang.ops.shapes import as_indices
from tessera_tvm.lang.scope import choice, mistake, wrong_option
from tessera_tvm.lang.tensors import Tensor, apply, cast

_SOFTMAX, _LOG_SOFTMAX = (defined(x, axes=rows) for x in (torch.softmax, torch.log_softmax))


@operator
def softmax(x: Any, axis: int = -1) -> Tensor:
    """The largest value is subtracted first, so nothing overflows."""
    (x,) = floats("softmax", x)
    return apply(_SOFTMAX, x, dim=axis_of(x, axis))


@operator
def log_softmax(x: Any, axis: int = -1) -> Tensor:
    (x,) = floats("log_softmax", x)
    return apply(_LOG_SOFTMAX, x, dim=axis_of(x, axis))


@divided(rows)
@defined
def _layernorm(x: Any, eps: float) -> Any:
    return F.layer_norm(x, x.shape[-1:], eps=eps)


@_layernorm.with_gradients
def _layernorm_gradients(gradient: Any, x: Any, eps: float) -> tuple[Any]:
    centred = x - x.mean(-1, True)
    scale = ((centred * centred).mean(-1, True) + eps).rsqrt()
    along = (gradient * centred).mean(-1, True) * scale * scale
    return ((gradient - gradient.mean(-1, True) - centred * along) * scale,)


@operator
def layernorm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Over the last axis."""
    (x,) = floats("layernorm", x)
    axis_of(x, -1)
    if isinstance(eps, Tensor):
        raise wrong_option("eps is compiled in, and cannot be a tensor", "give a number")
    result = cast(apply(_layernorm, widened(x), eps=float(eps)), dtype_of(x))
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


@divided(examples)
@defined
def _cross_entropy(logits: Any, labels: Any) -> Any:
    return -logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


@_cross_entropy.with_gradients
def _cross_entropy_gradients(gradient: Any, logits: Any, labels: Any) -> tuple[Any]:
    chances, is_label = logits.softmax(-1), labels[..., None] == torch.arange(logits.shape[-1])
    return (torch.where(is_label, chances - 1, chances) * gradient[..., None],)


@operator
def cross_entropy(logits: Any, labels: Any, reduction: str = "mean") -> Tensor:
    """Classes lie along the last axis. Labels are their numbers, or probabilities for each.

    The result is at least fp32: the "mean", the "sum", or with "none" each example's.
    """
    (logits,), labels = floats("cross_entropy", logits), as_tensor(labels)
    choice("reduction", reduction, ("mean", "sum", "none"))
    are_chances, classes = dtypes.is_inexact(dtype_of(labels)), logits.shape[axis_of(logits, -1)]
    if labels.shape != (logits.shape if are_chances else logits.shape[:-1]):
        raise mistake(
            f"cross_entropy cannot take logits {logits._node.spec} and labels {labels._node.spec}",
            "integer labels have the logits' shape less its last axis; probabilities have it all",
        )
    if are_chances:
        logs = log_softmax(widened(logits))
        is_void = (labels == 0) & (logs == -float("inf"))
        losses = -(where(is_void, 0, logs) * widened(labels)).sum(-1)
    else:
        labels = as_indices("cross_entropy", labels, classes, 0)
        losses = apply(_cross_entropy, widened(logits), labels)
    return losses if reduction == "none" else getattr(losses, reduction)()
