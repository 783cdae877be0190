"""Train an MLP to tell three interleaved spirals apart. It reaches a loss under 0.05."""

from __future__ import annotations

import sys

import numpy as np
from adam import Adam

from tessera_tvm import graph, op

TARGET_LOSS = 0.05


def spirals(count: int, seed: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    labels, radii = random.integers(3, size=count), random.uniform(0.1, 1, count)
    angles = 2 * np.pi * (labels / 3 + radii) + random.normal(0, 0.15, count)
    points = 3 * radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    return {"input": points.astype(np.float32), "labels": labels}


def main() -> int:
    model = op.mlp(2, [64, 64], 3, seed=0)
    optimizer = Adam(model.parameters(), rate=5e-3)

    @graph.training_step
    def step(batch):
        loss = op.cross_entropy(model(batch["input"]), batch["labels"])
        optimizer.update(graph.backward(loss, wrt=model.parameters()))
        return loss

    for number in range(600):
        loss = step(spirals(128, seed=number))
        if number % 100 == 0:
            print(f"step {number}: loss {loss:.4f}")
    unseen = spirals(2000, seed=1000)
    logits = model(unseen["input"])
    loss = float(op.cross_entropy(logits, unseen["labels"]))
    accuracy = (op.argmax(logits, -1) == unseen["labels"]).mean()
    print(f"on unseen points: loss {loss:.4f}, accuracy {accuracy:.1%}")
    return int(not loss < TARGET_LOSS)


if __name__ == "__main__":
    sys.exit(main())
