"""Saving and loading."""

import dataclasses
import errno
import mmap
import os
import platform
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tessera_tvm.errors import ArtifactError, OptionError
from tessera_tvm.runtime import container, host, snapshots
from tessera_tvm.runtime.artifact import Machine
from tessera_tvm.runtime.model import CompiledModel, load

X = np.arange(4, dtype=np.float32)


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "a model.tessera")
    return tmp_path / "a model.tessera"


def test_a_loaded_model_is_the_saved_one(artifact, path):
    loaded = container.read(path)
    for name in ("name", "signature", "library", "arena_bytes", "sites", "machine"):
        assert getattr(loaded, name) == getattr(artifact, name)
    assert loaded.weights.ctypes.data % mmap.PAGESIZE == 0
    assert not loaded.weights.flags.owndata
    assert loaded.ir("target") == "target IR"
    np.testing.assert_array_equal(load(path)(X, 0)[0], 3 * X)


def test_saving_over_a_loaded_file_is_safe(artifact, path):
    old = load(path)
    old.save(path)
    weights = np.array([5], np.float32).view(np.uint8)
    CompiledModel(dataclasses.replace(artifact, weights=weights)).save(path)
    np.testing.assert_array_equal(old(X, 0)[0], 3 * X)
    np.testing.assert_array_equal(load(path)(X, 0)[0], 5 * X)


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("left", [0, 1], ids=["truncated", "overwritten"])
def test_writing_into_a_loaded_file_changes_nothing(samples, tmp_path, version, left):
    path = shutil.copyfile(samples[version], tmp_path / "live")
    load(path).save(tmp_path / "before")
    model = load(path)
    path.write_bytes(b"\x7f" * path.stat().st_size * left)
    assert model(np.array([2, 0, 1]))[0].tolist() == [4, 0, 2]
    model.save(tmp_path / "after")  # which reads the IR and every variant
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


def test_variants_load_without_a_temporary_folder(samples, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/no such folder")
    assert load(samples[3])(np.array([2, 1]))[0].tolist() == [4, 2]


@pytest.mark.parametrize(("change", "words"), [(b"", "truncated"), (b"\1" * 70_000, "damaged")])
def test_a_file_that_changes_during_the_load_is_refused(path, monkeypatch, change, words):
    copy = snapshots.in_memory

    def overtaken(*arguments):
        path.write_bytes(path.read_bytes()[:1000] + change)
        return copy(*arguments)

    monkeypatch.setattr(snapshots, "in_memory", overtaken)
    with pytest.raises(ArtifactError, match=words):
        load(path)


def test_the_file_is_mapped_only_on_request(path):
    for shared in (False, True):
        model = load(path, mmap=shared)
        np.testing.assert_array_equal(model(X, 0)[0], 3 * X)
        with open("/proc/self/maps") as maps:
            assert (str(path) in maps.read()) == shared
    with pytest.raises(OptionError, match="mmap"):
        load(path, mmap="no")


def test_a_file_larger_than_memory_is_refused_but_can_be_mapped(path, monkeypatch):
    monkeypatch.setattr("tessera_tvm.base.config.free_memory", lambda: 1000)
    with pytest.raises(ArtifactError, match=r"(?s)E_OOM.*mmap=True"):
        load(path)
    np.testing.assert_array_equal(load(path, mmap=True)(X, 0)[0], 3 * X)


def test_a_failed_save_leaves_the_old_file(artifact, path):
    before = path.read_bytes()
    with pytest.raises(KeyError):
        CompiledModel(dataclasses.replace(artifact, ir={}.__getitem__)).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_save_that_is_cut_short_leaves_the_old_file(path, bare_python, fault):
    script = """
import resource, signal, sys, tessera_tvm
model, fault = tessera_tvm.load(sys.argv[1]), sys.argv[2]
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "kill" else signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
model.save(sys.argv[1])
"""
    before, inode = path.read_bytes(), path.stat().st_ino
    result = subprocess.run([*bare_python, "-B", "-c", script, path, fault], capture_output=True)
    if fault == "kill":
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert f"E_ARTIFACT_IO: cannot write {path}".encode() in result.stderr
    assert (path.read_bytes(), path.stat().st_ino) == (before, inode)
    if fault != "kill" or has_nameless_files(path.parent):
        assert list(path.parent.iterdir()) == [path]


def has_nameless_files(folder):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_RDWR))
    except OSError:
        return False
    return True


@pytest.mark.parametrize("lacking", [None, "open", "link"])
def test_a_private_file_stays_private_on_any_file_system(model, path, monkeypatch, lacking):
    real_open = os.open

    def refuse(source, flags, *args, **kwargs):
        if lacking == "open" and flags & os.O_TMPFILE != os.O_TMPFILE:
            return real_open(source, flags, *args, **kwargs)
        raise OSError(errno.EOPNOTSUPP, "not supported")

    before = path.read_bytes()
    path.write_bytes(b"old")
    path.chmod(0o600)
    with monkeypatch.context() as patch:
        if lacking:
            patch.setattr(os, lacking, refuse)
        model.save(path)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (before, 0o600)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", [None, 3, "a\0b"])
def test_what_is_no_path_is_refused(model, name):
    for action in (load, model.save):
        with pytest.raises(OptionError, match="is not a path"):
            action(name)


def test_a_wrong_file_is_explained(model, path, tmp_path):
    good = path.read_bytes()
    for contents, message in [
        (b"\x08\x0a\x12\x07pytorch", "not a Tessera artifact"),
        (good[:8] + b"\x63" + good[9:], "format version 99"),
        (good[:-1], "truncated"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ArtifactError, match=message):
            load(path)
    for place, message in [(tmp_path / "no" / "file", "No such file"), (tmp_path, "not a regular")]:
        for action in (load, model.save):
            with pytest.raises(ArtifactError, match=message):
                action(place)


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        (Machine("sparc", "sparc64-linux-gnu", ()), "not sparc64"),
        (Machine("new", f"{platform.machine()}-linux-gnu", ("avx2", "sve")), "lacks sve"),
    ],
)
def test_a_model_for_another_machine_saves_but_does_not_run(
    artifact, tmp_path, monkeypatch, machine, message
):
    monkeypatch.setattr(host, "_cpu_flags", lambda: {"avx2"})
    CompiledModel(dataclasses.replace(artifact, machine=machine)).save(tmp_path / "m")
    model = load(tmp_path / "m")
    assert "graph" in model.inspect()
    with pytest.raises(ArtifactError, match=message):
        model(X, 0)


def test_an_artifact_needs_no_framework_and_no_compiler(path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "tvm", "tvm_ffi", "onnx", "ml_dtypes"]))
import numpy, tessera_tvm
from tessera_tvm.cli import main
print(tessera_tvm.load(sys.argv[1])(numpy.ones(2, "float32"), 0)[0])
sys.exit(main(["run", sys.argv[1], "--shape", "x=5", "--input", "mode=" + sys.argv[2]]))
"""
    np.save(path.with_name("mode.npy"), np.int64(0))
    command = [sys.executable, "-c", script, path, path.with_name("mode.npy")]
    printed = subprocess.check_output(command, env={"PATH": ""}, text=True)
    assert printed.startswith("[3. 3.]")
    assert "y: float32[5]" in printed
