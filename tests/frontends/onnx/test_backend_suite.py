"""A slice of ONNX's backend tests. All inputs are given at run time, shapes and axes too."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import tessera_tvm as tessera

EVERY = 16
LEFT_OUT = ("Bernoulli", "Multinomial", "Random", "Dropout")  # their results are random


def is_comparable(case):
    graph = case.model.graph
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    numeric = onnx.TensorProto.UNDEFINED not in types and onnx.TensorProto.STRING not in types
    repeatable = not any(node.op_type.startswith(LEFT_OUT) for node in graph.node)
    return numeric and repeatable and "expanded" not in case.name


def array(value):
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
    )


@pytest.mark.slow
def test_most_cases_pass_and_the_rest_are_refused_by_name():
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(
            filter(is_comparable, load_model_tests(kind="node")), key=lambda case: case.name
        )
    refused = []
    for case in cases[::EVERY]:
        try:
            compiled = tessera.compile(case.model, threads=1)
        except tessera.errors.ModelImportError as error:
            refused.append((case.name, error.code))
            continue
        for inputs, outputs in case.data_sets:
            results = compiled(*map(array, inputs))
            results = results if isinstance(results, tuple) else (results,)
            for got, want in zip(results, map(array, outputs), strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape), case.name
                rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
                got, want = got.astype(np.float64), want.astype(np.float64)
                np.testing.assert_allclose(got, want, rtol, case.atol, err_msg=case.name)
    assert all(code == "E_UNSUPPORTED_OP" for _, code in refused), refused
    assert len(refused) <= 0.05 * len(cases) / EVERY, refused
