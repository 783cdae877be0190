"""The cache holds each weight once, keeps what is in use, and survives whatever interrupts it."""

import errno
import itertools
import os
import shutil
import signal
import threading

import numpy as np
import pytest

import tessera_tvm as tessera
from tessera_tvm.base import config
from tessera_tvm.base.isolation import _fork
from tessera_tvm.caching import entries, lookup, store
from tessera_tvm.codegen.llvm_unit import LlvmUnit
from tests.caching.kit import X, expected, save, stored_files, weights

MATRIX_BYTES = 160 * 160 * 4


def stored_matrices():
    return sum(MATRIX_BYTES <= x.stat().st_size < 1.2 * MATRIX_BYTES for x in stored_files())


def is_right(model, *matrices):
    return np.allclose(model(X), expected(*matrices), rtol=1e-4, atol=1e-4)


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "net.onnx", *weights())


def in_child(action):
    """Starts `action` in a forked process, which exits with 0 if it returns True."""
    if not (child := _fork()):
        try:
            os._exit(0 if action() else 1)
        finally:
            os._exit(2)
    return child


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_checkpoint_adds_only_what_changed(compiled, file, tmp_path, monkeypatch):
    first, second = weights()
    compiled(file)
    before = stored_files("*.blob")
    with monkeypatch.context() as patch:
        patch.setattr(LlvmUnit, "_compile", None)  # so LLVM cannot run
        assert is_right(compiled(save(tmp_path / "tuned.onnx", first, -second)), first, -second)
    sizes = sorted(x.stat().st_size for x in stored_files("*.blob") - before)
    assert len(sizes) == 2 and sizes[0] < MATRIX_BYTES <= sizes[1]  # the IR, and one matrix
    assert stored_matrices() == 3
    for rows in (64, 128):
        compiled(save(tmp_path / f"{rows}.onnx", first, second, rows))
    assert stored_matrices() == 3


@pytest.mark.parametrize("harm", ["flip", "truncate", "delete"])
def test_any_damaged_file_is_replaced(compiled, file, harm):
    compiled(file)
    for path in stored_files():
        if not path.exists():
            continue
        contents = bytearray(path.read_bytes() or b"?")
        contents[-1] ^= 1
        path.write_bytes(contents if harm == "flip" else contents[:-2])
        if harm == "delete":
            path.unlink()
        assert is_right(compiled(file), *weights())
        assert not compiled(file).is_new


def test_models_in_use_outlast_those_compiled_once(compiled, file, tmp_path, monkeypatch):
    compiled(file)
    size = sum(x.stat().st_size for x in stored_files())
    monkeypatch.setenv("TESSERA_CACHE_GB", f"{2.5 * size / 2**30:.9f}")
    assert not compiled(file).is_new
    for seed in range(1, 6):
        compiled(last := save(tmp_path / f"{seed}.onnx", *weights(seed)))
    assert sum(x.stat().st_size for x in stored_files()) <= config.cache_bytes()
    assert [compiled(x).is_new for x in (file, last, tmp_path / "1.onnx")] == [False, False, True]


def test_new_models_that_take_turns_get_into_a_full_cache(compiled, tmp_path, monkeypatch):
    files = [save(tmp_path / f"{seed}.onnx", *weights(seed)) for seed in range(4)]
    for file in files[:2] * 2:
        compiled(file)
    size = sum(x.stat().st_size for x in stored_files())
    monkeypatch.setenv("TESSERA_CACHE_GB", f"{1.1 * size / 2**30:.9f}")
    for file in files[2:] * 2:
        compiled(file)
    assert [compiled(file).is_new for file in files[2:]] == [False, False]


def test_a_model_that_would_flush_the_cache_is_left_out(compiled, file, monkeypatch, caplog):
    monkeypatch.setenv("TESSERA_CACHE_GB", "0.0003")
    assert is_right(compiled(file), *weights())
    assert "over half of the cache" in caplog.text and not stored_files("*.blob")
    monkeypatch.setenv("TESSERA_CACHE_GB", "lots")
    with pytest.raises(tessera.errors.OptionError, match="TESSERA_CACHE_GB"):
        compiled(file)


def interrupt_write(patch, number, interruption):
    """Calls `interruption` when half of the cache's file of this number has been written."""
    numbers, original = itertools.count(), store.Store._write

    def write(self, name, pieces):
        def halves():
            whole = b"".join(pieces)
            yield whole[: len(whole) // 2]
            interruption()
            yield whole[len(whole) // 2 :]

        original(self, name, halves() if next(numbers) == number else pieces)

    patch.setattr(store.Store, "_write", write)


def test_a_kill_during_any_write_leaves_the_cache_sound(compiled, file, monkeypatch):
    def killed_at(number):
        interrupt_write(monkeypatch, number, lambda: os.kill(os.getpid(), signal.SIGKILL))
        return tessera.compile(file)

    compiled(file)
    count = len(stored_files())
    for number in range(count):
        for path in stored_files():
            path.unlink()
        assert status_of(in_child(lambda number=number: killed_at(number))) == -signal.SIGKILL
        assert len(stored_files()) <= number
        assert is_right(compiled(file), *weights()) and not compiled(file).is_new


def test_a_full_disk_is_no_error_and_gets_its_room_back(compiled, file, monkeypatch, caplog):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        interrupt_write(patch, 6, fail)
        assert is_right(compiled(file), *weights())
    assert "No space left" in caplog.text and not stored_files("*.blob")
    assert [compiled(file).is_new for _ in range(2)] == [True, False]


def test_processes_that_evict_each_other_get_right_answers(compiled, tmp_path, monkeypatch):
    files = [save(tmp_path / f"{seed}.onnx", *weights(seed)) for seed in range(3)]
    compiled(files[0])
    monkeypatch.setenv("TESSERA_CACHE_GB", "0.0005")

    def work(seeds):
        return all(is_right(tessera.compile(files[n]), *weights(n)) for n in seeds * 3)

    children = [in_child(lambda x=x: work(x)) for x in ([0, 1, 1, 2], [1, 0, 2, 2])]
    assert list(map(status_of, children)) == [0, 0]


def test_the_folder_can_be_deleted_while_a_model_is_written(compiled, file, monkeypatch):
    def delete():
        assert not stored_files("*.blob")
        shutil.rmtree(config.model_folder())

    interrupt_write(monkeypatch, 6, delete)
    assert is_right(compiled(file), *weights()) and not config.model_folder().exists()


def test_a_large_model_is_written_after_compile_returns(compiled, file, monkeypatch):
    returned, original = threading.Event(), entries.write
    monkeypatch.setattr(lookup, "_QUICK_BYTES", 0)
    monkeypatch.setattr(entries, "write", lambda *x: returned.wait(60) and original(*x))
    assert is_right(compiled(file), *weights())
    assert not list(config.model_folder().glob("*.blob"))
    returned.set()
    assert not compiled(file).is_new
