"""Nothing after the export may fix a size that the export left free."""

import pytest
import torch
from torch.export import Dim

import tessera_tvm as tessera
from tessera_tvm.errors import ModelImportError, TesseraError
from tessera_tvm.frontends.torch import decompose
from tests.frontends.torch.kit import check, noise
from tests.marks import with_slow

ROWS = ({0: Dim("rows", min=2)},)


def test_a_decomposition_that_would_fix_a_size_is_refused(monkeypatch):
    @torch.library.custom_op("free_sizes::total", mutates_args=())
    def total(x: torch.Tensor) -> torch.Tensor:
        return x.sum(0)

    total.register_fake(lambda x: x.new_empty(x.shape[1:]))
    monkeypatch.setitem(decompose.BY_NAME, "free_sizes::total", lambda x: sum(x.unbind()))
    tessera.import_model(lambda x: total(x), (noise(3, 2),))
    with pytest.raises(ModelImportError, match="symbolic size that its decomposition would fix"):
        tessera.import_model(lambda x: total(x), (noise(3, 2),), dynamic_shapes=ROWS)


VIEWS = {
    "unbind": lambda x: x.unbind(1)[2],
    "split": lambda x: x.split([1, 3], 1)[1],
    "equal parts": lambda x: x.split(3, 1)[1],
    "chunk": lambda x: x.chunk(2, 1)[0],
    "tensor_split": lambda x: x.tensor_split(2, 1)[1],
    "narrow": lambda x: x.narrow(0, 1, x.shape[0] - 1),
    "diagonal": lambda x: x.view(-1, 2, 2).diagonal(0, 1, 2),
    "unflatten": lambda x: x.unflatten(1, (2, 2)).mT.unbind(2)[0],
    "squeeze": lambda x: x[:, None].squeeze(1).T,
    "dtype": lambda x: x.view(torch.int32),
}


@pytest.mark.parametrize("name", with_slow(VIEWS, *list(VIEWS)[2:], extended=["split"]))
def test_a_write_through_a_view(name):
    def model(x):
        VIEWS[name](y := x * 10).clamp_(min=1)
        return y

    check(model, (noise(6, 4),), (noise(9, 4),), dynamic_shapes=ROWS)


@pytest.mark.extended
def test_pad_sequence_whichever_is_longer():
    def model(a, b):
        return torch.nn.utils.rnn.pad_sequence([a, b], padding_value=2.0, padding_side="left")

    calls = [(noise(m, 2), noise(n, 2)) for m, n in ((3, 5), (7, 4), (6, 6))]
    check(model, *calls, dynamic_shapes=({0: Dim.DYNAMIC},) * 2)


@pytest.mark.extended
def test_spectra_with_a_symbolic_batch_and_length():
    def model(x):
        spectrum = torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True)
        return spectrum, torch.fft.irfft(torch.fft.rfft(x, size := 2 * x.shape[1]), size)

    sizes = ({0: Dim("batch", min=2), 1: Dim("length", min=20)},)
    check(model, (noise(2, 40),), (noise(3, 57),), dynamic_shapes=sizes, atol=1e-4, rtol=1e-4)


@pytest.mark.extended
def test_relative_positions_with_a_guarded_lookup():
    table = noise(2 * 40 - 1, 3)

    def model(x, ids):
        count = x.shape[0]
        distances = torch.arange(count)[None] - torch.arange(count)[:, None]
        scores = (x @ table[39 - count + 1 : 39 + count].T).flatten()
        shifted = torch.cat([scores, scores[:count]]).view(count, -1).flip(0)[:, :count]
        wrapped = table[(distances + ids[:, None]) % count].sum(2)
        return shifted + wrapped + x[(distances % count).clamp(max=7) % count, ids % 3]

    calls = [(noise(n, 3), torch.arange(n) * 5 - 7) for n in (6, 11)]
    check(model, *calls, dynamic_shapes=({0: Dim("n", min=2, max=40)},) * 2)


EVERY_SIZE = {
    "det": lambda x: torch.linalg.det(x @ x.mT + 1),
    "ifft2": torch.fft.ifft2,
    "padded fft": lambda x: torch.fft.ifft2(x, s=(3, 10)),
    "attention": lambda x: torch.nn.functional.scaled_dot_product_attention(x, x.sin(), x.cos()),
    "unique": lambda x: (x[:, :2, :2] > 0).long().unique(dim=0) + x.round().unique(dim=1).sum(),
    "pdist": lambda x: torch.pdist(x[0]),
}


@pytest.mark.extended
@pytest.mark.parametrize("name", EVERY_SIZE)
def test_every_size_is_symbolic(name):
    sizes = (dict.fromkeys(range(3), Dim.AUTO),)
    calls = (noise(2, 4, 6),), (noise(3, 5, 7),)
    check(lambda x: EVERY_SIZE[name](x), *calls, dynamic_shapes=sizes, rtol=1e-4, atol=1e-4)


def test_an_assert_on_data_is_checked_at_each_call():
    scope = {}  # pytest would rewrite an assert in this file
    source = "def model(x, n):\n assert n.max().item() <= x.shape[0]\n return x + n.max()"
    exec(compile(source, "model.py", "exec"), scope)
    compiled = check(scope["model"], (noise(3), torch.tensor([1, 3])), dynamic_shapes=(*ROWS, None))
    assert compiled(noise(5), torch.tensor([5, 0])).shape == (5,)
    with pytest.raises(TesseraError):
        compiled(noise(3), torch.tensor([1, 4]))


def test_a_masked_scatter_of_no_rows():
    def model(x, extra):
        chosen = x[:, 0] > 0
        return x.masked_scatter(chosen[:, None], x[chosen] * 2).masked_scatter(x > 9, extra)

    x, sizes = noise(4, 3), (None, {0: Dim("count")})
    compiled = check(model, (x, noise(2)), (-x.abs(), noise(2)), dynamic_shapes=sizes)
    with pytest.raises(TesseraError, match="out of range"):
        compiled(torch.tensor([[10.0] * 3, *[[0.0] * 3] * 3]), noise(2))


ONE_ROW = {
    "by its range": lambda x, bias: x + bias[:1][max(0, 1 - x.shape[0]) :],
    "by a guard": lambda x, bias: x + bias[: x.shape[0] // 4],
}


@pytest.mark.parametrize("is_saved", [False, pytest.param(True, marks=pytest.mark.extended)])
@pytest.mark.parametrize("name", ONE_ROW)
def test_a_symbolic_size_that_is_one_is_broadcast(name, is_saved, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, bias):
            return ONE_ROW[name](x, bias)

    inputs, sizes = (noise(5, 3), noise(9, 3)), ({0: Dim.AUTO}, None)
    if is_saved:
        torch.export.save(
            torch.export.export(Model(), inputs, dynamic_shapes=sizes), tmp_path / "m.pt2"
        )
        compiled = tessera.compile(tmp_path / "m.pt2")
    else:
        compiled = tessera.compile(Model(), inputs, dynamic_shapes=sizes)
    for x in noise(5, 3), noise(7, 3):
        torch.testing.assert_close(compiled(x, inputs[1]), ONE_ROW[name](x, inputs[1]))


def test_a_guard_keeps_its_constant_divisors():
    def model(x):
        return x if ((x.shape[0] - 3) // 4 - 1) // 2 % 3 else -x

    compiled = check(model, (noise(17),), (noise(9),), (noise(2),), dynamic_shapes=ROWS)
    assert "rows) // 4) // 2 % 3" in str(compiled.inspect("graph"))


def test_nested_divisions_by_sizes():
    def shifted(scores):  # XLNet's relative shift
        length, places = scores.shape[0], scores.shape[0] * 2
        x = torch.cat([scores, scores.cos()], 1).reshape(places, -1)[1:].reshape(length, -1)
        signed = (2 - length) // (length - 20) % (length // (1 - length) - 1)
        return x.index_select(1, torch.arange(length)) + scores @ scores + signed

    sizes = ({0: Dim.AUTO, 1: Dim.AUTO},)
    check(shifted, (noise(6, 6),), (noise(9, 9),), dynamic_shapes=sizes)
