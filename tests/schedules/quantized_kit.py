"""Models that call the weight-only operators with chosen integers, and their exact results."""

import torch

import tessera_tvm as tessera
from tessera_tvm.ir.weight_only import QuantizedMatrix, quantized_matmul, quantized_take


@torch.library.custom_op("quantized_kit::matmul", mutates_args=())
def _matmul(x: torch.Tensor, parts: list[torch.Tensor]) -> torch.Tensor:
    return (x.double() @ dequantized(*parts).double()).float()


@torch.library.custom_op("quantized_kit::take", mutates_args=())
def _take(indices: torch.Tensor, parts: list[torch.Tensor]) -> torch.Tensor:
    return dequantized(*parts).T[indices]


_matmul.register_fake(lambda x, parts: x.new_empty(*x.shape[:-1], parts[0].shape[1]))
_take.register_fake(lambda x, parts: parts[1].new_empty(*x.shape, parts[0].shape[0]))


@tessera.converts(torch.ops.quantized_kit.matmul)
def _convert_matmul(x, parts):
    return quantized_matmul(x, QuantizedMatrix(*parts))


@tessera.converts(torch.ops.quantized_kit.take)
def _convert_take(indices, parts):
    return quantized_take(QuantizedMatrix(*parts), indices)


def dequantized(values, scales, steps=None, offsets=None):
    if steps is not None:
        groups = torch.arange(len(values)) // 32
        values = values.int() * steps[groups] + offsets[groups]
    return values * scales


class Quantized(torch.nn.Module):
    """A linear layer of random integers over their whole range. `take` looks up its columns."""

    def __init__(self, k, n, bits):
        super().__init__()
        parts = {"values": torch.randint(-128, 128, (k, n), dtype=torch.int8)}
        parts["scales"] = (torch.rand(n) + 0.5) / (80 * k**0.5)
        if bits == 4:
            parts["values"] = torch.randint(16, (k, n), dtype=torch.uint8)
            parts["steps"] = torch.randint(18, (-(-k // 32), n), dtype=torch.uint8)
            room = 256 - 15 * parts["steps"].int()
            parts["offsets"] = ((torch.rand(room.shape) * room).floor() - 128).to(torch.int8)
        for name, part in parts.items():
            self.register_buffer(name, part)

    def forward(self, x):
        return _matmul(x, list(self.buffers()))

    def take(self, indices):
        return _take(indices, list(self.buffers()))

    def error_bound(self, x):
        """Returns how far results may be off, if each activation is off by half of its unit."""
        x, weights = x.double().abs(), dequantized(*self.buffers()).double().abs()
        unit = torch.maximum(x.amax(-1, keepdim=True) / 32639, x.sum(-1, keepdim=True) / 16e6)
        return 0.51 * unit * weights.sum(0)


class Gated(torch.nn.Module):
    def __init__(self, activation, bits=(4, 4), n=208, leaks=False):
        super().__init__()
        self.gate, self.up = (Quantized(70, n, x) for x in bits)
        self.activation, self.leaks = activation, leaks

    def forward(self, x):
        gate = self.gate(x := x.tanh())
        result = self.up(x) * self.activation(gate) + 1
        return result + gate if self.leaks else result
