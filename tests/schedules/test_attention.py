import dataclasses

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.schedules.families.attention import cpu_plans, fused_attention
from tests.family_kit import patch_family
from tests.relax_kit import module_of, noise, run


def reference(query, key, value, mask=None, causal=False):
    q, k, v = (torch.tensor(x).transpose(1, 2) for x in (query, key, value))
    mask = None if mask is None else torch.tensor(mask)
    result = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=0.3, enable_gqa=True
    )
    return result.transpose(1, 2).numpy()


def attend(*operands, causal=False):
    return fused_attention(*operands, scale=0.3, causal=causal, zero_empty_rows=True)


def operands(batch, queries, keys):
    return noise(batch, queries, 4, 20), noise(batch, keys, 2, 20), noise(batch, keys, 2, 7)


def hiding(*shape):
    return np.where(noise(*shape) > 0.5, -np.inf, noise(*shape, seed=1)).astype("f4")


def test_masks_and_grouped_heads_over_several_blocks(target):
    q, k, v = operands(2, 197, 700)
    full, keys = hiding(2, 1, 197, 700), hiding(2, 4, 1, 700)
    full[0, 0, 3] = -np.inf  # a query that sees nothing
    full[1, 0, 5, :600] = -np.inf  # a query that sees nothing in the first blocks

    def variants(q, k, v, full, keys):
        return attend(q, k, v, full), attend(q, k, v, keys), attend(q, k, v, causal=True)

    expected = reference(q, k, v, full), reference(q, k, v, keys), reference(q, k, v, causal=True)
    results = run(variants, q, k, v, full, keys, target=target)
    np.testing.assert_allclose(results, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("opt_level", [0, 2])
def test_symbolic_lengths(opt_level):
    shapes = ("b", "q", 4, 20), ("b", "k", 2, 20), ("b", "k", 2, 7), (1, 1, "q", "k")

    def variants(q, k, v, mask):
        return attend(q, k, v, mask), attend(q, k, v, causal=True)

    module = module_of(variants, *((shape, "float32") for shape in shapes))
    model = tessera.compile(module, opt_level=opt_level)
    for batch, queries, keys in [(1, 1, 1), (2, 1, 300), (1, 290, 3), (3, 33, 33)]:
        inputs, mask = operands(batch, queries, keys), hiding(1, 1, queries, keys)
        expected = reference(*inputs, mask), reference(*inputs, causal=True)
        np.testing.assert_allclose(model(*inputs, mask), expected, rtol=1e-4, atol=1e-5)


def test_nan_reaches_only_its_own_query():
    q, k, v = operands(1, 9, 9)
    q[0, 4, 1, 0] = np.nan
    result = run(attend, q, k, v)
    assert np.argwhere(np.isnan(result).any(-1)).tolist() == [[0, 4, 1]]


def test_the_score_matrix_is_never_stored():
    x = ((1, 4096, 2, 16), "float32")
    assert "# arena: 0 bytes" in tessera.import_model(module_of(attend, x, x, x)).lower("schedule")


def test_no_keys_give_zeros():
    q, k, v = operands(1, 3, 0)
    shapes = ((1, "k", 2, 20), "float32"), ((1, "k", 2, 7), "float32")
    model = tessera.compile(module_of(lambda *xs: fused_attention(*xs, scale=1), q, *shapes))
    np.testing.assert_array_equal(model(q, k, v), np.zeros((1, 3, 4, 7)))


@pytest.mark.parametrize("queries", [1, 2, 60])
def test_a_kv_cache_and_new_keys_are_read_in_place(target, queries):
    q, k, v = operands(2, queries, 150)
    mask = hiding(1, 1, queries, 150)
    mask[..., 100:] = -np.inf  # whole blocks to skip

    def step(q, old_k, new_k, old_v, new_v, mask):
        return attend(q, R.concat([old_k, new_k], 1), R.concat([old_v, new_v], 1), mask)

    inputs = q, k[:, :70], k[:, 70:], v[:, :70], v[:, 70:], mask
    model = tessera.compile(module_of(step, *inputs), target=target)
    assert "concat" not in model.inspect("schedule")
    np.testing.assert_allclose(model(*inputs), reference(q, k, v, mask), rtol=1e-4, atol=1e-5)


def test_bf16_attention(target):
    q, k, v = (torch.tensor(x).bfloat16().float().numpy() for x in operands(2, 75, 301))
    mask = hiding(2, 1, 75, 301)
    mask[0, 0, 3], mask[1, ..., 200:] = -np.inf, -np.inf

    def variants(q, k, v, mask):
        return attend(q, k, v, mask), attend(q, k, v, causal=True)

    target = dataclasses.replace(target, bfloat16_dot=True)
    model = tessera.compile(module_of(variants, q, k, v, mask), target=target, precision="bf16")
    assert "attention(dot=" in model.inspect("schedule")
    expected = reference(q, k, v, mask), reference(q, k, v, causal=True)
    np.testing.assert_allclose(model(q, k, v, mask), expected, rtol=2**-7, atol=2**-7)
    v[1, -1] = np.nan  # the mask hides it, in a block that would be skipped
    masked = model(q, k, v, mask)[0]
    assert np.isnan(masked[1]).all() and not np.isnan(masked[0, :3]).any()


def test_queries_past_whole_vectors_and_split_keys_ignore_the_threads():
    q, k, v = operands(1, 35, 700)
    mask = hiding(1, 4, 35, 700)
    mask[0, 0, 0, :500] = mask[0, 1, 1] = -np.inf  # some splits see nothing, or all of them
    inputs = q, q[:, :2].copy(), k, v, mask, mask[:, :, :2].copy()

    def variants(q, few, k, v, mask, first_rows):
        return attend(q, k, v, mask), attend(few, k, v, first_rows)

    one, many = (run(variants, *inputs, threads=threads) for threads in (1, 32))
    for result, other in zip(one, many, strict=True):
        np.testing.assert_array_equal(result, other)
        expected = reference(q, k, v, mask)[:, : result.shape[1]]
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)


def test_a_position_bias_is_stored_once():
    table, positions = torch.randn(32, 8), torch.arange(96)

    def layers(x):
        bias = table[(positions[:, None] - positions).abs().clamp(max=31)].permute(2, 0, 1)
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x, x, bias)
        return x

    x = torch.randn(1, 8, 96, 8)
    model = tessera.compile(layers, (x,))
    schedule = str(model.inspect("schedule"))
    assert "take(" not in schedule and "pack(" not in schedule and schedule.count("# weight") == 1
    torch.testing.assert_close(model(x), layers(x))


@pytest.mark.extended
def test_a_hidden_nan_reaches_the_same_queries_with_any_threads():
    q, k, v = operands(1, 200, 200)  # several blocks of queries, at any vector width
    v[0, 150, 0, 0] = np.nan
    one, many = (run(lambda *x: attend(*x, causal=True), q, k, v, threads=n) for n in (1, 32))
    np.testing.assert_array_equal(one, many)
    assert np.isnan(one[0, 150:, 0, 0]).all() and not np.isnan(one[0, 0]).any()


def test_no_plan_has_a_tile_past_the_last_feature(monkeypatch):
    heights = []

    def choose(call, target):
        plan = dataclasses.replace(cpu_plans.choose(call, target), vectors=1, panels=1)
        fits = cpu_plans.space(plan, call, target).fits
        heights[:] = [n for n in range(1, 13) if fits(dataclasses.replace(plan, value_rows=n))]
        return plan

    patch_family(monkeypatch, "attention", choose=choose)
    tessera.import_model(module_of(attend, *operands(1, 32, 32))).lower("schedule")
    assert heights == [1, 2, 3, 4, 7]  # two tiles of 4 or 5 rows would not end at the seventh
