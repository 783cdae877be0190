"""The C++ API fails as Python does. The model is kernels.c, under other signatures."""

import math
import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from tessera_tvm.errors import Location, TesseraError
from tessera_tvm.runtime.artifact import Site
from tessera_tvm.runtime.collectives import KINDS
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.runtime.signature import Parameter, Share, Symbol, SymbolicDim, TensorSpec, Tree
from tests.runtime.cpp_kit import contents, failure_of, outputs_of, run_example

X, PLAIN = np.arange(-2, 6, dtype=np.float32), np.array(0)
SQUARE = {
    "inputs": (
        TensorSpec("x", "float32", (SymbolicDim("n"), SymbolicDim("n", 2, -1), 1)),
        TensorSpec("mode", "int64", ()),
    ),
    "symbols": (Symbol("n", 2, 4),),
}


@pytest.fixture
def both(artifact, sanitized, tmp_path):
    """Gives a model in Python, and a function that calls it from C++."""

    def make(sites=artifact.sites, initial_state=(), **changes):
        signature = replace(artifact.signature, **changes)
        model = CompiledModel(
            replace(artifact, signature=signature, sites=sites, state=initial_state)
        )
        model.save(tmp_path / "m")
        return model, lambda *inputs: run_example(sanitized / "status", tmp_path / "m", *inputs)

    return make


def python_failure(model, *inputs):
    with pytest.raises(TesseraError) as caught:
        model(*inputs)
    return caught.value.code, caught.value.message, caught.value.where


@pytest.mark.parametrize("shape", [(3,), (3, 5, 2), (3, 4, 1), (3, 7, 1), (1, 1, 1), (5, 9, 1)])
def test_a_wrong_shape_has_pythons_message(both, shape):
    model, cpp = both(**SQUARE)
    x = np.ones(shape, np.float32)
    assert failure_of(cpp(x, PLAIN)) == (*python_failure(model, x, PLAIN)[:2], "input 'x'")


@pytest.mark.parametrize("inputs", [(), (X,), (X, PLAIN, X), (X.astype(float), PLAIN), (X, X)])
def test_a_wrong_count_or_dtype_has_pythons_code(both, inputs):
    model, cpp = both()
    assert failure_of(cpp(*inputs))[0] == python_failure(model, *inputs)[0]


@pytest.mark.parametrize("mode", [1, 2, 3, 4])
def test_a_failure_in_a_kernel_has_pythons_code_and_place(both, mode):
    model, cpp = both()
    code, message, where = failure_of(cpp(X, np.array(mode)))
    expected = python_failure(model, X, mode)
    assert (code, where) == expected[::2]
    assert expected[1].replace(",", "").startswith(message)


def test_nested_results_and_all_of_pythons_json_are_read(both, artifact, tmp_path):
    y, kept = Tree("tensor", 0), Tree("tensor", 1)
    odd = [Tree("constant", x) for x in (math.nan, -math.inf, 1 << 80, 'NaN \\"', "\\ud83d")]
    result = Tree("tuple", children=(kept, Tree("list", children=(y, *odd)), kept))
    place = Location(os.fsdecode(b"caf\xe9 \xf0\x9f\x99\x82.py"), 7, "block")
    sites = artifact.sites[0], Site("keep", (place,), "E_NAN_INF", "{value}", "look")
    x, mode = artifact.signature.parameters
    _, cpp = both(sites, result=result, parameters=(mode, Parameter("flag", odd[0]), x))
    positive = 3 * X[X > 0]
    assert contents(outputs_of(cpp(PLAIN, X), tmp_path)) == contents([positive, 3 * X, positive])
    assert failure_of(cpp(np.array(1), X)) == (
        "E_NAN_INF",
        "-8",
        "caf\ufffd \U0001f642.py:7 in block",
    )


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_one_ranks_program_is_refused(both, artifact, tmp_path, kind):
    _, cpp = both((*artifact.sites, Site(kind, ()))) if kind else both(share=Share(0, 2, 0, ()))
    assert failure_of(cpp(X, PLAIN))[::2] == ("E_TOPOLOGY", str(tmp_path / "m"))


STATEFUL = {
    "initial_state": (X,),
    "state": ((0, "x"),),
    "updates": ((0, 0),),
    "parameters": (Parameter("mode", Tree("tensor", 1)),),
}


def test_an_output_can_be_both_a_result_and_resizable_state(both, tmp_path):
    model, cpp = both(**STATEFUL)
    assert contents(outputs_of(cpp(PLAIN), tmp_path)) == contents(model(PLAIN))


def test_a_child_can_call_a_model_that_was_running_at_the_fork(both, programs, tmp_path):
    both(**STATEFUL)
    subprocess.run([programs / "embedded", "forks", tmp_path / "m"], check=True)


def test_misuse_is_a_status(sanitized, samples):
    result = subprocess.run([sanitized / "embedded", "misuse", samples[1]], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_what_cannot_be_loaded_is_named(programs, artifact, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    CompiledModel(replace(artifact, library=b"not code")).save(tmp_path / "no code")
    codes = {"pipe": "E_ARTIFACT_IO", "missing": "E_ARTIFACT_IO", "no code": "E_ARTIFACT_INVALID"}
    for name, code in codes.items():
        result = run_example(programs / "throwing", tmp_path / name)
        assert failure_of(result)[::2] == (code, str(tmp_path / name))
