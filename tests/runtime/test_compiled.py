"""The runtime under models from the real compiler."""

import collections
import subprocess
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import tessera_tvm as tessera
from tests.runtime.cpp_kit import contents, failure_of, outputs_of, run_example

Found = collections.namedtuple("Found", "hidden positive")


class Lookup(torch.nn.Module):
    """Has a symbolic size, a guard, parallel kernels and a size that depends on data."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(50, 128)
        self.linear = torch.nn.Linear(128, 128)

    def forward(self, ids):
        return Found(self.linear(self.table(ids)).softmax(-1), ids[ids > 0])


class Accumulator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3, dtype=torch.bfloat16))

    def forward(self, x):
        self.total += x
        x.neg_()
        return self.total.clone()


@pytest.fixture(scope="module")
def lookup():
    module = Lookup().eval().requires_grad_(False)
    shapes = ({0: torch.export.Dim("length", max=4096)},)
    return module, tessera.compile(module, (torch.arange(8),), dynamic_shapes=shapes, threads=3)


def test_callers_with_their_own_sizes_and_failures(lookup):
    module, model = lookup

    def call(length):
        ids = torch.arange(length) % 50
        if length % 3 == 0:
            ids[-1] = 1000 + length
            with pytest.raises(tessera.errors.RuntimeError, match=f"index {1000 + length} ") as bad:
                model(ids)
            assert "self.table(ids)" in bad.value.location.source
        else:
            assert type(model(ids)) is Found
            torch.testing.assert_close(model(ids), module(ids))

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(call, range(2, 700, 7)))


def test_it_gives_the_same_bits_where_only_numpy_is_installed(lookup, bare_python, tmp_path):
    _, model = lookup
    model.save(tmp_path / "lookup.tessera")
    script = """
import importlib.util, numpy, tessera_tvm
assert not any(map(importlib.util.find_spec, ["torch", "tvm", "onnx"]))
numpy.savez("found.npz", **tessera_tvm.load("lookup.tessera")(numpy.arange(40)))
"""
    subprocess.run([*bare_python, "-c", script], cwd=tmp_path, check=True)
    with np.load(tmp_path / "found.npz") as saved:
        for name, expected in model(np.arange(40))._asdict().items():
            assert saved[name].tobytes() == expected.tobytes()


@pytest.mark.parametrize("mode", ["status", "throwing"])
def test_cpp_gives_the_same_bits_and_the_same_line(lookup, programs, mode, tmp_path):
    _, model = lookup
    model.save(tmp_path / "lookup.tessera")
    ids = np.arange(3000) % 50
    result = run_example(programs / mode, tmp_path / "lookup.tessera", ids)
    assert result.stdout.splitlines()[0] == model.targets[0]
    assert contents(outputs_of(result, tmp_path)) == contents(model(ids))

    ids[7] = 99
    with pytest.raises(tessera.errors.RuntimeError, match="index 99 ") as caught:
        model(ids)
    result = run_example(programs / mode, tmp_path / "lookup.tessera", ids)
    assert result.stderr.startswith("caught ") == (mode == "throwing")
    assert failure_of(result) == (caught.value.code, caught.value.message, caught.value.where)
    assert f"{__file__}:{caught.value.location.line} in table" in result.stderr


def test_state_is_shared_by_threads_and_saved_as_it_began(sanitized, tmp_path):
    model = tessera.compile(Accumulator().eval(), (torch.ones(3, dtype=torch.bfloat16),))
    inputs = [torch.ones(3, dtype=torch.bfloat16) for _ in range(100)]
    with ThreadPoolExecutor(4) as callers:
        totals = [total[0].item() for total in callers.map(model, inputs)]
    assert sorted(totals) == list(range(1, 101))
    assert all(x.tolist() == [-1, -1, -1] for x in inputs)

    model.save(tmp_path / "accumulator.tessera")
    total = tessera.load(tmp_path / "accumulator.tessera")(np.full(3, 2, ml_dtypes.bfloat16))
    assert (total.dtype, total.tolist()) == (ml_dtypes.bfloat16, [2, 2, 2])
    subprocess.run([sanitized / "embedded", "state", tmp_path / "accumulator.tessera"], check=True)
