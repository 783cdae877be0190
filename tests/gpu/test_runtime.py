"""The GPU runtime, with the emulator standing in for the driver."""

import ctypes
import dataclasses
import pickle
import re
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.errors import ArtifactError, LaunchError, TesseraError
from tessera_tvm.runtime.gpu import device_model, driver, tensors
from tessera_tvm.runtime.gpu.tensors import empty as allocate_output
from tests.gpu.spy import Spy
from tests.relax_kit import module_of, noise
from tests.system_tools import require

TABLE = noise(10, 8)


@pytest.fixture(scope="module")
def artifact():
    module = module_of(lambda x, i: R.exp(R.take(x, i, 0)), TABLE, (("n",), "int64"))
    return tessera.compile(module, target="cuda", emulate=True)._artifact


@pytest.fixture
def spy(artifact, monkeypatch):
    return Spy(artifact, monkeypatch)


def test_a_guard_stops_one_call_and_graphs_replay_the_rest(spy):
    for round in range(4):
        index = np.array([round, 9, 1])
        np.testing.assert_allclose(spy.model(TABLE, index), np.exp(TABLE[index]), 1e-6)
        with pytest.raises(TesseraError, match="index 17 is out of range") as caught:
            spy.model(TABLE, np.array([0, 17, 1]))
        assert caught.value.code == "E_ILLEGAL_ADDRESS"
    assert (spy.calls["create_graph"], spy.calls["launch_graph"]) == (1, 7)
    assert spy.model(TABLE, np.zeros(0, "i8")).shape == (0, 8)
    np.testing.assert_allclose(spy.model(TABLE, np.arange(10)), np.exp(TABLE), 1e-6)


def test_device_tensors_are_used_in_place_on_the_current_stream(spy, monkeypatch):
    spy.stream = stream = spy.new_stream()
    result = spy.empty((2, 8), "float32")
    monkeypatch.setattr(tensors, "empty", allocate_output)
    monkeypatch.setattr(torch, "empty", lambda shape, dtype, device: result)
    table, index = spy.tensor(torch.tensor(TABLE)), spy.tensor(torch.tensor([4, 2]))
    for _ in range(2):
        assert spy.model(table, index) is result
    np.testing.assert_allclose(result.fetch(), np.exp(TABLE[[4, 2]]), 1e-6)
    assert spy.arguments["stream_wait"][0] == spy.arguments["launch_graph"][1] == stream
    assert set(spy.model._frame()._buffers) == {"arena", "status"}

    elsewhere = spy.tensor(torch.tensor(TABLE), 1), spy.tensor(torch.tensor([0]), 1)
    for inputs, words in [
        ((table, torch.tensor([1])), "is on cpu"),
        ((table, elsewhere[1]), "is on cuda:1"),
        (elsewhere, "the model is on GPU:0"),
    ]:
        with pytest.raises(LaunchError, match=words) as caught:
            spy.model(*inputs)
        assert caught.value.code == "E_LAUNCH_DEVICE_MISMATCH"


@pytest.mark.parametrize(
    ("function", "number", "code"),
    [
        ("allocate", 2, "E_OOM"),
        ("launch", 999, "E_DRIVER"),
        ("launch", 700, "E_ILLEGAL_ADDRESS"),
        ("load_module", 209, "E_ARTIFACT_WRONG_MACHINE"),
    ],
)
def test_a_drivers_failure_has_its_code(spy, function, number, code):
    spy.fail(function, number)
    with pytest.raises(TesseraError) as caught:
        spy.model(TABLE, np.array([1]))
    assert caught.value.code == code and caught.value.hints


@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
def test_with_no_driver_nothing_falls_back(artifact, vendor, monkeypatch):
    def missing(name):
        raise OSError(name)

    code = dataclasses.replace(artifact.device, emulated=False, vendor=vendor)
    model = tessera.CompiledModel(dataclasses.replace(artifact, device=code))
    monkeypatch.setattr(driver, "ctypes", types.SimpleNamespace(CDLL=missing))
    monkeypatch.setattr(device_model, "system_driver", driver.system_driver.__wrapped__)
    with pytest.raises(TesseraError, match="emulate=True") as caught:
        model(TABLE, np.array([1]))
    assert caught.value.code == "E_DRIVER"


def test_the_drivers_functions_have_the_parameters_of_its_header():
    """`cuda.bindings` is generated from CUDA's header, so it stands in for the header here."""
    from cuda.bindings import cydriver

    for cuda, _, parameters in driver.FUNCTIONS.values():
        if cuda:
            declared = repr(cydriver.__pyx_capi__[re.sub("_v[23]|WithFlags", "", cuda)])
            types_ = re.search(r"\((.*)\)", declared)[1].split(", ")
            narrow = [x in (ctypes.c_int, ctypes.c_uint) for x in parameters]
            words = r"(unsigned )?int|CUresult|CUdevice|\w+_attribute|\w+Mode"
            found = [re.fullmatch(rf"(enum )?(\w*_)?({words})(_enum)?", x) for x in types_]
            assert list(map(bool, found)) == narrow, declared


def test_threads_and_files(artifact, tmp_path):
    tessera.CompiledModel(artifact).save(tmp_path / "m.tessera")
    model = tessera.load(tmp_path / "m.tessera")
    assert "cuda:sm_" in repr(model) and "KERNEL(" in model.inspect("target")

    def call(n):
        index = np.arange(n % 10 + 1)
        return np.allclose(model(TABLE, index), np.exp(TABLE[index]), 1e-6)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(200)))
    broken = dataclasses.replace(artifact.device, binaries=(b"not a library",))
    with pytest.raises(ArtifactError):
        tessera.CompiledModel(dataclasses.replace(artifact, device=broken))(TABLE, np.array([1]))


def test_state_stays_on_the_device_and_inputs_are_updated():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total.add_(x)
            x.mul_(2)
            return self.total * 1

    x = torch.ones(3)
    model = tessera.compile(Counting().eval(), (x.clone(),), target="rocm", emulate=True)
    assert [model(x)[0].item() for _ in range(4)] == [1, 3, 7, 15]
    assert x.tolist() == [16] * 3
    other = pickle.loads(pickle.dumps(model))
    assert [each(torch.ones(3))[0].item() for each in (other, other, model)] == [16, 17, 16]


def test_an_intermediate_value_that_cannot_fit():
    def outer(x):
        square = R.expand_dims(x, 0) * R.expand_dims(x, 1)
        return R.sum(R.nn.softmax(square))

    model = tessera.compile(module_of(outer, (("n",), "float32")), target="cuda", emulate=True)
    with pytest.raises(TesseraError, match="on GPU:0") as caught:
        model(np.zeros(1 << 21, "f4"))
    assert caught.value.code == "E_OOM"
    assert model(noise(5)) == pytest.approx(5)


def test_triage_runs_a_gpu_target():
    require("c++")
    report = tessera.triage(
        torch.nn.Linear(8, 8).eval(), (torch.ones(2, 8),), target="cuda", emulate=True
    )
    assert report.ok, report.to_markdown()
