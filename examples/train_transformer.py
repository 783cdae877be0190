"""Train a causal transformer to repeat a random sequence, to a loss under 0.05."""

from __future__ import annotations

import sys

import numpy as np
from adam import Adam

from tessera_tvm import graph, op, tensor

TARGET_LOSS = 0.05
VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS, BATCH = 32, 64, 128, 4, 2, 16


class Transformer:
    def __init__(self) -> None:
        random = np.random.default_rng(0)

        def weight(rows: int, columns: int, deviation: float = WIDTH**-0.5) -> tensor.Tensor:
            return tensor.parameter(random.normal(0, deviation, (rows, columns)), "fp32")

        self.tokens, self.positions = weight(VOCABULARY, WIDTH, 0.5), weight(LENGTH, WIDTH, 0.5)
        self.attentions = [[weight(WIDTH, WIDTH) for _ in "qkvo"] for _ in range(LAYERS)]
        self.mlps = [op.mlp(WIDTH, [4 * WIDTH], WIDTH, seed=n) for n in range(LAYERS)]
        self.output = weight(WIDTH, VOCABULARY)

    @graph.module("transformer")
    def loss(self, ids):
        """Returns the loss on the second half of each sequence, since the first is random."""
        x = op.gather(self.tokens, ids[:, :-1]) + self.positions
        for (*projections, out), mlp in zip(self.attentions, self.mlps, strict=True):
            normal = op.layernorm(x)
            heads = [(normal @ w).reshape(-1, LENGTH, HEADS, WIDTH // HEADS) for w in projections]
            mixed = op.flash_attention(*(op.transpose(h, (0, 2, 1, 3)) for h in heads), causal=True)
            x = x + op.transpose(mixed, (0, 2, 1, 3)).reshape(x.shape) @ out
            x = x + mlp(op.layernorm(x))
        logits = op.layernorm(x[:, LENGTH // 2 :]) @ self.output
        return op.cross_entropy(logits, ids[:, LENGTH // 2 + 1 :])


def sequences(seed: int) -> np.ndarray:
    half = np.random.default_rng(seed).integers(1, VOCABULARY, size=(BATCH, LENGTH // 2))
    return np.concatenate([half, np.zeros((BATCH, 1), int), half], 1)


def training_step(model: Transformer):
    parameters = model.loss.parameters()
    optimizer = Adam(parameters, rate=2e-3)

    @graph.training_step
    def step(ids):
        loss = model.loss(ids)
        optimizer.update(graph.backward(loss, wrt=parameters))
        return loss

    return step


def main() -> int:
    step = training_step(Transformer())
    for number in range(151):
        loss = float(step(sequences(number)))  # each batch is new
        if number % 25 == 0:
            print(f"step {number}: loss {loss:.4f}")
    return int(not loss < TARGET_LOSS)


if __name__ == "__main__":
    sys.exit(main())
