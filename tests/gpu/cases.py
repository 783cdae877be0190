"""Models that cover every GPU kernel family at awkward sizes. The GPU kit runs them too."""

import copy
from dataclasses import dataclass, field

import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.utils import _pytree as pytree

# Relative to an output's largest value.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Applied(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


@dataclass
class Case:
    module: nn.Module
    calls: list  # of inputs; the first is the example
    families: set  # the kernel families that it must use
    dtype: torch.dtype = torch.float32
    options: dict = field(default_factory=dict)
    dynamic: tuple | None = None
    tolerance: float | None = None

    def __post_init__(self):
        self.module = self.module.eval().to(self.dtype)
        self.calls = [_floats_as(self.dtype, inputs) for inputs in self.calls]
        self.tolerance = self.tolerance or TOLERANCES[self.dtype]
        self.dynamic_shapes = (self.dynamic,) if self.dynamic else None

    @torch.no_grad()
    def expected(self, inputs):
        """Returns the flat outputs. A 16-bit model is run in float32, on the same values."""
        wide = torch.promote_types(self.dtype, torch.float32)
        return pytree.tree_leaves(copy.deepcopy(self.module).to(wide)(*_floats_as(wide, inputs)))


def _floats_as(dtype, inputs):
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


def noise(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


def matmuls(dtype, **rest):
    def run(odd, wide, x, y, a, b, c, row):
        fused = F.gelu(wide(y)) + wide(y + 1)[:1]
        return odd(x).relu(), fused, a @ b, a @ c.transpose(1, 2), wide(row), row[:, :40] @ b[0]

    inputs = noise((37, 67), (3, 47, 200), (2, 1, 19, 40), (3, 40, 24), (3, 21, 40), (1, 200))
    module = Applied(run, nn.Linear(67, 35), nn.Linear(200, 136))
    return Case(module, [inputs], {"matmul", "gemv", "window"}, dtype, **rest)


def convolutions(dtype):
    def run(stem, strided, grouped, depthwise, line, cube, image, signal, volume):
        x = F.max_pool2d(stem(image).relu(), 3, 2, 1)
        return strided(x), grouped(x), depthwise(x).mean((2, 3)), line(signal), cube(volume)

    layers = [
        nn.Conv2d(3, 24, 5, 2, 2),
        nn.Conv2d(24, 10, 1, 2),
        nn.Conv2d(24, 18, (3, 2), padding=1, dilation=2, groups=2),
        nn.Conv2d(24, 24, 3, padding=1, groups=24),
        nn.Conv1d(5, 9, 3, 2, 1),
        nn.Conv3d(2, 5, 2, padding=(0, 1, 1)),
    ]
    inputs = noise((2, 3, 27, 21), (2, 5, 50), (1, 2, 4, 5, 6))
    return Case(Applied(run, *layers), [inputs], {"convolution", "window", "reduction"}, dtype)


def attention(dtype, **rest):
    def run(q, k, v, mask, odd):
        attend = F.scaled_dot_product_attention
        return (
            attend(q, k, v, mask, enable_gqa=True),
            attend(q, k, v, is_causal=True, enable_gqa=True),
            attend(odd, odd.sin(), odd[..., :7]),
        )

    inputs = noise((1, 4, 70, 32), (1, 2, 133, 32), (1, 2, 133, 24), (70, 133), (2, 1, 9, 21))
    mask = inputs[3].masked_fill_(inputs[3] > 0.5, -torch.inf)
    mask[3], mask[5, :100] = -torch.inf, -torch.inf  # no keys, and only the last keys
    return Case(Applied(run), [inputs], {"attention"}, dtype, **rest)


def rows(dtype):
    def run(norm, x, long, short):
        rms = F.rms_norm(long, long.shape[-1:]) + long
        return norm(x + 20), x.softmax(-1), long.log_softmax(-1), rms, short.softmax(-1)

    module = Applied(run, nn.LayerNorm(197))
    return Case(module, [noise((7, 197), (2, 9000), (33, 3))], {"rows"}, dtype)


def reductions():
    def run(x, long, counts):
        kinds = x.sum(3), x.mean((0, 2)), x.amax((1, 3)), x.amin(0), x.prod(2), x.argmax(-1)
        return *kinds, long.sum(0), long.mean(), counts.amax(), (counts > 98).any(0)

    inputs = (*noise((5, 7, 3, 67), (3001, 50)), torch.randint(100, (700, 3), dtype=torch.int8))
    inputs[0][1, 2, 0, 66] = torch.nan
    return Case(Applied(run), [inputs], {"reduction"})


def sorts_and_scans():
    def run(x, ties, index, rows):
        scans = x.cumsum(1), x.cumsum(0), ties.cumsum(1), x[:, :40].logcumsumexp(1)
        sorts = *ties.sort(dim=1, stable=True), x.topk(5).values, x.argsort(0)
        sorts += x.median(1).values, torch.searchsorted(sorts[0], index % 11)
        scatters = x.scatter_add(1, index, x), x[:, :9].index_copy(0, rows, x[:2, 9:18])
        return *scans, *sorts, *scatters, x.gather(1, index), x[rows], (ties > 5).nonzero()

    inputs = torch.randn(3, 1301), torch.randint(9, (3, 1301)), torch.randint(1301, (3, 700))
    families = {"scan", "sort", "search", "nonzero", "scatter", "check"}
    return Case(Applied(run), [(*inputs, torch.tensor([2, 0]))], families)


def elementwise():
    def run(x, big, a, b):
        floats = x.erf() + x.tan().atan(), x.abs().pow(x), x.half().float(), x.bfloat16().float()
        whole = a * a, a // b, a % b, a >> 3, (a > 0) ^ (b > 0), a.to(torch.int8) * 7
        moved = torch.cat([x[:, n : 2 * n + 1] for n in range(11)], 1), x.t().flip(0)
        return *floats, *whole, *moved, F.pad(x, (1, 2)), F.silu(big) * big[0]

    a, b = torch.randint(-(2**62), 2**62, (2, 300))
    inputs = *noise((5, 33), (1300, 64)), a, b % 1000 * 2 - 999
    return Case(Applied(run), [inputs], {"pointwise", "concat", "check"})


def fallbacks():
    def run(lstm, grow, x, image, matrix):
        square = matrix @ matrix.t() + 5 * torch.eye(5)
        return lstm(x)[0], grow(image), torch.linalg.cholesky(square), F.pad(x, (2, 2), "reflect")

    module = Applied(run, nn.LSTM(6, 5), nn.ConvTranspose2d(4, 3, 3, 2))
    return Case(module, [noise((4, 3, 6), (1, 4, 5, 6), (5, 5))], {"fallback", "recurrent"})


def symbolic(dtype):
    def run(linear, conv, x, image):
        y = linear(x)
        heads = y.unflatten(-1, (2, 16)).transpose(1, 2)
        seen = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        scores = (y @ y.transpose(1, 2) / 8).softmax(-1)
        return seen, scores, scores @ y, x.sum(1), x.cumsum(1), x[..., 0].sort().values, conv(image)

    sizes = (3, 9, 6), (1, 1, 3), (2, 600, 11)
    calls = [noise((b, n, 24), (b, 8, side, 5)) for b, n, side in sizes]
    free = Dim.DYNAMIC
    module = Applied(run, nn.Linear(24, 32), nn.Conv2d(8, 12, 3, padding=1))
    families = {"matmul", "attention", "rows", "convolution", "sort", "scan"}
    return Case(module, calls, families, dtype, dynamic=({0: free, 1: free}, {0: free, 2: free}))


def control():
    def run(x):
        y = torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x.cos(), (x,))
        start = torch.tensor(0), y
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y @ y.t() / 4), start)[1]

    return Case(Applied(run), [(torch.rand(4, 4),), (-torch.rand(4, 4),)], {"matmul"})


_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 99}


def _text(model, dtype, **rest):
    def run(model, ids, mask):
        return model(ids, attention_mask=mask)[0]

    inputs = torch.randint(99, (2, 19)), (torch.arange(19) < torch.tensor([[13], [19]])).long()
    return Case(Applied(run, model), [inputs], {"matmul", "attention", "rows"}, dtype, **rest)


def bert(dtype, **rest):
    config = transformers.BertConfig(**_LAYERS, num_attention_heads=2, initializer_range=0.2)
    return _text(transformers.BertModel(config), dtype, **rest)


def llama(dtype, **rest):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**_LAYERS, **heads, initializer_range=0.2, use_cache=False)
    return _text(transformers.LlamaForCausalLM(config), dtype, **rest)


def resnet(dtype, **rest):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    module = Applied(
        lambda model, x: model(x)[0], transformers.ResNetForImageClassification(config)
    )
    return Case(module, [noise((2, 3, 32, 32))], {"convolution", "matmul"}, dtype, **rest)


def _lowered(precision, tolerance):
    return {"options": {"precision": precision}, "tolerance": tolerance}


_MAKERS = {
    "matmuls": lambda: matmuls(torch.float32),
    "matmuls-f16": lambda: matmuls(torch.float16),
    "matmuls-bf16": lambda: matmuls(torch.bfloat16),
    "matmuls-f64": lambda: matmuls(torch.float64),
    "matmuls-tf32": lambda: matmuls(torch.float32, **_lowered("tf32", 3e-3)),
    "convolutions": lambda: convolutions(torch.float32),
    "convolutions-f16": lambda: convolutions(torch.float16),
    "attention": lambda: attention(torch.float32),
    "attention-f16": lambda: attention(torch.float16),
    "attention-bf16": lambda: attention(torch.bfloat16),
    "attention-tf32": lambda: attention(torch.float32, **_lowered("tf32", 3e-3)),
    "rows": lambda: rows(torch.float32),
    "reductions": reductions,
    "sorts_and_scans": sorts_and_scans,
    "elementwise": elementwise,
    "fallbacks": fallbacks,
    "symbolic": lambda: symbolic(torch.float32),
    "control": control,
    "bert": lambda: bert(torch.float32),
    "bert-mixed": lambda: bert(torch.float32, **_lowered("fp16", 1e-2)),
    "llama-f16": lambda: llama(torch.float16, tolerance=1e-2),
    "llama": lambda: llama(torch.float32),
    "resnet": lambda: resnet(torch.float32),
}
NAMES = tuple(_MAKERS)


def make(name):
    torch.manual_seed(0)
    return _MAKERS[name]()
