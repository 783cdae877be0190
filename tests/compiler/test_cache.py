import os

import numpy as np
import pytest
import torch
from tvm.relax import const
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.codegen import object_cache
from tessera_tvm.codegen.llvm_unit import Unit
from tessera_tvm.compiler import cache as models
from tests.relax_kit import module_of, noise

X = noise(9, 20)


def layer(weight, factor=2.0):
    return module_of(lambda x: R.matmul(x, const(weight)) * const(factor), X)


def test_only_what_changed_is_compiled_again(monkeypatch, records, caplog):
    compiled, original = [], Unit._compile
    monkeypatch.setattr(Unit, "_compile", lambda unit: compiled.append(unit) or original(unit))

    def count(weight, factor=2.0, **options):
        compiled.clear()
        model = tessera.compile(layer(weight, factor), **options)
        np.testing.assert_allclose(model(X), X @ weight * factor, rtol=1e-4, atol=1e-4)
        assert "kernel_matmul" in model.inspect("target")
        return len(compiled)

    assert count(noise(20, 30)) == 2  # a kernel, and the host function
    assert count(noise(20, 30, seed=1)) == 0
    assert count(noise(20, 30), np.nextafter(np.float32(2), 3).item()) == 2
    assert count(noise(20, 30), target="cpu:x86-64-v2") == 2
    for path in (records / "kernels").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert count(noise(20, 30)) == 2 and "damaged" in caplog.text
    for variable in ("TESSERA_KERNEL_ASSERT", "TESSERA_DISABLE_CACHE"):
        monkeypatch.setenv(variable, "1")
        assert count(noise(20, 30)) == 2


def test_the_least_used_go_first(records):
    for age, key in enumerate(("a" * 64, "b" * 64, "c" * 64)):
        object_cache.store(key, bytes(100))
        os.utime(records / "kernels" / key, (age, age))
    assert object_cache.find("a" * 64)
    object_cache.prune(records / "kernels", 300)
    assert sorted(path.name[0] for path in (records / "kernels").iterdir()) == ["a", "c"]


class Deep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(9, 8)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(24)))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        return {"y": self.layers(self.table(ids)) + self.calls}


@torch.no_grad()
def test_a_whole_model_is_kept(monkeypatch, records, caplog):
    lowered, original = [], models.assemble
    monkeypatch.setattr(models, "assemble", lambda x: lowered.append(x) or original(x))
    net, ids = Deep().eval(), torch.arange(5)

    def is_new(**options):
        lowered.clear()
        model = tessera.compile(net, (ids,), **options)
        for _ in range(2):
            torch.testing.assert_close(model(ids), net(ids))
        net.calls.zero_()
        return bool(lowered), model

    (first, cold), (second, cached) = is_new(), is_new()
    assert (first, second) == (True, False)
    for level in ("graph", "schedule", "tile", "target"):
        assert str(cached.inspect(level)) == str(cold.inspect(level))
    with pytest.raises(tessera.errors.RuntimeError, match=r"test_cache\.py"):
        cached(ids + 5)

    net.layers[-1].bias[0] += 1
    assert [is_new()[0], is_new()[0]] == [True, False]
    assert is_new(guards=False)[0] and is_new(disabled_passes=["fuse"])[0]
    for path in (records / "models").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert is_new()[0] and "damaged" in caplog.text
    tessera.tune(net, (ids,), budget=1)
    net.calls.zero_()
    assert is_new()[0]
