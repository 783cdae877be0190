import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tessera_tvm as tessera
from tessera_tvm.target import resolve


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)]
)
@pytest.mark.parametrize(
    "options", [{}, {"opt_level": 0}, {"target": "cuda", "emulate": True}], ids=str
)
def test_only_the_operands_are_rounded(precision, dtype, options):
    def products(a, b, image, filters):
        return (
            a @ b,
            a[:1] @ b,
            F.conv2d(image, filters, padding=1),
            F.conv2d(image, filters[..., :1, :1]),
        )

    torch.manual_seed(0)
    shapes = (9, 64), (64, 20), (1, 8, 5, 5), (12, 8, 3, 3)
    inputs = tuple(100 + 50 * torch.rand(shape) for shape in shapes)  # sums overflow float16
    model = tessera.compile(products, inputs, precision=precision, **options)
    expected = products(*(x.to(dtype).float() for x in inputs))
    torch.testing.assert_close(model(*inputs), expected, rtol=2e-6, atol=0)
    assert not torch.allclose(expected[0], products(*inputs)[0], rtol=2e-6)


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
def test_packed_kernels_agree_with_plain_loops(layers, precision, least, most):
    program, x, expected = layers
    plain = tessera.compile(program, precision=precision, opt_level=1)(x)
    assert least < error_of(plain, expected) < most
    for target in _targets():
        model = tessera.compile(program, precision=precision, target=target)
        assert error_of(model(x), plain) < least * 4
    assert ("_pairs" in model.inspect("schedule")) == ("weights" not in precision)


@pytest.mark.parametrize(
    ("cpu", "precision", "instruction"),
    [
        ("znver4", "bf16", "vdpbf16ps"),
        ("znver4", "int8", "vpdpbusd"),
        ("alderlake", "int8", "vpdpbusd"),
        ("x86-64-v3", "int8", "vpmaddwd"),
    ],
)
def test_dot_product_instructions_are_used(layers, cpu, precision, instruction):
    assert f"\t{instruction}\t" in layers[0].lower(
        "target", target=f"cpu:{cpu}", precision=precision
    )


@torch.no_grad()
def test_the_layer_that_cannot_bear_int8_is_found():
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))).eval()
    net[1].bias[0], net[2].weight[:, 0] = 3000, 0  # one huge activation, which drowns the others
    samples = [(torch.randn(5, 32),) for _ in range(2)]
    found = tessera.mix_precision(net, samples, precision="int8", tolerance=0.03)
    assert found.keep_float32 == ("2",) == tuple(found.sensitivity)[:1]
    again = tessera.compile(net, samples[0], precision="int8", keep_float32=found.keep_float32)
    assert 0 < error_of(again(*samples[0]), net(*samples[0])) <= 0.03
    assert torch.equal(again(*samples[0]), found.model(*samples[0]))
    with pytest.raises(tessera.errors.OptionError, match="no layer called 'two'"):
        tessera.compile(net, samples[0], precision="int8", keep_float32=["two"])
