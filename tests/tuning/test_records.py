import dataclasses
import json
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import tessera_tvm as tessera
from tessera_tvm import autotune
from tessera_tvm.base import tuning_records as store
from tessera_tvm.base.tuning_records import Key, TrialResult, TuningRecord
from tessera_tvm.errors import AutotuneError
from tessera_tvm.tuning.api import make_tuner
from tests.tuning.kit import WEIGHT, X, layer

KEY = Key("matmul", "1x2x3x4", "float32", "cpu:test")


def keep(**changes):
    (task,) = make_tuner(layer()).tasks
    store.save([TuningRecord(task.key, TrialResult(task.default | changes, 0.5))])
    return task.key


def test_a_record_repacks_the_weights_of_later_compiles():
    before = tessera.compile(layer())
    keep(vectors=1, rows=5, tiles=3, panels=2, passes=2)
    after = tessera.compile(layer())
    assert "vectors=1" in after.inspect("schedule") and "tuned: 2.00" in after.inspect("schedule")
    np.testing.assert_array_equal(after(X), before(X))
    assert "tuned" not in tessera.compile(layer(), disabled_passes=["tuned_plans"]).inspect(
        "schedule"
    )


@pytest.mark.parametrize("changes", [{"rows": 0}, {"lanes": 3}, {"tiles": "many"}, {"other": 1}])
def test_a_plan_that_does_not_fit_is_skipped(changes, caplog):
    keep(**changes, vectors=1)
    model = tessera.compile(layer())
    assert "does not fit the kernel" in caplog.text and "tuned" not in model.inspect("schedule")
    np.testing.assert_allclose(model(X), np.maximum(X @ WEIGHT, 0), atol=1e-4)


@pytest.mark.parametrize(
    "damage", [lambda x: x[:90], lambda x: x.replace("0.5", "0.4"), lambda x: "[]", lambda x: ""]
)
def test_a_damaged_record_is_skipped_and_can_be_replaced(damage, records, caplog):
    path = records / keep().file_name
    path.write_text(damage(path.read_text()))
    assert "tuned" not in tessera.import_model(layer()).lower("schedule")
    assert f"skipping the tuning record {path}" in caplog.text
    keep()
    assert "tuned" in tessera.import_model(layer()).lower("schedule")


def test_a_later_releases_record_is_left_alone(records, caplog):
    (records / KEY.file_name).write_text(text := json.dumps({"format": store.FORMAT, "version": 2}))
    store.save([TuningRecord(KEY)])
    assert store.find(KEY) is None and "version 2" in caplog.text
    assert (records / KEY.file_name).read_text() == text


def test_version_1_opens():
    assert autotune.merge(Path(__file__).with_name("records-v1.json")) == 1
    assert store.find(KEY) == TuningRecord(
        KEY, TrialResult({"rows": 2}, 0.9), (TrialResult({"rows": 3}, None, True, "E_CRASH"),)
    )


def _write_many(number):
    for n in range(20):
        store.save([TuningRecord(KEY, trials=(TrialResult({"writer": number, "n": n}, 1.0),))])


def _die_while_writing():
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    store.save([TuningRecord(KEY, TrialResult({}, 0.1))])


def test_writers_lose_nothing_and_a_kill_damages_nothing(records):
    fork = multiprocessing.get_context("fork")
    writers = [fork.Process(target=_write_many, args=(n,)) for n in range(4)]
    writers.insert(2, killed := fork.Process(target=_die_while_writing))
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert killed.exitcode == -signal.SIGKILL
    assert (len(store.find(KEY).trials), store.find(KEY).kept) == (80, None)
    (records / "notes.json").write_text("the user's own")
    assert autotune.clear() == 1
    assert {path.name for path in records.iterdir()} == {"lock", "notes.json"}


def test_the_mark_of_opt_level_3_is_stored_as_settled(records):
    store.save([TuningRecord(KEY, quick_tuned=True)])
    stored = json.loads((records / KEY.file_name).read_text())["record"]
    assert list(stored) == list(autotune.records()[0]) == ["key", "kept", "trials", "settled"]
    assert stored["settled"] and store.find(KEY).was_tuned


def test_export_and_merge(tmp_path):
    measured, guessed = TrialResult({"rows": 1}, 0.7), TrialResult({"rows": 1}, 0.2, measured=False)
    store.save(
        [TuningRecord(KEY, trials=(guessed,)), TuningRecord(dataclasses.replace(KEY, mesh="tp=2"))]
    )
    assert autotune.export(tmp_path / "all.json") == autotune.clear() == 2
    store.save([TuningRecord(KEY, measured, (measured,))])
    assert autotune.merge(tmp_path / "all.json") == len(autotune.records()) == 2
    assert store.find(KEY) == TuningRecord(KEY, measured, (measured,))


def test_trials_at_other_sizes_are_kept_apart():
    trials = TrialResult({"rows": 1}, 0.7, sizes="8"), TrialResult({"rows": 1}, 1.2, sizes="512")
    store.save([*(TuningRecord(KEY, trials=(trial,)) for trial in trials), TuningRecord(KEY)])
    assert store.find(KEY).trials == trials


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("not records")
    monkeypatch.setenv("TESSERA_CACHE_DIR", str(tmp_path / "file" / "cache"))
    for action in (
        lambda: tessera.tune(layer(), budget=1),
        lambda: autotune.merge(tmp_path / "file"),
    ):
        with pytest.raises(AutotuneError, match="TESSERA_CACHE_DIR") as caught:
            action()
        assert caught.value.code == "E_CACHE_IO"
    assert tessera.compile(layer(), opt_level=3)(X).shape == (96, 384)
