"""Plans are edited in the text of Schedule IR, and mistakes in edited text are placed."""

import json
import re

import numpy as np
import pytest
import torch
from torch import nn
from tvm import relax, s_tir, te

import tessera_tvm as tessera
from tessera_tvm.errors import OptionError, TesseraError
from tests.relax_kit import module_of, noise

X = torch.from_numpy(noise(32, 96))
CPU = {"target": "cpu", "threads": 2}
GPU = {"target": "cuda:sm_90", "emulate": True}


def network(*layers):
    torch.manual_seed(0)
    return nn.Sequential(*(x for last in layers for x in (nn.Linear(96, 96), last))).eval()


NET = network(nn.Tanh(), nn.ReLU(), nn.ReLU()).requires_grad_(False)


@pytest.fixture(scope="module")
def program():
    return tessera.import_model(NET, (X,))


@pytest.fixture(scope="module")
def listing(program):
    return program.lower("schedule", **CPU)


def plans(listing):
    return re.findall(r"# plan: (.*)", listing.text)


def with_fields(text, count=1, **fields):
    for name, value in fields.items():
        text = re.sub(rf"(?<=[( ]){name}=\w+", f"{name}={value}", text, count=count)
    return text


NARROW = {"vectors": 1, "rows": 3, "tiles": 2, "panels": 1}


def test_an_edited_plan_repacks_only_its_own_weights(listing):
    edited = listing.edit(with_fields(listing.text, **NARROW))
    model = tessera.compile(edited, **CPU)
    torch.testing.assert_close(model(X), NET(X))
    after = model.inspect("schedule")
    assert plans(after) == [with_fields(plans(listing)[0], **NARROW), plans(listing)[1]]
    assert "# reason: edited at schedule-ir-" in after
    widths = [[x.shape[-1] for x in y.weights.values() if x.ndim == 3] for y in (listing, after)]
    assert widths[1][0] < widths[0][0] and widths[1][1:] == widths[0][1:]
    assert not tessera.autotune.records()
    # The text that results can be saved, edited further, and read by either listing.
    assert listing.edit(after.text).lower("schedule", **CPU).text.count("rows=3") == 1
    again = edited.lower("schedule", **CPU)
    twice = again.edit(with_fields(again.text, vectors=2)).lower("schedule", **CPU)
    assert plans(twice)[0] == with_fields(plans(after)[0], vectors=2)


def test_an_edited_plan_runs_on_a_gpu(program):
    listing = program.lower("schedule", target="cuda:sm_90")
    stages = 3 if "stages=2" in plans(listing)[0] else 2
    model = tessera.compile(listing.edit(with_fields(listing.text, stages=stages)), **GPU)
    assert f"stages={stages}" in plans(model.inspect("schedule"))[0]
    assert model.inspect("tile").text != program.lower("tile", **GPU).text
    torch.testing.assert_close(model(X), NET(X))


def test_the_cache_tells_an_edited_model_from_the_original():
    def model(x):
        for _ in range(33):
            x = x.softmax(-1) * 2
        return x

    program = tessera.import_model(model, (X,))
    listing = program.lower("schedule")
    edited = listing.edit(with_fields(listing.text, staged=False))
    for source in (program, edited, program):
        assert ("staged=False" in tessera.compile(source).inspect("schedule")) == (source is edited)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"opt_level": 1}, "edited for opt_level=2, and not for opt_level=1"),
        ({"opt_level": 3}, "edited"),
        ({"threads": 1}, "use threads=2"),
        ({"precision": "bf16"}, "precision=None"),
        ({"disabled_passes": ["plan_matmul"]}, "plan_matmul"),
        (GPU | {"threads": None}, "cuda:sm_90"),
    ],
)
def test_options_that_would_change_the_kernels_are_refused(listing, options, words):
    edited = listing.edit(with_fields(listing.text, **NARROW))
    with pytest.raises(OptionError, match=words):
        tessera.compile(edited, **CPU | options)


def test_edited_plans_are_not_lost_to_tuning_or_a_new_graph(listing):
    edited = listing.edit(with_fields(listing.text, **NARROW))
    with pytest.raises(OptionError, match="edited"):
        tessera.tune(edited, (X,), budget=1, threads=2)
    with pytest.raises(OptionError, match="new graph would lose"):
        edited.with_module(edited.module)


@pytest.mark.extended
def test_an_edited_program_is_verified(listing):
    edited = listing.edit(with_fields(listing.text, **NARROW))
    assert tessera.triage(edited, (X,), threads=2).code == "TESSERA_OK"


def test_gemms_that_cannot_be_told_apart_are_edited_together():
    weight = relax.const(noise(96, 96))

    def model(x):
        return relax.op.exp(relax.op.matmul(relax.op.tanh(relax.op.matmul(x, weight)), weight))

    listing = tessera.import_model(module_of(model, X.numpy())).lower("schedule", **CPU)
    with pytest.raises(TesseraError, match=r"give matmul_exp_\d vectors=1 too"):
        listing.edit(with_fields(listing.text, **NARROW))
    both = listing.edit(with_fields(listing.text, count=2, **NARROW))
    assert both.lower("schedule", **CPU).text.count("vectors=1") == 2


def test_a_plan_can_be_changed_in_the_module(listing):
    module = listing.module
    name = next(x for x in module.functions if "tanh" in x.name_hint)
    plan = dict(module[name].attrs["tessera.plan"].items())
    module[name] = module[name].with_attr("tessera.plan", plan | NARROW)
    assert "rows=3" in plans(listing.edit(module).lower("schedule", **CPU))[0]


def doubled(x):
    blocks = relax.BlockBuilder.current()
    x = blocks.emit(relax.op.exp(x))
    return blocks.emit_te(lambda a: te.compute(a.shape, lambda i: a[i] * 2, name="double"), x)


def test_text_that_names_a_kernel_after_a_lambda_is_read():
    listing = tessera.import_model(module_of(doubled, noise(64))).lower("graph")
    model = tessera.compile(listing.edit(listing.text.replace("exp(", "abs(")))
    np.testing.assert_array_equal(model(noise(64)), 2 * abs(noise(64)))


def test_a_trace_can_be_kept_or_removed():
    listing = tessera.import_model(module_of(doubled, noise(64))).lower("schedule")
    module = listing.module
    name = next(x for x in module.functions if "lambda" in x.name_hint)
    schedule = s_tir.Schedule(module[name])
    schedule.unroll(*schedule.get_loops(schedule.get_sblock("double")))
    plan = dict(module[name].attrs["tessera.plan"].items())
    trace = json.dumps(schedule.trace.as_json())
    module[name] = module[name].with_attr("tessera.plan", plan | {"trace": trace})
    traced = listing.edit(module).lower("schedule")
    assert "trace=[" in traced.edit(traced.text).lower("schedule")
    without = re.sub(r", trace=.*\)", ")", traced.text)
    assert plans(traced.edit(without).lower("schedule")) == plans(listing)
    with pytest.raises(TesseraError, match="parallel has no effect"):
        traced.edit(with_fields(traced.text, parallel=True))
    with pytest.raises(TesseraError, match="trace cannot be edited"):
        traced.edit(traced.text.replace("trace=[", "trace=[0, "))


def saved(text, path, encoding="utf-8-sig"):
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    return path


def check_mistake(listing, old, new, words, path):
    text, count = re.subn(old, new, listing.text, count=1)
    assert count == 1
    with pytest.raises(TesseraError, match=f"(?s){words}") as caught:
        listing.edit(saved(text, path))
    pairs = enumerate(zip(text.split("\n"), listing.text.split("\n"), strict=False), 1)
    line = next(n for n, (a, b) in pairs if a != b) + new.count("\n")
    assert (caught.value.location.file, caught.value.location.line) == (str(path), line)
    assert text.split("\n")[line - 1].strip() in str(caught.value)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("rows=", "row=", "no field row.*did you mean rows"),
        (r"rows=\d+", "rows=99", "cannot have rows=99.*1 to 14"),
        (r"rows=\d+", "rows=two", "rows cannot be two"),
        (r"rows=\d+", "rows=2, rows=3", "rows is given twice"),
        (r"rows=\d+, ", "", "lacks rows"),
        (r"lanes=\d+", "lanes=3", "cannot have lanes=3.*it needs lanes="),
        (r"tiles=\d+", "tiles=32", "tiles=32 does not fit.*it would with rows=1"),
        (r"parallel=\w+", "parallel=false", "did you mean False"),
        ("plan: matmul", "plan: matmull", "not matmull.*did you mean matmul"),
        ("# plan:", "# plann:", "did you mean plan"),
        ("# reason:", "# plan:", "second plan"),
        (r"= tanh\(", "= exp(", "`exp` in place of `tanh`"),
        (r"arena \+ 0", "arena + 64", r"`arena \+ 64` in place of"),
        (r"return v0|return v2", "return x", "`x` in place of"),
    ],
)
def test_a_mistake_in_schedule_ir_is_placed(listing, old, new, words, tmp_path):
    check_mistake(listing, old, new, words, tmp_path / "net.ir")


def test_comments_and_spacing_are_free_and_a_reason_is_kept(listing):
    text = re.sub("# reason: .*", "# reason: mine\n\n# a note", listing.text, count=1)
    after = listing.edit(text.replace(", ", " ,  ")).lower("schedule", **CPU)
    assert plans(after) == plans(listing) and "# reason: mine" in after


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (r"nn.relu\(", "nn.rleu(", "no operator nn.rleu.*did you mean nn.relu"),
        (r"nn.relu\(", "gelu(", "did you mean nn.gelu"),
        (r"tanh\(v\d+\)", "tanh(\n        inputt)", "inputt is not defined.*did you mean input"),
        (r"tanh\((v\d+)\)", r"nn.softmax(\1, axes=1)", "no attribute axes.*did you mean axis"),
        (r"tanh\((v\d+)\)", r"astype(\1, 'flaot32')", "no dtype flaot32.*did you mean float32"),
        (r"tanh\((v\d+)\)", r"tanh(\1) $", r"does not parse at `\$`"),
        (r"tanh\((v\d+)\)", r"matmul(\1, input)", r"matmul cannot.*input is float32\[32, 96\]"),
        (r"v0: float32", "v0: float16", r"v0 is float32\[32, 96\], and not float16"),
        (r"(_bias: float32)\[96", r"\1[97", "parameters of main.*`97` in place of `96`"),
    ],
)
def test_a_mistake_in_graph_ir_is_placed(program, old, new, words, tmp_path):
    check_mistake(program.lower("graph"), old, new, words, tmp_path / "net.ir")


@pytest.mark.parametrize("level", ["graph", "schedule"])
def test_text_is_read_however_it_was_saved(program, level, tmp_path):
    listing, path = program.lower(level), tmp_path / "net.ir"
    old, new = ("nn.relu(", "abs(") if level == "graph" else ("parallel=True", "parallel=False")
    text = listing.text.replace(old, new)
    for edited in (
        lambda: saved(text, path),
        lambda: saved(text, path).read_bytes().decode(),
        lambda: str(saved(text, path, "utf-16")),
    ):
        assert new in listing.edit(edited()).lower(level)
    with pytest.raises(TesseraError, match="cannot read"):
        listing.edit(tmp_path / "missing.ir")
    assert np.array_equal(*(x.weights["_0_bias"] for x in (listing, program)))
