"""MetaSchedule's search on TIR kernels: its candidates are right, on every target and size."""

import dataclasses
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx, topi

import tessera_tvm as tessera
from tessera_tvm import autotune
from tessera_tvm.base.target import resolve
from tessera_tvm.base.tuning_records import TrialResult
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.schedules.common import blocks, traces
from tessera_tvm.tuning import estimates
from tessera_tvm.tuning.api import make_tuner
from tessera_tvm.tuning.baseline import Baseline
from tessera_tvm.tuning.inputs import TuningInputs
from tessera_tvm.tuning.measurement.measure import _random
from tessera_tvm.tuning.measurement.results import Measurement
from tessera_tvm.tuning.metaschedule import extensions
from tessera_tvm.tuning.metaschedule.context import describe
from tessera_tvm.tuning.metaschedule.rules import SearchSpace
from tessera_tvm.tuning.metaschedule.search import TraceSearch, _as_json, _with_producers_at
from tessera_tvm.tuning.operands import integer_ranges
from tests.relax_kit import noise
from tests.tuning.kit import after_trials

N = tirx.Var("n", "int64")


@pytest.fixture(autouse=True)
def the_search_repeats(monkeypatch):
    """MetaSchedule's threads race for random numbers, and its untrained model draws NumPy's."""
    one_core = SimpleNamespace(usable_cores=lambda: 1)
    monkeypatch.setattr("tessera_tvm.tuning.metaschedule.search.config", one_core)
    np.random.seed(0)


def distances(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    shape = a.shape[0], b.shape[0]
    return te.compute(shape, lambda i, j: te.sum(te.abs(a[i, k] - b[j, k]), k), "distances")


def convolution(x, w):
    return topi.nn.relu(topi.nn.conv2d_nchw(x, w, 1, 1, 1))


def squares_then_sums(a, b):
    squares, k = topi.multiply(a, a), te.reduce_axis((0, a.shape[1]), "k")
    shape = a.shape[0], b.shape[1]
    return te.compute(shape, lambda i, j: te.sum(squares[i, k] + b[k, j], k), "sums")


def calling(define, *shapes, dtype="float32"):
    builder = relax.BlockBuilder()
    inputs = [relax.Var(f"x{n}", relax.TensorType(x, dtype)) for n, x in enumerate(shapes)]
    with builder.function("main", inputs):
        builder.emit_func_output(builder.emit_te(define, *inputs))
    return builder.get()


def compiled_with(tuner, plan):
    return tessera.CompiledModel(assemble(tuner.lower(lambda key: (TrialResult(plan), "stable"))))


def traced(plans):
    return [plan for plan in plans if plan["trace"]]


def evolved(task, count):
    """Returns plans from the evolutionary search itself, rather than from its seeds."""
    search = TraceSearch(task, (), count)
    search._seeds = iter(())
    return traced(search.propose())


@pytest.mark.parametrize(
    ("define", "shapes"),
    [
        (distances, [(37, 19), (101, 19)]),
        pytest.param(convolution, [(1, 5, 9, 11), (21, 5, 3, 3)], marks=pytest.mark.extended),
        pytest.param(squares_then_sums, [(13, 24), (24, 50)], marks=pytest.mark.extended),
    ],
)
def test_register_tiles_that_do_not_divide_keep_the_bits(define, shapes, monkeypatch):
    monkeypatch.setenv("TESSERA_KERNEL_ASSERT", "1")
    module, inputs = calling(define, *shapes), [noise(*x) for x in shapes]
    tuner, expected = make_tuner(module), tessera.compile(module)(*inputs)
    search = TraceSearch(tuner.tasks[0], (), 9)
    plans = traced(search.propose())
    blocked = next(x for x in plans if '"SamplePerfectTile"' in x["trace"].split("Categorical")[0])
    for plan in (plans[0], blocked):
        model = compiled_with(tuner, plan)
        assert "T.vectorized" in model.inspect("tile")
        np.testing.assert_array_equal(model(*inputs), expected)


@pytest.mark.parametrize("reorder", [False, True])
def test_only_reorder_interleaves_the_axes_of_a_sum(reorder):
    def double_sums(a, b):
        r, s = (te.reduce_axis((0, 8), name) for name in "rs")
        return te.compute((8, 8), lambda i, j: te.sum(a[i, r, s] * b[j, r, s], [r, s]))

    module = calling(double_sums, (8, 8, 8), (8, 8, 8))
    (task,) = make_tuner(module, reorder=reorder).tasks
    orders = []
    for plan in evolved(task, 40):
        nests = extensions.reductions(blocks.apply_trace(task.function, plan["trace"]).body)
        orders += map(extensions.reduction_order, nests)
    assert orders and any(x != sorted(x) for x in orders) == reorder


def test_additions_run_as_fmas_with_the_same_bits():
    module, target = calling(distances, (8, 16), (32, 16)), "cpu:x86-64-v3"
    tuner, a, b = make_tuner(module, target=target), noise(8, 16), noise(32, 16)
    model = compiled_with(tuner, traced(TraceSearch(tuner.tasks[0], (), 1).propose())[0])
    untuned = tessera.CompiledModel(tuner.artifact)
    assert "\tvfm" in model.inspect("target") and "\tvfm" not in untuned.inspect("target")
    a[0, :3], b[0, :3], b[1, 0] = (np.inf, -0.0, 1e-42), (1, 0.0, 3e-42), np.nan
    np.testing.assert_array_equal(model(a, b), untuned(a, b))


def test_a_stencil_may_be_computed_in_strips():
    def blur(x):
        rows = te.compute((23, 40), lambda i, j: (x[i, j] + x[i, j + 1]) * 0.3, "rows")
        return te.compute((22, 40), lambda i, j: rows[i, j] + rows[i + 1, j], "blurred")

    tuner, x = make_tuner(calling(blur, (23, 41))), noise(23, 41)
    (task,) = tuner.tasks
    space = SearchSpace(task.function, task.options.target, False, 1)
    _, strips = space.stock_designs()
    schedule = space.finished(_with_producers_at(strips.trace, 0))
    assert isinstance(schedule.mod["main"].body.block.body, tirx.For)  # one nest holds both stages
    model = compiled_with(tuner, task.default | {"trace": _as_json(schedule.trace)})
    np.testing.assert_array_equal(model(x), tessera.CompiledModel(tuner.artifact)(x))


def test_a_slowed_baseline_does_not_make_a_candidate_look_fast():
    def timed(baseline, candidate):
        return Measurement([[baseline], [candidate]], [candidate / baseline])

    baseline = Baseline({"name": "default"})
    assert baseline.trial({"name": "fast"}, timed(100, 10)).ratio == 0.1
    assert baseline.plan == {"name": "fast"}
    assert [baseline.trial({}, timed(10, x)).ratio for x in (9, 20)] == [0.09, 0.2]
    assert baseline.was_disturbed(timed(50, 10)) and not baseline.was_disturbed(timed(11, 10))
    assert baseline.trial({}, timed(50, 10)).ratio > 0.08 and baseline.plan == {"name": "fast"}


def test_the_search_learns_from_stored_trials_and_does_not_repeat_them():
    (task,) = make_tuner(calling(distances, (32, 16), (64, 16))).tasks
    plans = traced(TraceSearch(task, (), 3).propose())
    stored = [TrialResult(plan, 0.1 * (n + 1)) for n, plan in enumerate(plans)]
    damaged = [TrialResult(task.default | {"trace": x}, 0.01) for x in ("[1]", "{", 7)]
    search = TraceSearch(task, [*stored, *damaged], 3)
    assert list(search.trials.values()) == stored
    assert search.cost_model.data_size == len(search.database) == 3
    assert search.cost_model.booster is not None
    assert (new := traced(search.propose())) and not any(plan in plans for plan in new)


@pytest.mark.parametrize("name", ["cuda:sm_90", "rocm:gfx942"])
def test_the_gpu_rules_know_the_real_limits(name):
    target = resolve(name, 1)
    limits = describe(target).attrs
    assert limits["thread_warp_size"] == target.warp == (64 if "rocm" in name else 32)
    assert limits["max_shared_memory_per_block"] == target.shared_bytes
    assert limits["max_threads_per_block"] == target.max_threads


@pytest.mark.parametrize(
    ("target", "define", "shapes"),
    [
        ("rocm:gfx942", distances, [(32, 24), (48, 24)]),
        pytest.param(
            "cuda:sm_90", convolution, [(1, 4, 8, 8), (8, 4, 3, 3)], marks=pytest.mark.extended
        ),
    ],
)
def test_gpu_schedules_with_shared_memory_are_right(target, define, shapes):
    module, inputs = calling(define, *shapes), [noise(*x) for x in shapes]
    tuner = make_tuner(module, target=target, emulate=True)
    expected = tessera.CompiledModel(tuner.artifact)(*inputs)
    for plan in (
        traced(TraceSearch(tuner.tasks[0], (), 1).propose()) + evolved(tuner.tasks[0], 4)[:1]
    ):
        assert "vthread.x" in plan["trace"]
        model = compiled_with(tuner, plan)
        assert "call.shared<" in model.inspect("target")
        np.testing.assert_array_equal(model(*inputs), expected)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"target": "cuda", "emulate": True}, marks=pytest.mark.extended)]
)
def test_a_trace_for_one_size_leaves_the_others_right(options):
    module = calling(squares_then_sums, (N, 16), (16, 40))
    tuner = make_tuner(module, sizes=[{"n": 12}, {"n": 7}], **options)
    (task,), found = tuner.tasks, {}
    for sizes in task.sizes:
        search = TraceSearch(dataclasses.replace(task, sizes=[sizes]), (), 1)
        found |= traces.by_sizes(traced(search.propose())[0]["trace"])
    assert set(found) == {(12,), (7,)}
    model = compiled_with(tuner, task.default | {"trace": traces.joined(found)})
    assert re.search(r"== (T.int64\()?12\b", model.inspect("tile").text)
    for rows in (1, 7, 11, 12, 13, 24):
        a, b = noise(rows, 16), noise(16, 40)
        np.testing.assert_allclose(model(a, b), (a * a).sum(1)[:, None] + b.sum(0), 1e-4, 1e-4)


@pytest.mark.extended
def test_tuning_at_another_size_adds_to_the_kept_plan(monkeypatch):
    module, b = calling(distances, (N, 128), (256, 128)), noise(256, 128)
    untuned = tessera.compile(module)
    after_trials(monkeypatch, 1)
    monkeypatch.setattr("tessera_tvm.tuning.searches._batch", lambda: 1)
    monkeypatch.setattr("tessera_tvm.tuning.tuner._MODEL_SECONDS", 0.3)
    for rows in (96, 50):
        model = tessera.tune(module, budget=600, sizes={"n": rows}, threads=1)
    (record,) = autotune.records()
    assert set(json.loads(record["kept"]["plan"]["trace"])) == {"96", "50"}
    for a in (noise(rows, 128) for rows in (96, 50, 51)):
        np.testing.assert_array_equal(model(a, b), untuned(a, b))


def test_integers_are_as_varied_as_is_safe():
    data, rows, divisors, shifted = (te.placeholder((50,), "int32", name) for name in "abcd")
    result = te.compute((50,), lambda i: data[rows[i]] // divisors[i] + data[shifted[i] + 1])
    ranges = integer_ranges(te.create_prim_func([data, rows, divisors, shifted, result]))
    assert ranges[:4] == [(-100, 100), (0, 50), (1, 100), (0, 2)]

    module = calling(distances, (8, 16), (8, 16), dtype="int32")
    tuner = make_tuner(module)
    (specs,) = tuner.tasks[0].inputs(tuner.tasks[0].default, 0)
    assert all(_random(x, 0).min() < -50 and _random(x, 0).max() > 50 for x in specs)


def test_a_model_gets_ones_only_if_it_refuses_random_integers(tmp_path):
    module = calling(distances, (8, 16), (8, 16), dtype="int32")
    inputs = TuningInputs(make_tuner(module).imported.signature)

    def values():
        return set(np.fromfile(tmp_path / inputs.write(tmp_path)[0][0]["file"], np.int32))

    assert values() == {0, 1}
    assert inputs.simplify() and values() == {1} and not inputs.simplify()


def test_a_kernel_is_estimated_at_the_given_sizes():
    (task,) = make_tuner(calling(distances, (N, 16), (40, 16)), sizes={"n": 12}).tasks
    assert estimates.flops(task) == 2 * 12 * 40 * 16


def test_a_pass_context_does_not_reach_the_lowering():
    function = te.create_prim_func([x := te.placeholder((8,)), topi.exp(x)])
    with tvm.transform.PassContext(disabled_pass=["s_tir.ConvertBlocksToOpaque"]):
        lowered = blocks.apply(function, tvm.s_tir.transform.ConvertBlocksToOpaque())
    assert "T.axis" not in lowered.script()
