import dataclasses
import re

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tessera_tvm as tessera
from tessera_tvm.base.target import resolve
from tessera_tvm.errors import OptionError


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)]
)
@pytest.mark.parametrize(
    "options", [{}, {"opt_level": 0}, {"target": "cuda", "emulate": True}], ids=str
)
def test_only_the_operands_are_rounded(precision, dtype, options):
    def gemms(a, b, image, filters):
        return (
            a @ b,
            a[:1] @ b,
            F.conv2d(image, filters, padding=1),
            F.conv2d(image, filters[..., :1, :1]),
        )

    torch.manual_seed(0)
    shapes = (9, 64), (64, 20), (1, 8, 5, 5), (12, 8, 3, 3)
    inputs = tuple(100 + 50 * torch.rand(shape) for shape in shapes)  # sums overflow float16
    model = tessera.compile(gemms, inputs, precision=precision, **options)
    expected = gemms(*(x.to(dtype).float() for x in inputs))
    torch.testing.assert_close(model(*inputs), expected, rtol=2e-6, atol=0)
    assert not torch.allclose(expected[0], gemms(*inputs)[0], rtol=2e-6)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(18, 21, 3, padding=1), nn.Conv2d(21, 64, 3, 2, 1)
        self.dense, self.last = nn.Linear(64, 67), nn.Linear(67, 70)

    def forward(self, x):
        y = self.second(self.first(x).relu()).flatten(2).transpose(1, 2)
        return self.last(F.gelu(self.dense(y)))


def error_of(actual, expected):
    return float((actual - expected).abs().max() / expected.abs().max())


@pytest.fixture(scope="module")
@torch.no_grad()
def layers():
    torch.manual_seed(0)
    net, x = Layers().eval(), torch.randn(2, 18, 9, 11)
    return tessera.import_model(net, (x,)), x, net(x)


def _targets():
    host = resolve("cpu", 2)
    plain = tuple(name for name in host.features if "vnni" not in name and "bf16" not in name)
    return host, dataclasses.replace(host, features=plain, bfloat16_dot=True)


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [
        ("bf16", 1e-4, 1e-2),
        ("int8", 1e-3, 4e-2),
        ("int8-weights", 5e-4, 2e-2),
        ("int4-weights", 5e-3, 0.15),
    ],
)
@pytest.mark.extended
def test_packed_kernels_agree_with_plain_loops(layers, precision, least, most):
    program, x, expected = layers
    plain = tessera.compile(program, precision=precision, opt_level=1)(x)
    assert least < error_of(plain, expected) < most
    for target in _targets():
        model = tessera.compile(program, precision=precision, target=target)
        assert error_of(model(x), plain) < least * 4
    assert re.search("_pairs|pmaddwd|sdot|mmla", str(model.inspect("schedule")))


@torch.no_grad()
def test_the_layer_that_is_sensitive_to_int8_is_found():
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))).eval()
    net[1].bias[0], net[2].weight[:, 0] = 3000, 0  # one huge activation, which drowns the others
    samples = [(torch.randn(5, 32),) for _ in range(2)]
    found = tessera.mix_precision(net, samples, precision="int8", tolerance=0.03)
    assert found.keep_float32 == ("2",) == tuple(found.sensitivity)[:1]
    again = tessera.compile(net, samples[0], precision="int8", keep_float32=found.keep_float32)
    assert 0 < error_of(again(*samples[0]), net(*samples[0])) <= 0.03
    assert torch.equal(again(*samples[0]), found.model(*samples[0]))
    with pytest.raises(OptionError, match="no layer called 'two'"):
        tessera.compile(net, samples[0], precision="int8", keep_float32=["two"])


def _slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        (torch.bfloat16, "int8-weights"),
        (torch.bfloat16, "int4-weights"),
        (torch.float16, "int8"),
        _slow(torch.bfloat16, "int8"),
        _slow(torch.float16, "int8-weights"),
        _slow(torch.float16, "int4-weights"),
    ],
)
@torch.no_grad()
def test_a_16_bit_model_is_quantized_as_its_float32_copy_is(dtype, precision):
    torch.manual_seed(0)
    net, x = nn.Linear(64, 64, bias=False).to(dtype), torch.randn(3, 64).to(dtype)
    model, own = tessera.compile(net, (x,), precision=precision), net(x)
    wide = tessera.compile(net.float(), (x.float(),), precision=precision)
    torch.testing.assert_close(model(x), wide(x.float()).to(dtype), rtol=0, atol=0)
    assert not torch.equal(model(x), own)
    assert model._artifact.weights.nbytes < 0.6 * 2 * net.weight.numel()


@pytest.mark.parametrize("options", [{}, _slow({"target": "cuda", "emulate": True})], ids=str)
def test_an_onnx_model_in_float16_is_rounded_to_bfloat16(options):
    graph = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (float16[4, 32] a, float16[32, 32] b) => (float16[4, 32] y) { y = MatMul(a, b) }
    """)
    a, b = np.full((4, 32), 1 + 2**-10, np.float16), np.eye(32, dtype=np.float16)
    result = tessera.compile(graph, precision="bf16", **options)(a, b)
    np.testing.assert_array_equal(result, np.ones_like(a), strict=True)


def test_positions_are_not_rounded():
    def angles(positions, frequencies, x):
        return frequencies[:, None] @ positions[None], x @ x

    inputs = torch.arange(1000.0, 1008), torch.rand(4), torch.ones(4, 4)
    model = tessera.compile(angles, inputs, precision="bf16", opt_level=0)
    torch.testing.assert_close(model(*inputs), angles(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("net", "dtype", "options"),
    [
        (nn.ReLU(), torch.float32, {"precision": "bf16"}),
        (nn.Linear(16, 4), torch.float64, {"precision": "int8"}),
        (nn.Conv1d(16, 4, 3), torch.float32, {"precision": "int8-weights"}),
        (nn.Linear(16, 4), torch.bfloat16, {"precision": "tf32", "target": "cuda:sm_90"}),
    ],
)
def test_a_precision_with_nothing_to_act_on_is_refused(net, dtype, options):
    program = tessera.import_model(net.to(dtype), (torch.ones(1, 16, 16, dtype=dtype),))
    with pytest.raises(OptionError, match="would change nothing"):
        program.lower(**options)


def test_the_precision_that_a_model_has_is_accepted():
    program = tessera.import_model(nn.Linear(16, 4).bfloat16(), (torch.ones(2, 16).bfloat16(),))
    assert program.lower(precision="bf16").text == program.lower().text


def _two_heads():
    torch.manual_seed(0)
    layers = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("wanted", "other")})
    layers.forward = lambda x: {name: layer(x) for name, layer in layers.items()}
    return layers.eval(), [(torch.randn(5, 32),) for _ in range(2)]


@pytest.mark.extended
def test_the_users_metric_decides_what_stays_in_float32():
    def metric(result, expected):
        return expected["wanted"].sub_(result["wanted"]).abs().mean()

    found = tessera.mix_precision(*_two_heads(), precision="int8", tolerance=1e-5, metric=metric)
    assert found.keep_float32 == ("wanted",)
    assert found.sensitivity["wanted"] > 1e-4 > found.error >= found.sensitivity["other"] == 0


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        ("mse", "metric cannot be 'mse'"),
        (lambda model: 0, "cannot be called with two arguments"),
        _slow(lambda a, b: a["missing"], "raised KeyError on sample 1"),
        _slow(lambda a, b: a["other"] - b["other"], r"returned a Tensor\[5, 32\]"),
        _slow(lambda a, b: None, "returned a NoneType"),
        _slow(lambda a, b: 1.0, "gives 1 for float32 itself"),
        _slow(lambda a, b: float("nan"), "gives inf for float32 itself"),
    ],
)
def test_a_bad_metric_is_refused(metric, words):
    with pytest.raises(OptionError, match=words):
        tessera.mix_precision(*_two_heads(), precision="int8", tolerance=0.1, metric=metric)
