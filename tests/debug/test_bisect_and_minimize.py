import subprocess
import sys

import pytest
import torch
import transformers

import tessera_tvm as tessera
from tessera_tvm.ir.builder import producer, shape
from tessera_tvm.ir.location import location
from tessera_tvm.passes.rewrite import rewriter
from tests.debug import faults
from tests.debug.faults import X, net


@pytest.fixture
def broken_transformer(monkeypatch):
    """Twelve layers, and a rule that spoils the activation of one."""

    def spoil(call):
        return faults.slightly_wrong(call) if ".9." in location(rewriter().span).module else None

    faults.plant(monkeypatch, "recognize", "nn.gelu", spoil)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.BertConfig(**sizes, num_hidden_layers=12, initializer_range=0.2)
    return transformers.BertModel(config).eval(), (torch.randint(50, (1, 8)),)


@pytest.mark.slow
def test_a_rewrite_in_a_transformer_is_found_within_twelve_compiles(broken_transformer):
    found = tessera.bisect(*broken_transformer)
    assert (found.culprit, found.rewrite.rule) == ("recognize", "planted")
    assert ".9.intermediate" in found.rewrite.location.module
    assert found.workaround == {"disabled_passes": ["planted"]} and found.compiles <= 12


@pytest.mark.slow
def test_a_fault_in_a_transformer_shrinks_to_its_operator(monkeypatch, broken_transformer):
    # A fragment has no modules to go by, so the rule goes by what the operator computes.
    model, inputs = broken_transformer
    model.encoder.layer[7].intermediate.intermediate_act_fn = torch.nn.SiLU()
    model.encoder.layer[9].intermediate.intermediate_act_fn = torch.nn.ReLU()
    faults.plant(monkeypatch, "recognize", "nn.silu", faults.slightly_wrong, "other")
    small = tessera.minimize(model, inputs)
    assert [op.kind for op in small.operators] == ["aten.silu"] and small.original_size > 200
    assert ".7.intermediate" in small.operators[0].location.module


def test_two_faults_need_two_options(monkeypatch):
    faults.plant(monkeypatch, "simplify", "tanh", faults.slightly_wrong)
    harmless, harmful = faults.user_pass(lambda _: None, "Fine"), faults.user_pass(faults.segfault)
    found = tessera.bisect(net(), (X,), extra_passes=[harmless, harmful])
    assert found.culprit == "Mine"
    assert found.workaround == {"extra_passes": [harmless], "disabled_passes": ["planted"]}
    with torch.no_grad():
        torch.testing.assert_close(tessera.compile(net(), (X,), **found.workaround)(X), net()(X))


def test_there_is_nothing_to_find_in_a_healthy_model():
    found = tessera.bisect(net(), (X,))
    assert (found.culprit, found.workaround, found.compiles) == (None, {}, 1)
    with pytest.raises(tessera.errors.OptionError, match="does not fail"):
        tessera.minimize(net(), (X,))


def test_shrinking_keeps_to_its_own_failure(monkeypatch):
    """The earlier operator is wrong too, but the whole model's failure is the crash."""
    faults.plant(monkeypatch, "simplify", "tanh", faults.slightly_wrong)
    faults.plant(monkeypatch, "recognize", "sigmoid", faults.segfault, "other")
    small = tessera.minimize(net(), (X,))
    assert ([op.kind for op in small.operators], small.report.code) == (["aten.sigmoid"], "E_CRASH")


@pytest.mark.extended
def test_a_fault_that_needs_two_operators_and_a_symbolic_size(monkeypatch):
    def after_exp(call):
        symbolic = not isinstance(shape(call)[0], int)
        return (
            faults.slightly_wrong(call)
            if symbolic and producer(call.args[0], "exp") is not None
            else None
        )

    def model(x):
        y = x.sin().reshape(x.shape[0] * 2, 8).exp()
        return x.cos().sum() + y.tanh().abs()

    faults.plant(monkeypatch, "simplify", "tanh", after_exp)
    small = tessera.minimize(model, (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert [op.kind for op in small.operators] == ["aten.exp", "aten.tanh"]


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        ("custom_torch_operator", ["faults.twice"]),
        ("custom_onnx_operator", ["Odd"]),
        ("wrong_rewrite_of_an_onnx_model", ["Exp"]),
    ],
)
def test_a_saved_reduction_replays(fault, kinds, monkeypatch, tmp_path):
    source, inputs, options = faults.FAULTS[fault].build(monkeypatch)
    small = tessera.minimize(source, inputs, **options)
    assert [op.kind for op in small.operators] == kinds
    assert tessera.triage(small.save(tmp_path / "repro").parent).same_failure(small.report)


PLUGIN = """
from tvm import relax
extra_passes = [relax.transform.LegalizeOps()]
"""


@pytest.mark.slow
def test_the_script_reproduces_alone_with_the_users_pass(tmp_path):
    (tmp_path / "my_passes.py").write_text(PLUGIN)

    def model(x):
        return torch.maximum(x.log(), x.cos()).abs() + 1

    small = tessera.minimize(model, (X,), plugins=[tmp_path / "my_passes.py"])
    script = small.save(tmp_path / "repro")
    (tmp_path / "my_passes.py").unlink()
    done = subprocess.run([sys.executable, script], cwd="/", text=True, capture_output=True)
    assert done.returncode == 1 and "verify failed" in done.stdout and "aten.maximum" in done.stdout


@pytest.mark.slow
def test_the_script_needs_no_definition_of_a_custom_operator(tmp_path):
    script = tessera.minimize(lambda x: faults.twice(x.relu()), (X,)).save(tmp_path / "repro")
    done = subprocess.run([sys.executable, script], cwd="/", text=True, capture_output=True)
    assert done.returncode == 1 and "faults.twice has no converter" in done.stdout
