"""A failure is placed where its cause is, and its advice fits that cause."""

import pytest
import torch
import tvm
from torch import nn
from tvm import relax, te
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.codegen.link import compile_runtime
from tessera_tvm.compiler.options import check_options
from tessera_tvm.errors import TesseraError
from tessera_tvm.ir.builder import scalar
from tests.debug import faults
from tests.debug.faults import X, net, replacing, user_pass

pytestmark = pytest.mark.usefixtures("converters_are_restored")


def compile_error(*args, **options):
    compile_runtime(check_options().target.triple)  # or else its compiler outlives the failure
    with pytest.raises(TesseraError) as caught:
        tessera.compile(*args, **options)
    return caught.value


def raises(_):
    raise KeyError("planted")


def mixes_dtypes(x):
    return relax.BlockBuilder().normalize(R.add(x, R.astype(x, "int32")))


@pytest.mark.parametrize(
    ("extra", "line"),
    [
        (user_pass(raises), 'raise KeyError("planted")'),
        (tvm.transform.Sequential([replacing("tanh", raises)]), 'raise KeyError("planted")'),
        (replacing("tanh", mixes_dtypes), "return relax.BlockBuilder().normalize("),
    ],
)
def test_a_pass_that_raises_gets_its_line(extra, line):
    error = compile_error(net(), (X,), extra_passes=[extra])
    assert error.location.source.startswith(line) and error.location.file == __file__
    report = tessera.triage(net(), (X,), extra_passes=[extra])
    assert report.location == error.location and "your pass" in report.advice
    assert "bisect" not in repr(report) and "report" not in repr(report)


def test_a_bare_model_is_placed_by_its_module(monkeypatch):
    model = nn.Sequential(nn.Identity(), nn.Embedding(4, 2)).eval()
    report = tessera.triage(model, (torch.tensor([7]),))
    assert (report.location.file, report.where) == ("", "module 1 node embedding")
    source, inputs, _ = faults.abort_in_a_converter(monkeypatch)
    assert __file__ not in tessera.triage(source, inputs).where


@pytest.mark.parametrize(
    ("model", "inputs", "category", "where"),
    [
        (net(), (X[:, :5],), "assertion", "module 0 (Linear)"),
        (net(), (X.double(),), "dtype_mismatch", "module 0"),
        (net(), (X, X), "assertion", "example_inputs"),
        (nn.Sequential(nn.LayerNorm(16)).eval(), (X.double(),), "dtype_mismatch", "module 0"),
        (nn.Conv1d(2, 2, 1).eval(), (X,), "assertion", "Conv1d"),
    ],
)
def test_a_failure_in_eager_pytorch_is_reported_as_that(model, inputs, category, where):
    error, report = compile_error(model, inputs), tessera.triage(model, inputs)
    assert "fails in eager PyTorch" in error.message and error.message == report.message
    assert report.category == category and report.where.startswith(where)
    assert not any(word in repr(report) for word in ("bisect", "level", "report", "reduce"))


@pytest.mark.parametrize("model", [nn.ReLU().eval(), torch.abs])
def test_bools_that_eager_pytorch_refuses_do_not_compile(model):
    assert "fails in eager PyTorch" in compile_error(model, (X > 0,)).message


def test_a_single_layer_is_placed_by_its_class():
    assert compile_error(nn.ReLU().eval(), (X > 0,)).where == "ReLU node relu"


def test_bad_inputs_are_not_bisected():
    found = tessera.bisect(nn.ReLU().eval(), (X > 0,))
    assert "fails in eager PyTorch" in found.report.message
    assert (found.culprits, found.workaround, found.compiles) == ((), None, 1)


def test_the_eager_call_leaves_the_model_as_it_was():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            self.total += 1
            return x.add_(1) @ x

    model, x = Counting().eval(), X.clone()
    assert compile_error(model, (x,)).location.source == "return x.add_(1) @ x"
    assert model.calls == model.total == 0 and torch.equal(x, X)
    assert "eager" not in compile_error(lambda x: x if x.sum() > 0 else -x, (X,)).message


FIRST, SECOND = replacing("tanh", R.sin, "First"), replacing("sigmoid", R.cos, "Second")
FINE = user_pass(lambda _: None, "Fine")


@pytest.mark.parametrize("is_sequential", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_two_faulty_passes_are_both_named(is_sequential):
    passes = [FIRST, FINE, SECOND]
    passes = [tvm.transform.Sequential(passes)] if is_sequential else passes
    found = tessera.bisect(net(), (X,), extra_passes=passes, vary=False)
    assert found.culprits == ("First", "Second") and "Second" in repr(found)
    assert "tessera bisect" not in repr(found)
    (kept,) = found.workaround["extra_passes"]
    assert FINE.same_as(kept.passes[0] if is_sequential else kept)


@pytest.mark.extended
@pytest.mark.parametrize("first_is_ours", [False, True])
@pytest.mark.parametrize("second_is_ours", [False, True])
def test_passes_that_are_only_wrong_together(first_is_ours, second_is_ours, monkeypatch):
    def rewritten(x):
        return R.divide(R.sinh(x), R.cosh(x))

    passes, names = [FINE], []
    if first_is_ours and second_is_ours:
        faults.plant(monkeypatch, "simplify", "tanh", lambda call: rewritten(*call.args), "ratio")
        names.append("simplify")
    elif first_is_ours:  # a converter is all that can come before a user's pass
        names.append(tessera.converts("aten::tanh")(rewritten).__name__)
    else:
        passes.append(replacing("tanh", rewritten, "Ratio"))
        names.append("Ratio")
    if second_is_ours:
        faults.plant(monkeypatch, "merge_qkv", "cosh", faults.slightly_wrong)
    else:
        passes.append(replacing("cosh", R.exp, "Rough"))
    found = tessera.bisect(torch.tanh, (X,), extra_passes=passes, vary=False)
    assert found.culprits == ("merge_qkv" if second_is_ours else "Rough", *names)
    assert f"only together with {names[0]}" in repr(found)
    torch.testing.assert_close(tessera.compile(torch.tanh, (X,), **found.workaround)(X), X.tanh())


def test_a_converter_that_replaces_a_built_in_one_is_a_suspect():
    tessera.converts("aten::sigmoid")(lambda x: R.sigmoid(x))

    @tessera.converts("aten::tanh")
    def rough_tanh(x):
        return R.sin(x)

    found = tessera.bisect(net(), (X,), vary=False, opt_level=0)
    assert (found.culprits, found.workaround) == (("rough_tanh",), None)
    assert "remove the converter rough_tanh (run and verified)" in repr(found)


@pytest.mark.extended
def test_an_onnx_converter_and_a_pass_are_both_named():
    @tessera.converts("Exp")
    def rough_exp(x):
        return R.cosh(x)

    model = faults.graph("(float[9] x) => (float[9] z) {a = Exp(x) z = Tanh(a)}")
    found = tessera.bisect(model, extra_passes=[FIRST], vary=False)
    assert found.culprits == ("rough_exp", "First")
    assert found.remedy == "remove the converter rough_exp, extra_passes=[]"


def thrice(x):
    return R.multiply(x, scalar(3, "float32"))


def thrice_in_te(x):
    builder = relax.BlockBuilder.current()
    return builder.emit_te(lambda a: te.compute(a.shape, lambda i, j: a[i, j] * 3), x)


@pytest.mark.extended
@pytest.mark.parametrize("converter", [thrice, thrice_in_te, raises, faults.segfault])
def test_the_converter_of_a_custom_operator_is_a_suspect(converter):
    tessera.converts(faults.twice)(converter)
    found = tessera.bisect(lambda x: faults.twice(x.relu()).sin(), (X,), vary=False, opt_level=0)
    assert (found.culprits, found.workaround) == ((converter.__name__,), None), found
    assert "for faults.twice, at" in repr(found)


def test_a_converter_that_raises_gets_its_line():
    tessera.converts("aten::tanh", "Tanh")(raises)
    for source in net(), faults.graph("(float[3, 16] x) => (float[3, 16] y) {y = Tanh(x)}"):
        error = compile_error(source, (X,))
        assert error.location.source == 'raise KeyError("planted")'
        assert "report" not in str(error) and "checker" not in str(error)
