"""Tests compiled paged attention against attention that is written out over whole sequences."""

import math
from dataclasses import dataclass, field

import torch
from torch.export import Dim

import tessera_tvm as tessera
from tessera_tvm.base.tensors import dtype_name, to_numpy, to_torch
from tessera_tvm.frontends.torch.paged_attention import entries_of, paged_attention
from tessera_tvm.generation.paged_cache import PagedCache, page_shape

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


def check(layer, compiled, steps=STEPS):
    torch.manual_seed(0)
    tolerance = {"atol": 2e-5, "rtol": 1e-5} if layer.dtype == torch.float32 else {}
    tolerance = {"atol": 1e-4, "rtol": 1.6e-2} if layer.dtype.itemsize == 2 else tolerance
    for rows in steps:
        inputs, expected = layer.step(*rows)
        torch.testing.assert_close(compiled(*inputs), expected, **tolerance)
