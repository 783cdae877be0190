"""Questions about a graph, and edits to its text."""

import numpy as np
import pytest
import torch
import transformers

import tessera_tvm as tessera
from tessera_tvm import graph
from tessera_tvm.errors import ModelImportError, OptionError, TesseraError
from tests.explorer.kit import broken_pass, example


def test_check_passes_or_raises():
    assert "ok" in graph.check(*example())
    with pytest.raises(TesseraError, match="no such pattern"):
        graph.check(*example(), extra_passes=[broken_pass])
    with pytest.raises(OptionError, match="no option 'opt'"):
        graph.check(*example(), opt=1)


def test_dump_ir_and_trace(model, capsys):
    assert graph.dump_ir(model, level="tile").text == model.inspect("tile").text
    assert "def softmax" in capsys.readouterr().out
    program = tessera.import_model(lambda x: x.exp() * x, (torch.ones(2),))
    assert graph.dump_ir(level="graph", show=False).text == program.lower().text
    graph.trace(program).print()
    rows = [line.split()[:4] for line in capsys.readouterr().out.splitlines()[-2:]]
    assert rows == [["v0", "exp", "x", "float32[2]"], ["v1", "multiply", "v0,", "x"]]


def test_explain_says_what_fused_and_why_not(model):
    report = graph.explain(model, show=False)
    for words in ("packed_matmul, add, nn.gelu", "one anchor", "pack_weights", "arena", "kit.py"):
        assert words in report
    assert "fusion is turned off" in graph.explain(*example(), show=False, opt_level=1)


def _bert():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    shapes = {"input_ids": {1: torch.export.Dim("n", max=64)}}
    return transformers.BertModel(config).eval(), (torch.arange(12).view(2, 6),), shapes


def _convolution():
    layers = (
        torch.nn.Conv2d(3, 4, 3, 2, 1),
        torch.nn.MaxPool2d(2),
        torch.nn.Upsample(scale_factor=2),
    )
    return torch.nn.Sequential(*layers).eval(), (torch.randn(1, 3, 8, 8),), None


def _irregular():
    def irregular(x):
        y = torch.cond(x.sum() > 0, lambda x: x.cumsum(0), lambda x: x.clamp(max=-np.inf), (x,))
        return y.sort().values, x[x > 0] * 2, x[x < 0] * 2, y.topk(2).indices

    return irregular, (torch.arange(-2.0, 5.0),), None


@pytest.mark.parametrize("case", [_bert, _convolution, _irregular])
def test_text_that_is_read_back_is_the_same_model(case):
    net, inputs, shapes = case()
    program = tessera.import_model(net, inputs, dynamic_shapes=shapes)
    listing = program.lower("graph")
    again = tessera.compile(listing.edit(listing.text))
    torch.testing.assert_close(again(*inputs), tessera.compile(program)(*inputs), rtol=0, atol=0)


@pytest.fixture(scope="module")
def listing():
    return tessera.import_model(lambda x: x.exp() * x, (torch.ones(4),)).lower("graph")


def test_an_edit_is_compiled_and_has_the_locations_of_its_text(listing, tmp_path):
    path, x = tmp_path / "net.ir", torch.arange(-2.0, 2.0)
    path.write_text(listing.text.replace("exp(x)", "nn.relu(add(x, float32(0.5)))"))
    model = tessera.compile(listing.edit(path))
    torch.testing.assert_close(model(x), (x + 0.5).relu() * x)
    assert f"{path}:4" in model.inspect("graph")


@pytest.mark.parametrize(
    ("new", "words"),
    [
        ("exp(y)", "y is not defined"),
        ("exp(x", "does not parse"),
        ("frobnicate(x)", "no operator"),
        ("__import__('os').getpid()", "no operator"),
        ("add(x, zeros([3], 'float32'))", "broadcast"),
        ("3", "not a tensor"),
        ("add(x, 2.0)", "needs its dtype"),
        ("x + x", "write add"),
        ("tessera.block_matmul(x, x, x)", "no operator"),
        ("tessera.attention(x, x, x, scale=1, causal='False')", "causal cannot be"),
    ],
)
def test_a_bad_edit_names_its_line(listing, new, words):
    with pytest.raises(ModelImportError, match=words) as caught:
        listing.edit(listing.text.replace("exp(x)", new))
    assert caught.value.location.line == 4


def test_an_edited_slice_stays_within_its_tensor():
    x = torch.randn(4, 6)
    listing = tessera.import_model(lambda x: x[1:3] * 2, (x,)).lower("graph")
    longer = tessera.compile(listing.edit(listing.text.replace("[3]", "[8]")))
    torch.testing.assert_close(longer(x), x[1:] * 2)


def test_only_graph_ir_of_a_program_is_edited(model):
    with pytest.raises(OptionError, match="only a Program's"):
        model.inspect().edit("")
