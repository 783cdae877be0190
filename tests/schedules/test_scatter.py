"""Scatters, segment reductions, gathers and their guards match eager PyTorch on any plan."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import tessera_tvm as tessera
from tessera_tvm.errors import TesseraError
from tests.family_kit import assert_plans_match_reference
from tests.frontends.torch.kit import check, noise
from tests.relax_kit import fired

GPU = {"target": "cuda", "emulate": True}


def ints(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high))


def with_edge_values(x):
    x.view(-1)[::97][:5] = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 1e-42])
    return x


def row_scatters(x, index, rows):
    expanded, order = index[:, None].expand(-1, x.shape[1]), index * 7 % rows.shape[0]
    return (
        x.index_add(0, index, rows.flip(0)[order] * 2).relu(),
        x.scatter_reduce(0, expanded, rows[order], "amax", include_self=False),
        (x > 0).scatter(0, expanded, (rows > 0)[order]),
        x.scatter_reduce(0, expanded, rows, "mean", include_self=False),
        x.bfloat16().scatter(0, expanded, rows.bfloat16()),
    )


def row_operands(size, count, width):
    index = ints(size - 1, count)  # the last row gets no update
    return noise(size, width), index, with_edge_values(noise(count, width))


def test_gathered_rows_are_grouped_by_destination():
    program = tessera.import_model(row_scatters, inputs := row_operands(50, 200, 75))
    assert fired(program)["scatter_as_segments"] == 3
    model = tessera.compile(program)
    torch.testing.assert_close(model(*inputs), row_scatters(*inputs), equal_nan=True)
    assert str(model.inspect("schedule")).count(" = counting_sort") == 1


@pytest.mark.extended
def test_rows_of_symbolic_size():
    calls = [row_operands(*sizes) for sizes in ((50, 200, 75), (2, 300, 3), (900, 20, 32))]
    sizes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    check(row_scatters, *calls, dynamic_shapes=(sizes, {0: Dim.DYNAMIC}, sizes))


def element_scatters(x, index, values):
    return (
        x.scatter_add(1, index, values),
        x.scatter_reduce(1, index, values, "amin", include_self=False),
        x.scatter(2, index[:, :, :7], values),  # an index that is smaller than x
        x.scatter_reduce(1, index[:, :, :1].expand_as(values), values, "mean"),
        x.scatter_add(1, index[:1].expand_as(values), values),
        x.index_add(2, index[0, 0], x),
        x.gather(1, index),
        x.gather(1, index[:, :, :1].repeat(1, 1, 5)),
        x.take_along_dim(index[:, :, :1], 1),
        x.masked_scatter(x[:, :, :1] > 0, x.flip(0)),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"opt_level": 0}, marks=pytest.mark.slow),
        pytest.param(GPU, marks=pytest.mark.extended),
    ],
    ids=["cpu", "reference", "gpu"],
)
def test_elements(options):
    inputs = noise(3, 11, 37), ints(11, 3, 9, 37), with_edge_values(noise(3, 9, 37))
    results = tessera.compile(element_scatters, inputs, **options)(*inputs)
    torch.testing.assert_close(results, element_scatters(*inputs), equal_nan=True)


def bags(table, index, offsets, factors):
    return (
        F.embedding_bag(index, table, offsets, mode="sum", per_sample_weights=factors),
        F.embedding_bag(index, table, offsets, mode="mean", padding_idx=2),
        F.embedding_bag(index, table, offsets, mode="max", padding_idx=2),
        F.embedding_bag(index, table, offsets, mode="mean", include_last_offset=True),
    )


BAGS = noise(5, 70), ints(5, 30), torch.tensor([0, 0, 1, 2, 3, 4, 17, 30]), noise(30)


@pytest.mark.parametrize("options", [{}, pytest.param(GPU, marks=pytest.mark.extended)])
def test_embedding_bags(options):
    model = tessera.compile(bags, BAGS, **options)
    torch.testing.assert_close(model(*BAGS), bags(*BAGS))
    for position, offset in ((0, 1), (5, 2), (7, 31)):
        offsets = BAGS[2].index_fill(0, torch.tensor(position), offset)
        with pytest.raises(TesseraError, match="of a bag is out of range"):
            model(*BAGS[:2], offsets, BAGS[3])


def large_sums(x, index, rows):
    gathered = x.index_add(0, index, x[index.flip(0)]), x[index.view(-1, 8)].mean(1)
    by_column = x.scatter_add(0, index[:, None] * (rows > 0), rows)
    return (
        *gathered,
        by_column,
        x.index_add(0, index, rows),
        x[:, 0].index_add(0, index, rows[:, 0]),
    )


def test_bits_and_the_first_bad_index_do_not_depend_on_threads():
    inputs = noise(70, 40), ints(70, 40_000), noise(40_000, 40)
    program = tessera.import_model(large_sums, inputs)
    assert {"check_without_copy", "sum_of_embeddings"} <= set(fired(program))
    one, many = (tessera.compile(program, threads=threads) for threads in (1, 5))
    torch.testing.assert_close(one(*inputs), large_sums(*inputs), rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(many(*inputs), one(*inputs), rtol=0, atol=0)
    bad = inputs[1].index_put((torch.tensor([25_001, 25_002, 39_999]),), torch.tensor([75, 71, 75]))
    with pytest.raises(TesseraError, match="index 75 is out of range"):
        many(inputs[0], bad, inputs[2])


def gathers(x, index):
    return x.gather(1, index) * 2, x.half()[:, index[0] - 9]


@pytest.mark.extended
def test_a_gather_checks_its_own_indices():
    x, index, sizes = noise(9, 50), ints(50, 9, 2101), {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    model = check(gathers, (x, index), (x[:2], index[:2, :3]), dynamic_shapes=(sizes, sizes))
    assert str(model.inspect("schedule")).count("# plan: gather(") == 2
    index[4, 2100], index[8, 0] = -1, 50
    with pytest.raises(TesseraError, match="index -1 is out of range"):
        model(x, index)


def test_an_index_that_is_expanded_to_nothing_is_not_checked():
    def model(x, first):
        rows = x[x[:, 0] > 0]
        index = first.expand_as(rows)
        return rows.gather(0, index), rows.scatter_add(0, index, rows)

    x, first = noise(4, 3).abs(), torch.tensor([[0]])
    compiled = check(model, (x, first), (-x, first))
    with pytest.raises(TesseraError, match="index 4 is out of range"):
        compiled(x, first + 4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["segment_reduce", "counting_sort", "direct_scatter"])
def test_every_plan_matches_the_reference(family):
    def model(x, index):
        return x.index_add(0, index, x[index].exp() if family == "direct_scatter" else x[index])

    x, index = noise(100, 5 if family == "direct_scatter" else 37), ints(100, 40_000)
    assert_plans_match_reference(family, model, x, index, tolerance=1e-4)
