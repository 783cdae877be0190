"""Adam in the tensor language. It compiles with the step that uses it."""

from __future__ import annotations

from tessera_tvm import op, tensor


class Adam:
    def __init__(self, parameters: list[tensor.Tensor], rate: float) -> None:
        self.parameters, self.rate, self.steps = parameters, rate, tensor.zeros(())
        self.moments = [(tensor.zeros(p.shape), tensor.zeros(p.shape)) for p in parameters]

    def update(self, gradients: list[tensor.Tensor]) -> None:
        self.steps.assign(self.steps + 1)
        root = op.sqrt(1 - 0.999**self.steps)
        size, least = self.rate * root / (1 - 0.9**self.steps), 1e-8 * root
        for p, g, (mean, square) in zip(self.parameters, gradients, self.moments, strict=True):
            mean.assign(0.9 * mean + 0.1 * g)
            square.assign(0.999 * square + 0.001 * g**2)
            p -= size * mean / (op.sqrt(square) + least)
