"""Norms, softmaxes and paired reductions, in both layouts."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tessera_tvm as tessera
from tests.family_kit import assert_plans_match_reference
from tests.frontends.onnx import kit as onnx_kit
from tests.marks import with_slow
from tests.relax_kit import fired, noise


def tensor(*shape):
    return torch.tensor(noise(*shape))


def kernels_of(model):
    return [site.kernel.rpartition("_")[0] for site in model._artifact.sites]


def channel_norm(x):
    centred = x - x.mean(1, keepdim=True)
    scale = torch.linspace(1, 2, x.shape[1], dtype=x.dtype)[:, None, None]
    return centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt() * scale


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 12, 1), nn.Conv2d(12, 1, 1)
        self.group = nn.GroupNorm(3, 12)
        self.group.weight.data, self.group.bias.data = tensor(2, 12)

    def forward(self, x):
        x = F.silu(self.group(self.first(x)))
        return self.last(channel_norm(F.instance_norm(x)).cumsum(2) / 8)


@pytest.mark.parametrize("symbolic", with_slow([False, True], extended=[True]))
def test_norms_between_convolutions_need_no_transposes(symbolic):
    block, x = Block().eval(), tensor(2, 3, 41, 37)
    sizes = [dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)] if symbolic else None
    program = tessera.import_model(block, (x,), dynamic_shapes=sizes)
    rules, model = fired(program), tessera.compile(program)
    assert rules["group_moments_channels_last"] == rules["rows_before_transpose"] == 1
    assert rules["scan_before_transpose"] == 1
    assert sum("permute" in name for name in kernels_of(model)) <= 1  # that of the input
    for image in [x, tensor(3, 3, 2, 5)][: 1 + symbolic]:
        torch.testing.assert_close(model(image), block(image).detach(), rtol=1e-4, atol=1e-4)


def statistics(x):
    pairs = (torch.var_mean(x, axes, correction=0) for axes in ((0, 1), 2, (0, 1, 2)))
    return *(part for pair in pairs for part in pair), *torch.aminmax(x, dim=1)


@pytest.mark.parametrize("target", with_slow(["cpu", "cuda"], "cuda"))
def test_statistics_survive_a_large_mean_and_an_outlier(target):
    x = tensor(3, 700, 19) / 100 + 1000
    program = tessera.import_model(statistics, (x,))
    model = tessera.compile(program, target=target, emulate=target == "cuda")
    if target == "cpu":
        assert kernels_of(model) == ["moments"] * 3 + ["extrema"]
    for first in (1000, 1e7, math.inf, math.nan):
        x[0, 0, 0] = first
        for result, exact in zip(model(x), statistics(x.double()), strict=True):
            finite = exact.isfinite()  # PyTorch's var_mean turns an infinite mean into NaN
            np.testing.assert_array_equal(result.isfinite(), finite)
            np.testing.assert_allclose(
                result[finite], exact[finite], 2e-7 if target == "cpu" else 1e-3
            )


def test_a_few_contiguous_terms_are_reduced_last():
    def model(x):
        return *torch.var_mean(x, (0, 2)), x.amax((0, 2))

    x = tensor(40, 5, 3)
    program = tessera.import_model(model, (x,))
    assert fired(program)["reduce_outer_axes_first"] == 2
    torch.testing.assert_close(tessera.compile(program)(x), model(x))


def test_a_variance_about_another_centre_is_left_alone():
    def spreads(x):
        return (
            (x - x.mean(0)).square().mean(1),
            (x - x.mean(1)).square().mean(1),
            x.amax(0),
            x.amin(1),
        )

    rules = fired(spreads, (tensor(6, 6),))
    assert not rules["mean_with_variance"] and not rules["minimum_with_maximum"]


def strided(x):
    return x.softmax(1), (x + x).log_softmax(1), channel_norm(x), F.group_norm(x, 7)


@pytest.mark.extended
def test_strided_rows(target):
    x = tensor(2, 21, 5, 15) * 3 + 20
    x[0, 1, 0, 0], x[0, :, 1, 1], x[0, -1, -1, -1] = -math.inf, -math.inf, math.nan
    model = tessera.compile(strided, (x,), target=target)
    assert kernels_of(model)[:3] == ["softmax", "add_log_softmax", "layer_norm"]
    torch.testing.assert_close(model(x), strided(x), rtol=1e-4, atol=2e-5, equal_nan=True)


@pytest.mark.extended
def test_group_norms_of_other_dtypes_and_ranks():
    def model(*xs):
        return [F.group_norm(x, 2) for x in xs]

    x = tensor(2, 6, 19)
    xs = x.half(), x.bfloat16(), x.double(), x[..., 0], x[:0]
    expected = [y.to(x.dtype) for x, y in zip(xs, model(*(x.double() for x in xs)), strict=True)]
    torch.testing.assert_close(list(tessera.compile(model, xs)(*xs)), expected)


def test_long_rows_are_streamed():
    def model(x):
        return F.layer_norm(x, x.shape), x.softmax(0)

    x = tensor(2000, 70)
    program = tessera.import_model(model, (x,))
    assert fired(program)["stream_long_rows"] == 2
    torch.testing.assert_close(tessera.compile(program)(x), model(x))


def test_the_group_norm_of_onnx_exporters_is_recognized():
    nodes = """grouped = Reshape(x, groups)  normal = InstanceNormalization(grouped, ones, zeros)
        sizes = Shape(x)  back = Reshape(normal, sizes)  wide = Mul(back, w)  y = Add(wide, b)"""
    constants = {"ones": onnx_kit.f32([1] * 3), "zeros": onnx_kit.f32([0] * 3)}
    constants |= {"groups": onnx_kit.i64([0, 3, -1]), "w": noise(6, 1, 1), "b": -noise(6, 1, 1)}
    feeds = [{"x": noise(2, 6, 5, 7)}, {"x": noise(1, 6, 9, 3)}]
    model = onnx_kit.model_of(nodes, *feeds, **constants)
    rules = fired(model)
    assert (rules["recognize_group_norm"], rules["absorb_affine"]) == (1, 2)
    onnx_kit.compare(model, *feeds)


@pytest.mark.parametrize(
    "way", with_slow(["kernel", "reference", "gpu"], extended=["reference", "gpu"])
)
def test_the_log_softmax_of_onnx_is_precise_near_zero(way):
    x = noise(6, 19)
    x[0, 18], x[1, 2:4], x[2, 0], x[3, 5] = 40, 30, -np.inf, np.nan
    nodes = "y = LogSoftmax(x)  t = Transpose(x)  z = LogSoftmax(t)"
    options = {"reference": {"opt_level": 0}, "gpu": {"target": "cuda", "emulate": True}}
    y, z = tessera.compile(onnx_kit.model_of(nodes, {"x": x}), **options.get(way, {}))(x)
    wide = torch.tensor(x).double()
    exact = wide.log_softmax(1)
    exact[0, 18] = -(wide[0, :18] - 40).exp().sum()
    np.testing.assert_allclose(y, exact, 1e-5)
    np.testing.assert_allclose(z, wide.T.log_softmax(1), 1e-5, 1e-15)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 9000, 5), (3, 40, 1), (2, 21, 77)])
def test_plans_match_the_reference(shape):
    x = tensor(*shape)
    assert_plans_match_reference("statistics", lambda x: torch.var_mean(x, 1), x)
    assert_plans_match_reference("reduction", lambda x: x.abs().mean(1), x)
    if shape[1] < 100:
        assert_plans_match_reference("rows", lambda x: x.softmax(1), x)
