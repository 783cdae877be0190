"""Writes through views, and inputs whose layouts decide what is a view."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import tessera_tvm as tessera
from tessera_tvm.errors import ExportError, LaunchError
from tests.frontends.torch.kit import check, noise

LAYOUTS = {
    "contiguous": lambda: noise(2, 3, 4, 5),
    "transposed": lambda: noise(2, 3, 5, 4).mT,
    "channels last": lambda: noise(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "gapped": lambda: noise(2, 3, 4, 8)[..., 1:6],
}


def through_contiguous(x):
    y = x.contiguous()
    y.mul_(2)
    return y + x


def through_reshape(x):
    y = x.relu()
    y.flatten(1)[:, 3] = 7
    return y


def through_to(x):
    x.to(memory_format=torch.channels_last).add_(1)
    return x * 1


def by_question(x):
    return x + x.is_contiguous()


@pytest.mark.parametrize("model", [through_contiguous, through_reshape, through_to, by_question])
@pytest.mark.parametrize("layout", ["contiguous", "channels last", "gapped"])
def test_the_examples_layout_is_served_and_another_is_refused(model, layout):
    compiled = tessera.compile(model, (LAYOUTS[layout](),))
    ours, theirs = LAYOUTS[layout](), LAYOUTS[layout]()
    torch.testing.assert_close((compiled(ours), ours), (model(theirs), theirs))
    with pytest.raises(LaunchError, match="depend on the layout of input 'x'") as caught:
        compiled(LAYOUTS["transposed"]())
    assert caught.value.code == "E_LAUNCH_BAD_LAYOUT"


def test_a_model_that_cannot_tell_takes_every_layout():
    def model(x):
        if not x.is_contiguous():
            x = x.contiguous()
        return x.sin().transpose(1, 2).reshape(2, -1).mul_(2)

    calls = [(make(),) for make in LAYOUTS.values()]
    assert not check(model, *calls[::-1]).signature.layouts


def test_contiguous_gives_the_tensor_itself_where_it_can():
    def model(x):
        y = x.contiguous()
        return (y.clone() if y is x else y).mul_(2)

    x = noise(2, 3)
    assert torch.equal(tessera.compile(model, (x,))(x), 2 * noise(2, 3))
    assert torch.equal(x, noise(2, 3))


def test_a_size_of_one_turns_a_copy_into_a_view():
    def model(x):
        y = x * 1
        y.t().contiguous().add_(1)
        return y

    check(model, (noise(3, 4),), (noise(1, 4),), dynamic_shapes=({0: Dim("rows")},))


VIEWS = {
    "unfold": lambda x: x.unfold(1, 3, 3),
    "one window": lambda x: x.t()[1:].unfold(0, 3, 1)[2],
    "expand": lambda x: x[0].expand(4, 7)[1, 2:],
    "einsum": lambda x: torch.einsum("ij->ji", x)[0],
    "diagonal": lambda x: torch.einsum("ii->i", x[:3, :3]),
    "meshgrid": lambda x: torch.meshgrid(x[0], x[:, 1], indexing="ij")[1][2],
    "broadcast": lambda x: torch.broadcast_tensors(x[:1], x)[0][1],
    "atleast_2d": lambda x: torch.atleast_2d(x[1]),
    "dropout": lambda x: nn.functional.dropout(x, 0.5, False),
    "type_as": lambda x: x.type_as(x),
}


def test_a_write_through_any_view_reaches_its_base():
    def model(x):
        copies = dict(zip(VIEWS, (x * 1 for _ in VIEWS), strict=True))
        with torch.no_grad():
            for name, view in VIEWS.items():
                view(copies[name]).mul_(2).add_(1)
        x.unfold(1, 2, 1).fill_(3)
        return copies

    compiled = tessera.compile(model, (noise(3, 7),), dynamic_shapes=({0: Dim("rows", min=3)},))
    for rows in (3, 5):
        ours, theirs = noise(rows, 7), noise(rows, 7)
        torch.testing.assert_close((compiled(ours), ours), (model(theirs), theirs))


def test_a_write_to_overlapping_windows_is_refused():
    def model(x):
        return x.clone().unfold(0, 3, 1).mul_(2)

    with pytest.raises(ExportError, match="elements share memory") as caught:
        tessera.import_model(model, (noise(5),))
    assert "unfold" in caught.value.location.source


def test_a_saved_program_has_the_same_views(tmp_path):
    class Net(nn.Module):
        def forward(self, x):
            return through_contiguous(x) + torch.einsum("...ij->...ji", x).add_(1).mT

    make = LAYOUTS["transposed"]
    torch.export.save(torch.export.export(Net(), (make(),)), tmp_path / "model.pt2")
    model, ours, theirs = tessera.compile(tmp_path / "model.pt2"), make(), make()
    torch.testing.assert_close((model(ours), ours), (Net()(theirs), theirs))
    with pytest.raises(LaunchError, match="layout"):
        model(LAYOUTS["contiguous"]())


def test_autocast_reaches_into_composite_operators():
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            padded = nn.functional.pad((x @ x)[None], (1, 1), mode="reflect")
            return torch.einsum("ij,kj->ik", x @ x, x), torch.inner(x, x), padded

    check(model, (noise(4, 4).round(),))


def test_autocast_around_the_compile_applies_to_modules_and_programs():
    net, x = nn.Sequential(nn.Linear(8, 4), nn.Softmax(1)).eval(), noise(2, 8)
    program = torch.export.export(net, (x,))
    with torch.autocast("cpu", torch.bfloat16):
        models, expected = [tessera.compile(net, (x,)), tessera.compile(program)], net(x)
        assert torch.is_autocast_enabled("cpu") and type(net(x)) is torch.Tensor
    for model in models:
        torch.testing.assert_close(model(x), expected)
