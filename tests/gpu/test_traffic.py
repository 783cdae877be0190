"""The main loops have no bank conflicts, and their loads from global memory are coalesced."""

import pytest
import torch
from torch.nn import functional as F

import tessera_tvm as tessera
from tests.gpu.kit import force_plan
from tests.gpu.traffic import first_warp

STEPS = 12  # of the main loop; no instruction of an epilogue runs more than 8 times here
TILE = {"rows": 32, "columns": 32, "warps_down": 2, "warps_across": 2, "stages": 2, "splits": 1}
extended = pytest.mark.extended


def worst_excess(function, shapes, dtype, **options):
    inputs = tuple(torch.randn(shape).to(dtype) for shape in shapes)
    model = tessera.compile(function, inputs, target="cuda:sm_90", emulate=True, **options)
    looped = [x for x in first_warp(model, *inputs) if x.runs > 8]
    kinds = {(x.is_shared, x.writes) for x in looped}
    assert kinds == {(False, False), (True, False), (True, True)}
    return max(x.excess for x in looped)


@pytest.mark.parametrize("transposed", [False, pytest.param(True, marks=extended)])
@pytest.mark.parametrize("step_bytes", [64, pytest.param(128, marks=extended)])
@pytest.mark.parametrize("precision", ["float16", "float32", "tf32"])
def test_gemm(precision, step_bytes, transposed, monkeypatch):
    dtype = torch.float16 if precision == "float16" else torch.float32
    k = STEPS * (depth := step_bytes // dtype.itemsize)
    force_plan(monkeypatch, "matmul", depth=depth, **TILE)
    function, right = (F.linear, (32, k)) if transposed else (torch.matmul, (k, 32))
    options = {"precision": "tf32"} if precision == "tf32" else {}
    assert worst_excess(function, [(32, k), right], dtype, **options) == 1


@pytest.mark.parametrize("features", [16, pytest.param(64, marks=extended)])
def test_attention(features, monkeypatch):
    force_plan(monkeypatch, "attention", queries=16, warps=2, keys=32, stages=2, splits=1)
    shapes = (1, 1, 32, features), *[(1, 1, 32 * STEPS, features)] * 2
    assert worst_excess(F.scaled_dot_product_attention, shapes, torch.float16) == 1


def test_an_unpadded_tile_is_seen_to_conflict(monkeypatch):
    force_plan(monkeypatch, "matmul", depth=64, padding=0, **TILE)
    assert worst_excess(F.linear, [(32, 64 * STEPS)] * 2, torch.float16) == 8
