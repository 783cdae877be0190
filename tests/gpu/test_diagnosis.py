"""Triage and `tessera doctor` on a GPU, which the emulator stands in for."""

import os
import re
import threading
import types
from collections import UserDict
from functools import partial

import numpy as np
import pytest
import torch

import tessera_tvm as tessera
from tessera_tvm.base import isolation
from tessera_tvm.base.target import local_gpu
from tessera_tvm.debug import doctor, gpu_selftest
from tessera_tvm.debug.host_copies import on_host
from tessera_tvm.errors import TesseraError
from tessera_tvm.runtime import model as runtime
from tessera_tvm.runtime.gpu import device_model
from tessera_tvm.schedules.families import FAMILIES
from tests.marks import with_slow


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, ids):
        self.total.add_(self.table(ids).sum(0))
        return self.total.bfloat16()


@pytest.fixture
def forks_cannot_use_the_driver(monkeypatch):
    def unusable(code):
        raise AssertionError("a forked child used the driver")

    monkeypatch.setattr(device_model, "_driver", unusable)
    monkeypatch.setattr(runtime, "_needs_new_process", lambda code: True)


def test_only_a_child_with_a_real_gpu_needs_a_new_process():
    def answers():
        codes = (type("Code", (), {"emulated": x}) for x in (False, True))
        return list(map(runtime._needs_new_process, codes))

    assert answers() == [False, False]
    assert isolation.isolated(answers, isolation.Limits(60, None)).value == [True, False]


def test_a_new_process_carries_state_and_errors(forks_cannot_use_the_driver):
    net, ids = Counting().eval().requires_grad_(False), torch.tensor([1, 4])
    model = tessera.compile(net, (ids,), target="cuda", emulate=True)
    for _ in range(3):
        torch.testing.assert_close(model(ids), net(ids))
        with pytest.raises(TesseraError, match="index 9"):
            model(np.array([1, 9]))
    os.kill(model._frame()._process.pid, 9)
    with pytest.raises(TesseraError, match="ended with status -9"):
        model(ids)


class OnGpu(torch.Tensor):
    """Only the process that made it can read it."""

    is_cuda, owner = True, os.getpid()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert os.getpid() == cls.owner
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result.as_subclass(torch.Tensor).clone() if function is torch.Tensor.cpu else result


def test_triage_takes_a_model_that_is_on_the_gpu(forks_cannot_use_the_driver):
    net, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), torch.ones(2, 8)
    assert on_host(net) is net
    net[0].weight = net[1].weight = torch.nn.Parameter(torch.randn(8, 8).as_subclass(OnGpu))
    moved = on_host(net)
    assert moved[0].weight is moved[1].weight and type(moved[0].weight) is torch.nn.Parameter
    x = x.as_subclass(OnGpu)
    report = tessera.triage(net.eval(), (x,), samples=[(x + 1,)], target="cuda", emulate=True)
    assert report.ok, report.to_markdown()
    assert net[0].weight.is_cuda


def test_tensors_are_found_in_methods_mappings_and_programs():
    net, x = torch.nn.Linear(2, 2), torch.ones(2)
    program = torch.export.export(net, (x,))
    net.weight = program.state_dict["weight"] = torch.nn.Parameter(torch.eye(2).as_subclass(OnGpu))
    net.lock = threading.Lock()
    assert not on_host(net.forward).__self__.weight.is_cuda and on_host(net).lock is net.lock
    assert not on_host(UserDict(ids=x.as_subclass(OnGpu)))["ids"].is_cuda
    torch.testing.assert_close(tessera.compile(on_host(program))(x), x + net.bias.detach())


def test_triage_takes_a_model_that_has_run_on_the_gpu(monkeypatch):
    net, ids = Counting().eval(), torch.tensor([1, 4])
    model = tessera.compile(net, (ids,), target="cuda", emulate=True)
    model(ids)
    torch.testing.assert_close(on_host(model)(ids), model(ids))
    monkeypatch.setattr(runtime, "_needs_new_process", lambda code: True)
    raw, parent = model._device_model.gpu.driver.raw, os.getpid()
    push = raw["push_context"]
    monkeypatch.setitem(raw, "push_context", lambda x: push(x) if os.getpid() == parent else 3)
    assert tessera.triage(model, (ids,)).ok


_QUICK = "recurrent", "float16 GEMM"


@pytest.mark.parametrize(
    "name", with_slow(gpu_selftest.TRIALS, extended=set(gpu_selftest.TRIALS) - set(_QUICK))
)
def test_the_self_test_passes(name):
    trial = gpu_selftest.TRIALS[name]
    assert "the largest error" in gpu_selftest.run(trial, "cuda:sm_90", emulate=True)


def test_the_self_test_covers_every_family():
    covered = {name for x in gpu_selftest.TRIALS.values() for name in x.families.split()}
    assert covered == {name for name, family in FAMILIES.items() if family.gpu}


def test_doctor_reports_a_wrong_kernel(monkeypatch, capsys):
    def off_by_a_little(x):
        return (x * (1.001 if torch.compiler.is_exporting() else 1.0) + 1,)

    def run_here(command, **_):
        doctor._print_answers(0)
        return types.SimpleNamespace(
            stdout=capsys.readouterr().out.encode(), stderr=b"", returncode=0
        )

    trials = {"right": lambda x: (x + 1,), "wrong": off_by_a_little}
    trials = {k: gpu_selftest.Trial("pointwise", x, ((9,),)) for k, x in trials.items()}
    monkeypatch.setattr(gpu_selftest, "TRIALS", trials)
    monkeypatch.setattr(gpu_selftest, "run_all", partial(gpu_selftest.run_all, emulate=True))
    monkeypatch.setattr(doctor, "_PROBES", doctor._PROBES[-2:])
    monkeypatch.setattr(doctor, "subprocess", types.SimpleNamespace(run=run_here))
    monkeypatch.setattr(local_gpu, "find", lambda _: None)
    assert [x.message for x in doctor._run_probes()] == ["none was found"]
    monkeypatch.setattr(local_gpu, "find", lambda _: local_gpu.LocalGpu("sm_90", 114, 232448))
    gpu, kernels = doctor._run_probes()
    assert gpu.message.startswith("cuda:sm_90, 114 m") and kernels.severity.name == "ERROR"
    assert re.match(r"right: the largest.*\nwrong: FAILED: output 0 of call 0", kernels.message)
