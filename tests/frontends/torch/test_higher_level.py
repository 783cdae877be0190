"""`flex_attention`, the `_foreach_` operators and packed sequences."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.utils import rnn

from tessera_tvm.errors import TesseraError
from tests.frontends.torch.kit import check, noise
from tests.marks import with_slow

SLOPES, DOCUMENTS = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.arange(12) // 5


def alibi(score, batch, head, query, key):
    return score + SLOPES[head] * (key - query)


def soft_cap(score, *_):
    return 2 * torch.tanh(score / 2)


def in_document(batch, head, query, key):
    return (DOCUMENTS[query] == DOCUMENTS[key]) & (query > key)  # a first token sees nothing


@pytest.mark.parametrize("mod", with_slow([alibi, soft_cap], extended=[soft_cap]))
def test_flex_attention(mod):
    mask = create_block_mask(in_document, None, None, 12, 12, device="cpu")

    def model(query, key, value):
        wanted = AuxRequest(lse=mod is soft_cap)
        result, more = flex_attention(
            query, key, value, mod, mask, enable_gqa=True, return_aux=wanted
        )
        return result, more.lse

    compiled = check(model, (noise(2, 4, 12, 16), noise(2, 2, 12, 16), -noise(2, 2, 12, 16)))
    assert ("attention(" in compiled.inspect("graph")) == (mod is alibi)


@pytest.mark.slow
def test_flex_attention_at_any_length():
    def model(x):
        return flex_attention(x, x, x, alibi)

    calls = (noise(2, 4, 9, 16),), (noise(3, 4, 21, 16),)
    check(model, *calls, dynamic_shapes=({0: Dim("batch", min=2), 2: Dim("length", min=2)},))


def test_foreach():
    def model(a, b):
        pair, other = [a.clone(), b.abs()], [a.sin(), b + 9]
        torch._foreach_lerp_(pair, other, 0.25)
        torch._foreach_addcdiv_(pair, other, other, [2, 3])
        torch._foreach_mul_(pair, a[0])
        return (
            torch._foreach_add(pair, other, alpha=2),
            torch._foreach_norm(pair, 1),
            torch._foreach_maximum(pair, [0.5, -1]),
            torch._foreach_pow(2, other),
            torch._foreach_max(torch._foreach_neg(pair)),
        )

    check(model, (noise(3), noise(2, 2)))


class Tagger(nn.Module):
    def __init__(self, layer, is_sorted):
        super().__init__()
        self.layer, self.is_sorted = layer.eval(), is_sorted

    def forward(self, x, lengths):
        packed, last = self.layer(rnn.pack_padded_sequence(x, lengths, True, self.is_sorted))
        whole = rnn.pad_packed_sequence(packed, total_length=x.shape[1], padding_value=-1.0)
        return packed.data, packed.batch_sizes, last, rnn.pad_packed_sequence(packed, True), whole


LAYERS = {
    "lstm": lambda: Tagger(nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), is_sorted=False),
    "gru": lambda: Tagger(nn.GRU(3, 4, bias=False), is_sorted=True),
    "rnn": lambda: Tagger(nn.RNN(3, 4, nonlinearity="relu", bidirectional=True), is_sorted=True),
}


@pytest.mark.parametrize("name", with_slow(LAYERS, "rnn", extended=["lstm", "gru"]))
def test_packed_sequences(name):
    torch.manual_seed(0)
    model, batch = LAYERS[name]().eval(), Dim("batch", min=2)
    lengths = [torch.tensor(x) for x in ([4, 2, 2], [2, 7, 1, 7, 3], [1, 1])]
    lengths = [x.sort(descending=True)[0] if model.is_sorted else x for x in lengths]
    calls = [(noise(len(x), steps, 3), x) for x, steps in zip(lengths, (5, 7, 3), strict=True)]
    compiled = check(model, *calls, dynamic_shapes=({0: batch, 1: Dim("steps", min=2)}, {0: batch}))
    for wrong in [0, 1], [4, 1]:
        with pytest.raises(TesseraError):
            compiled(noise(2, 3, 3), torch.tensor(wrong))


@pytest.mark.parametrize("size", with_slow([8, 24], extended=[24]))
def test_flex_attention_with_another_size_of_values(size):
    inputs = noise(1, 2, 7, 16), -noise(1, 2, 7, 16), noise(1, 2, 7, size)
    check(lambda q, k, v: flex_attention(q, k, v), inputs)


def test_frequencies_a_kaiser_window_and_complex_variance():
    def model(x):
        n, spectrum = x.shape[1], torch.fft.fft(x)
        windows = torch.kaiser_window(n), torch.kaiser_window(n, False, 5.0), torch.kaiser_window(1)
        frequencies = (
            torch.fft.fftfreq(n),
            torch.fft.fftfreq(n + 1, 0.1),
            torch.fft.rfftfreq(n, 2.0),
        )
        return *windows, *frequencies, spectrum.var(1), spectrum.std(0, correction=0, keepdim=True)

    check(model, (noise(3, 8),))
