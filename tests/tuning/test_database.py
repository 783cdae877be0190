import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from tvm import relax, s_tir, te, tirx, topi
from tvm.relax import op as R
from tvm.s_tir import meta_schedule as ms
from tvm.script import tirx as T

import tessera_tvm as tessera
from tessera_tvm import autotune, cli
from tessera_tvm.base.tuning_records import TrialResult
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.errors import AutotuneError, OptionError
from tessera_tvm.ir.workloads import workload_of
from tessera_tvm.schedules.common import traces
from tessera_tvm.tuning.api import make_tuner
from tessera_tvm.tuning.metaschedule.context import new_context
from tests.relax_kit import noise
from tests.tuning.kit import X, after_trials, layer, slow_down_default
from tests.tuning.test_metaschedule import calling

LLVM = tvm.target.Target({"kind": "llvm", "num-cores": 2})
CUDA = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
A, B = noise(64, 64), noise(64, 64, seed=1)
PRODUCT = A @ B


def product(a, b, then=None):
    k = te.reduce_axis((0, 64), "k")
    c = te.compute((a.shape[0], 64), lambda i, j: te.sum(a[i, k] * b[k, j], k), "C")
    return te.compute(c.shape, lambda i, j: then(c[i, j]), "D") if then else c


def model(then=None, after=lambda x: x, rows=64):
    blocks = relax.BlockBuilder()
    inputs = [
        relax.Var(x, relax.TensorType([n, 64], "float32")) for x, n in (("a", rows), ("b", 64))
    ]
    with blocks.function("main", inputs):
        with blocks.dataflow():
            call = blocks.emit_te(
                lambda a, b: product(a, b, then), *inputs, primfunc_name_hint="mm"
            )
            result = blocks.emit_output(after(call))
        blocks.emit_func_output(result)
    return blocks.get()


def split_by(factor):
    def schedule(s):
        i, j, k = s.get_loops(s.get_sblock("C"))
        outer, inner = s.split(j, [None, factor])
        s.reorder(i, outer, k, inner)
        s.vectorize(inner)

    return schedule


def commit(database, schedule, seconds=1e-3, target=LLVM, function=None):
    module = workload_of(model()["mm"] if function is None else function)
    schedule(scheduled := s_tir.Schedule(module))
    workload = database.commit_workload(module)
    record = ms.database.TuningRecord(scheduled.trace, workload, [seconds], target, [])
    database.commit_tuning_record(record)
    return database


def recorded(schedule, **details):
    return commit(ms.database.MemoryDatabase(), schedule, **details)


def tile_text(module=None, **options):
    return str(tessera.import_model(module or model()).lower("tile", **options))


def lanes_in(text):
    return int(re.search(r"vectorized\((?:T\.int64\()?(\d+)", text)[1])


def is_applied(text):
    return "from a MetaSchedule database" in str(text)


def test_the_fastest_record_is_applied_by_every_way_of_compiling(tmp_path):
    database = ms.database.JSONDatabase(work_dir=str(tmp_path))
    for factor, seconds in ((2, 3e-3), (8, 1e-3), (4, 1e10)):
        commit(database, split_by(factor), seconds)
    with ms.database.JSONDatabase(work_dir=str(tmp_path)):
        compiled, text = tessera.compile(model()), tile_text()
        lowered = relax.get_pipeline("tessera")(model())
        executable = tvm.compile(model(), "llvm", relax_pipeline="tessera")
    for found in (compiled.inspect("tile").text, text, lowered.script()):
        assert lanes_in(found) == 8
    np.testing.assert_allclose(compiled(A, B), PRODUCT, atol=1e-4)
    run = relax.VirtualMachine(executable, tvm.cpu())["main"]
    np.testing.assert_allclose(run(*map(tvm.runtime.tensor, (A, B))).numpy(), PRODUCT, atol=1e-4)
    assert not is_applied(tile_text())


def test_the_cache_of_models_does_not_hide_a_database():
    def chain(x):
        for _ in range(40):  # enough operators for the imported graph to be cached
            x = R.tanh(R.negative(x))
        return x

    assert not is_applied(tessera.compile(model(after=chain)).inspect("schedule"))
    with recorded(split_by(8)):
        assert is_applied(tessera.compile(model(after=chain)).inspect("schedule"))
    assert not is_applied(tessera.compile(model(after=chain)).inspect("schedule"))


def test_the_scope_reaches_a_lowering_on_another_thread():
    with recorded(split_by(8)):
        lowering = Lowering(tessera.import_model(model())._imported, check_options())
    with ThreadPoolExecutor(1) as pool:
        assert is_applied(pool.submit(lowering.text, "schedule").result())


def test_attributes_and_the_kind_of_database_do_not_matter():
    marked = relax.transform.AnnotateTIROpPattern()(model())["mm"]
    by_function = ms.database.ScheduleFnDatabase(lambda s: split_by(8)(s) or True)
    union = ms.database.UnionDatabase(ms.database.MemoryDatabase(), recorded(split_by(8)))
    for database in (recorded(split_by(8), function=marked), by_function, union):
        with database:
            assert is_applied(tile_text(model(after=R.nn.softmax)))


def test_a_record_of_the_same_anchor_block():
    with commit(ms.database.MemoryDatabase("anchor-block"), split_by(8)):
        compiled = tessera.compile(model(then=te.abs))
    assert is_applied(compiled.inspect("schedule"))
    np.testing.assert_allclose(compiled(A, B), abs(PRODUCT), atol=1e-4)


def _transpose_operand(s):
    s.transform_layout(s.get_sblock("C"), ("read", 1), lambda k, j: (j, k))


def _bind(s):
    i, j, _ = s.get_loops(s.get_sblock("C"))
    s.bind(i, "blockIdx.x")
    s.bind(j, "threadIdx.x")


@pytest.mark.parametrize(
    ("schedule", "details", "options", "said"),
    [
        (_transpose_operand, {}, {}, "changes the layout of an operand"),
        (_bind, {}, {}, "GPU's threads"),
        (_bind, {"target": CUDA}, {}, "they are for cuda, and the target is llvm"),
        (split_by(8), {"seconds": 1e10}, {}, "failed when they were tuned"),
        (split_by(8), {}, {"opt_level": 1}, "opt level is below 2"),
        (split_by(8), {}, {"disabled_passes": ["tuned_plans"]}, "tuned_plans is disabled"),
        (split_by(8), {"function": model(te.abs)["mm"]}, {}, "no record of the MetaSchedule"),
    ],
)
def test_a_record_that_is_not_applied_is_said(schedule, details, options, said, caplog):
    with recorded(schedule, **details):
        assert not is_applied(tile_text(**options))
    assert said in caplog.text


def test_the_next_record_replaces_one_that_does_not_apply(caplog):
    with commit(recorded(_transpose_operand, seconds=1e-6), split_by(4)):
        assert lanes_in(tile_text()) == 4
    assert "a MetaSchedule record of mm is not applied" in caplog.text


def test_a_gpu_takes_its_own_record():
    with commit(recorded(split_by(8), seconds=1e-6), _bind, target=CUDA):
        compiled = tessera.compile(model(), target="cuda:sm_90", emulate=True)
    assert "database, tuned for sm_80" in compiled.inspect("schedule")
    np.testing.assert_allclose(compiled(A, B), PRODUCT, atol=1e-4)


def test_a_layout_rewrite_runs_at_each_call(caplog):
    def repack(s):
        block = s.get_sblock("C")
        s.annotate(s.cache_read(block, 1, "global"), "meta_schedule.layout_rewrite_preproc", 1)
        s.transform_layout(block, ("read", 1), lambda k, j: (j // 8, k, j % 8))

    with recorded(repack, function=model()["mm"].with_attr("layout_free_buffers", [1])):
        compiled = tessera.compile(model())
    assert is_applied(compiled.inspect("schedule")) and "at each call" in caplog.text
    np.testing.assert_allclose(compiled(A, B), PRODUCT, atol=1e-4)


@T.prim_func(s_tir=True)
def _copy_description(a: T.handle, b: T.handle):
    x = T.match_buffer(a, (4,), "float32", offset_factor=1)
    y = T.match_buffer(b, (4,), "float32", offset_factor=1)
    with T.sblock("root"):
        T.reads(x[0:4])
        T.writes(y[0:4])
        for i in range(4):
            with T.sblock("copy"):
                n = T.axis.spatial(4, i)
                y[n] = x[n]


@T.prim_func(s_tir=True)
def _copy(a: T.handle, b: T.handle):
    x = T.match_buffer(a, (4,), "float32", offset_factor=1)
    y = T.match_buffer(b, (4,), "float32", offset_factor=1)
    with T.sblock("root"):
        T.reads(x[0:4])
        T.writes(y[0:4])
        T.evaluate(
            T.call_extern("handle", "memcpy", y.access_ptr("w"), x.access_ptr("r"), T.int64(16))
        )


def test_a_tensor_intrinsic_needs_the_instructions_that_it_was_tuned_with(caplog):
    def tensorize(s):
        copy = s.cache_write(s.get_sblock("C"), 0, "global")
        s.tensorize(s.split(s.get_loops(copy)[1], [None, 4])[1], "test_copy")

    s_tir.TensorIntrin.register("test_copy", _copy_description, _copy, override=True)
    with recorded(tensorize):
        compiled = tessera.compile(model())
    assert "memcpy" in compiled.inspect("tile")
    np.testing.assert_allclose(compiled(A, B), PRODUCT, atol=1e-4)
    newer = {"kind": "llvm", "mcpu": "cascadelake", "mtriple": "x86_64-linux-gnu"}
    with recorded(tensorize, target=tvm.target.Target(newer)):
        assert not is_applied(tile_text(target="cpu:x86-64-v3"))
    assert "avx512vnni" in caplog.text


def test_stock_tasks_are_the_kernels_that_are_left_to_them(caplog):
    module = model(after=lambda x: R.cumsum(R.nn.softmax(x), 1), rows=512)
    (expected,) = ms.relax_integration.extract_tasks(module, LLVM)
    program = tessera.import_model(module)
    levels = [program.lower(level).module for level in ("graph", "schedule", "tile")]
    for lowered in (relax.get_pipeline("tessera")(module), *levels):
        (task,) = ms.relax_integration.extract_tasks(lowered, LLVM)
        assert (task.task_name, task.weight) == ("mm", 1)
        tvm.ir.assert_structural_equal(task.dispatched[0], expected.mod)
    assert not ms.relax_integration.extract_tasks(relax.get_pipeline("tessera")(layer()), LLVM)
    assert "tessera.tune tunes Tessera's own" in caplog.text


def test_a_converters_kernel_is_one_workload_at_every_level():
    @torch.library.custom_op("database::product", mutates_args=())
    def operator(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b

    operator.register_fake(lambda a, b: torch.empty_like(a))
    emit = tessera.converts(torch.ops.database.product)
    inputs = torch.from_numpy(A), torch.from_numpy(B)
    emit(lambda a, b: relax.BlockBuilder.current().emit_te(product, a, b))
    program = tessera.import_model(lambda a, b: operator(a, b), inputs)
    modules = program.module, program.lower("schedule").module
    first, last = (ms.relax_integration.extract_tasks(x, LLVM)[0].mod for x in modules)
    tvm.ir.assert_structural_equal(first, last)
    with recorded(split_by(8), function=first["main"]):
        compiled = tessera.compile(program)
    assert is_applied(compiled.inspect("schedule"))
    np.testing.assert_allclose(compiled(*inputs), PRODUCT, atol=1e-4)


@pytest.mark.extended
def test_a_familys_plan_goes_through_a_folder(tmp_path, monkeypatch, caplog):
    slow_down_default(monkeypatch)
    after_trials(monkeypatch, 8)
    tuned = tessera.tune(layer(), budget=600, database=tmp_path / "new")
    assert "reason: tuned" in tuned.inspect("schedule") and autotune.clear()
    pruned = ms.database.MemoryDatabase()
    ms.database.JSONDatabase(work_dir=str(tmp_path / "new")).dump_pruned(pruned)
    for database in (pruned, ms.database.UnionDatabase(pruned)):
        with database:
            compiled = tessera.compile(layer())
        assert compiled.inspect("schedule").text == tuned.inspect("schedule").text
    np.testing.assert_array_equal(compiled(X), tessera.compile(layer())(X))
    with pruned:
        assert "tuned" not in tessera.import_model(layer()).lower("schedule", threads=7)
    assert "it was tuned for cpu:" in caplog.text


def _trace(schedule, function=None):
    function = model()["mm"] if function is None else function
    schedule(scheduled := s_tir.Schedule(function))
    return json.dumps(scheduled.trace.as_json(), default=lambda x: x.value)


def test_stock_tools_read_the_trials_and_tessera_takes_only_the_kept_one(tmp_path):
    tuner = make_tuner(model(), database=tmp_path)
    (task,) = tuner.tasks
    kept, lucky = (
        TrialResult(task.default | {"trace": _trace(split_by(n))}, n / 10) for n in (8, 4)
    )
    tuner._verdicts.keep({task.key: kept})
    tuner._verdicts.commit(tuner.writer, {task.key: [lucky]}, {task.key: 1e-3})
    autotune.clear()
    with LLVM, ms.database.JSONDatabase(work_dir=str(tmp_path)):
        stock = relax.transform.MetaScheduleApplyDatabase()(model())
        assert lanes_in(tile_text()) == 8
    assert lanes_in(stock.script()) == 4


def test_a_symbolic_kernel_is_stored_and_withdrawn_size_by_size():
    database, module = ms.database.MemoryDatabase(), model(rows=tirx.Var("n", "int64"))
    tuner = make_tuner(module, sizes={"n": 64}, database=database)
    (task,) = tuner.tasks
    found = {(n,): _trace(split_by(8), traces.specialized(task.function, (n,))) for n in (16, 64)}
    tuner._verdicts.keep(
        {task.key: TrialResult(task.default | {"trace": traces.joined(found)}, 0.5)}
    )
    tuner._verdicts.commit(tuner.writer, {}, {task.key: 1e-3})
    shapes = [[*x.args_info[0].shape] for x in database.get_all_tuning_records() if x.args_info]
    assert shapes == [[64, 64]] and tuner._verdicts.is_in_use(task)
    tuner._verdicts.withdraw([task.key])
    assert list(traces.by_sizes(tuner.kept(task.key)[0].plan["trace"])) == [(16,)]
    assert not tuner._verdicts.is_in_use(task)


@pytest.mark.parametrize("kind", ["llvm", "cuda"])
@pytest.mark.parametrize(
    "define", [product, lambda a, b: topi.nn.softmax(a + b), lambda a, b: topi.sum(a * b)]
)
@pytest.mark.extended
def test_what_the_stock_rules_make_is_right_or_is_said(kind, define, caplog):
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}
    target = LLVM if kind == "llvm" else tvm.target.Target(dict(CUDA.export()) | limits)
    options = {} if kind == "llvm" else {"target": "cuda:sm_80", "emulate": True}
    module = calling(define, (64, 64), (64, 64))
    (task,) = ms.relax_integration.extract_tasks(module, target)
    rules = ms.ScheduleRule.create(kind), ms.Postproc.create(kind), {}
    context = new_context(
        task.mod,
        target,
        ms.space_generator.PostOrderApply(None, *rules),
        ms.search_strategy.ReplayTrace(),
    )
    context.pre_tuning(2, 2, context.generate_design_space())
    expected = tessera.compile(module)(A, B)
    for candidate in context.generate_measure_candidates():
        database, trace = ms.database.MemoryDatabase(), candidate.sch.trace
        workload = database.commit_workload(task.mod)
        database.commit_tuning_record(ms.database.TuningRecord(trace, workload, [1.0], target, []))
        caplog.clear()
        with database:
            compiled = tessera.compile(module, **options)
        assert is_applied(compiled.inspect("schedule")) != ("across a GPU's threads" in caplog.text)
        np.testing.assert_allclose(compiled(A, B), expected, atol=1e-3)


@pytest.mark.extended
def test_a_search_fills_the_database_in_scope(monkeypatch):
    after_trials(monkeypatch, 4)
    with ms.database.MemoryDatabase() as database:
        tessera.tune(model(), budget=600)
    executable = ms.relax_integration.compile_relax(database, model(), LLVM, {})
    (task,) = ms.relax_integration.extract_tasks(model(), LLVM)
    assert database.query_tuning_record(task.mod, LLVM, "mm").run_secs[0].value < 0.1
    run = relax.VirtualMachine(executable, tvm.cpu())["main"]
    np.testing.assert_allclose(run(*map(tvm.runtime.tensor, (A, B))).numpy(), PRODUCT, atol=1e-4)


@pytest.mark.extended
def test_a_stock_record_that_the_default_beats_is_withdrawn(monkeypatch, caplog):
    def recompute(s):
        block = s.get_sblock("C")
        s.compute_at(s.cache_read(block, 1, "global"), s.get_loops(block)[1])
        s.compute_at(s.cache_read(block, 0, "global"), s.get_loops(block)[1])
        s.parallel(s.get_loops(s.get_producers(block)[0])[-1])

    monkeypatch.setattr("tessera_tvm.tuning.scheduler.TaskScheduler.run", lambda *_: None)
    database = recorded(recompute)
    assert not is_applied(tessera.tune(model(), budget=1, database=database).inspect("schedule"))
    autotune.clear()
    with database:
        assert not is_applied(tile_text())
        commit(database, split_by(8), 1e-6)
        assert is_applied(tile_text())
    assert "has measured a faster plan" in caplog.text


def test_what_is_no_database_is_refused(tmp_path, capsys):
    (tmp_path / "file").write_text("")
    for given in (3, "", tmp_path / "file", ms.database.UnionDatabase()):
        with pytest.raises(OptionError, match="folder"):
            tessera.tune(layer(), database=given)
    with pytest.raises(OptionError, match="no record"):
        tessera.tune(layer(), database=tmp_path, kit=tmp_path / "kit.pyz")
    for name in ("workload", "tuning_record"):
        (tmp_path / f"database_{name}.json").write_text("[1, oops\n")
    with pytest.raises(AutotuneError, match="cannot read the database"):
        tessera.tune(layer(), database=tmp_path)
    (script := tmp_path / "net.py").write_text("import torch\nmodel = torch.nn.ReLU()\n")
    assert cli.main(["tune", str(script), "--shape", "8", "--database", str(tmp_path)])
    assert "cannot read the database" in capsys.readouterr().err


def test_a_dump_keeps_the_models_records_and_replays_with_them(tmp_path, monkeypatch):
    database = commit(recorded(split_by(8)), split_by(4), function=model(rows=32)["mm"])
    apply_trace = traces.blocks.apply_trace
    with monkeypatch.context() as patch:  # a schedule that gives wrong results
        patch.setattr(traces.blocks, "apply_trace", lambda *x: without_sums(apply_trace(*x)))
        with database:
            report = tessera.triage(model(), (A, B), vary=False, dump=tmp_path / "dump")
        assert report.code == "E_VERIFY_MISMATCH"
        assert tessera.triage(tmp_path / "dump").same_failure(report)
    assert len(ms.database.JSONDatabase(work_dir=str(tmp_path / "dump/database"))) == 1
    assert ms.Database.current() is None


def without_sums(kernel):
    def last_term(node):
        return node.b if str(node.ty) == "float32" else node

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.Add, last_term)))


def test_tune_names_the_pass_context_that_forbids_it():
    with tvm.transform.PassContext(opt_level=0), pytest.raises(OptionError) as caught:
        tessera.tune(model(), budget=0)
    assert "PassContext" in caught.value.message and "opt_level=2" in caught.value.hints[0]
