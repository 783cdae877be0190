"""Saving and loading."""

import dataclasses
import mmap
import platform
import subprocess
import sys

import numpy as np
import pytest

from tessera_tvm.errors import ArtifactError
from tessera_tvm.runtime import container, host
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


def test_a_failed_save_leaves_the_old_file(artifact, path):
    before = path.read_bytes()
    with pytest.raises(KeyError):
        CompiledModel(dataclasses.replace(artifact, ir={}.__getitem__)).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_any_truncation_or_flipped_bit_is_noticed(path):
    good = path.read_bytes()
    for place in [*range(40), *range(40, len(good), 1009), len(good) - 1]:
        flipped = bytearray(good)
        flipped[place] ^= 1
        for contents in (good[:place], flipped):
            path.write_bytes(contents)
            with pytest.raises(ArtifactError):
                load(path)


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
