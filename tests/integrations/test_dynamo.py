"""torch.compile with Tessera as its backend behaves as eager PyTorch does."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tessera_tvm import errors

pytestmark = pytest.mark.usefixtures("compiles")
graph_break = torch._dynamo.graph_break


def compiled(function, **settings):
    return torch.compile(function, backend="tessera", **settings)


def check(function, *calls, **settings):
    """Results, their strides, and what becomes of the arguments."""
    fast = compiled(function, **settings)
    for args in calls:
        theirs = copy.deepcopy(args)
        torch.testing.assert_close(fast(*args), function(*theirs), check_stride=True)
        torch.testing.assert_close(args, theirs)


def rows(*counts):
    return [(torch.randn(count, 4),) for count in counts]


@pytest.mark.parametrize(("dynamic", "expected"), [(None, 2), (True, 1)])
def test_sizes_vary_without_compiling_again(dynamic, expected, compiles):
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.LeakyReLU(0.2))
    check(model, *rows(3, 5, 7, 2), dynamic=dynamic)
    assert [len(x.signature.inputs) for x in compiles] == [1] * expected


def test_a_marked_size(compiles):
    function = lambda x: (x.reshape(-1, 2) / x.shape[0], x.shape[0] * 2)  # noqa: E731
    fast, calls = compiled(function), rows(3, 6)
    torch._dynamo.mark_dynamic(calls[0][0], 0)
    for (x,) in calls:
        torch.testing.assert_close(fast(x), function(x))
    assert len(compiles) == 1


def test_numbers_vary_without_compiling_again(compiles):
    x = torch.randn(9, 4)
    calls = [(x, n, n / 7) for n in (2, 3, 5, 6, 7)]
    check(lambda x, n, scale: (x[:n] * scale + n, scale * 2), *calls, dynamic=True)
    assert len(compiles) == 2


def test_numbers_that_operators_need_fixed():
    x = torch.randn(3, 6)
    calls = [(x, 0.1, 2), (x, 0.2, 3), (x, 0.1, 2), (x, 0.3, -1)]
    check(lambda x, slope, n: F.leaky_relu(x, slope).roll(n, 1), *calls, dynamic=True)


def test_a_size_that_is_the_sum_of_two(compiles):
    calls = [(torch.randn(a), torch.randn(b), torch.randn(a + b)) for a, b in ((2, 3), (7, 4))]
    check(lambda past, new, mask: torch.cat([past, new]) * mask, *calls, dynamic=True)
    (model,) = compiles
    with pytest.raises(errors.RuntimeError, match="E_SHAPE_MISMATCH"):
        model(torch.ones(2), torch.ones(3), torch.ones(4))


def test_the_fast_path_of_an_encoder_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        padding = torch.arange(5) >= torch.tensor([[3], [5]])
        check(layer, (torch.randn(2, 5, 8), None, padding), options={"opt_level": 1})


def test_a_write_through_data_inside_the_graph():
    def function(x):
        x.data.mul_(2)
        with torch.autocast("cpu"):
            return (x @ x).float()

    check(function, (torch.eye(3) / 3,))


def test_a_branch_on_data_breaks_the_graph(compiles):
    def function(x):
        y = x.exp()
        return y + 1 if x.sum() > 0 else y * 2

    check(function, (torch.ones(3),), (-torch.ones(3),))
    assert len(compiles) == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_stay_views_across_a_break(dynamic):
    def function(x):
        y = x * 2
        column, wide, tail = y.t()[1], y[0].expand(3, 4), x[1:]
        graph_break()
        column.add_(1)
        tail.mul_(3)
        return y, wide, wide + x[1], y.t() + 1, x.t()

    check(function, *rows(5, 6), dynamic=dynamic)


def test_strided_arguments():
    def function(x):
        x.contiguous().add_(1)  # a copy, for these strides
        x.t().view(-1)[::2] = 0
        return x.relu()

    check(function, (torch.randn(3, 4).t(),))


def test_arguments_overlap_in_some_calls():
    def function(a, b):
        a.add_(1)
        return a * b

    fast = compiled(function)
    for start in (4, 1, 4):
        x, y = torch.arange(8.0), torch.arange(8.0)
        result = fast(x[:4], x[start : start + 4])
        torch.testing.assert_close((result, x), (function(y[:4], y[start : start + 4]), y))


def test_a_backward_pass_is_refused():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    result = compiled(model)(x)
    torch.testing.assert_close(result, model(x))
    loss = result.relu_().sum() + model.bias.sum()
    with pytest.raises(errors.RuntimeError, match="gradients cannot flow"):
        torch.autograd.grad(loss, [model.bias], allow_unused=True)

    head = nn.Linear(4, 1)
    head(compiled(model)(x).detach()).sum().backward()
    torch.testing.assert_close(head.weight.grad, model(x).sum(0, keepdim=True))


def test_no_gradient_slips_through_a_write_or_a_view():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def function(x, w):
        x.mul_(w)
        return Reverse.apply(w), (w * 2)[1:]

    x, w = torch.ones(3), torch.ones(3, requires_grad=True)
    for result in (*compiled(function)(x, w), x):
        with pytest.raises(errors.RuntimeError, match="gradients cannot flow"):
            result.sum().backward()


def test_modes():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = compiled(model)
    with torch.inference_mode():
        torch.testing.assert_close(fast(x), model(x))
    with torch.autocast("cpu"):
        torch.testing.assert_close(fast(x), model(x))

    def switch(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        assert not compiled(switch)(x.requires_grad_()).requires_grad
        assert not torch.is_grad_enabled()


def test_random_numbers_follow_the_seed():
    def function(x):
        first = F.dropout(x)
        graph_break()
        return first, F.dropout(x)

    fast, x, draws = compiled(function), torch.ones(200), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(torch.stack(fast(x)))
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2]) and not torch.equal(*draws[0])
    assert set(draws[0].flatten().tolist()) == {0, 2}


def test_an_unsupported_operator_names_its_line():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.special.airy_ai(x) + 1

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Spectrum()])

        def forward(self, x):
            return self.blocks[0](x * 2).sum()

    lenient = torch._dynamo.config.patch(suppress_errors=True)
    with lenient, pytest.raises(errors.ModelImportError) as caught:
        compiled(Model())(torch.eye(3))
    assert caught.value.code == "E_UNSUPPORTED_OP"
    assert "airy_ai" in caught.value.location.source
    assert caught.value.location.module == "blocks.0"


def test_a_failed_call_names_its_line(compiles):
    def function(table, ids):
        found = F.embedding(ids, table)
        return found + 1

    fast = compiled(function, options={"threads": 1})
    with pytest.raises(errors.RuntimeError) as caught:
        fast(torch.ones(3, 2), torch.tensor([3]))
    assert "F.embedding" in caught.value.location.source
    assert fast(torch.ones(3, 2), torch.tensor([2])).tolist() == [[2, 2]]
    assert [x.threads for x in compiles] == [1]


@pytest.mark.parametrize(
    "settings",
    [
        {"options": {"speed": 1}},
        {"options": {"opt_level": 9}},
        {"options": {"freezing": "no"}},
        {"mode": "max-autotune"},
    ],
)
def test_wrong_options(settings):
    with pytest.raises(errors.OptionError):
        compiled(lambda x: x + 1, **settings)(torch.ones(2))


def test_a_precision_that_a_whole_model_cannot_use_is_refused():
    with pytest.raises(errors.OptionError, match="would change nothing"):
        compiled(lambda x: x + 1, fullgraph=True, options={"precision": "int8"})(torch.ones(2))
