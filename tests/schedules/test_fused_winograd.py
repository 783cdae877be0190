import copy
import random

import pytest
import torch
from torch import nn

import tessera_tvm as tessera
from tessera_tvm.passes.schedule import winograd
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.families.winograd import fused
from tests.family_kit import assert_plans_match_reference

OUTLIERS = torch.nan, torch.inf, -torch.inf, 1e10, -9999, 3e38
# Each is a layer and the shape of its input.
CASES = {
    "3x3": (nn.Conv2d(19, 21, 3, padding=1, padding_mode="reflect"), (2, 19, 18, 31)),
    "long": (nn.Conv1d(16, 136, 7, padding=9, dilation=3), (2, 16, 301)),
    "transposed": (nn.ConvTranspose2d(24, 16, 4, 2, 1), (1, 24, 15, 18)),
    "3-D": (nn.Conv3d(16, 16, 3, padding=(1, 2, 0), dilation=(1, 2, 1)), (1, 16, 5, 15, 14)),
    "5x5": (nn.Conv2d(16, 16, 5, padding=2), (2, 16, 14, 21)),
}


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(winograd, "_MIN_FUSED_TILES", 0)
    monkeypatch.setattr(winograd, "_MIN_SPEEDUP", 0)


def prepared(layer, shape):
    """Returns a layer of which some channels ignore a tap, and so any outlier there."""
    torch.manual_seed(0)
    layer = copy.deepcopy(layer).eval().requires_grad_(False)
    layer.bias = None
    layer.weight.normal_(std=1 / 8)
    (layer.weight[:, ::3, ..., 0] if layer.transposed else layer.weight[::3, ..., 1]).zero_()
    return layer, torch.randn(shape)


def compiled(layer, x, **options):
    model = tessera.compile(layer, (x,), **options)
    assert "# plan: fused_winograd" in model.inspect("schedule")
    return model


def check(model, layer, x):
    """Allows each result an error that is relative to the values in its own window."""
    exact, squared = copy.deepcopy(layer).double(), copy.deepcopy(layer).double()
    squared.weight.square_()
    actual, expected = model(x), exact(x.double()).float()
    scale, finite = squared(x.double().square()).sqrt().nan_to_num(), expected.isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)
    assert ((actual - expected).abs() <= 1e-4 * scale)[finite].all()


def check_with_outliers(model, layer, x):
    check(model, layer, x)
    for turn in range(4):
        spoilt, draw = x.clone(), random.Random(turn)
        for value in OUTLIERS:
            spoilt[tuple(draw.choice([0, -1, *draw.sample(range(n), 1) * 4]) for n in x.shape)] = (
                value
            )
        check(model, layer, spoilt)


@pytest.mark.parametrize(
    "name",
    [
        "3x3",
        *(pytest.param(name, marks=pytest.mark.extended) for name in ("long", "transposed", "3-D")),
        pytest.param("5x5", marks=pytest.mark.slow),
    ],
)
def test_an_outlier_reaches_only_its_own_windows(name):
    layer, x = prepared(*CASES[name])
    check_with_outliers(compiled(layer, x), layer, x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["3x3", "long", "transposed"])
def test_every_vector_width(target, name):
    layer, x = prepared(*CASES[name])
    check_with_outliers(compiled(layer, x, target=target), layer, x)


@pytest.mark.extended
def test_plans_for_any_threads_give_the_same_bits():
    layer, x = prepared(*CASES["long"])
    x[0, 3, 40], x[1, :, 100:] = 1e10, -9999
    one, many = (compiled(layer, x, threads=threads)(x) for threads in (1, 32))
    assert torch.equal(one, many)


@pytest.mark.extended
@pytest.mark.parametrize("kernel", ["fused_winograd", "winograd"])
def test_symbolic_sizes(kernel):
    layer, x = prepared(nn.Conv2d(32, 32, 3, padding=1), (2, 32, 9, 9))
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    disabled = ["fused_winograd_convolution"] * (kernel == "winograd")
    model = tessera.compile(layer, (x,), dynamic_shapes=(sizes,), disabled_passes=disabled)
    assert f"# plan: {kernel}(" in model.inspect("schedule")
    for shape in (2, 32, 2, 3), (3, 32, 41, 58):
        check_with_outliers(model, layer, torch.randn(shape))


@pytest.mark.slow
def test_filters_that_are_inputs():
    x, w = torch.randn(1, 16, 20, 30), torch.randn(24, 16, 2, 6) / 8
    model = tessera.compile(lambda x, w: torch.conv2d(x, w), (x, w))
    assert "# plan: fused_winograd" in model.inspect("schedule")
    torch.testing.assert_close(model(x, w), torch.conv2d(x, w), rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_ordinary_activations_are_seldom_convolved_again(monkeypatch, name):
    def poison(tile, channels):
        tile.e.put(tile.outputs, 0, tile.e.keep(vec.number(torch.nan, "float32")))

    monkeypatch.setattr(fused._ResultTile, "_convolve", poison)
    layer, x = prepared(*CASES[name])
    y = compiled(layer, x)(x.relu())
    assert y[:, 0].isnan().float().mean() < 0.002


@pytest.mark.slow
def test_every_plan_matches_the_reference():
    assert_plans_match_reference("fused_winograd", *prepared(*CASES["long"]), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_convolutions(seed):
    draw = random.Random(seed)
    rank, channels = draw.choice([1, 2, 2, 3]), [draw.choice([16, 23, 40, 131]) for _ in range(2)]
    kernel = [*(draw.choice([1, 3, 3, 4]) for _ in range(rank - 1)), draw.choice([3, 3, 4, 5, 9])]
    padding, dilation = ([draw.choice(x) for _ in kernel] for x in ([0, 1, 4], [1, 1, 2, 3]))
    layer = getattr(nn, f"Conv{rank}d")(*channels, kernel, 1, padding, dilation)
    sizes = [(k - 1) * d + draw.choice([1, 6, 13]) for k, d in zip(kernel, dilation, strict=True)]
    layer, x = prepared(layer, (draw.choice([1, 3]), channels[0], *sizes))
    check_with_outliers(compiled(layer, x), layer, x)
