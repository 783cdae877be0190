"""In whole models, an operator links to the kernels that compute it, and to no others."""

import re
from typing import NamedTuple

import pytest
import torch

import tessera_tvm as tessera
from tessera_tvm.explorer import builds
from tessera_tvm.ir.graph import all_values
from tessera_tvm.ir.location import LAYOUT_CHANGE, locations
from tessera_tvm.schedules.common.movement import VIEWS
from tessera_tvm.zoo import architectures
from tests.explorer.kit import conv_example, conv_onnx

# For each kind of source operator, the operators of Schedule IR that can compute some of it.
CONVOLUTION = "conv|matmul|winograd"
COMPUTED_BY = {
    "conv": CONVOLUTION,
    "batchnorm": f"{CONVOLUTION}|add",
    "linear": "matmul|gemv|add",
    "relu": "relu",
    "gelu": "gelu",
    "add": "add",
    "ne": "not_equal",
    "maxpool": "pool",
    "adaptiveavgpool": "mean",
    "layernorm": "layer_norm",
    "embedding": "take|check|less|greater_equal|logical_and",
    "scaleddotproductattention": "attention|where",
    "softmax": "softmax",
}
MOVES = {*VIEWS, "nn.pad", "pack"}


class Call(NamedTuple):
    operators: tuple[str, ...]
    locations: list
    text: str


def _kind(location):
    """Turns "max_pool2d_3" or "/bn/BatchNormalization" into a key of `COMPUTED_BY`."""
    name = re.sub(r"\dd|[\d_]", "", location.node.rpartition("/")[2].lower())
    return name.removesuffix("alization")


def _calls(model, inputs=None, **options):
    build = builds.build(model, inputs, options, "schedule")
    assert build.error is None
    operators = {x.name: x.operators for x in build.kernels()}
    lines = [(re.search(r" = (\w+)\(", text), text, at) for text, at in build.lines("schedule")]
    return [Call(operators[x[1]], at, text) for x, text, at in lines if x and x[1] in operators]


def _nodes(calls, operator):
    """Returns the source operators of each call of a kernel that has an operator."""
    having = (call for call in calls if any(operator in x for x in call.operators))
    return [{x.node for x in call.locations} for call in having]


def _bert():
    inputs = torch.arange(16)[None], torch.ones(1, 16, dtype=torch.long)
    return architectures.Bert(words=50, width=32, heads=2, num_layers=2).eval(), inputs


MODELS = {"resnet": architectures.resnet18, "bert": _bert, "onnx": lambda: (conv_onnx(),)}


@pytest.fixture(
    scope="module", params=[pytest.param("resnet", marks=pytest.mark.extended), "bert", "onnx"]
)
def program(request):
    return tessera.import_model(*MODELS[request.param]())


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_operators_and_kernels_match(program, target):
    calls = _calls(program, target=target)
    for call in calls:
        working = [x for x in call.operators if x not in MOVES]
        sources = {_kind(x) for x in call.locations} & COMPUTED_BY.keys()
        for kind in sources:
            assert any(re.search(COMPUTED_BY[kind], x) for x in working), call.text
        for operator in working:
            assert any(re.search(COMPUTED_BY[kind], operator) for kind in sources), call.text
        assert working or call.locations == [LAYOUT_CHANGE], call.text

    imported = {x for call in all_values(program._imported.module) for x in locations(call.span)}
    linked = {x for call in calls for x in call.locations}
    assert {x for x in imported if _kind(x) in COMPUTED_BY} <= linked

    # A convolution is in the kernel that reads its filters, and in those of Winograd's method.
    for place in (x for x in imported if _kind(x) == "conv"):
        stage = re.search(r"stages\.(\d)", place.node)
        filters = f"conv{stage[1]}" if stage else f"_{place.module.replace('.', '_')}_weight"
        for call in calls:
            if "winograd_input" not in call.operators:
                assert bool(re.search(rf"\b{filters}", call.text)) == (place in call.locations)


def test_a_recognized_pattern_keeps_all_of_its_operators():
    def attend(q, k, v):
        weights = (q @ k.transpose(-1, -2) * 0.25).softmax(-1)
        return weights @ v

    (nodes,) = _nodes(_calls(attend, tuple(torch.randn(3, 1, 2, 8, 16))), "attention")
    assert nodes >= {"matmul", "mul", "softmax", "matmul_1"}


def test_a_folded_scale_and_a_repeated_call_link_to_the_kernel_that_remains():
    weights, scale = torch.randn(8, 8), torch.rand(8) + 1

    def twice(x):
        return (x @ weights) * scale, x.softmax(0), x.softmax(0) + 1

    calls = _calls(twice, (torch.randn(8, 8),))
    assert _nodes(calls, "matmul") == [{"matmul", "mul"}]
    assert _nodes(calls, "softmax") == [{"softmax", "softmax_1"}]


def test_a_models_own_transpose_and_pad_keep_their_places():
    filters = torch.randn(8, 8, 1, 1)

    def moving(x):
        y = torch.nn.functional.pad(torch.conv2d(x, filters), (1, 1, 1, 1))
        return y, x.transpose(2, 3).contiguous()

    calls = _calls(moving, (torch.randn(1, 8, 6, 6),))
    assert ["pad" in nodes for nodes in _nodes(calls, "nn.pad")] == [True]
    assert {"transpose"} in _nodes(calls, "permute_dims")


def test_a_profile_does_not_charge_a_module_for_a_layout_change():
    net, inputs = conv_example()
    model = tessera.compile(net, inputs, threads=1)
    with tessera.profile.session() as session:
        model(*inputs)
    rows = [x for x in session.runs[0].rows if re.fullmatch(r"(permute_dims_|pad_)+\d+", x.kernel)]
    assert rows
    assert {(x.where, x.module) for x in rows} == {("inserted layout change", "")}
