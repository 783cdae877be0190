import os
from pathlib import Path

import numpy as np
from tvm.relax import const
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.base import cache
from tessera_tvm.codegen.llvm_unit import LlvmUnit
from tests.relax_kit import module_of, noise

X = noise(9, 20)


def layer(weight, factor=2.0):
    return module_of(lambda x: R.matmul(x, const(weight)) * const(factor), X)


def test_only_what_changed_is_compiled_again(monkeypatch, records, caplog):
    compiled, original = [], LlvmUnit._compile
    monkeypatch.setattr(LlvmUnit, "_compile", lambda unit: compiled.append(unit) or original(unit))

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


def test_the_least_recently_used_entry_is_evicted(tmp_path):
    store = cache.DiskCache(lambda: tmp_path, max_bytes=350)
    for age, letter in enumerate("abc"):
        store.store(letter * 64, lambda file: file.write(bytes(100)))
        os.utime(tmp_path / (letter * 64), (age, age))
    assert store.find("a" * 64, Path.read_bytes)
    store.store("d" * 64, lambda file: file.write(bytes(100)))
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["a", "c", "d"]


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    store = cache.DiskCache(lambda: tmp_path / "file", max_bytes=350)
    store.store("a" * 64, lambda file: file.write(bytes(100)))
    assert store.find("a" * 64, Path.read_bytes) is None


def test_keys_cover_every_source_file_even_behind_a_link(tmp_path, monkeypatch):
    """`passes/` and `schedules/` are links, and the runtime has files of several kinds."""
    for folder in ("package", "outside"):
        (tmp_path / folder).mkdir()
    (tmp_path / "package/schedules").symlink_to(tmp_path / "outside")
    monkeypatch.setattr(cache, "PACKAGE", tmp_path / "package")
    monkeypatch.setattr(cache, "compiler_version", cache.compiler_version.__wrapped__)
    keys = {cache.cache_key("model")}
    for name in ("outside/emitter.py", "package/pool.c", "package/errors.def"):
        (tmp_path / name).write_text("changed")
        keys.add(cache.cache_key("model"))
    assert len(keys) == 4
