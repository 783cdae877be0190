import math
import re

import pytest
import torch

import tessera_tvm as tessera
from tests.family_kit import assert_plans_match_reference
from tests.frontends.torch.kit import noise

FREE = torch.export.Dim.DYNAMIC


def hard_rows(length, dtype=torch.float32):
    """Returns rows that are random, tied, sorted either way, equal, clustered and full of edges."""
    x = noise(length)
    if dtype.is_floating_point:
        tiny, values = torch.finfo(dtype).smallest_normal / 2, x.to(dtype)
        edges = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, tiny, -tiny]
        clustered = 1 + (x * 40).round().to(dtype) * torch.finfo(dtype).eps
    else:
        limits = torch.iinfo(dtype)
        values = torch.randint(limits.min, limits.max, (length,), dtype=dtype)
        edges, clustered = [limits.min, limits.max, 0, limits.max - 1], (x * 40).abs().to(dtype)
    edges = torch.tensor(edges, dtype=dtype)
    clustered[::50] = edges[3]
    rows = [values, (x * 2).abs().round().to(dtype), values.sort()[0], values.sort()[0].flip(0)]
    rows += [edges[0].expand(length), clustered, edges[(x.abs() * 99).long() % len(edges)]]
    return torch.stack(rows)


def assert_identical(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)
    for a, b in zip(results, expected, strict=True):
        assert torch.equal(a.signbit() & (a == 0), b.signbit() & (b == 0))


def selections(k):
    """Returns a model with each kind of selection, and what a stable sort makes of them."""

    def model(x):
        return *x.sort(stable=True), *x.topk(k), *x.kthvalue(k + 1, keepdim=True)

    def expected(x):
        up, down = x.sort(stable=True), x.sort(stable=True, descending=True)
        return *up, *(y[..., :k] for y in down), *(y[..., k : k + 1] for y in up)

    return model, expected


def methods(compiled):
    return set(re.findall(r"method='?(\w+)", str(compiled.inspect("schedule"))))


@pytest.mark.parametrize(
    ("length", "k", "used"),
    [(13, 1, {"sort", "extract"}), (1237, 40, {"sort", "bound", "bracket"})],
)
def test_each_method_is_stable_on_hard_rows(length, k, used):
    (model, expected), x = selections(k), hard_rows(length)
    compiled = tessera.compile(model, (x,))
    assert methods(compiled) == used
    assert_identical(compiled(x), expected(x))


@pytest.mark.extended
def test_symbolic_rows_are_whole_or_split_between_threads():
    (model, expected), x = selections(3), hard_rows(70_001, torch.float64)
    compiled = tessera.compile(model, (x[:2, :9],), dynamic_shapes=({0: FREE, 1: FREE},), threads=8)
    for part in (x, x[:1], x[5:], x[:, :4], x[:, :333]):
        assert_identical(compiled(part), expected(part))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["float16", "bfloat16", "float64", "int8", "uint8", "int16", "int32", "int64"]
)
@pytest.mark.parametrize(("length", "k"), [(29, 2), (901, 33)])
def test_every_dtype(name, length, k):
    (model, expected), x = selections(k), hard_rows(length, getattr(torch, name))
    assert_identical(tessera.compile(model, (x,))(x), expected(x))


@pytest.mark.slow
@pytest.mark.parametrize(("length", "k"), [(29, 2), (901, 33)])
def test_each_target(target, length, k):
    (model, expected), x = selections(k), hard_rows(length)
    assert_identical(tessera.compile(model, (x,), target=target)(x), expected(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [lambda x: x.sort(), lambda x: x.topk(19), lambda x: x.kthvalue(300)]
)
def test_plans_match_the_reference(model):
    assert_plans_match_reference("selection", model, hard_rows(2100)[[1, 5]], tolerance=0)


def test_producers_are_fused_on_any_axis():
    def model(x, scale):
        return (x.abs() * scale).topk(2, 1)

    inputs = noise(2, 19, 5), noise(19, 1)
    compiled = tessera.compile(model, inputs)
    assert_identical(compiled(*inputs), model(*inputs))
    assert re.search(r"abs_multiply_partial_sort", str(compiled.inspect("schedule")))


def test_masks_of_any_shape():
    def model(x):
        return (x > 0).nonzero(), (x.t() > 1).nonzero(), x[x < 0]

    compiled = tessera.compile(model, (noise(3, 5),), dynamic_shapes=({0: FREE, 1: FREE},))
    for x in (noise(3, 5), noise(1, 64), noise(70, 131), torch.ones(2, 128)):
        assert_identical(compiled(x), model(x))


def test_searches():
    def model(table, x):
        found = torch.searchsorted(table, x), torch.searchsorted(table, x, right=True)
        return *found, torch.isin(x, table[0]), torch.isin(x, table[1, :3], invert=True)

    table, x = (noise(2, 37) * 3).round().sort()[0], (noise(2, 45) * 5).round()
    x[0, :4] = torch.tensor([math.nan, math.inf, -math.inf, -0.0])
    assert_identical(tessera.compile(model, (table, x))(table, x), model(table, x))


@pytest.mark.extended
def test_unique_tallies_a_narrow_range_and_sorts_a_wide_one():
    def model(x):
        return x.unique(return_inverse=True, return_counts=True)

    narrow = (noise(5000) * 9).long()
    compiled = tessera.compile(model, (narrow,))
    assert "tessera.cond" in str(compiled.inspect("graph"))
    for x in (narrow, narrow << 40, narrow + torch.iinfo(torch.int64).max, narrow * 0):
        assert_identical(compiled(x), model(x))


def test_bincount_refuses_a_negative_element():
    compiled = tessera.compile(lambda x: x.bincount(), (torch.tensor([3, 0, 3]),))
    assert compiled(torch.tensor([3, 0, 3])).tolist() == [1, 0, 0, 2]
    with pytest.raises(tessera.errors.TesseraError, match="index -2 is out of range"):
        compiled(torch.tensor([3, -2, 3]))


def test_mode_along_a_symbolic_axis():
    def mode(x):
        return x.mode().values

    rows = [torch.tensor([[3.0, 1, 3, 2, 1, 3][:length]] * 2) for length in (6, 1, 3)]
    model = tessera.compile(mode, (rows[0],), dynamic_shapes=({1: torch.export.Dim("n")},))
    torch.testing.assert_close([model(x) for x in rows], [mode(x) for x in rows])
