"""Tests which inputs a call accepts and refuses, and what it returns."""

import collections
import dataclasses
from dataclasses import replace

import numpy as np
import pytest
import torch

from tessera_tvm.errors import LaunchError, OptionError, TesseraError
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.runtime.signature import Parameter, Symbol, SymbolicDim, TensorSpec, Tree
from tessera_tvm.runtime.structure import ClassName, Record, rebuilder

X = np.arange(-2, 6, dtype=np.float32)
FIRST, SECOND = Tree("tensor", 0), Tree("tensor", 1)


def variant(artifact, initial_state=(), **changes):
    signature = dataclasses.replace(artifact.signature, **changes)
    return CompiledModel(dataclasses.replace(artifact, signature=signature, state=initial_state))


def unaligned():
    array = np.zeros(X.nbytes + 1, np.uint8)[1:].view(np.float32)
    array[:] = X
    return array


def read_only():
    return np.frombuffer(X.tobytes(), np.float32)


AWKWARD = {
    "strided": lambda: X.repeat(2)[::2],
    "reversed": lambda: X[::-1].copy()[::-1],
    "unaligned": unaligned,
    "byte-swapped": lambda: X.astype(">f4"),
    "read-only": read_only,
    "torch": lambda: torch.tensor(X),
    "torch strided": lambda: torch.tensor(X.repeat(2))[::2],
    "torch unaligned": lambda: torch.from_numpy(unaligned()),
    "torch negated": lambda: torch._neg_view(torch.tensor(-X)),
    "torch requires_grad": lambda: torch.nn.Parameter(torch.tensor(X)),
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_inputs_work(model, kind):
    y, _ = model(AWKWARD[kind](), mode=np.int64(0))
    assert type(y) is (torch.Tensor if "torch" in kind else np.ndarray)
    np.testing.assert_array_equal(y, 3 * X)


def test_an_empty_tensor_works(model):
    assert [tuple(out.shape) for out in model(torch.empty(0), 0)] == [(0,), (0,)]


REFUSED = [
    (lambda m: m(X), "ARGUMENT", "expected 2 inputs, but got 1: missing 'mode'"),
    (lambda m: m(X, 0, 0), "ARGUMENT", "expected 2 positional inputs, but got 3"),
    (lambda m: m(X, 0, x=X), "ARGUMENT", "'x' was given twice"),
    (lambda m: m(X, mod=0), "ARGUMENT", "no input named 'mod'"),
    (lambda m: m([1.0], 0), "ARGUMENT", r"'x' must be a tensor of float32\[n\], but it is a list"),
    (lambda m: m(np.ma.array(X), 0), "ARGUMENT", "MaskedArray"),
    (lambda m: m(torch.ones(2).to_sparse(), 0), "ARGUMENT", "sparse"),
    (lambda m: m(X[None], 0), "SHAPE", r"'x' must have shape \[n\], but it has \[1, 8\]"),
    (lambda m: m(X, np.zeros(1, np.int64)), "SHAPE", r"'mode' must have shape \[\]"),
    (lambda m: m(X.astype("f8"), 0), "DTYPE", "'x' must have dtype float32, but it has float64"),
    (lambda m: m(torch.ones(2).half(), 0), "DTYPE", "but it has float16"),
    (lambda m: m(X, 0.5), "DTYPE", "int64, which cannot hold 0.5"),
    (lambda m: m(X, 1 << 70), "DTYPE", "int64, which cannot hold"),
    (lambda m: m(torch.ones(2, device="meta"), 0), "DEVICE_MISMATCH", "'x' must be on the CPU"),
]


@pytest.mark.parametrize(("call", "code", "message"), REFUSED)
def test_wrong_inputs_are_named(model, call, code, message):
    with pytest.raises(LaunchError, match=message) as caught:
        call(model)
    assert caught.value.code.endswith(code)


def test_symbolic_sizes_are_checked(artifact):
    extra = TensorSpec("extra", "float32", (SymbolicDim("n", 2, 1),))
    model = variant(
        artifact,
        inputs=(*artifact.signature.inputs, extra),
        parameters=(*artifact.signature.parameters, Parameter("extra", Tree("tensor", 2))),
        symbols=(Symbol("n", 2, 4),),
    )
    np.testing.assert_array_equal(model(X[:3], 0, X[:7])[0], 3 * X[:3])
    for n, size, message in [
        (1, 3, "n must be from 2 to 4, not 1"),
        (5, 3, "n must be from 2 to 4, not 5"),
        (3, 5, "axis 0 makes n 2, and axis 0 of 'x' makes it 3"),
        (3, 6, r"\[2\*n\+1\], but it has \[6\]: no whole n"),
    ]:
        with pytest.raises(LaunchError, match=message):
            model(X[:n], 0, X[:size])


def test_nested_arguments_and_constants(artifact):
    pair = Tree("list", children=(SECOND, Tree("constant", 1)))
    batch = Tree("dict", children=(FIRST, pair), keys=("x", "pair"))
    model = variant(artifact, parameters=(Parameter("batch", batch, positional=False),))
    np.testing.assert_array_equal(model(batch={"pair": (0, 1), "x": X})[0], 3 * X)
    for value, message in [
        ({"x": X, "pair": [0, 2]}, r"batch\['pair'\]\[1\]' was fixed at 1 .* but it is 2"),
        ({"x": X, "pair": [0, 1.0]}, "but it is 1.0"),
        ({"x": X, "pair": [0, True]}, "but it is True"),
        ({"x": X, "pair": [0]}, "must be a list of 2 items, but it is a list of 1"),
        ({"x": X}, "must be a dict with 'x', 'pair', but it is a dict with 'x'"),
        (X, "but it is a ndarray"),
    ]:
        with pytest.raises(LaunchError, match=message):
            model(batch=value)


def test_results_get_their_class_or_a_record(artifact):
    def returning(name):
        tree = Tree("object", name, children=(FIRST, FIRST), keys=("a", "b"))
        return variant(artifact, result=tree)(X, 0)

    local = collections.namedtuple("Local", "a b")
    result = returning(ClassName.of(local))
    assert type(result) is local
    assert not np.shares_memory(result.a, result.b)
    for name in ("not_installed:Output", "subprocess:Popen", "os:system"):
        record = returning(name)
        assert type(record) is Record
        assert record.a is record["a"] is record[0]
        np.testing.assert_array_equal(record.b, 3 * X)


def test_an_output_that_is_returned_twice_is_copied_on_a_gpu_too():
    """On a GPU, the flat outputs are torch tensors."""
    a, b = rebuilder(Tree("tuple", children=(FIRST, FIRST)))([torch.ones(2)], lambda x: x)
    assert a.tolist() == b.tolist() and a.data_ptr() != b.data_ptr()


@pytest.mark.parametrize(
    ("name", "keys", "cls"),
    [
        ("torch.return_types:max", ("values", "indices"), torch.return_types.max),
        ("collections:OrderedDict", (0, 1), collections.OrderedDict),
    ],
)
def test_results_of_classes_that_take_no_keywords(artifact, name, keys, cls):
    result = variant(artifact, result=Tree("object", name, (FIRST, SECOND), keys))(X, 0)
    assert type(result) is cls
    np.testing.assert_array_equal(result[1], 3 * X[X > 0])


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_a_later_call_leaves_results_alone(model, convert):
    # Only views are kept, so the buffers must stay out of use for the views' sake.
    views = [model(convert(X + step), 0)[0][2:] for step in range(6)]
    for step, view in enumerate(views):
        np.testing.assert_array_equal(view, 3 * (X + step)[2:])


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_an_update_overwrites_the_input(artifact, convert):
    x = convert(X.repeat(2))
    variant(artifact, updates=((0, 0),))(x[::2], 0)
    np.testing.assert_array_equal(x[::2], 3 * X)
    np.testing.assert_array_equal(x[1::2], X)


def test_an_update_that_cannot_be_written_is_refused(artifact):
    model = variant(artifact, updates=((0, 0),))
    zeros = np.zeros(4, np.float32)
    for x, mode, message in [
        (read_only(), 0, "read-only"),
        (torch.ones(1).expand(4), 0, "broadcast"),
        (zeros, zeros.view(np.int64)[0, ...], "shares memory with input 'mode'"),
    ]:
        with pytest.raises(LaunchError, match=message):
            model(x, mode)


def test_state_changes_only_when_a_call_succeeds(artifact):
    parameters = (Parameter("mode", SECOND),)
    model = variant(artifact, (X,), state=((0, "x"),), updates=((0, 0),), parameters=parameters)
    model(0)[0][:] = 0
    with pytest.raises(RuntimeError):
        model(1)
    np.testing.assert_array_equal(model(0)[0], 9 * X)
    np.testing.assert_array_equal(X, np.arange(-2, 6))


def test_inspect_and_repr(model):
    listing = model.inspect("tile")
    assert str(listing) == repr(listing) == "tile IR"
    assert "tile" in listing
    assert "<pre" in listing._repr_html_()
    assert "triple(x: float32[n], mode: int64[])" in repr(model)
    with pytest.raises(OptionError, match="no level 'tiles'"):
        model.inspect("tiles")


@pytest.mark.parametrize("threads", [0, -1, 1.5, True, "2", 10**6])
def test_a_bad_thread_count_is_refused(artifact, threads):
    with pytest.raises(OptionError, match="threads"):
        CompiledModel(artifact, threads)


def test_the_codes_of_calls_and_files_that_cannot_work(artifact, model, tmp_path):
    x = np.ones(4, np.float32)
    updating = replace(artifact, signature=replace(artifact.signature, updates=((0, 0),)))
    foreign = replace(artifact, machine=replace(artifact.machine, triple="riscv64-linux-gnu"))
    attempts = {
        "E_LAUNCH_INVALID_ARGUMENT": lambda: model(x),
        "E_LAUNCH_BAD_LAYOUT": lambda: CompiledModel(updating)(np.broadcast_to(x[0], 4), 0),
        "E_ARTIFACT_IO": lambda: model.save(tmp_path / "no" / "folder"),
        "E_ARTIFACT_WRONG_MACHINE": lambda: CompiledModel(foreign)(x, 0),
    }
    for code, attempt in attempts.items():
        with pytest.raises(TesseraError) as caught:
            attempt()
        assert caught.value.code == code and caught.value.hints
