"""The tree ensembles of `ai.onnx.ml`. They follow ONNX Runtime where ONNX is silent."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import forest, ml_scores, sizes
from tessera_tvm.frontends.onnx.forest import MODES, Forest
from tessera_tvm.frontends.onnx.ml_scores import as_rows, table
from tessera_tvm.frontends.onnx.registry import choice, converts
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import dtype
from tessera_tvm.ir.evaluate import constant_value
from tessera_tvm.ir.types import Value

Ints = Sequence[int]

_AGGREGATES = "AVERAGE", "SUM", "MIN", "MAX"


def _numbers(tensor: Value | None, floats: Sequence[float] = ()) -> np.ndarray:
    """Reads an attribute that may be a tensor or a list."""
    return np.array(floats if tensor is None else constant_value(tensor)).ravel()


def _aggregated(trees: Forest, x: Value, function: str) -> Value:
    rows = as_rows(x, "float64" if dtype(x) == "float64" else "float32")
    if choice("aggregate_function", function, *_AGGREGATES) in ("MIN", "MAX"):
        extremes = forest.scores(trees, rows, function)
        return P.where(R.isinf(extremes), 0, extremes)
    return P.div(forest.scores(trees, rows, "SUM"), 1 if function == "SUM" else len(trees.roots))


@converts("ai.onnx.ml::TreeEnsemble")
def ensemble(
    x: Value,
    *,
    leaf_targetids: Ints,
    leaf_weights: Value,
    n_targets: int,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Value,
    nodes_splits: Value,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    tree_roots: Ints,
    aggregate_function: int = 1,
    membership_values: Value | None = None,
    nodes_hitrates: Value | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    post_transform: int = 0,
) -> Value:
    """A test of membership becomes a chain of tests of equality."""
    links = np.column_stack([nodes_falsenodeids, nodes_truenodeids])
    children = np.where(np.column_stack([nodes_falseleafs, nodes_trueleafs]), -1 - links, links)
    nans = nodes_missing_value_tracks_true or [0] * len(links)
    columns = nodes_featureids, _numbers(nodes_splits), _numbers(nodes_modes), nans, *children.T
    nodes, members = (
        [list(row) for row in zip(*columns, strict=True)],
        iter(_numbers(membership_values)),
    )
    for node in [x for x in nodes if x[2] == MODES.index("MEMBER")]:
        node[1:3] = next(members), MODES.index("EQ")
        if np.isnan(node[1]):  # the set is empty
            node[1], node[2] = -np.inf, MODES.index("LT")
            continue
        while not np.isnan(member := next(members, np.nan)):
            nodes.append([node[0], member, *node[2:]])
            node[4], node = len(nodes) - 1, nodes[-1]
    features, thresholds, modes, nan_sides, *sides = map(np.array, zip(*nodes, strict=True))
    leaves = np.array(leaf_targetids)[:, None], _numbers(leaf_weights)[:, None]
    trees = Forest(
        np.array(tree_roots),
        features,
        thresholds,
        modes,
        nan_sides,
        np.stack(sides, 1),
        *leaves,
        n_targets,
    )
    scores = _aggregated(trees, x, _AGGREGATES[aggregate_function])
    return P.cast(ml_scores.transformed(scores, ml_scores.TRANSFORMS[post_transform]), dtype(x))


def _by_ids(
    entries: Sequence[Sequence[Any]],
    count: int,
    *,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Sequence[str],
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    nodes_hitrates: object = None,
    nodes_hitrates_as_tensor: object = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_values: Sequence[float] = (),
    nodes_values_as_tensor: Value | None = None,
) -> Forest:
    """Reads trees whose nodes have ids. `entries` are the trees, nodes, targets and weights."""
    is_leaf = np.array(nodes_modes) == "LEAF"
    numbers = np.where(is_leaf, -is_leaf.cumsum(), (~is_leaf).cumsum() - 1)
    number_of = dict(
        zip(zip(nodes_treeids, nodes_nodeids, strict=True), numbers.tolist(), strict=True)
    )
    branches, by_leaf = np.flatnonzero(~is_leaf).tolist(), defaultdict(list)
    try:
        sides = nodes_falsenodeids, nodes_truenodeids
        children = [[number_of[nodes_treeids[n], side[n]] for side in sides] for n in branches]
        for tree, node, *entry in zip(*entries, strict=True):
            by_leaf[-1 - number_of[tree, node]].append(entry)
    except KeyError as missing:
        raise sizes.mismatch(f"the trees have no node {missing}") from None
    width = max(map(len, by_leaf.values()), default=1)
    padded = [(by_leaf[n] + [[count, 0]] * width)[:width] for n in range(is_leaf.sum())]
    targets, weights = np.array(padded, float).transpose(2, 0, 1)
    names = (nodes_modes[n].removeprefix("BRANCH_") for n in branches)
    return Forest(
        numbers[np.sort(np.unique(nodes_treeids, return_index=True)[1])],
        np.array(nodes_featureids)[branches],
        _numbers(nodes_values_as_tensor, nodes_values)[branches],
        np.array([MODES.index(choice("nodes_modes", x, *MODES[:-1])) for x in names], int),
        np.array(nodes_missing_value_tracks_true or [0] * len(is_leaf))[branches],
        np.array(children, int).reshape(-1, 2),
        targets.astype(np.int64),
        weights,
        count,
    )


@converts("ai.onnx.ml::TreeEnsembleRegressor", attributes_of=_by_ids)
def regressor(
    x: Value,
    *,
    n_targets: int,
    target_ids: Ints,
    target_nodeids: Ints,
    target_treeids: Ints,
    aggregate_function: str = "SUM",
    base_values: Sequence[float] = (),
    base_values_as_tensor: Value | None = None,
    post_transform: str = "NONE",
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: Value | None = None,
    **nodes: Any,
) -> Value:
    if n_targets == 1:  # ONNX Runtime and ONNX's reference disagree on the others
        choice("post_transform", post_transform, "NONE", "PROBIT")
    weights = _numbers(target_weights_as_tensor, target_weights).tolist()
    trees = _by_ids((target_treeids, target_nodeids, target_ids, weights), n_targets, **nodes)
    scores, base = (
        _aggregated(trees, x, aggregate_function),
        _numbers(base_values_as_tensor, base_values),
    )
    scores = P.add(scores, table(base, "float64", n_targets)) if base.size else scores
    return P.cast(ml_scores.transformed(scores, post_transform), "float32")


@converts("ai.onnx.ml::TreeEnsembleClassifier", attributes_of=_by_ids)
def classifier(
    x: Value,
    *,
    class_ids: Ints,
    class_nodeids: Ints,
    class_treeids: Ints,
    base_values: Sequence[float] = (),
    base_values_as_tensor: Value | None = None,
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: Value | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **nodes: Any,
) -> tuple[Value, Value]:
    classes = ml_scores.labels(classlabels_int64s, classlabels_strings)
    weights, base = (
        _numbers(class_weights_as_tensor, class_weights),
        _numbers(base_values_as_tensor, base_values),
    )
    has_one_score = len(classes) == 2 and set(class_ids) == {0}
    count = 1 if has_one_score else len(classes)
    if base.size not in (0, count) or (count == 2 and len(set(class_ids)) == 1):
        raise Unsupported("with two classes and these base values or weights")
    trees = _by_ids((class_treeids, class_nodeids, class_ids, weights.tolist()), count, **nodes)
    scores = _aggregated(trees, x, "SUM")
    scores = P.cast(P.add(scores, table(base, "float64")) if base.size else scores, "float32")
    if not has_one_score:
        return ml_scores.best_label(scores, classes), ml_scores.transformed(scores, post_transform)
    is_probability = bool((weights >= 0).all())
    is_second = P.gt(shapes.flatten(scores), 0.5 if is_probability else 0)
    label = P.where(is_second, P.cast(classes[1], "int64"), classes[0])
    return label, ml_scores.both_classes(scores, post_transform, is_probability)
