import json
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch import nn

import tessera_tvm as tessera
from tests.debug import faults
from tests.debug.faults import X, graph, net


def test_a_healthy_model_passes_every_phase_and_keeps_its_state():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, *, scale):
            self.calls += 1
            return {"y": x.add_(1) * scale + self.calls}

    model, x = Counter().eval(), X.clone()
    report = tessera.triage(model, {"x": x, "scale": 2.0})
    assert (report.ok, report.code, report.phase, report.severity) == (
        True,
        "TESSERA_OK",
        None,
        "INFO",
    )
    assert list(report.seconds) == ["export", "import", "compile", "run", "verify"]
    assert model.calls == 0 and torch.equal(x, X)


def test_a_crash_names_the_users_line_and_the_kernel(monkeypatch, time_runs_out_at_a_hang):
    def model(x):
        y = x.exp()
        return y @ X.T

    faults.in_tuned_matmul(monkeypatch, faults.far_store)
    report = tessera.triage(model, (X,))
    assert "SIGSEGV, in kernel matmul" in report.message and report.severity == "FATAL"
    assert report.location.source == "return y @ X.T"
    hung = tessera.triage(faults.hang, (X,))
    assert hung.location.source == "time.sleep(os.eventfd_write(HUNG, 1) or 1000)"


@pytest.mark.parametrize(
    ("fault", "operator"),
    [
        ("wrong_rewrite", "aten.tanh"),
        ("pass_makes_nan", "aten.tanh"),
        ("wrong_rewrite_of_an_onnx_model", "Exp"),
    ],
)
def test_a_mismatch_names_the_first_operator_that_diverges(fault, operator, monkeypatch):
    source, inputs, options = faults.FAULTS[fault].build(monkeypatch)
    report = tessera.triage(source, inputs, **options)
    assert report.operator == operator and report.location.node


def test_rounding_is_a_warning_unless_a_tolerance_is_given():
    x = torch.randn(8, 4096, generator=torch.Generator().manual_seed(0)) + 1e4

    def cancelling(x):
        return x.sum(1) - x.flip(1).cumsum(1)[:, -1]

    report = tessera.triage(cancelling, (x,))
    assert report.ok and report.severity == "WARNING" and "rounding" in report.message
    assert tessera.triage(cancelling, (x,), tolerance=1e-4).category == "numerical_mismatch"


def test_nan_that_the_reference_gives_too_is_a_warning_with_its_origin():
    report = tessera.triage(lambda x: (x + 1).log().tanh(), (X,))
    assert (report.ok, report.severity, report.operator) == (True, "WARNING", "aten.log")


def test_a_wrong_option_is_raised_and_not_reported():
    for options in ({"opt_levle": 1}, {"timeout": -1}, {"disabled_passes": ["nothing"]}):
        with pytest.raises(tessera.errors.OptionError):
            tessera.triage(net(), (X,), **options)


def test_reports_save_and_load(tmp_path):
    report = tessera.triage(lambda x: faults.twice(x), (X,), opt_level=1)
    report.save(tmp_path / "r.json"), report.save(tmp_path / "r.md")
    assert tessera.Report.load(tmp_path / "r.json") == report
    assert all(
        text in (tmp_path / "r.md").read_text() for text in ("faults.twice", "opt_level: `1`")
    )
    (tmp_path / "r.json").write_text(json.dumps(report.as_dict() | {"version": 2}))
    with pytest.raises(tessera.errors.ArtifactError, match="reads version 1"):
        tessera.Report.load(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("code", "stored", "current", "is_same"),
    [
        ("E_TIMEOUT", "it took over 3 s", "the trial took over 3 s", True),
        ("E_SHAPE_MISMATCH", "sizes of a matrix product differ", "sizes of a matmul differ", True),
        ("E_UNSUPPORTED_OP", "Foo is not supported here", "Foo is not supported in a loop", True),
        ("E_UNSUPPORTED_OP", "Foo has no converter", "Bar has no converter", False),
    ],
)
def test_a_stored_report_matches_after_its_message_is_reworded(code, stored, current, is_same):
    earlier = tessera.Report("m", code, "import", message=stored, versions={"python": "3.11.2"})
    report = tessera.Report("m", code, "import", message=current)
    assert report.same_failure(earlier) == earlier.same_failure(report) == is_same
    assert not tessera.Report("m", code, "run", message=stored).same_failure(earlier)
    assert not tessera.Report("m", code, "import", message=stored).same_failure(report)


@pytest.mark.slow
def test_a_script_without_a_main_guard_that_has_used_its_threads(tmp_path):
    script = """
        import torch, tessera_tvm
        print("once")
        class Net(torch.nn.Module):
            def forward(self, x):
                return (x @ x).softmax(-1)
        x = torch.rand(400, 400) / 20
        tessera_tvm.compile(Net().eval(), (x,))(x), Net()(x)
        print(tessera_tvm.triage(Net().eval(), (x,)).code)
    """
    done = subprocess.run(
        [sys.executable], input=textwrap.dedent(script), text=True, capture_output=True
    )
    assert done.stdout == "once\nTESSERA_OK\n", done.stderr


def test_scanning_opt_levels(monkeypatch):
    monkeypatch.setattr("tessera_tvm.tuning.api.QUICK_SECONDS", 0)
    source, inputs, _ = faults.wrong_rewrite(monkeypatch)
    reports = tessera.scan_opt_levels(source, inputs)
    assert {level: r.ok for level, r in reports.items()} == {0: True, 1: True, 2: False, 3: False}


class Odd(nn.Module):
    def forward(self, x, scale=1.0):
        return faults.twice(x) * scale


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.good, self.odd = net(), nn.ModuleList([nn.Sequential(nn.ReLU(), Odd()), Odd()])

    def forward(self, x):
        return self.odd[1](self.odd[0](self.good(x)), scale=3.0)


def test_components_are_opened_where_they_fail():
    table = tessera.triage_components(Blocks().eval(), (X,))
    phases = {"(whole)": "import", "good": None, "odd.0": "import", "odd.0.0": None}
    assert {k: r.phase for k, r in table.items()} == phases | {
        "odd.0.1": "import",
        "odd.1": "import",
    }
    assert "2 of 6 ok; 4 import/unsupported_op" in repr(table)


def test_a_folder_gives_junit(tmp_path):
    onnx.save(graph("(float[N] x) => (float[N] y) {y = Relu(x)}"), tmp_path / "good.onnx")
    torch.export.save(torch.export.export(net(), (X,)), tmp_path / "good.pt2")
    (tmp_path / "crash.py").write_text("import os\nmodel = os.abort()")
    (tmp_path / "layers.py").write_text("WIDTH = 3")
    tessera.triage_folder(tmp_path).save(tmp_path / "junit.xml")
    suite = ElementTree.parse(tmp_path / "junit.xml").getroot()
    kinds = {case.get("name"): [failure.get("type") for failure in case] for case in suite}
    assert kinds == {"crash.py": ["export/native_error"], "good.onnx": [], "good.pt2": []}


def test_risks_are_found_with_their_lines():
    def model(x, n, mask):
        a = x + mask * -100.0
        b = x * n
        c = (x * x.exp()).to(torch.int8)
        return a, b, c, n // n.flip(0), x + mask.float()

    risks = tessera.find_risks(model, (X, X.long(), X > 0))
    first = model.__code__.co_firstlineno
    found = [(risk.kind, risk.location.line - first) for risk in risks]
    kinds = "bool_arithmetic", "mixed_dtypes", "narrowing_cast", "integer_division"
    assert found == list(zip(kinds, (1, 2, 3, 4), strict=True))


def test_a_dump_replays_for_each_kind_of_source(tmp_path):
    lookup = graph("(float[3] x, int64[1] i) => (float[1] y) {y = Gather(x, i)}")
    module = faults.module_of(lambda x, i: faults.R.take(x, i, 0), np.ones(3, "f4"), np.array([7]))
    cases = [
        (lookup, (np.ones(3, "f4"), np.array([7]))),
        (module, (np.ones(3, "f4"), np.array([7]))),
        (lambda x, i: x[i], {"x": torch.ones(3).bfloat16(), "i": torch.tensor([7])}),
    ]
    for n, (source, inputs) in enumerate(cases):
        report = tessera.triage(source, inputs, dump=tmp_path / str(n), opt_level=1)
        again = tessera.triage(tmp_path / str(n))
        assert "index 7" in again.message and again.options == report.options == {"opt_level": 1}


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("random_walk", torch.zeros(3, 16))

    def forward(self, x):
        y = self.random_walk + x
        self.random_walk.copy_(y.tanh())
        return y


def writes_its_input(x):
    y = x * 2
    x.copy_(x.tanh())
    return y


@pytest.mark.parametrize(
    "model",
    [
        Remembering().eval(),
        writes_its_input,
        lambda x: x.tanh().masked_fill(x > 1, -1e9),
        lambda x: x.tanh() - 1e9 * (x > 1),
    ],
)
def test_a_wrong_value_cannot_hide(model):
    assert tessera.triage(model, (X,)).severity == "INFO"
    wrong = tessera.triage(model, (X,), extra_passes=[faults.replacing("tanh", faults.R.sigmoid)])
    assert (wrong.code, wrong.operator) == ("E_VERIFY_MISMATCH", "aten.tanh")


@pytest.mark.extended
def test_a_language_model_with_its_cache(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 9}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=1)
    ).eval()
    inputs = {"input_ids": torch.tensor([[1, 5, 8]]), "attention_mask": torch.ones(1, 3).long()}
    table = tessera.triage_components(model, inputs)
    assert table.ok and list(table) == ["(whole)", "model", "lm_head"], table
    inputs["input_ids"][0, 0] = 9
    tessera.triage(model, inputs, dump=tmp_path / "dump")
    assert "index 9" in tessera.triage(tmp_path / "dump").message
    assert torch.export.load(tmp_path / "dump/model.pt2").call_spec.out_spec.type is tuple


def test_inputs_that_do_not_fit_are_kept_in_a_dump(tmp_path):
    relu = graph("(float[3] x) => (float[3] y) {y = Relu(x)}")
    cases = {
        "assertion": (torch.export.export(Remembering().eval(), (X,)), (X[:2],)),
        "dtype_mismatch": (relu, {"x": np.ones(3)}),
    }
    for category, case in cases.items():
        report = tessera.triage(*case, dump=tmp_path / category)
        assert report.category == category and report.same_failure(
            tessera.triage(tmp_path / category)
        )


def test_an_operator_that_only_a_plugin_knows(tmp_path):
    (tmp_path / "doubling.py").write_text(
        "import tessera_tvm\ntessera_tvm.converts('my::Doubled')(lambda x: x + x)"
    )
    model = graph("(float[3] x) => (bfloat16[3] z) {y = my.Doubled(x) z = Cast<to=16>(y)}")
    report = tessera.triage(model, plugins=[tmp_path / "doubling.py"])
    assert report.ok and "stands in" in report.message
