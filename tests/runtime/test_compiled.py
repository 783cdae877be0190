"""The runtime under models from the real compiler."""

import collections
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import tessera_tvm as tessera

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


def test_it_runs_where_only_numpy_is_installed(lookup, tmp_path):
    module, model = lookup
    model.save(tmp_path / "lookup.tessera")
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "tvm", "tvm_ffi", "onnx"]))
import numpy, tessera_tvm
numpy.savez("found.npz", **tessera_tvm.load("lookup.tessera")(numpy.arange(40)))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env={"PATH": ""}, check=True)
    with np.load(tmp_path / "found.npz") as saved:
        actual = {name: torch.tensor(array) for name, array in saved.items()}
    torch.testing.assert_close(actual, module(torch.arange(40))._asdict())


def test_state_is_shared_by_threads_and_saved_as_it_began(tmp_path):
    model = tessera.compile(Accumulator().eval(), (torch.ones(3, dtype=torch.bfloat16),))
    inputs = [torch.ones(3, dtype=torch.bfloat16) for _ in range(100)]
    with ThreadPoolExecutor(4) as callers:
        totals = [total[0].item() for total in callers.map(model, inputs)]
    assert sorted(totals) == list(range(1, 101))
    assert all(x.tolist() == [-1, -1, -1] for x in inputs)

    model.save(tmp_path / "accumulator.tessera")
    total = tessera.load(tmp_path / "accumulator.tessera")(np.full(3, 2, ml_dtypes.bfloat16))
    assert (total.dtype, total.tolist()) == (ml_dtypes.bfloat16, [2, 2, 2])
