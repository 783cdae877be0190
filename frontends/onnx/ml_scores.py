"""What the classifiers and regressors of `ai.onnx.ml` share: their rows, labels and transforms."""

from collections.abc import Sequence

import numpy as np
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.registry import choice
from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.reduction import arg_reduce, reduce
from tessera_tvm.frontends.ops.special import libm
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import constant, emit, rank, shape
from tessera_tvm.ir.types import Value

TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"


def table(values: object, dtype: str = "float32", *dims: int) -> Value:
    """Makes a constant of an attribute's numbers, with the given shape if there is one."""
    array = np.asarray(values, dtype)
    return constant(array.reshape(dims) if dims else array)


def as_rows(x: Value, dtype: str = "float32") -> Value:
    """Returns the input as (sample, feature). A vector is one sample."""
    if rank(x) not in (1, 2):
        raise sizes.mismatch(f"the input has shape {shape(x)}, and needs one or two axes")
    return shapes.reshape(P.cast(x, dtype), (1, *shape(x))[-2:])


def labels(numbers: Sequence[int], texts: Sequence[str]) -> Sequence[int]:
    if texts or not numbers:
        raise Unsupported("with labels that are not integers")
    return numbers


def best_label(scores: Value, classes: Sequence[int]) -> Value:
    return indexing.lookup(table(classes, "int64"), arg_reduce("max", scores, 1), 0)


def transformed(scores: Value, transform: str) -> Value:
    match choice("post_transform", transform, *TRANSFORMS):
        case "LOGISTIC":
            return emit(R.sigmoid(scores))
        case "SOFTMAX":
            return emit(R.nn.softmax(scores, 1))
        case "SOFTMAX_ZERO":
            powers = R.exp(P.sub(scores, reduce("max", scores, [1], True)))
            powers = P.where(P.gt(R.abs(scores), 1e-7), powers, 0)
            return P.div(powers, reduce("sum", powers, [1], True))
        case "PROBIT":
            return P.mul(libm("erfinv", P.sub(P.mul(scores, 2), 1)), 2**0.5)
    return scores


def both_classes(score: Value, transform: str, is_probability: bool) -> Value:
    """Returns two columns for a binary classifier that has one score, as ONNX Runtime does."""
    choice("post_transform", transform, "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")
    both = shapes.concat([P.sub(int(is_probability), score), score], 1)
    return emit(R.sigmoid(both)) if transform == "LOGISTIC" and not is_probability else both
