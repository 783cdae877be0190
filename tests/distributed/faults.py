"""Runs jobs in which one thing goes wrong, and prints how each rank ended, as JSON.

Ranks are forked, since torchrun would end the survivors before they could speak.
"""

import json
import multiprocessing
import os
import signal
import sys
import time

import numpy as np

import tessera_tvm as tessera
from tessera_tvm import dist, errors, graph, op
from tessera_tvm.errors import DistributedError
from tests.distributed.kit import free_port

TIMEOUT = 8  # the shortest that leaves the ranks their full time to find the one at fault
ONES = np.ones(4, np.float32)


REDUCE_TWICE = graph.module(lambda x: op.all_reduce(op.all_reduce(x, axis="a"), axis="b"))
# The ranks meet here just before a fault, so that none is mistaken for dead while it compiles.
READY = {size: multiprocessing.Barrier(size) for size in (2, 4)}


def exchange(x=ONES):
    return REDUCE_TWICE(x)


def one_stops(culprit, how):
    def job():
        dist.Mesh(["a", "b"])
        exchange()
        READY[4].wait()
        if how != signal.SIGKILL:  # a death shows without a timeout
            dist.init(timeout=TIMEOUT)
        if dist.rank() == culprit:
            time.sleep(600) if how is None else os.kill(os.getpid(), how)
        return exchange

    return job


def other_shapes():
    dist.Mesh(["a", "b"])
    return lambda: exchange(np.ones(4 + (dist.rank() == 3), np.float32))


def other_meshes():
    dist.init()
    dist.Mesh({"a": 1 + dist.rank(), "b": -1})
    return exchange


def other_order():
    dist.Mesh(["a", "b"])
    exchange()
    READY[4].wait()
    dist.init(timeout=TIMEOUT)
    return lambda: dist.barrier("a" if dist.rank() in (0, 3) else "b")


def bad_batch(fails_in_python):
    def job():
        dist.Mesh(["a"])
        step = graph.module(lambda ids: op.all_reduce(op.gather(ONES, ids)))
        step = step if fails_in_python else tessera.compile(step, (np.int64([0]),))
        for index in (4 * dist.rank(), 0):
            try:
                step(np.int64([index]))
            except errors.TesseraError as error:
                if error.code != "E_ILLEGAL_ADDRESS":
                    raise

    return lambda: job


def joining():
    READY[2].wait()
    return lambda: dist.init(timeout=TIMEOUT)


# The job, each rank's WORLD_SIZE, and the rank that does not survive.
JOBS = {
    "killed": (one_stops(3, signal.SIGKILL), [4] * 4, 3),
    "host killed": (one_stops(0, signal.SIGKILL), [4] * 4, 0),
    "stalled": (one_stops(2, None), [4] * 4, 2),
    "host frozen": (one_stops(0, signal.SIGSTOP), [4] * 4, 0),
    "shapes": (other_shapes, [4] * 4, None),
    "bad batch": (bad_batch(True), [2] * 2, None),
    "bad compiled batch": (bad_batch(False), [2] * 2, None),
    "order": (other_order, [4] * 4, None),
    "meshes": (other_meshes, [2] * 2, None),
    "too large": (joining, [3] * 2, None),
    "unequal": (joining, [2, 3], None),
}


def as_rank(job, rank, size, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_PORT=str(port))
    os.environ.update(MASTER_ADDR="127.0.0.1")
    try:
        job()()
    except DistributedError as error:
        return [error.code, error.message, error.where]


def run(job, sizes, culprit):
    port, children = free_port(), []
    for rank, size in enumerate(sizes):
        source, sink = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(sink, json.dumps(as_rank(job, rank, size, port)).encode())
            finally:
                os._exit(0)
        os.close(sink)
        children.append((child, source))
    ends = [os.read(source, 1 << 16) for n, (_, source) in enumerate(children) if n != culprit]
    for child, _ in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return [json.loads(end or "null") for end in ends]


if __name__ == "__main__":
    op.add(ONES, ONES).numpy()  # so that no rank has the compiler still to load
    print("\n" + json.dumps({name: run(*JOBS[name]) for name in sys.argv[1:] or JOBS}))
