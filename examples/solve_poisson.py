"""Solve -laplacian(u) = f on the unit square, with u = 0 on its edge, by training a network.

The network never sees the exact solution, and comes within 1% of it everywhere.
"""

from __future__ import annotations

import sys

import numpy as np
from adam import Adam

from tessera_tvm import graph, op, tensor

TARGET_ERROR, STEPS = 0.01, 1500

network = op.mlp(2, [32, 32], 1, activation="tanh", seed=0)


def solution(x, y):
    """Multiplies the network's output by a factor that is zero on the square's edge."""
    return 16 * x * (1 - x) * y * (1 - y) * network(op.stack([2 * x - 1, 2 * y - 1], -1))[:, 0]


def main() -> int:
    optimizer = Adam(network.parameters(), rate=5e-3)

    @graph.training_step
    def step(seed):
        points = op.random_uniform((2, 256), seed)
        x, y = tensor.coordinate(points[0], "x"), tensor.coordinate(points[1], "y")
        source = 2 * np.pi**2 * op.sin(np.pi * x) * op.sin(np.pi * y)
        loss = op.reduce_mean((op.laplacian(solution(x, y)) + source) ** 2, stable=True)
        optimizer.update(graph.backward(loss, wrt=network.parameters()))
        return loss

    for number in range(STEPS):
        optimizer.rate = 5e-3 * (1 - number / STEPS)
        loss = step(number)
        if number % 250 == 0:
            print(f"step {number}: mean squared residual {loss:.5f}")
    x, y = np.mgrid[0:1:51j, 0:1:51j].reshape(2, -1).astype(np.float32)
    exact = np.sin(np.pi * x) * np.sin(np.pi * y)
    error = np.abs(solution(x, y).numpy() - exact).max() / exact.max()
    print(f"the largest error is {error:.3%} of the solution's peak")
    return int(not error < TARGET_ERROR)


if __name__ == "__main__":
    sys.exit(main())
