"""The linear models and support vector machines of `ai.onnx.ml`."""

import itertools
from collections.abc import Sequence

import numpy as np
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import ml_scores, sizes
from tessera_tvm.frontends.onnx.ml_scores import as_rows, table
from tessera_tvm.frontends.onnx.registry import choice, converts
from tessera_tvm.frontends.ops import indexing, linalg, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.reduction import reduce
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir import control
from tessera_tvm.ir.builder import emit, shape
from tessera_tvm.ir.types import Value

_COUPLING_STEPS = 100


def _linear(
    x: Value, coefficients: Sequence[float], count: int, bias: Sequence[float] = ()
) -> Value:
    weight, rows = table(coefficients, "float32", count, -1), as_rows(x)
    rows = sizes.conform(rows, (shape(rows)[0], shape(weight)[1]), "the input")
    return linalg.linear(rows, weight, table(bias) if bias else None)


@converts("ai.onnx.ml::LinearRegressor")
def linear_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    if targets == 1:  # ONNX Runtime and ONNX's reference disagree on the others
        choice("post_transform", post_transform, "NONE", "PROBIT")
    return ml_scores.transformed(_linear(x, coefficients, targets, intercepts), post_transform)


@converts("ai.onnx.ml::LinearClassifier")
def linear_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    classes = ml_scores.labels(classlabels_ints, classlabels_strings)
    if intercepts and len(intercepts) != len(classes):  # runtimes disagree on a lone score
        raise Unsupported("without a row of coefficients for each class")
    scores = _linear(x, coefficients, len(classes), intercepts)
    return ml_scores.best_label(scores, classes), ml_scores.transformed(scores, post_transform)


def _kernel(
    x: Value, vectors: Sequence[float], count: int, kind: str, shape_of: Sequence[float]
) -> Value:
    """Returns the kernel function of each sample and each support vector."""
    gamma, offset, degree = shape_of or (0.0, 0.0, 0.0)
    if choice("kernel_type", kind, "LINEAR", "POLY", "RBF", "SIGMOID") == "RBF":
        supports, rows = table(vectors, "float32", count, -1), as_rows(x)
        rows = sizes.conform(rows, (shape(rows)[0], shape(supports)[1]), "the input")
        gaps = P.sub(shapes.unsqueeze(rows, 1), supports)
        return emit(R.exp(P.mul(reduce("sum", P.mul(gaps, gaps), [2]), -gamma)))
    products = _linear(x, vectors, count)
    scaled = P.add(P.mul(products, gamma), offset)
    return {"LINEAR": products, "POLY": P.power(scaled, degree)}.get(kind, emit(R.tanh(scaled)))


@converts("ai.onnx.ml::SVMRegressor")
def svm_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Sequence[float] = (),
) -> Value:
    choice("post_transform", post_transform, "NONE")
    if n_supports:
        x = _kernel(x, support_vectors, n_supports, kernel_type, kernel_params)
    scores = _linear(x, coefficients, 1, rho[:1])
    return P.sub(P.mul(P.cast(P.gt(scores, 0), "float32"), 2), 1) if one_class else scores


def _coupled(wins: Value, count: int) -> Value:
    """Finds probabilities that agree with pairwise ones, by the iteration of Wu, Lin and Weng.

    `wins` is (sample, i, j), the probability of class i against j. LIBSVM stops early, at an error
    of 0.005 / count, and the same stop is needed to give its numbers.
    """
    losses, identity = shapes.swap_axes(wins, 1, 2), table(np.eye(count))
    diagonal = reduce("sum", P.mul(losses, losses), [2])
    q = P.sub(P.mul(identity, shapes.unsqueeze(diagonal, 2)), P.mul(wins, losses))

    def gaps(p: Value) -> Value:
        products = reduce("sum", P.mul(q, shapes.unsqueeze(p, 1)), [2])
        return P.sub(reduce("sum", P.mul(p, products), [1], True), products)

    def sweep(state: list[Value]) -> control.Iteration:
        step, p = state
        is_rough = P.ge(reduce("max", emit(R.abs(gaps(p))), [1], True), 0.005 / count)
        for n in range(count):
            change = P.mul(P.div(gaps(p), diagonal), shapes.select(identity, 0, n))
            p = P.div(P.add(p, change), P.add(reduce("sum", change, [1], True), 1))
        goes_on = R.logical_and(reduce("max", is_rough, None), P.lt(step, _COUPLING_STEPS))
        return goes_on, [P.add(step, 1), P.where(is_rough, p, state[1])], []

    first = [P.cast(1, "int64"), shapes.full(shape(diagonal), 1 / count, "float32")]
    return control.loop(P.gt(shape(wins)[0], 0), first, sweep)[0][1]


@converts("ai.onnx.ml::SVMClassifier")
def svm_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Value, Value]:
    """Each pair of classes has a score and casts a vote."""
    classes = ml_scores.labels(classlabels_ints, classlabels_strings)
    count, total = len(classes), sum(vectors_per_class)
    if not total:
        raise Unsupported("without support vectors")
    firsts, seconds = np.array(list(itertools.combinations(range(count), 2))).T
    owners, given = (
        np.repeat(np.arange(count), vectors_per_class),
        np.reshape(coefficients, (-1, total)),
    )
    weights = (owners == firsts[:, None]) * given[seconds - 1] + (
        owners == seconds[:, None]
    ) * given[firsts]
    kernel = _kernel(x, support_vectors, total, kernel_type, kernel_params)
    scores = _linear(kernel, weights.ravel().tolist(), len(firsts), rho)
    winners = P.where(P.gt(scores, 0), table(firsts, "int64"), table(seconds, "int64"))
    votes = reduce(
        "sum", P.cast(P.eq(shapes.unsqueeze(winners, 2), shapes.iota(count)), "int64"), [1]
    )
    label = ml_scores.best_label(votes, classes)
    if prob_a:
        odds = emit(R.sigmoid(R.negative(P.add(P.mul(scores, table(prob_a)), table(prob_b)))))
        odds, places = P.clamp(odds, 1e-7, 1 - 1e-7), np.full((count, count), 2 * len(firsts))
        places[firsts, seconds], places[seconds, firsts] = np.arange(2 * len(firsts)).reshape(2, -1)
        zeros = shapes.full((shape(odds)[0], 1), 0, "float32")
        wins = indexing.lookup(
            shapes.concat([odds, P.sub(1, odds), zeros], 1), table(places, "int64"), 1
        )
        return label, ml_scores.transformed(_coupled(wins, count), post_transform)
    if count == 2:
        choice("post_transform", post_transform, "NONE")
        return label, ml_scores.both_classes(scores, post_transform, is_probability=False)
    return label, ml_scores.transformed(scores, post_transform)
