"""The models whose generated code `compare_kernels` compares. Together they use every family.

This file runs against older commits too, so it uses only the public API. Given a folder and the
names of cases, it writes their Target IR there. Given nothing, it lists the cases.
"""

from __future__ import annotations

import sys
from pathlib import Path

AVX2, AVX512, NEON = "cpu:znver3", "cpu:znver4", "cpu:neoverse-n1"
CUDA, ROCM = "cuda:sm_90", "rocm:gfx942"

# Each case has a model, and options for `Program.lower`.
CASES = {
    "bert": ("encoder", {"target": AVX2}),
    "bert-neon": ("encoder", {"target": NEON}),
    "bert-plain": ("encoder", {"target": AVX2, "opt_level": 0}),
    "bert-dynamic": ("dynamic_encoder", {"target": AVX512}),
    "bert-bf16": ("encoder", {"target": AVX512, "precision": "bf16"}),
    "bert-bf16-avx2": ("encoder", {"target": AVX2, "precision": "bf16"}),
    "bert-int8": ("encoder", {"target": AVX512, "precision": "int8"}),
    "bert-cuda": ("encoder", {"target": CUDA, "precision": "fp16"}),
    "bert-rocm": ("dynamic_encoder", {"target": ROCM}),
    "decoder": ("decoder", {"target": AVX2}),
    "decoder-int4": ("decoder", {"target": AVX512, "precision": "int4-weights"}),
    "decoder-cuda": ("decoder", {"target": CUDA}),
    "resnet": ("convolutions", {"target": AVX512}),
    "resnet-int8": ("convolutions", {"target": AVX2, "precision": "int8"}),
    "resnet-cuda": ("convolutions", {"target": CUDA, "precision": "tf32"}),
    "irregular": ("irregular", {"target": AVX2}),
    "irregular-cuda": ("irregular", {"target": CUDA}),
    "onnx": ("onnx_model", {"target": AVX2}),
}


def write_listings(folder: Path, cases: list[str]) -> None:
    import functools

    import onnx.parser
    import torch
    from torch import nn
    from torch.nn import functional as F

    import tessera_tvm as tessera

    class Model(nn.Module):
        def __init__(self, function, *layers):
            super().__init__()
            self.function, self.layers = function, nn.ModuleList(layers)

        def forward(self, inputs):
            return self.function(*self.layers, *inputs)

    def imported(function, layers, *inputs, axes=None):
        shapes = axes and ((axes,) * len(inputs),)
        return tessera.import_model(
            Model(function, *layers).eval(), (inputs,), dynamic_shapes=shapes
        )

    def encoder(axes=None):
        def forward(words, layer, ids, padding):
            return layer(words(ids), src_key_padding_mask=padding)

        layer = nn.TransformerEncoderLayer(128, 2, 256, activation="gelu", batch_first=True)
        inputs = torch.randint(100, (2, 37)), torch.zeros(2, 37, dtype=torch.bool)
        return imported(forward, (nn.Embedding(100, 128), layer), *inputs, axes=axes)

    def dynamic_encoder():
        return encoder({1: torch.export.Dim("length", min=2, max=512)})

    def decoder():
        def forward(norm, project, x, past):
            new = F.silu(project(norm(x))).view(1, 1, 4, 64).transpose(1, 2)
            keys = torch.cat([past, new], 2)
            return F.scaled_dot_product_attention(new, keys, keys), keys

        layers = nn.RMSNorm(256), nn.Linear(256, 256)
        return imported(forward, layers, torch.randn(1, 1, 256), torch.randn(1, 4, 40, 64))

    def convolutions():
        stem = nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        body = nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, 1, 1, groups=64)
        head = nn.Conv2d(64, 96, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10)
        net = nn.Sequential(*stem, *body, *head)
        return imported(lambda net, x: net(x), [net], torch.randn(1, 3, 112, 112))

    def irregular():
        def forward(gru, x, index):
            y = torch.cond(x.sum() > 0, torch.sin, torch.tanh, (x,))
            results = y.sort().values, y.cumsum(1), y.scatter_add(1, index, x), y.argmax(0)
            return gru(y)[0], y.log_softmax(1).half(), y[:, index[0]], *results

        return imported(forward, [nn.GRU(24, 16)], torch.randn(5, 24), torch.randint(24, (5, 24)))

    def onnx_model():
        text = """<ir_version: 10, opset_import: ["" : 20]>
            main (float[n, 32] x, float[32, 48] w, float[48] g) => (float[n, 48] z, float[n, 1] m) {
                p = MatMul(x, w)  y = LayerNormalization(p, g)  e = Erf(y)  z = Softmax(e)
                axes = Constant<value_ints = [1]>()  m = ReduceMax(p, axes)
            }"""
        return tessera.import_model(onnx.parser.parse_model(text))

    models = (encoder, dynamic_encoder, decoder, convolutions, irregular, onnx_model)

    @functools.cache
    def program(name):
        torch.manual_seed(0)
        return next(model for model in models if model.__name__ == name)()

    for case in cases:
        model, options = CASES[case]
        (folder / f"{case}.txt").write_text(str(program(model).lower("target", **options)))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        write_listings(Path(sys.argv[1]), sys.argv[2:])
    else:
        print(*CASES)
