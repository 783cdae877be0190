"""Tests compiled paged attention against attention that is written out over whole sequences."""

import math
from dataclasses import dataclass, field

import pytest
import torch
from torch.export import Dim

import tessera_tvm as tessera
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.tensors import dtype_name, to_numpy, to_torch
from tessera_tvm.frontends.torch.cache_key import trace_key
from tessera_tvm.frontends.torch.export import export
from tessera_tvm.frontends.torch.paged_attention import entries_of, paged_attention
from tessera_tvm.generation.paged_cache import PagedCache, page_shape
from tests.marks import with_slow

TOKENS = Dim("tokens", min=1)
SIZES = (
    *[{0: TOKENS}] * 3,
    {0: Dim("pages", min=1)},
    {0: Dim("rows", min=1), 1: Dim("width", min=3)},
)


@dataclass(eq=False)
class Layer(torch.nn.Module):
    """The second layer of a cache, so that its keys do not start an entry."""

    heads: int = 6
    kv_heads: int = 2
    key_size: int = 32
    value_size: int = 32
    is_cross: bool = False
    dtype: torch.dtype = torch.float32
    pool_dtype: torch.dtype = torch.float32
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        super().__init__()
        self.shape = page_shape([(1, self.key_size, self.value_size), self.sizes])
        self.offset = self.key_size + self.value_size

    @property
    def sizes(self):
        return self.kv_heads, self.key_size, self.value_size

    def forward(self, query, key, value, pool, table):
        new = (None, None) if self.is_cross else (key, value)
        sizes = {"kv_heads": self.kv_heads, "value_size": self.value_size}
        return paged_attention(
            query, *new, pool, table, self.offset, scale=0.3, **sizes, **self.options
        )

    def noise(self, tokens, dtype):
        shapes = (self.heads, self.key_size), self.sizes[:2], self.sizes[::2]
        return [torch.randn(tokens, *shape).to(dtype) for shape in shapes]

    def step(self, *rows):
        """Returns inputs and the right result, for a (new tokens, cached tokens) of each row."""
        cache = PagedCache(self.shape, dtype_name(torch.empty(0, dtype=self.pool_dtype)))
        cache.reserve(sum(length + 16 for _, length in rows))
        cache.pool[...] = math.nan
        sequences = [cache.add() for _ in rows]
        past = [self.noise(length, self.pool_dtype)[1:] for _, length in rows]
        for start in range(0, max(length for _, length in rows), 40):  # so that pages interleave
            for sequence, (key, value) in zip(sequences, past, strict=True):
                parts = [torch.full((len(key), self.offset), math.nan), key, value]
                entries = entries_of(parts, self.pool_dtype)[start : start + 40]
                cache.append([sequence], [len(entries)], to_numpy(entries))
        new = [self.noise(count, self.dtype) for count, _ in rows]
        table = torch.from_numpy(cache.table(sequences, [count for count, _ in rows]))
        inputs = *map(torch.cat, zip(*new, strict=True)), to_torch(cache.pool), table
        return inputs, torch.cat([self.written_out(*x, *y) for x, y in zip(new, past, strict=True)])

    def written_out(self, *tensors):
        query, key, value, keys, values = (x.double() for x in tensors)
        options, own = self.options, len(keys) + torch.arange(len(query))[:, None]
        if not self.is_cross:
            keys, values = torch.cat([keys, key]), torch.cat([values, value])
        keys, values = (x.repeat_interleave(self.heads // self.kv_heads, 1) for x in (keys, values))
        other = torch.arange(len(keys))
        scores = 0.3 * torch.einsum("qhd,khd->hqk", query, keys)
        if cap := options.get("softcap"):
            scores = cap * (scores / cap).tanh()
        if (bias := options.get("bias")) is not None:
            reach = bias.shape[1] // 2
            scores = scores + bias[:, (other - own + reach).clamp(0, 2 * reach)]
        chunk = options.get("chunk", 10**6)
        seen = ((other - own).abs() < options.get("window", 10**6)) & (
            other // chunk == own // chunk
        )
        weights = scores.exp() * (seen & ((other <= own) | (not options.get("causal", True))))
        sinks = options.get("sinks", torch.tensor([-math.inf])).double().exp()[:, None, None]
        weights = weights / (weights.sum(2, keepdim=True) + sinks).clamp(min=1e-300)
        return torch.einsum("hqk,khd->qhd", weights, values).to(self.dtype)

    def compile(self, **options):
        examples, _ = self.step((3, 40), (2, 5))
        return tessera.compile(self, examples, dynamic_shapes=SIZES, **options)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


EVERYTHING = {"window": 70, "softcap": 2.5, "sinks": noise(6), "bias": noise(6, 19)}
STEPS = (
    [(1, 0)],
    [(1, 16)],
    [(1, 700)],
    [(5, 333)],
    [(150, 0)],
    [(37, 290)],
    [(1, 33), (0, 20), (70, 7), (2, 0), (1, 530), (9, 64), (3, 15), (0, 0)],
)


TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
CROSS = {"is_cross": True, "options": {"causal": False}}
LAYERS = {
    "everything": Layer(value_size=40, pool_dtype=torch.float16, options=EVERYTHING),
    "cross": Layer(heads=2, **CROSS),
    "encoder": Layer(heads=2, options={"causal": False, "window": 20, "bias": noise(2, 9)}),
    "chunks": Layer(options={"chunk": 50}),
    "chunks both ways": Layer(options={"chunk": 50, "causal": False}),
    "cross in a window": Layer(is_cross=True, options={"causal": False, "window": 9}),
    "one key head": Layer(heads=35, kv_heads=1, key_size=8, value_size=8),
    "odd heads": Layer(heads=7, kv_heads=1, key_size=5, value_size=3),
    "large heads": Layer(heads=2, key_size=192, value_size=128),
    "bfloat16": Layer(dtype=torch.bfloat16, pool_dtype=torch.bfloat16, options=EVERYTHING),
    "float16": Layer(dtype=torch.float16, pool_dtype=torch.float16),
    "float64": Layer(dtype=torch.float64, pool_dtype=torch.float64),
}


def check(layer, compiled, steps=STEPS, tolerance=None):
    torch.manual_seed(0)
    tolerance = tolerance or TOLERANCES[layer.dtype]
    for rows in steps:
        inputs, expected = layer.step(*rows)
        torch.testing.assert_close(compiled(*inputs), expected, atol=tolerance, rtol=tolerance)


@pytest.fixture(scope="module")
def plain():
    return (layer := Layer()), layer.compile(threads=1)


@pytest.mark.parametrize("name", LAYERS)
def test_the_eager_operator(name):
    check(LAYERS[name], LAYERS[name], STEPS[-1:])


def test_random_ragged_batches(plain):
    assert "# plan: paged_attention(" in plain[1].inspect("schedule")
    random = torch.Generator().manual_seed(0)
    sizes = torch.rand(30, 3, 2, generator=random) ** 3 * torch.tensor([40, 600])
    check(*plain, [*STEPS, *([(1, 1), *rows] for rows in sizes.long().tolist())])


@pytest.mark.parametrize(
    "name", with_slow(LAYERS, *list(LAYERS)[3:], extended=["cross", "encoder"])
)
def test_kinds_of_layers(name):
    check(LAYERS[name], LAYERS[name].compile())


@pytest.mark.slow
def test_other_vector_widths(target):
    check(LAYERS["everything"], LAYERS["everything"].compile(target=target))


WITHOUT_THE_KERNEL = {
    "gpu": {"target": "cuda:sm_80", "emulate": True},
    "opt level 0": {"opt_level": 0},
    "strict": {"numerics": "strict"},
    "plain plan": {"disabled_passes": ["plan_paged_attention"]},
}


@pytest.mark.parametrize(
    "name", with_slow(WITHOUT_THE_KERNEL, "gpu", "strict", "plain plan", extended=["opt level 0"])
)
def test_simpler_ways_to_compile(name):
    layer = LAYERS["everything"]
    check(layer, layer.compile(**WITHOUT_THE_KERNEL[name]), [[(1, 90), (0, 3), (20, 7), (2, 0)]])


def test_other_sequences_change_no_bit(plain):
    layer, compiled = plain
    rows = [(1, 600), (70, 200), (3, 17), (300, 0)]
    (*new, pool, table), _ = layer.step(*rows)
    together = compiled(*new, pool, table).split(counts := [count for count, _ in rows])
    for n, expected in enumerate(together):
        alone = compiled(*(x.split(counts)[n] for x in new), pool, table[n : n + 1])
        assert torch.equal(alone, expected)


@pytest.mark.slow
def test_threads_change_no_bit(plain):
    layer, compiled = plain
    inputs, _ = layer.step((1, 600), (700, 200), (3, 17))
    inputs[2][400] = math.nan  # the value of a key that most queries must not see
    results = compiled(*inputs), layer.compile(threads=16)(*inputs)
    torch.testing.assert_close(*results, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("column", "number"),
    [(0, -1), (0, 2), (0, 4), (0, 2**63 - 1), (1, -1), (1, 49), (2, -1), (4, 10**6)],
)
def test_a_bad_table_is_refused(plain, column, number):
    layer, compiled = plain
    (*others, table), expected = layer.step((3, 40), (2, 5))
    bad = table.clone()
    bad[0, column] = number
    with pytest.raises(TesseraError, match="page table") as raised:
        compiled(*others, bad)
    assert raised.value.code == "E_ILLEGAL_ADDRESS"
    torch.testing.assert_close(compiled(*others, table), expected, atol=2e-5, rtol=2e-5)


def test_a_layer_past_the_pool_is_refused():
    layer = Layer()
    examples, _ = layer.step((3, 40))
    layer.offset += 32
    with pytest.raises(TesseraError, match="columns of the pool"):
        tessera.import_model(layer, examples)


@pytest.mark.extended
def test_layers_share_one_kernel_and_the_trace_is_a_key():
    layer = Layer(heads=1, kv_heads=1, is_cross=True)
    (query, *_, pool, table), _ = layer.step((2, 40))
    pool = pool.nan_to_num()

    class Stack(torch.nn.Module):
        def forward(self, x, pool, table):
            for offset in (64, 0, 64, 32):
                x = paged_attention(x, None, None, pool, table, offset, scale=1.0)
            return x

    compiled = tessera.compile(Stack(), examples := (query, pool, table))
    assert str(compiled.inspect("schedule")).count("# plan: paged_attention(") == 1
    torch.testing.assert_close(compiled(*examples), Stack()(*examples))
    assert trace_key(export(Stack(), examples, None)) is not None
