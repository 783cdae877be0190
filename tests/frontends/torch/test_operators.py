"""Operator families, many to a compiled model, against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F

import tessera_tvm as tessera

NAN = float("nan")


def promotion(x, i):
    return [i / 4, i * 0.5, i >= 1.5, x + (x > 0) * -100.0, i // -3, i % -3, x.sub(i, alpha=3)]


def views(x, i):
    y = x.clone()
    y[1:, ::2] += 1
    y[0] = 7
    return [y, x[:, -1], x.t().flip(0), x.unfold(1, 2, 2), x.diagonal(1), x.repeat(2, 1)]


def indexing(x, i):
    rows = i[:, 0] % 3 - 1
    put = x.index_put((rows,), x, accumulate=True)
    return [x[rows], x.gather(1, i % 4), put, x.scatter_reduce(1, i % 4, x, "amax")]


def ordering(x, i):
    x = x.masked_fill(i == 0, NAN)
    return [*x.sort(1), *x.topk(2), x.argmax(1), *i.cummax(1), i.cumsum(0), *x.median(0)]


def data_dependent(x, i):
    return [x[x > 0], i.nonzero(), *(i % 3).unique(return_counts=True), x * i[0, 1].item()]


def decomposed(x, i):
    return [*torch.var_mean(x, 1), F.logsigmoid(x), F.cross_entropy(x, i[:, 0] % 4), F.mish(x)]


@pytest.mark.parametrize(
    "family", [promotion, views, indexing, ordering, data_dependent, decomposed]
)
def test_family_matches_eager(family):
    torch.manual_seed(0)
    inputs = torch.randn(3, 4), torch.arange(-5, 7).reshape(3, 4)
    actual = tessera.compile(family, inputs)(*inputs)
    torch.testing.assert_close(actual, family(*inputs), equal_nan=True)


def test_random_numbers_are_seeded_and_change_between_calls():
    def build():
        torch.manual_seed(1)
        return tessera.compile(torch.randn_like, (x,))

    x = torch.zeros(20_000)
    model = build()
    first, second = model(x), model(x)
    assert torch.equal(first, build()(x))
    assert not torch.equal(first, second)
    assert abs(first.mean()) < 0.03 and abs(first.std() - 1) < 0.03


def test_an_integer_linspace_truncates_its_ends_first():
    def spaced(end):
        return [torch.linspace(4.3, end, steps, dtype=torch.int64) for steps in (1, 2, 50)]

    end = torch.tensor(-1.7)
    torch.testing.assert_close(tessera.compile(spaced, (end,))(end), spaced(end))
