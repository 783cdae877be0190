"""Train the spiral classifier as a pipeline, with data parallelism on any further ranks.

torchrun --nproc-per-node 4 examples/train_on_a_mesh.py
"""

from __future__ import annotations

import sys

from adam import Adam
from train_classifier import TARGET_LOSS, spirals

from tessera_tvm import dist, graph, op


def main() -> int:
    dist.Mesh(["pp", "dp"])
    first, second = op.mlp(2, [64], 64, seed=0), op.mlp(64, [64], 3, seed=1)
    model = dist.pipeline([first, lambda x: second(op.gelu(x))], axis="pp", micro_batches=2)
    optimizer = Adam(model.parameters(), rate=5e-3)

    @graph.module
    def loss_of(batch):
        x, labels = (dist.shard(batch[key], dist.ShardSpec("batch", "dp")) for key in batch)
        return op.cross_entropy(model(x), labels)

    @graph.training_step
    def step(batch):
        loss = loss_of(batch)
        optimizer.update(graph.backward(loss, wrt=model.parameters()))
        return loss

    for number in range(600):
        loss = step(spirals(128, seed=number))
        if number % 100 == 0 and dist.rank() == 0:
            print(f"step {number}: loss {loss:.4f}")
    loss = float(loss_of(spirals(2000, seed=1000)))
    if dist.rank() == 0:
        print(f"on unseen points: loss {loss:.4f}")
    return int(not loss < TARGET_LOSS)


if __name__ == "__main__":
    sys.exit(main())
