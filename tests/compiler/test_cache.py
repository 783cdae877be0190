import os

import numpy as np
from tvm.relax import const
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.passes.target import cache
from tessera_tvm.passes.target.units import Unit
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
        cache.store(key, bytes(100))
        os.utime(records / "kernels" / key, (age, age))
    assert cache.find("a" * 64)
    cache.prune(300)
    assert sorted(path.name[0] for path in (records / "kernels").iterdir()) == ["a", "c"]
