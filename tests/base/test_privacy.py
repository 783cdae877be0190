"""Caches and dumps are private, and the user's own folders keep their modes."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import tessera_tvm as tessera
from tessera_tvm.base import dumps, privacy, tuning_records
from tessera_tvm.caching import writer
from tessera_tvm.errors import AutotuneError, OptionError, TesseraError

SAMPLE = Path(__file__).parents[1] / "runtime/samples/version1.tessera"


@pytest.fixture(autouse=True)
def open_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0)
    yield
    os.umask(before)


def open_to_others(root):
    return {str(x.relative_to(root)) for x in root.rglob("*") if x.stat().st_mode & 0o077}


def create(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_new_caches_are_private(tmp_path, monkeypatch):
    monkeypatch.setenv("TESSERA_CACHE_DIR", "new/cache")
    chain = " ".join(f"x{n + 1} = Tanh(x{n})" for n in range(70))
    header = '<ir_version: 9, opset_import: ["": 18]> net (float[4] x0) => (float[4] x70)'
    tessera.compile(onnx.parser.parse_model(f"{header} {{ {chain} }}"), opt_level=1)
    writer.wait()
    tuning_records.save(
        [tuning_records.TuningRecord(tuning_records.Key("matmul", "1x1x1", "float32", "any"))]
    )
    for pattern in ("models/*", "kernels/*", "*.json"):
        assert list(tmp_path.glob(f"new/cache/{pattern}"))
    assert not open_to_others(tmp_path)


def test_an_old_cache_at_home_becomes_private(tmp_path, monkeypatch):
    monkeypatch.delenv("TESSERA_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    create(tmp_path / ".tessera", f"models/{'a' * 32}.blob", f"autotune/{'b' * 32}.json")
    privacy.restrict_caches()
    assert not open_to_others(tmp_path)


def test_in_a_folder_of_the_users_only_our_files_change(tmp_path, monkeypatch):
    monkeypatch.setenv("TESSERA_CACHE_DIR", "shared")
    ours = f"models/{'a' * 64}", f"kernels/{'a' * 64}", f"{'b' * 32}.json"
    create(tmp_path / "shared", *ours, "models/mine.onnx", "notes")
    tuning_records.save(())
    theirs = {"shared", "shared/models", "shared/models/mine.onnx", "shared/notes"}
    assert open_to_others(tmp_path) == theirs


@pytest.mark.parametrize("root", ["tessera-debug", "mine"])
def test_dumps_are_private(tmp_path, monkeypatch, root):
    monkeypatch.setenv("TESSERA_DUMP_STATE", "1")
    monkeypatch.setenv("TESSERA_DEBUG_DIR", root)
    os.mkdir(root)
    for _ in range(2):
        for earlier in (tmp_path / root).iterdir():
            earlier.chmod(0o755)
        with pytest.raises(TesseraError, match="replay it"):
            tessera.load(SAMPLE)(np.array([9]))
    assert len(list(tmp_path.glob("*/*/model.tessera"))) == 2
    assert open_to_others(tmp_path) == {root} - {"tessera-debug"}


def test_a_dump_spares_the_users_folder_and_files(tmp_path):
    os.mkdir("empty")
    for name in ("empty", "new"):
        with dumps.new_folder(name) as folder:
            dumps.write(folder, "model.onnx", [np.ones(2)], {}, {})
    assert open_to_others(tmp_path) == {"empty"}
    dumps.check_destination("new")
    (tmp_path / "new/dump.json").write_text('{"rows": []}')
    with pytest.raises(OptionError, match="exists already"):
        dumps.check_destination("new")


def test_a_pointer_in_place_of_records_or_a_dump_is_named(tmp_path):
    (tmp_path / "dump.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(AutotuneError, match="git lfs pull"):
        tuning_records.merge("dump.json")
    with pytest.raises(TesseraError, match="git lfs pull"):
        dumps.read(tmp_path)
