import dataclasses
import re

import pytest
import torch
from tvm import relax
from tvm.relax import op as R
from tvm.script import tirx as T

import tessera_tvm as tessera
from tessera_tvm import autotune, graph, op
from tessera_tvm.base import tuning_records as store
from tessera_tvm.base.tuning_records import Key, TrialResult, TuningRecord
from tessera_tvm.tuning.api import make_tuner
from tessera_tvm.tuning.scheduler import TaskScheduler
from tessera_tvm.tuning.searches import PlanRounds
from tests.family_kit import patch_family
from tests.relax_kit import module_of, noise
from tests.tuning.kit import layer, slow_down_default

KEY = Key("matmul", "1x2x3x4", "float32", "cpu:test")


def listed(tuner):
    names = {name for row in tuner.report.rows for name in row.kernels}
    assert names == {site.kernel for site in tuner.artifact.sites}
    document = tuner.report.document()
    assert all(name in str(document) and name in document._repr_html_() for name in names)
    return str(document)


def test_no_kernel_is_cut_from_a_long_table():
    inputs = [noise(3, n) for n in range(2, 16)]
    tuner = make_tuner(module_of(lambda *xs: relax.Tuple([*map(R.negative, xs)]), *inputs))
    assert len(tuner.report.rows) == 14 and listed(tuner).count("negative_") >= 14


def test_kernels_after_a_size_that_depends_on_the_data():
    weight = torch.randn(64, 64)
    tuner = make_tuner(lambda x: x[x[:, 0] > 0] @ weight, (torch.randn(32, 64),))
    text = listed(tuner)
    assert any("matmul" in task.kernels[0] for task in tuner.tasks)
    assert "candidates are timed with it at 256" in text and "cannot be tuned" in text


def test_a_branch_that_is_not_taken_and_a_search_that_finds_nothing(monkeypatch, capsys):
    def branching(x):
        return torch.cond(x.sum() > 1e9, torch.tanh, torch.sin, (x,))

    monkeypatch.setattr(PlanRounds, "run", lambda *_: [])
    tessera.tune(branching, (torch.randn(32, 64),), budget=60, verbose=True)
    remarks = capsys.readouterr().err
    assert re.search(r"tanh_\d+: did not run", remarks) and "finds no other plan" in remarks


def test_a_tile_that_was_asked_for_is_not_tuned():
    def square(x):
        return op.matmul(x, x.T, tile_shape=(32, 64, 32))

    program = tessera.import_model(graph.module(square), (op.tensor((512, 256)),))
    assert "cannot be tuned: the tile" in listed(make_tuner(program))


def test_a_disabled_plan_is_said():
    tuner = make_tuner(layer(), disabled_passes=["plan_matmul"])
    assert not tuner.tasks and "cannot be tuned: plan_matmul is disabled" in listed(tuner)


@T.prim_func(private=True)
def _plain(a: T.Buffer((64, 64), "float32"), b: T.Buffer((64, 64), "float32")):
    for i, j in T.grid(64, 64):
        b[i, j] = a[i, j] + a[j, i]


def test_a_dominant_kernel_that_cannot_be_tuned_is_timed_and_warned_of(caplog, capsys):
    blocks, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([64, 64], "float32"))
    with blocks.function("main", [x]):
        blocks.emit_func_output(relax.call_tir(blocks.add_func(_plain, "mirror"), [x], x.ty))
    tessera.tune(blocks.get(), budget=1, verbose=True)
    assert "100.0% of the time" in caplog.text and "mirror, which cannot be tuned" in caplog.text
    assert "before ms" in (table := capsys.readouterr().err) and "plain loops" in table


def test_a_kernel_whose_candidates_all_fail_is_warned_of():
    report = make_tuner(layer()).report
    assert not report.warning()
    failed = [TrialResult({}, note="E_TIMEOUT: too slow")]
    report.rows = [dataclasses.replace(row, trials=failed) for row in report.rows]
    assert "no candidate that works" in report.warning() and "too slow" in report.table()


@pytest.mark.extended
def test_a_kept_plan_that_a_later_default_beats_is_withdrawn(monkeypatch, tmp_path, capsys):
    with monkeypatch.context() as earlier:
        slow_down_default(earlier)
        (task,) = make_tuner(layer()).tasks
        store.save([TuningRecord(task.key, TrialResult(task.default, 0.5))])
        emit = task.implementation.emit
    autotune.export(tmp_path / "old.json")
    patch_family(monkeypatch, "matmul", emit=emit)
    monkeypatch.setattr(TaskScheduler, "run", lambda *_: None)
    assert "tuned" in tessera.import_model(layer()).lower("schedule")
    assert "tuned" not in tessera.tune(layer(), budget=1, verbose=True).inspect("schedule")
    assert "withdrawn" in capsys.readouterr().err
    autotune.merge(tmp_path / "old.json")
    assert "tuned" not in tessera.import_model(layer()).lower("schedule")


def test_merging_in_any_order_brings_back_no_plan_unless_it_won_again():
    first, second = TrialResult({"rows": 1}, 0.7), TrialResult({"rows": 2}, 0.6)
    old = TuningRecord(KEY, first, kept_at=0)  # as an earlier release wrote it
    replaced = old.keeping(second)
    withdrawn = replaced.without(second)
    again = withdrawn.keeping(first)
    history = [store.decode(store.encode(x)) for x in (old, replaced, withdrawn, again)]
    for n, expected in enumerate((first, second, None, first)):
        for earlier in history[:n]:
            assert history[n].merged(earlier).kept == earlier.merged(history[n]).kept == expected
