"""The type `tensor[shape, dtype]`, and the queries that default to the last model."""

import numpy as np
import pytest

import tessera_tvm as tessera
from tessera_tvm import graph, op, tensor
from tessera_tvm.errors import TesseraError

X, W = np.ones((2, 3), np.float32), np.ones((3, 4), np.float32)
FP32 = "fp32"
Column = tensor[("B", 1), FP32]


def typed():
    @graph.module
    def project(x: tensor[("B", 3), FP32], w: "tensor[(3, 4), FP32]", bias: "Column"):  # noqa: F821
        return x @ w + bias

    return project


def test_a_type_is_an_example_input():
    example = tensor[(2, 3), "fp32"]
    assert (example.shape, example.dtype) == ((2, 3), "fp32")
    assert tensor[("B", "?"), "bf16", "col_major"].layout == "col_major"
    model = tessera.compile(graph.module(lambda x, y: x + y), (example, example))
    np.testing.assert_array_equal(model(X, X), X + X)


def test_annotations_stand_in_for_example_inputs():
    assert "ok" in graph.check(typed())
    model = tessera.compile(typed())
    for rows in (1, 2):
        np.testing.assert_array_equal(model(X[:rows], W, X[:rows, :1]), X[:rows] @ W + 1)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ((X, W[:, :2], X[:, :1]), "E_SHAPE_MISMATCH"),
        ((X, W, X[:1, :1]), "E_SHAPE_MISMATCH"),
        ((X[0], W, X[:, :1]), "E_SHAPE_MISMATCH"),
        ((X, W.astype(np.float16), X[:, :1]), "E_DTYPE_MISMATCH"),
    ],
)
def test_arguments_are_checked_against_annotations(arguments, code):
    for use in (typed(), lambda *given: tessera.compile(typed(), given)):
        with pytest.raises(TesseraError, match="is declared as") as caught:
            use(*arguments)
        assert caught.value.code == code


@pytest.mark.parametrize(
    "key", [(2, 3), ((2, 3), "fp33"), ((2.5,), "fp32"), ((-1,), "fp32"), ((2,), "fp32", "tiled")]
)
def test_a_malformed_type_is_refused(key):
    with pytest.raises(TesseraError):
        tensor[key]


def test_queries_default_to_the_last_model():
    first, second = graph.module("first")(op.relu), graph.module("second")(op.exp)
    for module in (first, second, first):
        module(X)
        assert f"{module.name}: ok" in graph.check()
    assert "relu" in graph.trace()
