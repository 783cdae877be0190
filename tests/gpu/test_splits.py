"""Split-K, and attention that is split along the keys."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import tessera_tvm as tessera
from tessera_tvm.schedules.families.gemm.gpu import GemmPlan
from tessera_tvm.schedules.plan import Space, fields_of
from tests.gpu.kit import force_plan, matmul

TARGETS = "cuda:sm_90", "rocm:gfx942"


def splits_of(listing):
    return [
        int(n) for n in re.findall(r"plan: (?:matmul|conv|attention).*splits=(\d+)", str(listing))
    ]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])
def test_split_k_runs_the_epilogue_once(target, dtype, tolerance):
    def run(a, b, image, filters):
        return (a @ b + 1).relu(), F.conv2d(image, filters, padding=1, groups=2).abs()

    shapes = (2, 19, 4100), (2, 4100, 21), (1, 1024, 3, 5), (16, 512, 3, 3)
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    model = tessera.compile(run, tuple(inputs), target=target, emulate=True)
    assert [n > 1 for n in splits_of(model.inspect("schedule"))] == [True, True]
    for ours, theirs in zip(model(*inputs), run(*(x.double() for x in inputs)), strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def test_the_tile_does_not_change_a_splits_bits(monkeypatch):
    module, x, expected = matmul(depth=1000, dtype="float32")
    results = []
    for depth in (16, 64):
        with monkeypatch.context() as patch:
            force_plan(patch, "matmul", splits=8, depth=depth, stages=2)
            results.append(tessera.compile(module, target="cuda:sm_90", emulate=True)(x))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], expected, atol=1e-3)


def test_a_large_result_is_not_split():
    program = tessera.import_model(matmul(rows=4096, depth=1024, columns=1024)[0])
    assert splits_of(program.lower("schedule", target="cuda:sm_90")) == [1]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_decoding_splits_the_keys(target, dtype, tolerance):
    def run(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    def inputs(n):
        shapes = (1, 4, 3, 32), (1, 2, n, 32), (1, 2, n, 24), (3, n)
        q, k, v, mask = (torch.randn(shape).to(dtype) for shape in shapes)
        mask[0], mask[1, :-1] = -torch.inf, -torch.inf  # no key, and only the last split's
        return q * 3, k, v, mask

    free = Dim("keys")
    sizes = None, {2: free}, {2: free}, {1: free}
    model = tessera.compile(run, inputs(9), dynamic_shapes=sizes, target=target, emulate=True)
    assert splits_of(model.inspect("schedule"))[0] > 1
    for n in (2, 64, 65, 2100):  # most splits have no keys at first
        given = inputs(n)
        expected = run(*(x.double() for x in given))
        torch.testing.assert_close(model(*given).double(), expected, atol=4 * tolerance, rtol=0)
    given[2][0, 1, 700, 5] = given[1][0, 0, 1500, 0] = torch.nan
    assert torch.equal(model(*given)[:, :, 2].isnan(), run(*given)[:, :, 2].isnan())


def test_a_record_from_before_splits_means_none():
    default = GemmPlan("", 16, 16, 32, 1, 1, 2, 8, "fma", splits=4)
    space = Space.listing(default, [default, replace(default, splits=1)], lambda _: 1)
    old = {k: v for k, v in fields_of(default).items() if k != "splits"}
    assert space.plan(old).splits == 1


def test_a_symbolic_batch_is_not_split():
    q, k = torch.ones(2, 4, 1, 32), torch.ones(2, 4, 4096, 32)
    for sizes, is_split in (None, True), ([{0: Dim("batch")}] * 3, False):
        program = tessera.import_model(
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
            (q, k, k + 1),
            dynamic_shapes=sizes,
        )
        assert (splits_of(program.lower("schedule", target="cuda:sm_90")) != [1]) == is_split
