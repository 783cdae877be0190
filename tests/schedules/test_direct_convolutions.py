import copy
import dataclasses
import random
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tessera_tvm as tessera
from tessera_tvm.base.target import resolve
from tessera_tvm.passes.schedule import direct, winograd
from tests.family_kit import assert_plans_match_reference


class Layers(nn.Module):
    """Applies each layer to an input of its own, after an activation."""

    def __init__(self, layers, channels_last=False):
        super().__init__()
        self.layers, self.channels_last = nn.ModuleList(layers), channels_last

    def forward(self, *xs):
        if self.channels_last:
            xs = [x.movedim(-1, 1) for x in xs]
        ys = [layer(F.leaky_relu(x)) for layer, x in zip(self.layers, xs, strict=True)]
        return [y.movedim(1, -1) for y in ys] if self.channels_last else ys


def prepared(cases, channels_last=False, dtype=torch.float32):
    """Returns the model and the inputs for some (layer, batch, *sizes)."""
    torch.manual_seed(0)
    inputs = [torch.randn(n, layer.in_channels, *sizes).to(dtype) for layer, n, *sizes in cases]
    if channels_last:
        inputs = [x.movedim(1, -1).contiguous() for x in inputs]
    layers = [copy.deepcopy(case[0]) for case in cases]
    return Layers(layers, channels_last).to(dtype).eval().requires_grad_(False), tuple(inputs)


def assert_matches(compiled, model, inputs, tolerance=1e-5):
    exact = copy.deepcopy(model).double()(*(x.double() for x in inputs))
    for layer, ours, theirs in zip(model.layers, compiled(*inputs), exact, strict=True):
        options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
        torch.testing.assert_close(ours.double(), theirs, msg=f"{layer}: {{}}".format, **options)


def families(compiled):
    return re.findall(r"# plan: (dense|depthwise|planar)\(", str(compiled.inspect("schedule")))


@pytest.fixture(autouse=True)
def _direct_at_any_size(monkeypatch):
    monkeypatch.setattr(direct, "_beats_packed_gemm", lambda *_: True)
    monkeypatch.setattr(winograd, "_MIN_CHANNELS", 1 << 20)


def cramped(target):
    """Returns a target whose caches are so small that every image is cut into several blocks."""
    return dataclasses.replace(target, l1_bytes=2 << 10, l2_bytes=16 << 10)


CASES = {
    "dense": [
        (nn.Conv2d(3, 20, (5, 3), 2, (2, 0)), 2, 17, 29),
        (nn.ConvTranspose2d(11, 24, 3, (2, 4), 1, output_padding=(1, 2)), 1, 6, 19),
        (nn.Conv3d(20, 32, 2, padding=1, dilation=(3, 1, 2), groups=2), 1, 5, 2, 9),
    ],
    "depthwise": [
        (nn.Conv2d(37, 37, 3, 2, 1, groups=37), 2, 9, 35),
        (nn.Conv1d(32, 32, 17, padding=20, dilation=2, groups=32), 1, 45),
        (nn.ConvTranspose2d(36, 36, (2, 5), 2, groups=18), 1, 4, 7),
    ],
    "planar": [
        (nn.Conv2d(19, 3, 3, padding=(2, 1), dilation=(2, 1)), 2, 11, 37),
        (nn.Conv2d(4, 2, 4, (3, 2), 1), 1, 11, 45),
        (nn.ConvTranspose1d(5, 1, 9, 4, 2), 3, 70),
    ],
}


@pytest.mark.parametrize("family", CASES)
def test_each_family_matches_eager_on_any_threads(family):
    model, inputs = prepared(CASES[family])
    compiled = tessera.compile(model, inputs, target=cramped(resolve("cpu", 3)), threads=3)
    assert families(compiled) == [family] * len(inputs)
    # The activation, the padding and the first transpose need no kernel.
    assert str(compiled.inspect("schedule")).count("# plan: pointwise") <= len(inputs)
    assert_matches(compiled, model, inputs)
    alone = tessera.compile(model, inputs, threads=1)
    torch.testing.assert_close(alone(*inputs), compiled(*inputs), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
def test_every_vector_width(target, channels_last):
    model, inputs = prepared([case for cases in CASES.values() for case in cases], channels_last)
    assert_matches(tessera.compile(model, inputs, target=cramped(target)), model, inputs)


@pytest.mark.extended
def test_symbolic_sizes_and_values_that_are_not_finite():
    cases = [CASES["dense"][1], CASES["depthwise"][0], CASES["planar"][0]]
    model, inputs = prepared(cases, channels_last=True)
    sizes = [dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC) for _ in inputs]
    compiled = tessera.compile(model, inputs, dynamic_shapes=(tuple(sizes),))
    assert sorted(families(compiled)) == sorted(CASES)
    for height, width in (3, 4), (70, 131):
        inputs = [torch.randn(x.shape[0], height, width, x.shape[-1]) for x in inputs]
        for x in inputs:
            x[0, 0, 0, 0], x[-1, -1, -1, -1] = torch.nan, torch.inf
        assert_matches(compiled, model, inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]
)
def test_other_dtypes(dtype, tolerance):
    model, inputs = prepared([cases[0] for cases in CASES.values()], dtype=dtype)
    compiled = tessera.compile(model, inputs)
    assert len(families(compiled)) == len(inputs)
    assert_matches(compiled, model, inputs, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("family", CASES)
def test_every_plan_matches_the_reference(family):
    model, inputs = prepared(CASES[family][:1])
    assert_plans_match_reference(family, model, *inputs)


@pytest.mark.extended
@pytest.mark.parametrize(
    "options", [{"opt_level": 0}, {"target": "cuda", "emulate": True}, {"precision": "fp16"}]
)
def test_a_transposed_convolution_without_its_kernel(options):
    cases = [
        (nn.ConvTranspose1d(4, 6, 4, 2, 1, output_padding=1, groups=2), 2, 5),
        (nn.ConvTranspose2d(3, 5, (3, 2), (2, 3), (3, 0), (1, 2), dilation=(1, 2)), 1, 5, 3),
    ]
    model, inputs = prepared(cases)
    compiled = tessera.compile(model, inputs, **options)
    assert_matches(compiled, model, inputs, 4e-3 if "precision" in options else 1e-5)


def test_everyday_layers_have_a_task_for_each_of_many_threads():
    cases = [
        (nn.ConvTranspose1d(256, 128, 16, 8, 4), 1, 300),
        (nn.Conv2d(960, 960, 3, padding=1, groups=960), 1, 7, 7),
        (nn.Conv2d(64, 3, 3, padding=1), 1, 64, 64),
    ]
    text = str(tessera.import_model(*prepared(cases)).lower("schedule", threads=32))
    counts = [int(count) for count in re.findall(r"# reason: (\d+) tasks, each", text)]
    assert len(counts) == len(cases) and min(counts) >= 32


def random_case(draw):
    """Returns a (layer, batch, *sizes) with random geometry and channels."""
    rank, groups = draw.choice([1, 2, 2, 3]), draw.choice([1, 1, 2, 3, 9, 20])
    widths = [1, 1, 2, 3, 4, 8] if groups > 2 else [1, 2, 3, 5, 8, 17, 40]
    channels = [groups * draw.choice(widths) for _ in range(2)]

    def each(*choices):
        return [draw.choice(choices) for _ in range(rank)]

    kernel, dilation = each(1, 2, 3, 4, *[5, 9] * (rank < 3)), each(1, 1, 1, 2, 3)
    stride, padding = each(1) if draw.random() < 0.4 else each(1, 2, 3), each(0, 1, 2, 5)
    extra = each(1, 2, 3, 8, *[21, 50] * (rank < 3))
    axes = list(zip(kernel, stride, dilation, padding, extra, strict=True))
    if draw.random() < 0.5:
        layer = getattr(nn, f"Conv{rank}d")(*channels, kernel, stride, padding, dilation, groups)
        sizes = [max((k - 1) * d - 2 * p, 0) + n for k, _, d, p, n in axes]
    else:
        options = [draw.randrange(s) for s in stride], groups, True, dilation
        layer = getattr(nn, f"ConvTranspose{rank}d")(*channels, kernel, stride, padding, *options)
        sizes = [max(-((k - 1) * d - 2 * p) // s + 1, 0) + n for k, s, d, p, n in axes]
    return layer, draw.choice([1, 1, 3]), *sizes


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_convolutions(target, seed):
    draw = random.Random(f"{seed} {target.vector_bytes}")
    model, inputs = prepared([random_case(draw) for _ in range(16)], channels_last=bool(seed % 2))
    assert_matches(tessera.compile(model, inputs, target=cramped(target)), model, inputs)


@pytest.mark.extended
@pytest.mark.parametrize(("batch", "fired"), [(1, True), (2, False)])
def test_squeeze_and_excitation_scales_the_next_filters(batch, fired):
    before, after = torch.randn(12, 3, 1, 1), torch.randn(5, 12, 1, 1) / 4

    def block(x):
        x = F.conv2d(x, before)
        return F.conv2d(x * x.mean((2, 3), keepdim=True).sigmoid(), after)

    x = torch.randn(batch, 3, 6, 7)
    compiled = tessera.compile(block, (x,))
    scales_image = f"float32[{batch}, 6, 7, 12] = multiply" in compiled.inspect("schedule")
    assert scales_image != fired
    torch.testing.assert_close(compiled(x), block(x))
