"""Python branches on dynamic sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tessera_tvm as tessera
from tessera_tvm.errors import ExportError, TesseraError
from tessera_tvm.frontends.torch.export import export
from tests.frontends.torch.kit import check, noise

ROWS = ({0: Dim("rows")},)


def chunks(x):
    return x.softmax(0) if (x.shape[0] + 63) // 64 == 1 else x * 2


def alone(x):
    return x if len(x) == 1 else x - x.mean(0)


def small(x):
    x = x.clone().mul_(2)
    return x + 1 if max(x.shape[0], 2) == 2 else x


def empty(x):
    return x.new_ones(2) if x.shape[0] == 0 else x.amax(0)


def nested(x):
    if x.shape[0] % 2:
        x = F.pad(x, (0, 0, 0, 1))
    return (x[-5:] if x.shape[0] > 100 else x.cumsum(0)), x.shape[0]


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (chunks, (200, 40, 64, 65, 1)),
        (alone, (1, 3, 2)),
        (small, (3, 2, 1)),
        (lambda x: x.sum(0) / max(len(x), 1), (3, 0, 1)),
        (lambda x: x[1:-1] * (2 if type(len(x)) is int else 3), (5, 1, 2)),
        (empty, (3, 0, 1)),
        (nested, (6, 7, 1, 101, 102, 99)),
    ],
)
def test_both_sides_of_a_branch_are_compiled(model, sizes):
    check(model, *[(noise(n, 2),) for n in sizes], dynamic_shapes=ROWS, atol=1e-5, rtol=1e-5)


def test_branches_on_two_sizes_and_on_an_integer():
    def model(a, b, n):
        joined = a + b if a.shape[0] - b.shape[0] == 0 else torch.cat([a, b])
        return joined * n if n > 0 else -joined

    calls = [
        (noise(a), noise(b) + 1, n) for a, b, n in ((5, 3, 2), (4, 4, 1), (1, 1, 0), (1, 2, -3))
    ]
    check(model, *calls, dynamic_shapes=({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}, Dim.DYNAMIC))


def test_a_causal_flag_serves_one_query_with_and_without_a_past():
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, is_causal=q.shape[2] > 1)

    calls = [(noise(1, 2, m, 8), noise(1, 2, n, 8)) for m, n in ((4, 6), (1, 5), (1, 1), (3, 3))]
    check(attend, *calls, dynamic_shapes=({2: Dim("new")}, {2: Dim("keys")}))
    model = check(
        lambda q: attend(q, q), calls[0][:1], calls[1][:1], dynamic_shapes=({2: Dim("n")},)
    )
    assert "cond" not in model.inspect("graph")


def test_branches_share_their_weights(tmp_path):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x.relu() if x.shape[0] > 4 else x.tanh())

    net = Net(512, 512)
    model = check(
        net, *[(noise(n, 512),) for n in (8, 2)], dynamic_shapes=ROWS, atol=1e-4, rtol=1e-4
    )
    assert model._artifact.weights.nbytes < 1.5 * net.weight.nbytes


def raises(x):
    if x.shape[0] < 3:
        raise ValueError("too short")
    return x * 2


def other_rank(x):
    return x[0] if x.shape[0] < 3 else x


def unsupported(x):
    return torch.special.airy_ai(x) if x.shape[0] < 3 else x


@pytest.mark.parametrize("model", [raises, other_rank, unsupported])
def test_a_side_that_cannot_be_compiled_is_refused_at_the_call(model):
    compiled = check(model, (noise(5, 2),), (noise(3, 2),), dynamic_shapes=ROWS)
    for rows in (1, 2):
        with pytest.raises(TesseraError, match="rows"):
            compiled(noise(rows, 2))


def test_a_size_that_the_model_fixes_is_named_with_its_line():
    def model(x):
        return sum(x[n] for n in range(x.shape[0]))

    with pytest.raises(ExportError, match="fixes rows at 4") as caught:
        tessera.import_model(model, (noise(4, 2),), dynamic_shapes=ROWS)
    assert "range(" in caught.value.location.source


def test_a_size_as_text_or_a_repeated_input_may_not_decide_results():
    with pytest.raises(ExportError, match="text of a number"):
        tessera.import_model(lambda x: x * len(str(x.shape[0])), (noise(4),), dynamic_shapes=ROWS)
    x = noise(3, 1, 4)
    with pytest.raises(ExportError, match="the same object"):
        tessera.import_model(lambda a, b: a * 2 if a is b else a - b, (x, x))
    check(nn.MultiheadAttention(4, 2).eval(), (x, x, x), (x, x + 1, x * 2))


def test_choices_of_strides_do_not_narrow_the_sizes():
    weight = noise(4, 4, 3, 3)

    def model(x):
        y = F.layer_norm(F.conv2d(x, weight, None, 2, 1).permute(0, 2, 3, 1), (4,))
        return y.flatten(1, 2).transpose(1, 2).contiguous()

    calls = [(noise(n, 4, h, w),) for n, h, w in ((2, 14, 19), (1, 2, 2), (3, 1, 5), (1, 4, 1))]
    shapes = (dict.fromkeys((0, 2, 3), Dim.DYNAMIC),)
    check(model, *calls, dynamic_shapes=shapes, atol=1e-4, rtol=1e-4)


def test_a_converter_that_asks_about_a_layout_does_not_narrow_the_sizes():
    def model(x):
        return F.interpolate(x.permute(0, 3, 1, 2), scale_factor=2.0)

    check(model, (noise(2, 3, 3, 4),), (noise(1, 3, 3, 4),), dynamic_shapes=ROWS)


def test_contiguous_is_no_branch():
    def model(x):
        return x.transpose(1, 2).contiguous().view(-1, 4).contiguous()

    (case,) = export(model, (noise(2, 4, 3),), ROWS).cases
    assert case.regions == ((),)


def test_an_exported_program_refuses_what_its_own_module_does():
    class Net(nn.Module):
        def forward(self, x):
            return chunks(x)

    program = torch.export.export(Net(), (noise(200),), dynamic_shapes=({0: Dim.AUTO},))
    model = tessera.compile(program)
    torch.testing.assert_close(model(noise(65)), program.module()(noise(65)))
    with pytest.raises(TesseraError):
        model(noise(40))
