"""Each rule must fire on every form of its pattern, and must not change the model's values."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tessera_tvm as tessera
from tests.relax_kit import fired

X = torch.randn(2, 9, 32, generator=torch.Generator().manual_seed(0))
GAMMA, BETA = torch.linspace(0.5, 2, 32), torch.linspace(-1, 1, 32)


def check(model, *inputs):
    """Compare with eager PyTorch; returns the rules that fired and the compiled model."""
    program = tessera.import_model(model, inputs)
    compiled = tessera.compile(program)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=1e-4, atol=1e-5)
    return fired(program), compiled


def test_activations_in_any_form():
    slope = math.sqrt(2 / math.pi)

    def variants(x):
        return (
            x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
            (torch.erf(0.7071067811865476 * x) + 1) * x / 2,
            0.5 * x * (1 + torch.tanh(slope * (x + 0.044715 * x**3))),
            0.5 * x * (1 + torch.tanh(x * slope * (1 + 0.044715 * x * x))),
            torch.sigmoid(x) * x,
        )

    def lookalikes(x):
        return x * 0.5 * (1 + torch.erf(x / 1.41)), x * torch.sigmoid(1.702 * x)

    assert check(variants, X)[0]["recognize_activation"] == 5
    assert check(lookalikes, X)[0]["recognize_activation"] == 0


def test_norms_in_any_form():
    def variants(x):
        centred = x - x.mean(-1, keepdim=True)
        weights = (x - x.amax(-1, keepdim=True)).exp()
        return (
            GAMMA * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
            centred / torch.sqrt((centred * centred).sum(-1, keepdim=True) / 32 + 1e-5) * GAMMA
            + BETA,
            weights / weights.sum(-1, keepdim=True),
        )

    rules, compiled = check(variants, X)
    assert (rules["recognize_norm"], rules["absorb_affine"], rules["recognize_softmax"]) == (
        2,
        3,
        1,
    )
    assert "multiply" not in compiled.inspect("graph")


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.parts = nn.ModuleList(nn.Linear(32, 32, bias=bias) for bias in (True, False, True))

    def forward(self, x, keep):
        q, k, v = (part(x).unflatten(-1, (4, 8)).transpose(1, 2) for part in self.parts)
        return self.attend(q, k, v, keep)


ATTENTIONS = {
    "whole": F.scaled_dot_product_attention,
    "added mask": lambda q, k, v, keep: (q @ k.mT / 8**0.5 + ~keep * -1e4).softmax(-1) @ v,
    "filled": lambda q, k, v, keep: ((q * 0.3) @ k.mT).masked_fill(~keep, -1e9).softmax(-1) @ v,
    "einsum": lambda q, k, v, keep: torch.einsum(
        "bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v
    ),
}


@pytest.mark.parametrize("variant", ATTENTIONS)
def test_attention_in_any_form(variant):
    keep = torch.ones(2, 1, 9, 9, dtype=torch.bool).tril()
    keep[1, 0, 4] = variant == "added mask"  # a query that sees nothing
    _, compiled = check(Attention(ATTENTIONS[variant]).eval(), X, keep)
    graph = str(compiled.inspect("graph"))
    assert (graph.count("tessera.attention("), graph.count("matmul(")) == (1, 1)


def test_recognized_attention_can_be_edited():
    def attend(q, scale=0.5):
        return (q @ q.mT * scale).softmax(-1) @ q

    listing = tessera.import_model(attend, (X,)).lower("graph")
    edited = tessera.compile(listing.edit(listing.text.replace("scale=0.5", "scale=0.01")))
    torch.testing.assert_close(edited(X), attend(X, 0.01))


def test_attention_whose_weights_are_returned_is_not_fused():
    def attend(q, k, v, _):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    assert not check(Attention(attend).eval(), X, torch.ones(1))[0]["recognize_attention"]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1, bias=False)
        self.norm = nn.BatchNorm2d(8)
        for statistic in (self.norm.running_mean, self.norm.running_var, self.norm.weight.data):
            statistic.uniform_(0.5, 2)

    def forward(self, x):
        y = self.norm(self.first(x)).relu()
        return (self.norm(self.second(y)) + y).relu().mean((2, 3))


def test_a_residual_block_fuses_into_its_convolutions():
    rules, compiled = check(Residual().eval(), torch.randn(2, 8, 7, 7))
    assert rules["fold_channel_scale"] == rules["window_channels_last"] == 2
    kernels = [site.kernel.rpartition("_")[0] for site in compiled._artifact.sites]
    assert kernels == ["pad", "conv_add_relu", "matmul_add_relu", "mean"]


def test_constants_fold_and_equal_kernels_are_shared():
    def model(x):
        for _ in range(3):
            x = F.layer_norm(x, (32,)) * (GAMMA.exp() + torch.arange(32))
        return x

    rules, compiled = check(model, X)
    assert rules["fold_constants"] and "exp" not in compiled.inspect("graph")
    assert len({site.kernel for site in compiled._artifact.sites}) == 1


def test_a_long_chain_reuses_its_memory():
    layers = nn.Sequential(*(nn.Linear(32, 32) for _ in range(12))).eval()
    assert check(layers, X)[1]._artifact.arena_bytes == 2 * X.nbytes


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
@pytest.mark.parametrize("disabled", [[], ["attention_kernel"]])
def test_a_filled_key_may_hold_anything(fill, disabled):
    def attend(q, k, hidden):
        return (q @ k.mT).masked_fill(hidden, fill).softmax(-1) @ q

    hidden, keys = torch.arange(9) >= 6, X.clone()
    keys[:, 6], keys[:, 7] = math.nan, math.inf
    compiled = tessera.compile(attend, (X, keys, hidden), disabled_passes=disabled)
    assert "tessera.attention(" in compiled.inspect("graph")
    torch.testing.assert_close(compiled(X, keys, hidden), attend(X, keys, hidden))


def test_a_folded_sum_accumulates_widely():
    ones = torch.ones(5000, 2)
    halves = ones.half(), ones.bfloat16()
    rules, compiled = check(lambda x: [x + w.sum(0) for w in halves], torch.zeros(2))
    assert rules["fold_constants"] and "sum(" not in compiled.inspect("graph")


def test_a_fused_chain_that_changes_rank_is_computed_once():
    def model(x, a):
        for _ in range(12):
            x = ((x + a) * (x * a)).reshape(8)
        return x

    compiled = check(model, torch.rand(8) / 2, torch.rand(1, 8))[1]
    assert str(compiled.inspect("tile")).count("\n") < 1000
