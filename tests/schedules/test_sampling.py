"""The `resample`, `grid_sample` and `pool` families, against eager PyTorch."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import tessera_tvm as tessera
from tests.family_kit import assert_plans_match_reference
from tests.frontends.torch.kit import check, noise

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
sample = partial(F.grid_sample, align_corners=False)


def with_specials(x):
    flat = x.view(-1)
    flat[0], flat[-1], flat[len(flat) // 2] = math.inf, -math.inf, math.nan
    return x


def as_channels_last(function, x):
    return function(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous()


def resizes(x):
    return (
        F.interpolate(x, (4, 530), mode="bilinear"),
        F.interpolate(x, (2, 37), mode="bilinear", antialias=True),
        F.adaptive_avg_pool2d(x, (2, 7)),
        F.adaptive_max_pool2d(x, (2, 7)),
    )


def pools(x):
    return (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x, (2, 7), 1, (1, 3), 2),
        F.avg_pool2d(x, 3, 1, 1),
    )


def test_resizes_of_rows_longer_than_the_buffer():
    compiled = check(resizes, (with_specials(noise(1, 3, 9, 301)),), **CLOSE)
    assert "plan: resample" in compiled.inspect("schedule")


def test_grid_samples_at_and_beyond_the_corners():
    def model(few, many, grid):
        return sample(few, grid), sample(many, grid), sample(few, grid, "nearest", "border")

    grid = noise(2, 9, 15, 2)
    grid[:, 0, :4] = torch.tensor([[-1, -1], [1, 1], [-1, 1], [1e30, -1e30]])
    images = (with_specials(noise(2, channels, 5, 7)) for channels in (3, 19))
    text = check(model, (*images, grid), **CLOSE).inspect("schedule")
    assert "channels_last=True" in text and "channels_last=False" in text


def test_pools_in_both_layouts():
    def model(x, y):
        last = [as_channels_last(lambda x, n=n: pools(x)[n], y) for n in range(3)]
        return pools(x), last, F.max_pool2d(x, 3, 2, 1, return_indices=True)[1]

    x, y = with_specials(noise(1, 2, 5, 4200).round()), with_specials(noise(1, 4, 30, 300))
    assert "plan: pool" in check(model, (x, y), **CLOSE).inspect("schedule")


@pytest.mark.extended
def test_symbolic_sizes():
    class Model(nn.Module):
        def forward(self, x, grid):
            return resizes(x)[::2], pools(x)[::2], sample(x, grid)

    calls = [(noise(1, 3, *sizes), noise(1, 3, 5, 2)) for sizes in ((9, 21), (5, 7), (12, 600))]
    check(Model(), *calls, dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO}, None), **CLOSE)


def one_of_each(x, grid):
    return F.interpolate(x, (9, 40), mode="bicubic", antialias=True), sample(x, grid), pools(x)[0]


@pytest.mark.extended
def test_each_target_gives_the_same_bits_on_any_number_of_threads(target):
    inputs = noise(1, 5, 60, 70), noise(1, 40, 41, 2)
    program = tessera.import_model(one_of_each, inputs)
    one, several = (tessera.compile(program, target=target, threads=n)(*inputs) for n in (1, 3))
    torch.testing.assert_close(one, several, rtol=0, atol=0)
    torch.testing.assert_close(one, one_of_each(*inputs), **CLOSE)


@pytest.mark.extended
def test_a_gpu_runs_the_references():
    inputs = noise(1, 2, 20, 7), noise(1, 4, 5, 2)
    compiled = tessera.compile(one_of_each, inputs, target="cuda", emulate=True)
    torch.testing.assert_close(compiled(*inputs), one_of_each(*inputs), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("resample", lambda x: F.adaptive_avg_pool2d(x, (7, 11))),
        ("grid_sample", lambda x: sample(x, x[:, :2].permute(0, 2, 3, 1))),
        ("pool", lambda x: pools(x)[0]),
    ],
)
def test_every_plan(name, model):
    assert_plans_match_reference(name, model, noise(2, 3, 40, 70))
