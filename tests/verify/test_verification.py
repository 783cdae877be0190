"""Faults that one sample, one scale or a loose tolerance would hide."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.export import Dim

import tessera_tvm as tessera
from tessera_tvm.ir.builder import dtype, emit, scalar
from tessera_tvm.passes.quantization import weights as quantize
from tessera_tvm.verify.model_under_test import ModelUnderTest, Source
from tessera_tvm.verify.ranges import RangeAnalysis
from tessera_tvm.verify.samples import SampleSpec, Sampling
from tessera_tvm.verify.values import InputInfo, Restriction, ValueRange, varied_array
from tests.debug import faults
from tests.debug.faults import R, X, graph, net, replacing

BATCH = ({0: Dim("batch")},)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def encoder():
    model = graph("""(int64[B, L] ids, int64[B, L] attention_mask) => (float[B, L] y) {
        x = Gather(table, ids)
        keep = Cast<to=1>(attention_mask)
        y = Mul(x, keep)}""")
    table = np.random.default_rng(0).standard_normal(1000, np.float32)
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    return model


def mean_of_three(x):
    return R.divide(R.sum(x, [0]), scalar(3, "float32"))


def test_ids_are_drawn_over_their_table_and_masks_are_padded():
    tested = ModelUnderTest(lambda: Source.of(encoder()), Sampling())
    sample = tested.sampler.sample(SampleSpec(0, Restriction.NONE, (("B", 3), ("L", 9))))
    ids, mask = sample.arrays.values()
    assert (ids.min(), ids.max()) == (0, 999) and len(np.unique(ids)) > 20
    assert mask[-1].all() and mask[:, 0].all() and not mask[:-1, -1].any()
    assert str(sample) == "made up (B=3, L=9)"


def test_a_range_is_propagated_back_through_offsets_and_casts():
    small, large = torch.zeros(10, 2), torch.zeros(500, 2)

    def model(a, b, x):
        return small[a.long().flatten() + 2], large[b], small[b // 4], x * 2

    inputs = torch.zeros(2, 2).int(), torch.zeros(3).long(), torch.zeros(3).long()
    found = RangeAnalysis(tessera.import_model(model, inputs)._imported).at({})
    assert found == {0: ValueRange(0, 7), 1: ValueRange(0, 39)}


@pytest.mark.parametrize("vary", [slow(True), False])
@pytest.mark.parametrize(
    "converter",
    [
        "'Mul')(lambda x, keep: x",
        "'Gather')(lambda x, i, *, axis=0: op.take(x, i.astype('uint8').astype('int64'), axis)",
    ],
)
def test_made_up_inputs_show_a_wrong_converter(converter, vary, tmp_path):
    plugin = tmp_path / "wrong.py"
    plugin.write_text(
        f"import tessera_tvm\nfrom tvm.relax import op\ntessera_tvm.converts({converter})"
    )
    report = tessera.triage(encoder(), plugins=[plugin], vary=vary)
    assert report.code == "E_VERIFY_MISMATCH" and "made up" in report.inputs[0]
    assert tessera.triage(encoder(), vary=vary).severity == "INFO"  # the converter is gone again


def test_other_sizes_are_tried_and_the_failing_one_is_dumped(tmp_path):
    def model(x):
        return x.mean(0)

    options = {"dynamic_shapes": BATCH, "extra_passes": [replacing("mean", mean_of_three)]}
    assert tessera.triage(model, (X,), vary=False, **options).ok
    report = tessera.triage(model, (X,), dump=tmp_path / "dump", **options)
    assert (report.operator, report.inputs) == ("aten.mean.dim", ("varied (batch=5)",))
    again = tessera.triage(tmp_path / "dump", extra_passes=options["extra_passes"])
    assert again.same_failure(report)


def test_a_lookup_that_only_eager_skips_is_no_failure():
    def model(x, mask):
        if not torch.compiler.is_compiling() and mask.all():
            return x * 1
        return x * mask[torch.arange(x.shape[0])]

    sizes = {0: Dim("rows")}, {0: Dim("flags")}
    report = tessera.triage(model, (X, torch.ones(3, 16).bool()), dynamic_shapes=sizes)
    assert report.severity == "INFO" and len(report.inputs) > 4


def test_a_reference_that_breaks_on_a_sample_is_not_taken_to_refuse_it():
    def failing_with(error):
        def model(x):
            if not torch.compiler.is_compiling() and not torch.equal(x, X):
                raise error
            return x + 1

        return tessera.triage(model, (X,), opt_level=0)

    assert failing_with(ValueError("not these")).severity == "INFO"
    report = failing_with(FileNotFoundError("lost"))
    assert report.severity == "WARNING" and "varied were not checked" in report.message


def test_the_users_samples_are_each_verified():
    wrong = replacing("abs", lambda x: R.minimum(R.abs(x), scalar(50, "float32")))
    report = tessera.triage(torch.abs, samples=[(X,), (X * 100,)], extra_passes=[wrong])
    assert (report.code, report.inputs) == ("E_VERIFY_MISMATCH", ("given sample 2",))


def test_a_model_for_which_no_inputs_can_be_made_up_does_not_pass():
    model = graph("(float[N] x) => (float[7, 11] y) <int64[2] s = {7, 11}> {y = Reshape(x, s)}")
    report = tessera.triage(model)
    assert report.code == "E_REFERENCE_FAILED" and "--input" in report.hints[0]
    assert tessera.triage(model, (np.ones(77, "f4"),)).ok


def test_lengths_that_leave_no_padding_are_shortened():
    request = InputInfo("n", (4,), np.dtype("i8"), example=np.full(4, 8))
    lengths = varied_array(request, Restriction.NONE, np.random.default_rng(0))
    assert (lengths.min(), lengths.max()) == (1, 8)


def wide_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32)).eval(), (
        torch.randn(8, 64),
    )


@pytest.mark.parametrize("precision", ["bf16", slow("int8"), slow("int4-weights")])
def test_a_precision_hides_no_wrong_pass(precision):
    assert tessera.triage(*wide_net(), precision=precision).severity == "INFO"
    wrong = replacing("tanh", lambda x: R.multiply(R.tanh(x), scalar(1.01, "float32")))
    report = tessera.triage(*wide_net(), precision=precision, extra_passes=[wrong], vary=False)
    assert report.message.startswith(f"even without {precision}")


def test_wrong_quantization_differs_from_its_simulation(monkeypatch):
    right = quantize._weights

    def wrong(call):
        weights = right(call)
        return replace(weights, scale=emit(weights.scale * scalar(1.02, "float32")))

    monkeypatch.setattr(quantize, "_weights", wrong)
    assert "a simulation of int8" in tessera.triage(*wide_net(), precision="int8").message


@pytest.mark.parametrize("has_products", [False, slow(True)])
def test_a_small_fault_shows_in_a_bfloat16_model(has_products):
    case = (
        (wide_net()[0].bfloat16() if has_products else torch.tanh),
        (wide_net()[1][0].bfloat16(),),
    )
    assert tessera.triage(*case).ok
    wrong = replacing("tanh", lambda x: R.multiply(R.tanh(x), scalar(1.03, dtype(x))))
    assert tessera.triage(*case, extra_passes=[wrong]).code == "E_VERIFY_MISMATCH"


@pytest.mark.slow
def test_a_model_that_draws_random_numbers_is_compared_with_opt_level_0():
    def model(x):
        return x.tanh() + torch.rand_like(x)

    report = tessera.triage(model, (X,))
    assert report.severity == "WARNING" and "opt level 0" in report.message
    wrong = tessera.triage(model, (X,), extra_passes=[replacing("tanh", R.sigmoid)])
    assert wrong.code == "E_VERIFY_MISMATCH"


@pytest.mark.parametrize(("operator", "size"), [("tanh", 1), slow("sin", 259)])
def test_a_fault_in_another_branch_is_placed_and_dumped(operator, size, tmp_path):
    def model(x):
        return x.tanh() if x.shape[0] == 1 else x.exp() if x.shape[0] < 100 else x.sin()

    passes = [replacing(operator, R.sigmoid)]
    report = tessera.triage(
        model, (X,), dynamic_shapes=BATCH, extra_passes=passes, dump=tmp_path / "d"
    )
    assert (report.operator, report.inputs) == (f"aten.{operator}", (f"varied (batch={size})",))
    assert tessera.triage(tmp_path / "d", extra_passes=passes).same_failure(report)


@dataclass
class Memory:
    last: torch.Tensor
    history: list


def test_what_a_model_leaves_in_its_arguments_is_compared():
    def model(memory):
        memory.history.append(memory.last.tanh())
        memory.last = memory.last + 1
        return memory.last * 2

    assert tessera.triage(model, (Memory(X, []),)).severity == "INFO"
    wrong = tessera.triage(model, (Memory(X, []),), extra_passes=[replacing("tanh", R.sigmoid)])
    assert "memory.history[0] after the call" in wrong.message


@pytest.mark.parametrize("x", [X.T, slow(X[:, ::2]), slow(X[:1].expand(3, 16))])
def test_varied_inputs_keep_a_layout_that_matters(x):
    report = tessera.triage(lambda x: x.contiguous().mul_(2) + 1, (x,))
    assert report.ok and report.inputs == ("given", "varied")


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x):
        return self.total.add_(x.mul_(2).sum(0)) * 1


def test_state_and_inputs_in_shared_memory_stay_as_they_were():
    model, x = Total().eval().share_memory(), (X + 1).share_memory_()
    report = tessera.triage(model, (x,))
    assert report.severity == "INFO" and len(report.inputs) > 1
    assert not model.total.any() and torch.equal(x, X + 1)


@pytest.mark.slow
def test_mixing_precisions_leaves_the_samples_alone():
    model, (x,) = wide_net()
    before = x.clone()
    found = tessera.mix_precision(
        lambda x: model(x.mul_(2)), [(x,)], precision="bf16", tolerance=0.05
    )
    assert torch.equal(x, before) and not found.keep_float32


@pytest.mark.slow
def test_components_keep_the_layers_that_were_named():
    model = nn.Sequential(wide_net()[0], nn.Linear(32, 4)).eval()
    options = {"precision": "int8", "keep_float32": ["0.2", "1"], "vary": False}
    table = tessera.triage_components(model, wide_net()[1], **options)
    assert table.ok and table["0"].options["keep_float32"] == ["2"] and not table["1"].options


def test_options_that_would_do_nothing_are_refused(tmp_path):
    program = tessera.import_model(net(), (X,))
    compiled = tessera.compile(program)
    (tmp_path / "empty.py").write_text("")
    cases = [
        (compiled, {"opt_level": 0}),
        (compiled, {"tolerance": 0.1}),
        (compiled, {"plugins": [tmp_path / "empty.py"]}),
        (program, {"dynamic_shapes": BATCH}),
        (program, {"seed": 1, "vary": False}),
        (program, {"samples": [X]}),
    ]
    for source, options in cases:
        with pytest.raises(tessera.errors.OptionError) as caught:
            tessera.triage(source, (X,), **options)
        assert caught.value.where == next(iter(options))
    with pytest.raises(tessera.errors.OptionError, match="every opt level"):
        tessera.scan_opt_levels(faults.net(), (X,), opt_level=1)
