"""ONNX's node tests, with their own tolerances. Every input is given at run time, axes too."""

import importlib
import pkgutil
import warnings
from functools import cache, partial

import numpy as np
import onnx
from onnx.backend.test.case import node

from tessera_tvm import onnx_backend
from tests.suites.kit import Outcome, compare

_RANDOM = "Bernoulli", "Multinomial", "Random"


def groups():
    prefix = f"{node.__name__}."
    found = pkgutil.walk_packages(node.__path__, prefix)
    return [x.name.removeprefix(prefix) for x in found if not x.ispkg and "._" not in x.name]


@cache
def _tests_of(group):
    """Importing one of ONNX's modules makes its tests."""
    before = len(node._NodeTestCases)
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{node.__name__}.{group}")
    return node._NodeTestCases[before:]


def cases(group):
    return [(x.name.removeprefix("test_"), partial(_check, x)) for x in _tests_of(group)]


def _value(given):
    if isinstance(given, list):
        return list(map(_value, given))
    if isinstance(given, onnx.TensorProto):
        return onnx.numpy_helper.to_array(given)
    return None if given is None else np.asarray(given)


def _check(test):
    graph = test.model.graph
    if any(
        f"elem_type: {onnx.TensorProto.STRING}\n" in str(x) for x in (*graph.input, *graph.output)
    ):
        raise Outcome("unfit", "strings")
    if "training" in test.name or any("training" in x.domain for x in graph.node):
        raise Outcome("unfit", "training")
    if any(x.op_type.startswith(_RANDOM) for x in graph.node):
        raise Outcome("unfit", "random")
    model = onnx_backend.prepare(test.model, threads=1)
    for inputs, outputs in test.data_sets:
        compare(list(model.run(_value(list(inputs)))), _value(list(outputs)), test.rtol, test.atol)
