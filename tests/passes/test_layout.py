"""Channels-last flows between convolutions, and copies that are not needed go away."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tessera_tvm as tessera
from tests.frontends.torch.kit import check, noise
from tests.relax_kit import fired


class Between(nn.Module):
    """Applies a function between two convolutions."""

    def __init__(self, function, channels=8, size=1):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function = nn.Conv2d(8, 8, 1), function
        self.last = nn.Conv2d(channels, 8, size, padding=size // 2)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def test_no_transpose_is_left_between_convolutions():
    def between(x):
        a, b = x.chunk(2, 1)
        x = torch.cat([a.flip(2), b * a], 1).index_select(3, torch.tensor([4, 0, 1, 2]))
        x = F.interpolate(F.pad(x, (1, 1, 2, 0), "reflect"), scale_factor=2).tanh()
        x = F.interpolate(x, (7, 9), mode="bicubic").softmax(1)
        return x.unflatten(1, (2, 4)).amax(1).roll(1, 2)

    text = check(Between(between, 4), (noise(2, 8, 5, 6),)).inspect("schedule")
    assert str(text).count("= permute_dims(") == 2  # of the input and of the output


@pytest.mark.slow
def test_a_pixel_shuffle_stays_channels_last():
    model, x = Between(lambda x: F.max_pool2d(F.pixel_shuffle(x, 2), 3), 2), noise(1, 8, 5, 6)
    check(model, (x,))
    assert fired(model, (x,))["window_channels_last"] == 3


def test_only_a_transpose_that_may_cancel_sinks_through_a_slice():
    def pooled(x):
        return F.max_pool2d(x.permute(0, 3, 1, 2)[:, 1:], 2)

    x, first = noise(1, 8, 6, 8), nn.Conv2d(8, 8, 1)
    assert fired(pooled, (x,))["slice_channels_last"] == 1
    assert fired(lambda x: first(x)[:, 1:], (x,))["slice_channels_last"] == 0


def test_a_pointwise_convolution_runs_before_upsampling():
    def joined(x):
        return torch.cat([F.interpolate(x, scale_factor=(2, 3)), x.repeat(1, 1, 2, 3)], 1)

    x = noise(2, 8, 5, 4)
    check(Between(joined, 16), (x,))
    assert fired(Between(joined, 16), (x,))["convolve_before_upsampling"] == 1
    assert fired(Between(joined, 16, 3), (x,))["convolve_before_upsampling"] == 0


def test_a_convolution_reads_a_concatenation_in_place():
    class Model(Between):
        def __init__(self):
            super().__init__(lambda x: torch.cat([x.repeat(1, 2, 1, 1)[:, 5:], x.relu(), x], 1))
            self.last = nn.Conv2d(27, 27, 3, padding=1, groups=27)

    x = noise(1, 8, 6, 9)
    assert "concat" not in check(Model(), (x,)).inspect("schedule")


def test_pads_and_transposes_move_into_the_copy_before_them():
    def model(x):
        parts = torch.cat([x, -x], 1)
        return F.pad(parts, (1, 2, 2, 1), "replicate"), F.pixel_shuffle(x, 2).permute(0, 2, 3, 1)

    x = noise(1, 8, 5, 6)
    program = tessera.import_model(model, (x,))
    torch.testing.assert_close(tessera.compile(program)(x), model(x))
    assert fired(program)["pad_parts"] == fired(program)["permute_before_merging"] == 1
    assert fired(lambda x: F.pad(torch.cat([x, -x], 3), (1, 1)), (x,))["pad_parts"] == 0


def test_a_nested_concatenation_is_copied_once():
    inputs = noise(3, 11), noise(2, 21)
    text = check(lambda a, b: torch.block_diag(a, b), inputs).inspect("schedule")
    assert str(text).count("= concat(") == 1
