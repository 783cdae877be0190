"""With 32 threads, every kernel that matters has a task for each. Only the plans are read."""

import pytest
import torch
from torch.nn import functional as F
from tvm import relax, tirx

import tessera_tvm as tessera
from benchmarks import architectures
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.ir.graph import Graph
from tessera_tvm.ir.plan import PLAN
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.profiling.runs import kernel_kind
from tessera_tvm.schedules import costs
from tests.marks import with_slow

THREADS = 32
# Below about this many cycles for each thread, waking it costs as much as it saves.
LEAST_CYCLES = 8000
FLOPS_PER_CYCLE, BYTES_PER_CYCLE = 32, 8


def starved_kernels(source, inputs, threads=THREADS):
    """Returns the tasks of each large kernel that has fewer than `THREADS`, by its name."""
    options = check_options("cpu:x86-64-v3", threads=threads)
    lowering = Lowering(tessera.import_model(source, inputs)._imported, options)
    planned, starved = lowering.module("schedule"), {}
    for name, kernel in lowering.module("tile").functions_items():
        if PLAN not in kernel.attrs:
            continue
        if isinstance(function := planned[name.name_hint], relax.Function):
            graph = Graph(function)
            flops, moved = sum(map(costs.flops, graph.values.values())), costs.traffic(graph)
        else:
            flops, moved = 0, sum(costs.size_of(x.ty) for x in function.params)
        if not all(isinstance(n, int) for n in (flops, moved)):
            continue  # a size that depends on data
        loops = (x for x in nodes_in(kernel.body, tirx.For) if x.kind == tirx.ForKind.PARALLEL)
        extents = [int(x.extent) if isinstance(x.extent, tirx.IntImm) else THREADS for x in loops]
        cycles = max(flops / FLOPS_PER_CYCLE, moved / BYTES_PER_CYCLE)
        if cycles >= THREADS * LEAST_CYCLES and max(extents, default=1) < THREADS:
            starved[name.name_hint] = max(extents, default=1)
    return starved


def batch_of_one(image, long, rows, a, b, heads, ids):
    """Has one kernel of each family, in the shapes that leave the least to divide."""
    filters = a[:64, :576].reshape(64, 64, 3, 3)
    return (
        F.group_norm(F.conv2d(image, filters, padding=1), 2),
        F.conv2d(image, filters[:3], padding=1),
        F.conv2d(image, filters[:, :1], padding=1, groups=64),
        F.max_pool2d(image, 2),
        image.mean((2, 3)),
        long.sum(),
        long.argmax(),
        long.exp(),
        long.sort().values,
        long.topk(10).values,
        torch.fft.rfft(long).abs(),
        rows.sum(0),
        rows.softmax(-1),
        rows.t().contiguous(),
        rows[:1] @ a,
        b.t() @ b,
        F.scaled_dot_product_attention(heads, heads, heads),
        rows.index_add(0, ids, rows),
        F.embedding_bag(ids.view(-1, 8), rows),
    )


def inputs_of_one():
    shapes = (1, 64, 96, 96), (1 << 20,), (1024, 1024), (1024, 1024), (8192, 64), (1, 1, 1024, 64)
    return (*map(torch.zeros, shapes), torch.zeros(1024, dtype=torch.int64))


def test_every_family_divides_a_batch_of_one():
    assert starved_kernels(batch_of_one, inputs_of_one()) == {}


def test_a_plan_for_one_thread_is_noticed():
    operands = torch.zeros(64, 4096), torch.zeros(4096, 64)
    assert starved_kernels(torch.matmul, operands, threads=1)


NAMES = list(architectures.ARCHITECTURES)
# The known exceptions, with their tasks. Whisper's decoder has 32 queries in each of six heads, and
# a task takes a vector of queries. A recurrent layer's threads meet at every step, so its cost
# model stops adding them once that outweighs the arithmetic.
LIMITS = {"whisper": {"attention": 24}, "lstm": {"recurrent": 20}}
EXTENDED = ["unet", "detector", "graph_network"]


@pytest.mark.parametrize("name", with_slow(NAMES, *(set(NAMES) - set(EXTENDED)), extended=EXTENDED))
def test_every_architecture_divides_its_work(name):
    starved = starved_kernels(*architectures.load(name))
    assert {kernel_kind(x): tasks for x, tasks in starved.items()} == LIMITS.get(name, {})
