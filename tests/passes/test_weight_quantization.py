"""What "int8-weights" and "int4-weights" round, how well, and what calibration adds."""

import numpy as np
import pytest
import torch
from torch import nn

import tessera_tvm as tessera
from tessera_tvm.errors import LaunchError, OptionError, TesseraError
from tessera_tvm.runtime import weight_rounding as rounding

INT4 = {"precision": "int4-weights"}


def rounded(matrix, moments):
    """Returns the matrix that 4 bits give, after checking the format's limits."""
    k, scales = len(matrix), rounding.column_scales(matrix)
    values, grids = np.split(rounding.round_to_int4(matrix, scales, moments), [k])
    steps, offsets = np.split(grids, 2)
    steps, offsets = (
        np.repeat(x.astype(int), rounding.GROUP, 0)[:k] for x in (steps, offsets.view(np.int8))
    )
    assert values.max() <= 15
    assert (offsets + 15 * steps).max() <= 127
    return (values * steps + offsets) * scales


def symmetric(matrix):
    """Rounds to the nearest of sixteen levels, of which the first is each group's extreme."""
    groups = matrix.reshape(-1, 32, matrix.shape[1])
    scales = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -8
    return (np.minimum(np.rint(groups / scales), 7) * scales).reshape(matrix.shape)


def loss(actual, expected):
    return float(((actual - expected) ** 2).sum() / (expected**2).sum())


@pytest.mark.parametrize("seed", range(12))
def test_any_matrix_is_rounded_closely(seed):
    random = np.random.default_rng(seed)
    k, n = random.integers(16, 300), random.integers(1, 400)
    matrix = random.standard_t(4, (k, n)) + random.normal(size=n) * (seed % 3)
    matrix = (matrix * 10 ** random.uniform(-12, 12, n)).astype(np.float32, order="CF"[seed % 2])
    matrix[:, 0] = 0
    inputs = random.normal(size=(2 * k, k))
    moments = inputs.T @ inputs if seed % 4 > 1 else random.uniform(0.5, 2, k)
    result = rounded(matrix, moments)
    assert not result[:, 0].any()
    errors = np.linalg.norm(result - matrix, axis=0)
    assert (errors <= 0.2 * np.linalg.norm(matrix.astype(float), axis=0)).all()


def test_each_kind_of_knowledge_lowers_the_error():
    random = np.random.default_rng(0)
    matrix = random.normal(size=(128, 200)).astype(np.float32)
    inputs = random.normal(size=(2000, 16)) @ random.normal(size=(16, 128))
    inputs = (inputs + random.normal(size=inputs.shape)) * random.lognormal(size=128)
    moments = inputs.T @ inputs
    known = (rounded(matrix, x) for x in (np.ones(128), moments.diagonal(), moments))
    losses = [loss(inputs @ x, inputs @ matrix) for x in (symmetric(matrix), *known)]
    assert (np.divide(losses[1:], losses[:-1]) < [0.8, 0.75, 0.25]).all()


class Language(nn.Module):
    def __init__(self, tied=True, vocabulary=512):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.positions = nn.Embedding(vocabulary, 64), nn.Embedding(256, 64)
        self.norm, self.head = nn.RMSNorm(64), nn.Linear(64, vocabulary, bias=False)
        self.up, self.down = nn.Linear(64, 640, bias=False), nn.Linear(640, 64, bias=False)
        if tied:
            self.head.weight = self.words.weight

    def forward(self, tokens, positions):
        words, positions = self.words(tokens), self.positions(positions)
        x = words + positions
        return self.head(x + self.down(self.up(self.norm(x)).relu())), words, positions


TOKENS = torch.arange(0, 512, 37), torch.arange(14)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("precision", "tied", "vocabulary", "table_bits", "weights"),
    [
        ("int4-weights", True, 512, 8, 512 * 64 + 81920 * 4.5 / 8),
        slow("int4-weights", True, 2048, 4, (2048 * 64 + 81920) * 4.5 / 8),
        slow("int4-weights", False, 512, 4, 512 * 64 + (512 * 64 + 81920) * 4.5 / 8),
        slow("int8-weights", True, 512, 8, 512 * 64 + 81920),
        slow("int8-weights", False, 512, 8, 2 * 512 * 64 + 81920),
    ],
)
@torch.no_grad()
def test_an_embedding_is_quantized_and_stored_once(
    precision, tied, vocabulary, table_bits, weights
):
    net = Language(tied, vocabulary).eval()
    model = tessera.compile(net, TOKENS, precision=precision)
    (logits, words, positions), expected = model(*TOKENS), net(*TOKENS)
    assert loss(logits, expected[0]) < 0.02
    assert 0.1 < loss(words, expected[1]) / {4: 6e-3, 8: 4e-5}[table_bits] < 2
    assert torch.equal(positions, expected[2])
    scales = 4 * (2 * vocabulary + 704 + 64)
    assert 0 < model._artifact.weights.nbytes - 256 * 64 * 4 - weights <= scales + 1024
    with pytest.raises(TesseraError, match="out of range"):
        model(TOKENS[0] + vocabulary, TOKENS[1])


@pytest.mark.parametrize(
    ("tied", "kept", "is_quantized"),
    [(False, "words", False), (False, "head", True), (True, "head", False), (True, "words", False)],
)
@pytest.mark.extended
def test_an_embedding_can_be_exempt(tied, kept, is_quantized):
    program = tessera.import_model(Language(tied).eval(), TOKENS)
    text = program.lower(keep_float32=[kept], **INT4).text
    assert ("quantized_take" in text) == is_quantized
    assert text.count("quantized_matmul") == 3 - (kept == "head")


@pytest.mark.extended
def test_a_table_that_goes_straight_to_attention_stays_exact():
    rotations, layer = torch.randn(9000, 32), nn.Linear(32, 32).requires_grad_(False)

    def attend(x, positions):
        x = (layer(x) * rotations[positions])[None, None]
        return nn.functional.scaled_dot_product_attention(x, x, x)

    text = tessera.import_model(attend, (torch.ones(3, 32), torch.arange(3))).lower(**INT4).text
    assert "quantized_matmul" in text
    assert "quantized_take" not in text


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8-weights", "int4-weights"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_simulation_rounds_embeddings_too(precision, tied):
    assert tessera.triage(Language(tied).eval(), TOKENS, precision=precision, vary=False).ok


@pytest.mark.parametrize("opt_level", [2, slow(0)])
@torch.no_grad()
def test_large_features_are_found_without_data(opt_level):
    torch.manual_seed(0)
    first, last = nn.Linear(64, 128, bias=False), nn.Linear(128, 256, bias=False)
    first.weight[::32] *= 20
    net, x = nn.Sequential(first, nn.RMSNorm(128), last).eval(), torch.randn(50, 64)
    model = tessera.compile(net, (x,), keep_float32=["0"], opt_level=opt_level, **INT4)
    blind = net[:2](x) @ torch.tensor(rounded(last.weight.T.numpy(), np.ones(128))).float()
    assert loss(model(x), net(x)) < 0.3 * loss(blind, net(x))


@pytest.mark.slow
@torch.no_grad()
def test_a_weight_that_is_not_finite_spoils_only_its_own_output():
    layer, x = nn.Linear(64, 40), torch.randn(3, 64)
    layer.weight[1, 5], layer.weight[7, 40] = torch.nan, torch.inf
    for precision in "int8-weights", "int4-weights":
        result = tessera.compile(layer, (x,), precision=precision)(x)
        assert torch.equal(result.isfinite(), layer(x).isfinite())


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.short, self.long, self.unused = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        return self.unused(x) if len(x) > 200 else self.long(x) if len(x) > 60 else self.short(x)


def correlated(rows):
    mixing = torch.randn(4, 64, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, 4) @ mixing + 0.1 * torch.randn(rows, 64)


@pytest.mark.parametrize("has_branches", [False, slow(True)])
@torch.no_grad()
def test_calibration_lowers_the_error_on_other_inputs(has_branches):
    torch.manual_seed(0)
    net = (Branching() if has_branches else nn.Linear(64, 64)).eval()
    sizes = ({0: torch.export.Dim("rows", min=2, max=300)},)
    program = tessera.import_model(net, (correlated(9),), dynamic_shapes=sizes)
    samples = ((correlated(rows),) for rows in (50, 100) * 5)
    plain, fitted = (tessera.compile(program, calibration=x, **INT4) for x in (None, samples))
    for x in correlated(40), correlated(80):
        assert loss(fitted(x), net(x)) < 0.3 * loss(plain(x), net(x))


@pytest.mark.slow
@torch.no_grad()
def test_calibration_is_repeatable_and_in_the_key(tmp_path, monkeypatch):
    monkeypatch.delenv("TESSERA_DISABLE_CACHE", raising=False)
    monkeypatch.setenv("TESSERA_CACHE_DIR", str(tmp_path))
    net, x, y = nn.Linear(64, 64).eval(), correlated(90), torch.randn(90, 64)
    calls = [None, [(x,)], [(y,)], [{"input": x.numpy()}]]
    plain, first, other, again = (
        tessera.compile(net, (x,), calibration=c, **INT4)(x) for c in calls
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(first, plain)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"calibration": [(torch.ones(2, 64),)], "precision": "int8"}, "has no effect"),
        ({"calibration": [], **INT4}, "no calls"),
        ({"calibration": torch.ones(2, 64), **INT4}, "cannot be a Tensor"),
        ({"calibration": [torch.ones(2, 64)], **INT4}, "sample 1 is a Tensor"),
        slow({"calibration": [(torch.full((2, 64), torch.nan),)], **INT4}, "not finite"),
        slow({"calibration": [(torch.ones(2, 64),), ()], **INT4}, "in calibration sample 2"),
    ],
)
def test_a_bad_calibration_is_refused(options, words):
    with pytest.raises((OptionError, LaunchError), match=words):
        tessera.compile(nn.Linear(64, 8).eval(), (torch.ones(2, 64),), **options)
