"""Data movement gives eager's exact values, whichever loops a copy gets."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import tessera_tvm as tessera
from tests.family_kit import assert_plans_match_reference
from tests.frontends.torch.kit import check, noise
from tests.marks import with_slow

EXACT = {"rtol": 0, "atol": 0}
OTHER_DTYPES = (torch.uint8, torch.bfloat16, torch.int64, torch.bool)
MODES = ("constant", "reflect", "replicate", "circular")


def moves(x):
    """Covers tiles, interleaved rows, small strides, merged axes and the edges of padding."""
    return (
        x.mT.contiguous(),
        torch.maximum(x.transpose(2, 3), x.flip(2).mT.contiguous()),
        x[:, :3].permute(0, 2, 3, 1).contiguous(),
        F.pad(x[:, :3], (1, 2, 1, 0), value=1).permute(0, 2, 3, 1).contiguous(),
        x[..., 1::3].flip(-1),
        F.pixel_shuffle(x, 2),
        x.repeat_interleave(3, -1),
        x.roll((5, -3), (2, 3)),
        torch.stack([x, x.flip(1), x], -1),
        torch.cat([x[..., :1], x, x.flip(0)], -1),
    )


@pytest.mark.parametrize("dtype", with_slow([torch.float32, *OTHER_DTYPES], *OTHER_DTYPES), ids=str)
def test_moves(dtype):
    x = noise(2, 4, 11, 19).abs() * 3
    check(moves, (x.to(dtype),), **EXACT)


@pytest.mark.extended
def test_transposes_on_each_target(target):
    def model(x):
        return x.mT + 1, x[:, :3].mT.contiguous(), F.pad(x, (2, 3), "reflect")

    x = noise(2, 37, 300)
    torch.testing.assert_close(tessera.compile(model, (x,), target=target)(x), model(x), **EXACT)


@pytest.mark.extended
def test_symbolic_sizes_may_be_shorter_than_a_vector():
    class Model(nn.Module):
        def forward(self, x):
            return x.mT.contiguous(), x.roll(7, 2), *(F.pad(x, (2, 1, 1, 2), m) for m in MODES)

    calls = [(noise(2, *sizes),) for sizes in ((21, 37), (3, 3), (9, 11), (4, 9000))]
    check(Model(), *calls, dynamic_shapes=({1: Dim.AUTO, 2: Dim.AUTO},), **EXACT)


def test_a_chain_of_rolls_stays_short():
    class Model(nn.Module):
        def forward(self, x):
            return F.pad(x.roll(1, 1).roll(2, 1).roll(-4, 1), (1, 2), "reflect")

    compiled = check(Model(), (noise(2, 21),), (noise(2, 3),), dynamic_shapes=({1: Dim.AUTO},))
    assert len(str(compiled.inspect("tile"))) < 100_000


@pytest.mark.parametrize("device", with_slow(["cpu", "cuda"], "cuda"))
def test_pads_as_epilogues(device):
    def model(x):
        return [F.pad(F.max_pool2d(x + n, 2, 1), (3, 9, 0, 2), m) for n, m in enumerate(MODES[1:])]

    x = noise(1, 2, 5, 12)
    compiled = tessera.compile(model, (x,), target=device, emulate=device == "cuda")
    torch.testing.assert_close(compiled(x), model(x), **EXACT)
    assert device == "cuda" or "pool_pad" in compiled.inspect("schedule")


@pytest.mark.extended
def test_unfold_and_fold():
    geometries = [(3, 1, 1, 1), ((2, 3), (2, 1), (0, 2), (3, 2)), ((1, 10), 1, 0, (1, 4))]

    def model(x):
        columns = [F.unfold(x, *geometry) for geometry in geometries]
        return columns, [F.fold(c, (9, 21), *g) for c, g in zip(columns, geometries, strict=True)]

    check(model, (noise(2, 2, 9, 21),))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("pointwise", lambda x: x.mT + 1),
        ("pointwise", lambda x: F.pad(x, (2, 3), "reflect")),
        ("concat", lambda x: torch.stack([x, -x], -1)),
    ],
)
def test_every_plan(name, model):
    assert_plans_match_reference(name, model, noise(2, 70, 41))


def test_symbolic_pad_widths():
    class Model(nn.Module):
        def forward(self, x):
            rows, columns = x.shape
            return F.pad(x, (rows - 4, columns, -1, rows), value=-2.5)

    calls = [(noise(*sizes),) for sizes in ((9, 20), (5, 3))]
    check(Model(), *calls, dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},), **EXACT)
