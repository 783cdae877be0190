"""Branches, loops and recurrent layers."""

import pytest
import torch
from torch import nn, tensor
from torch._higher_order_ops import scan
from torch._higher_order_ops.map import map as map_rows
from torch.export import Dim

import tessera_tvm as tessera
from tests.frontends.torch.kit import check, noise


def test_a_branch_has_its_own_sizes_and_checks():
    def model(x, i):
        picked = torch.cond(x.sum() > 0, lambda: x[i].clone(), lambda: x[x < 0] * 2)
        return picked.cumsum(0)

    x = noise(5).abs()
    compiled = tessera.compile(model, (x, tensor([0, 3])))
    torch.testing.assert_close(compiled(x, tensor([0, 3])), x[[0, 3]].cumsum(0))
    torch.testing.assert_close(compiled(-x, tensor([0, 9])), (-2 * x).cumsum(0))
    with pytest.raises(tessera.errors.RuntimeError, match="index 9"):
        compiled(x, tensor([0, 9]))


def test_a_long_loop_draws_new_random_numbers_at_each_step():
    def model(count):
        def step(i, total):
            return i + 1, total + torch.rand(2)

        return torch.while_loop(lambda i, _: i < count, step, (0, torch.zeros(2)))

    compiled = tessera.compile(model, (tensor(3),))
    assert compiled(tensor(0))[1].tolist() == [0, 0]
    steps, total = compiled(tensor(100_000))
    assert steps == 100_000
    torch.testing.assert_close(total / steps, torch.full((2,), 0.5), rtol=0, atol=0.01)


def test_scan_map_and_vmap_over_a_symbolic_length():
    def model(x):
        last, products = scan(lambda c, row: (c + row, c * row), torch.zeros(2), x)
        return last, products, map_rows(lambda row: row.flip(0), x), torch.vmap(torch.dot)(x, x)

    compiled = tessera.compile(model, (noise(3, 2),), dynamic_shapes=({0: Dim.DYNAMIC},))
    for x in (noise(1, 2), noise(7, 2)):
        expected = x.sum(0), (x.cumsum(0) - x) * x, x.flip(1), (x * x).sum(1)
        torch.testing.assert_close(compiled(x), expected)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 5, 2, proj_size=3, bidirectional=True),
        lambda: nn.GRU(4, 5, batch_first=True),
    ],
)
def test_recurrent_layers_take_any_length(make):
    torch.manual_seed(0)
    calls = [(noise(*sizes, 4),) for sizes in ((3, 2), (7, 1), (1, 4))]
    check(make().eval(), *calls, dynamic_shapes=({0: Dim("a"), 1: Dim("b")},))
