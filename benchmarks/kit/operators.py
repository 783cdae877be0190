"""Single operators, which the kit compares with the libraries that eager PyTorch calls."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

# Each function, and what PyTorch calls for it on an NVIDIA GPU.
_FUNCTIONS = {
    "matmul": (torch.matmul, "cublas"),
    "linear": (F.linear, "cublas"),
    "convolution": (partial(F.conv2d, padding=1), "cudnn"),
    "attention": (F.scaled_dot_product_attention, "torch_attention"),
    "causal": (partial(F.scaled_dot_product_attention, is_causal=True), "torch_attention"),
    "softmax": (partial(torch.softmax, dim=-1), "eager"),
}


@dataclass(frozen=True)
class Operator:
    kind: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    precision: str | None = None

    @property
    def peer(self) -> str:
        return _FUNCTIONS[self.kind][1]

    def apply(self, *inputs: Any) -> Any:
        return _FUNCTIONS[self.kind][0](*inputs)

    def inputs(self, device: str) -> tuple[Any, ...]:
        torch.manual_seed(0)
        dtype = getattr(torch, self.dtype)
        return tuple(torch.randn(tuple(shape), device=device).to(dtype) for shape in self.shapes)


_SQUARE = ((4096, 4096),) * 2
OPERATORS = {
    "gemm-f16": Operator("matmul", _SQUARE, "float16"),
    "gemm-transposed-f16": Operator("linear", _SQUARE, "float16"),
    "gemm-bf16": Operator("matmul", _SQUARE, "bfloat16"),
    "gemm-tf32": Operator("linear", _SQUARE, "float32", "tf32"),
    "gemm-f32": Operator("linear", _SQUARE, "float32"),
    "gemv-f16": Operator("linear", ((1, 8192), (8192, 8192)), "float16"),
    "convolution-f16": Operator("convolution", ((32, 128, 28, 28), (128, 128, 3, 3)), "float16"),
    "attention-f16": Operator("attention", ((8, 16, 2048, 64),) * 3, "float16"),
    "attention-causal-f16": Operator("causal", ((4, 16, 4096, 128),) * 3, "float16"),
    "softmax-f16": Operator("softmax", ((16384, 4096),), "float16"),
}
