"""Measures a large MLP block's time and memory per rank, on one and on two single-thread ranks."""

from __future__ import annotations

import json
import os
import socket
import statistics
import subprocess
import sys
import time

from benchmarks import memory
from benchmarks.common import markdown_table

TOKENS, WIDTH, HIDDEN = 1024, 2048, 8192


def as_rank() -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]})
    from tessera_tvm import dist, graph, op, tensor

    def weights(shape: tuple[int, int], axis: str, seed: int) -> tensor.Tensor:
        return dist.shard(
            op.random_normal(shape, seed) / shape[0] ** 0.5, dist.ShardSpec(axis, "tp")
        )

    dist.Mesh(["tp"])
    weights((64, 64), "col", 0).sum().item()  # loads the compiler, and connects
    x, before = tensor.from_numpy(op.random_normal((TOKENS, WIDTH), 0)), memory.reset_peak()
    up, down = weights((WIDTH, HIDDEN), "col", 1), weights((HIDDEN, WIDTH), "row", 2)
    block = graph.module(lambda x: x + op.gelu(x @ up) @ down)
    times = []
    for _ in range(12):
        dist.barrier()
        start = time.perf_counter()
        result = block(x)
        times.append(1e3 * (time.perf_counter() - start))
    peak, norm = memory.status("VmHWM") - before, float((result * result).mean())
    if dist.rank() == 0:
        print(json.dumps([statistics.median(times[2:]), peak / 1e6, norm]))


def measure(count: int) -> list[float]:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = "--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"
    launcher = sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", *address
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([*launcher, "-m", __spec__.name], env=environment)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    turns = [(measure(1), measure(2)) for _ in range(3)]
    one, two = (
        [*map(statistics.median, zip(*side, strict=True))] for side in zip(*turns, strict=True)
    )
    assert abs(one[2] / two[2] - 1) < 1e-4, "the results differ"
    rows = [
        [str(n), f"{x[0]:.0f}", f"{one[0] / x[0]:.2f}", f"{x[1]:.0f}"]
        for n, x in ((1, one), (2, two))
    ]
    print(markdown_table(["Ranks", "ms", "Speedup", "Peak MB a rank"], rows))


if __name__ == "__main__":
    as_rank() if "RANK" in os.environ else main()
