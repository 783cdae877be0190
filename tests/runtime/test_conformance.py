"""One table of calls, which Python and C++ must accept or refuse in the same words."""

import math
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from tessera_tvm.base.shared_definitions import ERRORS
from tessera_tvm.errors import LaunchError
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.runtime.signature import Parameter, Symbol, SymbolicDim, TensorSpec, Tree


def view(*shape, dtype="float32", offset=256, writable=True):
    """Describes an input as a part of one zeroed buffer, which all the inputs of a call share."""
    return dtype, offset, writable, shape


X, MODE, EXTRA = view(3, offset=0), view(dtype="int64", offset=128), view(5, 2, 1, 7)
# Each case has the error's name in tessera_checks.def, the three inputs, and a part of the message.
CASES = [
    (None, X, MODE, EXTRA, ""),
    (None, view(2, offset=0), MODE, view(3, 9, 1, 0), ""),
    (None, view(4, offset=1), MODE, view(7, 2, 1, 1, offset=17, writable=False), ""),
    (None, X, MODE, view(5, 2, 1, 0, offset=4), ""),
    ("wrong_dtype", view(3, dtype="float64", offset=0), MODE, EXTRA, "'x' must have dtype float32"),
    ("wrong_dtype", X, view(2, dtype="int32"), EXTRA, "int64, but it has int32"),
    ("wrong_shape", view(offset=0), MODE, EXTRA, "shape [n], but it has []"),
    ("wrong_shape", X, view(1, dtype="int64"), EXTRA, "shape [], but it has [1]"),
    ("wrong_shape", X, MODE, view(5, 2, 2, 7), "[2*n-1, m, 1, ?], but it has [5, 2, 2, 7]"),
    ("no_whole_value", X, MODE, view(4, 2, 1, 7), "no whole n fits axis 0"),
    ("no_whole_value", X, MODE, view(0, 0, 0, 0), "no whole n fits axis 0"),
    ("axes_disagree", X, MODE, view(7, 2, 1, 7), "makes n 4, and axis 0 of 'x' makes it 3"),
    ("out_of_range", view(1, offset=0), MODE, EXTRA, "n must be from 2 to 4, not 1"),
    ("out_of_range", view(5, offset=0), MODE, EXTRA, "n must be from 2 to 4, not 5"),
    ("below_minimum", X, MODE, view(5, 1, 1, 7), "m must be at least 2, not 1"),
    ("modified_shared", X, MODE, view(5, 2, 1, 7, offset=8), "memory with input '{extra}'"),
    ("modified_shared", view(3, offset=120, writable=False), MODE, EXTRA, "input 'mode'"),
    ("modified_read_only", view(3, offset=0, writable=False), MODE, EXTRA, "is read-only"),
]


@pytest.fixture(scope="module")
def answers(artifact, sanitized, tmp_path_factory):
    """Returns a model that modifies `x`, and the C++ library's answer to each case."""
    # The braces in the name must not be taken for a placeholder.
    extra = TensorSpec("{extra}", "float32", (SymbolicDim("n", 2, -1), SymbolicDim("m"), 1, None))
    signature = replace(
        artifact.signature,
        inputs=(*artifact.signature.inputs, extra),
        parameters=(*artifact.signature.parameters, Parameter("extra", Tree("tensor", 2))),
        symbols=(Symbol("n", 2, 4), Symbol("m", 2)),
        updates=((0, 0),),
    )
    model = CompiledModel(replace(artifact, signature=signature))
    model.save(path := tmp_path_factory.mktemp("conformance") / "m")
    lines = [",".join(as_text(*x) for x in case[1:4]) + "\n" for case in CASES]
    command = [sanitized / "embedded", "answer", path]
    return model, subprocess.check_output(command, input="".join(lines), text=True).splitlines()


def as_text(dtype, offset, writable, shape):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return " ".join(map(str, (dtype, offset, size, int(writable), *shape)))


def python_answer(model, views):
    memory, arrays = bytearray(4096), []
    for dtype, offset, writable, shape in views:
        arrays.append(np.ndarray(shape, dtype, memory, offset))
        arrays[-1].flags.writeable = writable
    try:
        model(*arrays)
    except LaunchError as error:
        hint = re.sub(r" with \.astype\(.*?\)", "", *error.hints)  # which means nothing in C++
        return [error.code, error.message, hint]
    return ["TESSERA_OK", "", ""]


@pytest.mark.parametrize("number", range(len(CASES)))
def test_python_and_cpp_answer_alike(answers, number):
    (model, cpp_answers), (name, *views, words) = answers, CASES[number]
    code, message, _ = answer = python_answer(model, views)
    assert cpp_answers[number].split("\t") == answer
    assert code == (ERRORS[name].code if name else "TESSERA_OK") and words in message


def test_every_error_about_an_input_has_a_case():
    about_inputs = {name for name, error in ERRORS.items() if "input '{name}'" in error.message}
    assert about_inputs - {case[0] for case in CASES} == {"modified_broadcast"}  # a View is dense
