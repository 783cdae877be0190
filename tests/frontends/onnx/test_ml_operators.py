"""The operators of `ai.onnx.ml`, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import tessera_tvm as tessera
from tessera_tvm import session
from tessera_tvm.errors import TesseraError
from tests.frontends.onnx.kit import check, i64, integers, model_of, noise
from tests.marks import with_slow

MODES = "LEQ", "LT", "GTE", "GT", "EQ", "NEQ"


def node(results, kind, inputs="x", **attributes):
    text = ", ".join(f"{name}={np.asarray(x).tolist()!r}" for name, x in attributes.items())
    return f"{results} = ai.onnx.ml.{kind}<{text}>({inputs}) ".replace("'", '"')


def forest(prefix, targets, trees=6, depth=3):
    """Returns the attributes of full trees, with every kind of test and whole thresholds."""
    random, size = np.random.default_rng(targets), 2 ** (depth + 1) - 1
    tree, number = np.divmod(np.arange(trees * size), size)
    is_leaf = number >= size // 2
    leaves = np.repeat(np.flatnonzero(is_leaf), targets)
    return {
        "nodes_treeids": tree,
        "nodes_nodeids": number,
        "nodes_featureids": random.integers(0, 4, len(tree)),
        "nodes_values": random.integers(-1, 2, len(tree)) * 1.0,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_" + random.choice(MODES, len(tree))),
        "nodes_missing_value_tracks_true": random.integers(0, 2, len(tree)),
        "nodes_truenodeids": (2 * number + 1) * ~is_leaf,
        "nodes_falsenodeids": (2 * number + 2) * ~is_leaf,
        f"{prefix}_treeids": tree[leaves],
        f"{prefix}_nodeids": number[leaves],
        f"{prefix}_ids": np.arange(len(leaves)) % targets,
        f"{prefix}_weights": random.normal(size=len(leaves)).round(3),
    }


def samples(count):
    x = noise(count, 4).round()
    return {"x": np.where(noise(count, 4) > 1.5, np.float32("nan"), x)}


@pytest.mark.parametrize(
    "function", with_slow(["SUM", "AVERAGE", "MIN"], extended=["AVERAGE", "MIN"])
)
def test_tree_regressors(function):
    options = {"n_targets": 2, "aggregate_function": function, "base_values": [0.5, -1.0]}
    text = node("y", "TreeEnsembleRegressor", **forest("target", 2), **options)
    check(text, samples(200), samples(1))


@pytest.mark.extended
@pytest.mark.parametrize(("scores", "transform"), [(3, "SOFTMAX"), (1, "LOGISTIC"), (1, "NONE")])
def test_tree_classifiers(scores, transform):
    labels = [7, 8, 9] if scores == 3 else [0, 1]
    options = {"classlabels_int64s": labels, "post_transform": transform}
    check(node("a, b", "TreeEnsembleClassifier", **forest("class", scores), **options), samples(99))


def numbers(count):
    return noise(count, dtype=float).round(3)


@pytest.mark.extended
def test_linear_models_and_support_vectors():
    kernel = {"support_vectors": numbers(24), "kernel_params": [0.3, 1.0, 2.0]}
    linear = {"coefficients": numbers(12), "intercepts": numbers(3)}
    classes = {"classlabels_ints": [4, 5, 6]}
    machine = {"coefficients": numbers(12), "rho": numbers(3), "vectors_per_class": [1, 2, 3]}
    odds = {"prob_a": -abs(numbers(3)), "prob_b": numbers(3)}
    check(
        node("a", "LinearRegressor", targets=3, **linear)
        + node("b, c", "LinearClassifier", post_transform="SOFTMAX", **classes, **linear)
        + node(
            "d",
            "SVMRegressor",
            kernel_type="POLY",
            n_supports=6,
            coefficients=numbers(6),
            rho=[0.5],
            **kernel,
        )
        + node("e, f", "SVMClassifier", kernel_type="RBF", **classes, **machine, **kernel)
        + node(
            "g, h", "SVMClassifier", kernel_type="SIGMOID", **classes, **machine, **kernel, **odds
        ),
        {"x": noise(30, 4)},
        {"x": noise(1, 4)},
    )


def test_features():
    check(
        node(
            "whole", "Imputer", imputed_value_floats=[1.0, 2.0, 3.0, 4.0], replaced_value_float=0.0
        )
        + node("a", "Scaler", "whole", offset=[1.0], scale=[0.5])
        + node("b", "Normalizer", norm="L2")
        + node("c", "Binarizer", threshold=0.5)
        + node("d", "OneHotEncoder", "n", cats_int64s=[3, 0])
        + node(
            "e",
            "LabelEncoder",
            "n",
            keys_int64s=[3, 1],
            values_floats=[0.5, 2.0],
            default_float=9.0,
        )
        + node("f", "FeatureVectorizer", "x, whole", inputdimensions=[2, 5])
        + "g = ai.onnx.ml.ArrayFeatureExtractor(x, n)",
        {"x": noise(6, 4).round(), "n": i64([0, 3, 1])},
    )


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams(mode):
    pool = {
        "pool_int64s": [1, 2, 0, 1, 2, 2],
        "ngram_counts": [0, 2],
        "ngram_indexes": [3, 0, 1, 2],
    }
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 2}
    text = node("y", "TfIdfVectorizer", mode=mode, weights=[0.5, 1, 2, 3], **pool, **lengths)
    feeds = [{"x": integers(*shape, dtype=np.int64, low=0, high=2)} for shape in ((4, 7), (2, 1))]
    check(text.replace("ai.onnx.ml.", ""), *feeds)


def test_a_session_returns_a_zip_map_as_dicts():
    feed = {"x": noise(3, 2)}
    model = model_of(node("y", "ZipMap", classlabels_strings=["cat", "dog"]), feed)
    ours, theirs = (x.InferenceSession(model.SerializeToString()) for x in (session, onnxruntime))
    assert ours.run(None, feed) == theirs.run(None, feed)


def test_labels_that_are_strings_are_refused():
    text = node("a, b", "LinearClassifier", coefficients=numbers(4), classlabels_strings=["a", "b"])
    with pytest.raises(TesseraError, match="labels that are not integers"):
        tessera.compile(model_of(text, {"x": noise(3, 2)}))
