import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from tvm import tirx

import tessera_tvm as tessera
from tessera_tvm import autotune, cli
from tessera_tvm.errors import AutotuneError, OptionError
from tessera_tvm.schedules.families.gemm import MATMUL
from tessera_tvm.schedules.plan import fields_of
from tessera_tvm.tuning import tuner
from tessera_tvm.tuning.api import make_tuner
from tessera_tvm.tuning.evaluator import Evaluator
from tessera_tvm.tuning.measurement.worker import Worker
from tessera_tvm.tuning.runners import open_runner
from tests.family_kit import patch_family
from tests.tuning.kit import X, after_trials, layer, slow_down_default

LONG = 600  # seconds; the number of candidates ends these searches


def is_tuned(model):
    return "reason: tuned" in model.inspect("schedule")


def test_a_winner_keeps_the_bits_and_a_second_compile_measures_nothing(monkeypatch):
    slow_down_default(monkeypatch)
    after_trials(monkeypatch, 8)
    monkeypatch.setattr("tessera_tvm.tuning.api.QUICK_SECONDS", LONG)
    expected = tessera.compile(layer())(X)
    first = tessera.compile(layer(), opt_level=3)
    monkeypatch.setattr(Worker, "run", None)
    for model in (first, tessera.compile(layer(), opt_level=3), tessera.compile(layer())):
        assert is_tuned(model)
        np.testing.assert_array_equal(model(X), expected)


@pytest.mark.extended
def test_a_winner_is_dropped_unless_the_whole_model_gains(monkeypatch):
    slow_down_default(monkeypatch)
    after_trials(monkeypatch, 8)
    monkeypatch.setattr(tuner, "_MIN_MODEL_GAIN", 0.999)
    assert not is_tuned(tessera.tune(layer(), budget=LONG))
    (record,) = autotune.records()
    assert record["kept"] is None and min(x["ratio"] for x in record["trials"]) < 1


def _nothing(kernel):
    pass


def _crash(kernel):
    kernel.e.put(kernel.results[0], 1 << 44, tirx.const(0, "float32"))


def _hang(kernel):
    with kernel.e.loop_while(tirx.call_extern("int32", "getpid") > 0):
        pass


@pytest.mark.parametrize(
    ("fault", "code"), [(_nothing, "E_VERIFY_MISMATCH"), (_crash, "E_CRASH"), (_hang, "E_TIMEOUT")]
)
@pytest.mark.extended
def test_a_candidate_that_is_wrong_crashes_or_hangs_is_rejected(fault, code, monkeypatch):
    expected = tessera.compile(layer())(X)

    def emit(kernel, plan):
        is_default = fields_of(plan) == default
        MATMUL.cpu.emit(kernel, plan) if is_default else fault(kernel)

    default = make_tuner(layer()).tasks[0].default
    patch_family(monkeypatch, "matmul", emit=emit)
    monkeypatch.setattr(tuner, "_MIN_KERNEL_TIMEOUT", 0.5 if fault is _hang else LONG)
    tried = after_trials(monkeypatch, 1)
    model = tessera.tune(layer(), budget=LONG)
    assert tried and all(x.ratio is None and x.note.startswith(code) for x in tried)
    np.testing.assert_array_equal(model(X), expected)


@pytest.mark.slow
def test_ctrl_c_keeps_what_was_found_and_the_next_run_resumes(monkeypatch):
    slow_down_default(monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        first = after_trials(patch, 8, lambda: signal.raise_signal(signal.SIGINT))
        tessera.tune(layer(), budget=LONG)
    assert is_tuned(tessera.compile(layer()))
    second = after_trials(monkeypatch, 1)
    tessera.tune(layer(), budget=LONG)
    identities = {x.identity for x in (*first, *second)}
    assert len(identities) == len(first) + len(second) == len(autotune.records()[0]["trials"])


@pytest.mark.slow
def test_symbolic_sizes_are_tuned_where_the_user_says(monkeypatch):
    slow_down_default(monkeypatch)
    after_trials(monkeypatch, 8)
    module = layer((("n", 256), "float32"))
    model = tessera.tune(module, budget=LONG, sizes=[{"n": 7}, {"n": 90}])
    assert is_tuned(model)
    assert {trial["sizes"] for trial in autotune.records()[0]["trials"]} == {"7 90"}
    np.testing.assert_array_equal(model(X[:33]), tessera.compile(layer())(X)[:33])
    with pytest.raises(OptionError, match="sizes are: n"):
        tessera.tune(module, sizes={"batch": 1})


def test_with_no_device_candidates_are_built_and_stored_as_estimates(monkeypatch, caplog):
    after_trials(monkeypatch, 1)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    assert not is_tuned(tessera.tune(layer(), target="rocm:gfx942", budget=LONG))
    (record,) = autotune.records()
    assert "not measured" in caplog.text and record["kept"] is None
    assert record["trials"] and all(x["ratio"] and not x["measured"] for x in record["trials"])


@pytest.mark.extended
def test_a_kit_is_measured_elsewhere_and_merged(monkeypatch, tmp_path):
    slow_down_default(monkeypatch)
    after_trials(monkeypatch, 8)
    with monkeypatch.context() as patch:
        patch.setattr(Worker, "run", None)
        assert not is_tuned(tessera.tune(layer(), budget=LONG, kit=tmp_path / "kit.pyz"))
    for name in ("onnx", "torch", "tvm", "tvm_ffi"):  # a kit must run without these
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    subprocess.run([sys.executable, "kit.pyz", "-o", "found.json"], cwd=tmp_path, check=True)
    assert cli.main(["cache", "merge", str(tmp_path / "found.json")]) == 0
    assert is_tuned(tessera.compile(layer()))


@pytest.mark.slow
def test_rpc(monkeypatch):
    from tvm import rpc

    slow_down_default(monkeypatch)
    after_trials(monkeypatch, 8)
    monkeypatch.setattr(Worker, "run", None)  # the server is another process
    server = rpc.Server("127.0.0.1", port=19300, port_end=19400, silent=True)
    try:
        assert is_tuned(tessera.tune(layer(), budget=LONG, rpc=f"127.0.0.1:{server.port}"))
    finally:
        server.terminate()
    with pytest.raises(AutotuneError, match="rpc_server") as caught:
        tessera.tune(layer(), rpc=f"127.0.0.1:{server.port}")
    assert caught.value.code == "E_TUNE_MEASURE_FAIL"


def test_a_build_that_crashes_or_raises_fails_only_its_own_trial():
    (task,) = make_tuner(layer()).tasks

    def compile_plan(plan):
        if plan["prefetches"] == 7:
            signal.raise_signal(signal.SIGKILL)
        raise ValueError("no such tile")

    with open_runner() as runner:
        evaluator = Evaluator(task, runner, compile_plan, None, LONG)
        plans = [task.default | {"prefetches": n} for n in (7, 8)]
        crashed, raised = (x.trial for x in evaluator.evaluate(plans, measure=True))
    assert crashed.note.startswith("E_CRASH") and "no such tile" in raised.note
    assert crashed.ratio is raised.ratio is None


def test_the_commands(tmp_path, capsys, monkeypatch):
    script = tmp_path / "net.py"
    script.write_text("import torch\nmodel = torch.nn.Linear(64, 64).eval()\n")
    command = ["tune", str(script), "--shape", "32x64"]
    assert cli.main([*command, "--dry-run"]) == 0
    assert "matmul 1x32x64x64" in capsys.readouterr().out and not autotune.records()
    after_trials(monkeypatch, 1)
    assert cli.main([*command, "--verbose", "-o", str(tmp_path / "net.tessera")]) == 0
    out, err = capsys.readouterr()
    assert "ms before" in out and "prefetches=" in err and tessera.load(tmp_path / "net.tessera")
    assert cli.main(["cache", "list", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["records"]) == 1
    assert cli.main(["cache", "clear"]) == 0 and not autotune.records()


@pytest.mark.parametrize(
    "options",
    [
        {"budget": -1},
        {"rpc": "nowhere"},
        {"opt_level": 0},
        {"trials": 3},
        {"reorder": "no"},
        {"disabled_passes": ["tuned_plans"]},
        {"rpc": "nowhere", "budget": 0},
    ],
)
def test_wrong_options(options):
    with pytest.raises(OptionError):
        tessera.tune(layer(), **options)
