"""The programs that every rank runs: `torchrun programs.py NAME...`. A plain process works too."""

import os
import random
import sys
import tempfile
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tessera_tvm as tessera
from benchmarks import memory
from tessera_tvm import dist, graph, op, tensor
from tessera_tvm.dist import ShardSpec
from tessera_tvm.errors import TesseraError
from tessera_tvm.runtime.comm import collectives as transport
from tests.lang.kit import normal

RANK, COUNT = dist.rank(), dist.world_size()


def close(found, expected, tolerance=2e-5, name=""):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert found.shape == np.shape(expected), name
    found, expected = (np.asarray(x).astype(np.complex128) for x in (found, expected))
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, err_msg=str(name))


def gathered(tensors):
    """Returns the tensors' whole values, gathered by one program."""
    whole = graph.module(lambda xs: [dist.shard(x) for x in xs])(list(tensors))
    return [x.numpy() for x in whole]


def kinds_of(run):
    seen = []
    transport.LISTENERS.append(seen.append)
    result = run()
    transport.LISTENERS.pop()
    return result, [event.call.kind for event in seen]


def collectives():
    dist.Mesh({"dp": -1})
    parts = np.stack([normal(4, 8, seed=n) for n in range(COUNT)])
    seeds = np.stack([normal(4, 8, seed=10 + n) for n in range(COUNT)])
    root, width = COUNT - 1, 8 // COUNT

    def theirs(every):
        own = [slice(n * width, (n + 1) * width) for n in range(COUNT)]
        return {
            "sum": [every.sum(0)] * COUNT,
            "mean": [every.mean(0)] * COUNT,
            "max": [every.amax(0)] * COUNT,
            "scatter": [every.sum(0)[:, x] for x in own],
            "scatter min": [every.amin(0)[:, x] for x in own],
            "gather": [torch.cat(list(every), 1)] * COUNT,
            "deal": [torch.cat(list(every[:, :, x])) for x in own],
            "broadcast": [every[root]] * COUNT,
        }

    @graph.module
    def ours(x, seed):
        results = {
            "sum": op.all_reduce(x, op="sum", axis="dp"),
            "mean": op.all_reduce(x, "mean"),
            "max": op.all_reduce(x, "max", "dp"),
            "scatter": op.reduce_scatter(x, axis="dp", dim=1),
            "scatter min": op.reduce_scatter(x, "min", "dp", dim=-1),
            "gather": op.all_gather(x, "dp", dim=1),
            "deal": op.all_to_all(x, "dp", split_dim=1, concat_dim=0),
            "broadcast": op.broadcast(x, root, "dp"),
        }
        return results, {k: graph.backward((y * y).sum() * seed, x) for k, y in results.items()}

    values, gradients = ours(tensor.from_numpy(parts[RANK]), tensor.from_numpy(seeds[RANK, 0, 0]))
    every = torch.tensor(parts, requires_grad=True)
    for name, results in theirs(every).items():
        close(values[name], results[RANK], name=name)
        loss = sum((y * y).sum() * seeds[n, 0, 0] for n, y in enumerate(results))
        close(
            gradients[name],
            torch.autograd.grad(loss, every, retain_graph=True)[0][RANK],
            1e-4,
            name,
        )

    odd = np.float32([np.nan if root == RANK else 0, RANK])
    close(op.all_reduce(odd, "max"), [np.nan, root])
    close(op.all_reduce(tensor.from_numpy([0.5 + 1j], "complex64")), [COUNT * (0.5 + 1j)])
    close(
        op.all_reduce(tensor.from_numpy([256 if RANK else 1.5], "bf16")),
        tensor.from_numpy([256 * root + 1.5], "bf16").numpy(),
    )
    # No rank is left waiting if only one rank reads a result, or if a rank drops it.
    total = op.all_reduce(np.int16([RANK + 1]))
    graph.module(lambda x: [op.broadcast(x)][:RANK])(odd)
    if RANK == 0:
        assert total.item() == COUNT * (COUNT + 1) // 2
    dist.barrier("dp")

    sharded = dist.shard(np.concatenate(parts), ShardSpec("row", "dp"))
    close(op.all_reduce(sharded, axis="dp"), parts.sum(0))
    close(dist.local(op.all_gather(sharded, "dp")), np.concatenate(parts))


def ordered_sums():
    parts = [normal(9001, seed=n) * 10.0**n for n in range(COUNT)]
    with dist.deterministic():
        first, second = op.all_reduce(parts[RANK]), op.all_reduce(parts[RANK])
        assert (first == second).all()
    assert first.numpy().tobytes() == sum(parts[1:], parts[0]).tobytes()


def in_place():
    """A reduction overwrites the product that feeds it, and copies only what is needed again."""
    addresses, execute = [], transport._execute
    transport._execute = lambda call, numbers: (
        addresses.append(numbers[:2]),
        execute(call, numbers),
    )
    x = normal(4, 4)
    spent, kept = graph.module(lambda x: (op.all_reduce(x @ x) + 1, op.all_reduce(x) + x))(x)
    transport._execute = execute
    assert [source == target for source, target in addresses] == [True, False]
    close(spent, COUNT * (x @ x) + 1)
    close(kept, (COUNT + 1) * x)


def attention_block():
    @graph.module("attn_block")
    def block(x, wq, wk, wv, wo):
        return op.flash_attention(x @ wq, x @ wk, x @ wv) @ wo

    mesh = dist.Mesh(axes=["tp", "dp"], devices=range(COUNT))
    x = tensor.from_numpy(normal(2, 6, 9, 16), "bf16")
    weights = [tensor.from_numpy(normal(16, 16, seed=n) / 4, "bf16") for n in range(4)]
    heads = dist.tensor(x.shape, ShardSpec(("head",), ("tp",)), mesh, "bf16", x.numpy().__getitem__)
    result, sent = kinds_of(lambda: block(heads, *weights))
    assert sent == ["comparison"] * (mesh.size("dp") > 1)  # replicas are checked, and none is sent
    assert dist.local(result).shape == (2, 6 // mesh.size("tp"), 9, 16)
    close(result, block(x, *weights).numpy(), 0)
    assert not block(dist.tensor_like(heads), *weights).numpy().any()


def train(step, parameters, reference, twins, batches):
    for batch in batches:
        loss = reference(*map(torch.from_numpy, batch))
        close(step(*batch), loss)
        for twin, gradient in zip(twins, torch.autograd.grad(loss, twins), strict=True):
            twin.data -= 0.1 * gradient
    for found, twin in zip(gathered(parameters), twins, strict=True):
        close(found, twin)


def descend(loss, parameters):
    for p, g in zip(parameters, graph.backward(loss, parameters), strict=True):
        p -= 0.1 * g
    return loss


def twins_of(parameters):
    return [torch.tensor(x.numpy(), requires_grad=True) for x in parameters]


def transformer():
    """Uses tensor parallelism, and on four ranks data parallelism too."""
    mesh = dist.Mesh({"tp": min(COUNT, 2), "dp": -1})
    shapes = (11, 16), *[(16, 16)] * 4, (16, 40), (40, 16)
    plain = [tensor.parameter(normal(*x, seed=n) / 4) for n, x in enumerate(shapes)]
    cuts = None, "col", "col", "col", "row", "col", "row"
    weights = [
        dist.shard(x, axis and ShardSpec(axis, "tp"), mesh)
        for x, axis in zip(plain, cuts, strict=True)
    ]
    twins = twins_of(plain)

    @graph.module
    def model(ids):
        table, *inner, out, up, down = weights
        x = op.gather(table, dist.shard(ids, ShardSpec("batch", "dp")))
        heads = [
            op.transpose((op.layernorm(x) @ w).reshape(4, 5, 4, 4), (0, 2, 1, 3)) for w in inner
        ]
        x = (
            x
            + op.transpose(op.flash_attention(*heads, causal=True), (0, 2, 1, 3)).reshape(4, 5, 16)
            @ out
        )
        return (x + op.gelu(op.layernorm(x) @ up) @ down) @ table.T

    def reference(ids, labels):
        table, *inner, out, up, down = twins
        x = table[ids]
        heads = [(F.layer_norm(x, [16]) @ w).view(4, 5, 4, 4).transpose(1, 2) for w in inner]
        x = (
            x
            + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
            @ out
        )
        logits = (x + F.gelu(F.layer_norm(x, [16]) @ up) @ down) @ table.T
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    step = graph.training_step(lambda ids, y: descend(op.cross_entropy(model(ids), y), weights))
    batches = np.random.default_rng(0).integers(11, size=(3, 2, 4, 5))
    train(step, weights, reference, twins, batches)
    assert dist.local(weights[-1]).shape == (40 // mesh.size("tp"), 16)
    assert kinds_of(lambda: model(batches[0, 0]))[1] == ["all_reduce"] * 2 * (COUNT > 1)


def stages_and_twins(count):
    stages = [op.mlp(6, [10], 6, "tanh", seed=n) for n in range(count)]
    twins = twins_of([x for stage in stages for x in stage.parameters()])

    def reference(x, labels):
        for n in range(0, len(twins), 4):
            up, down, up_bias, down_bias = twins[n : n + 4]
            x = (x @ up + up_bias).tanh() @ down + down_bias
        return F.cross_entropy(x, labels)

    return stages, twins, reference


def batches_of(size):
    return [(normal(size, 6, seed=n), np.arange(size) % 6) for n in range(2)]


def data_parallel():
    """Each rank loads only its own part of a batch that does not divide evenly."""
    dist.Mesh(["dp"])
    (model,), twins, reference = stages_and_twins(1)
    inner = graph.training_step(
        lambda x, y: descend(op.cross_entropy(model(x), y), model.parameters())
    )

    def step(*batch):
        own = slice(RANK * -(-9 // COUNT), (RANK + 1) * -(-9 // COUNT))
        layout = ShardSpec("batch", "dp")
        return inner(*(dist.from_local(x[own], layout, shape=x.shape) for x in batch))

    train(step, model.parameters(), reference, twins, batches_of(9))


def pipelined(axes, size, micro_batches):
    mesh = dist.Mesh(axes)
    stages, twins, reference = stages_and_twins(4)
    for stage in stages if "tp" in axes else ():
        for weight, axis in zip(stage.weights, ("col", "row"), strict=True):
            weight.assign(dist.shard(weight, ShardSpec(axis, "tp")))
    model = dist.pipeline(stages, mesh, micro_batches=micro_batches)
    held = [dist.local(stage.biases[0]).size > 0 for stage in stages]
    assert held == [n * mesh.size("pp") // 4 == mesh.index("pp") for n in range(4)]

    @graph.training_step
    def step(x, labels):
        x = dist.shard(x, ShardSpec("batch", "dp")) if "dp" in axes else x
        return descend(op.cross_entropy(model(x), labels), model.parameters())

    train(step, model.parameters(), reference, twins, batches_of(size))


def pipeline():
    pipelined(["pp"], 7, 3)


def pipeline_with_data():
    pipelined(["pp", "dp"], 8, 2)


def pipeline_with_tensors():
    pipelined(["pp", "tp"], 4, 2)


def random_layout(chance, mesh, rank):
    axes = [x for x in chance.sample(mesh.axes, len(mesh.axes)) if chance.random() < 0.8]
    return ShardSpec([chance.randrange(rank) for _ in axes], axes, chance.choice([1, 1, 2, 3]))


OPERATORS = {
    "same": lambda x, y: x,
    "broadcast": lambda x, y: op.where(x > 0, x * y[:1], y[:, :1] - 1),
    "matmul": lambda x, y: x @ op.transpose(y, (0, 2, 1)) + (x @ y[0, 0])[..., None],
    "einsum": lambda x, y: op.einsum("bij,...ik->jk", x, y),
    "sums": lambda x, y: (x.sum(1) + y.sum(1)) * x.mean((0, 2), True).sum(),
    "extremes": lambda x, y: x.max(0) * y.min((1, 2))[2] * (x > 1).any(0) * op.argmax(y, 0),
    "stable": lambda x, y: op.reduce_sum(x, 1, stable=True) + op.reduce_prod(y, 1),
    "reshape": lambda x, y: x.reshape(18, 2, 2) + y.reshape(3, 24).reshape(18, 2, 2),
    "rows": lambda x, y: op.softmax(x, 1) + op.layernorm(y) + op.cumsum(x, 0),
    "pieces": lambda x, y: op.concat(
        [x[:, ::-2, None, 1:], op.slice(y, (0, 1, 1), (3, 3, 3))[:, :, None]], 2
    ),
    "joined": lambda x, y: op.pad(op.stack([x, y], 1), ((0, 0), (0, 0), (1, 2), (0, 0)), 3),
    "gather": lambda x, y: (
        op.gather(x, (y[0] > 0).astype("int64"), 1) + y[[2, 0, 1]][:, :, :, None]
    ),
    "attention": lambda x, y: op.flash_attention(x, y, x * y, mask=y[:1, :, :1] * y[0, :, 1]),
    "fourier": lambda x, y: abs(op.fft(x, axis=1) * y),
    "loss": lambda x, y: op.cross_entropy(x, op.argmax(y, 2)),
    "random": lambda x, y: op.dropout(x, 0.5, 7) + y * op.random_normal(y.shape, 3),
    "checkpoint": lambda x, y: graph.checkpoint(lambda x: op.tanh(x.sum(0)) * y)(x),
}


def any_layout():
    """Seeded layouts, with blocks and unequal or empty shards, change no value and no gradient."""
    mesh, arrays = dist.Mesh(["a", "b"]), (normal(3, 6, 4), normal(3, 6, 4, seed=1))
    rounds = int(os.environ.get("TESSERA_TEST_LAYOUTS", 0))

    @graph.module
    def outcome(name, layouts, *given):
        given = [dist.shard(x, own) for x, own in zip(given, layouts, strict=False)] or given
        result = OPERATORS[name](*given)
        result = dist.shard(result, layouts[2]) if layouts and name == "same" else result
        found = result, *graph.backward((result * result).sum(), list(given))
        return [dist.shard(x) for x in found] if layouts else found

    for seed in range(rounds or 1):
        chance = random.Random(seed)
        for number, name in enumerate(list(OPERATORS)[:: 1 if rounds else 3]):
            layouts = [random_layout(chance, mesh, 3) for _ in range(3)]
            found = outcome(name, layouts, *arrays)
            for pair in (
                zip(found, outcome(name, (), *arrays), strict=True)
                if number % COUNT == RANK
                else ()
            ):
                close(pair[0], pair[1].numpy(), 2e-4, (seed, name, layouts))


def random_numbers():
    dist.Mesh(["a", "b"])
    sharded = dist.shard(op.random_normal((5, 7), 3), ShardSpec((1, 0), ("a", "b")))
    assert sharded.numpy().tobytes() == op.random_normal((5, 7), 3).numpy().tobytes()


def only_its_shard():
    mesh, shape = dist.Mesh(["tp"]), (8192, 8192)

    def peak_and_total(rows):
        before = memory.reset_peak()
        w = dist.shard(op.random_uniform((rows, shape[1]), 1), ShardSpec("row", "tp"), mesh)
        total = graph.module(lambda w: w.sum(1).mean())(w).item()
        return memory.status("VmHWM") - before, total

    peak_and_total(64)
    peak, total = peak_and_total(shape[0])
    assert abs(total - 4096) < 5
    assert 0.9 < peak / (4 * shape[0] * shape[1] / COUNT) < 1.25, peak


def compiled_step():
    """Through `compile`, parameters and an optimizer's state are this rank's shards."""
    dist.Mesh(["tp"])
    w = tensor.parameter(dist.shard(normal(4, 6), ShardSpec("col", "tp")))
    velocity, twin, momentum = tensor.zeros((4, 6)), torch.tensor(normal(4, 6)), 0

    @graph.training_step
    def step(x):
        loss = ((x @ w) ** 2).mean()
        w.assign(w - 0.1 * velocity.assign(0.5 * velocity + graph.backward(loss, w)))
        return loss

    with tempfile.TemporaryDirectory() as folder:
        tessera.compile(step, (op.tensor(("B", 4)),)).save(f"{folder}/step.tessera")
        model = tessera.load(f"{folder}/step.tessera")
    with dist.profile() as timeline:
        for size in (3, 5, 2):
            x = torch.tensor(normal(size, 4))
            close(model(x.numpy()), ((x @ twin) ** 2).mean())
            momentum = 0.5 * momentum + 2 * x.T @ (x @ twin) / (6 * size)
            twin = twin - 0.1 * momentum
    assert ("all_reduce" in timeline.report(show=False)) == (COUNT > 1)


def emulated_gpu():
    dist.Mesh(["tp"])
    x, w = normal(4, 8), normal(8, 8)
    on_gpu = dist.shard(w, ShardSpec("row", "tp")).to("cuda:sm_90", emulate=True)
    close(graph.module(lambda w: op.relu(x @ w))(on_gpu), np.maximum(x @ w, 0))


def mistakes():
    """The job can continue after an error that every rank raises."""
    dist.Mesh(["dp"])
    with pytest.raises(
        TesseraError, match=r"rank 0: all_reduce of float32\[2, 3\].*\[3, 2\]"
    ) as found:
        op.all_reduce(normal(2, 3) if RANK == 0 else normal(3, 2))
    assert (found.value.code, found.value.location.file) == ("E_DESYNC", __file__)
    with pytest.raises(TesseraError, match=r"E_DESYNC.*must be the same on every rank"):
        (dist.shard(normal(4), ShardSpec(0, "dp")) * normal(4, seed=RANK)).sum()
    with pytest.raises(TesseraError, match="E_OOM: rank"):
        dist.tensor((1 << 20, 1 << 20), ShardSpec(0, "dp")) + 1
    with pytest.raises(TesseraError, match=r"E_NAN_INF: log gives"):
        op.check_numerics(op.log(dist.shard(np.float32([1, 1, 1, -1]), ShardSpec(0, "dp"))) * 2)
    with pytest.raises(TesseraError, match="E_TOPOLOGY"):
        (dist.tensor((8,), ShardSpec(0, "x"), dist.Mesh(["x"], range(3))) + 1).numpy()
    dist.barrier()


def unlike_ranks():
    """The desync check catches values that differ between ranks but are used as replicas."""
    dist.Mesh(["dp"])
    rows, own = ShardSpec(0, "dp"), normal(4, 4, seed=RANK)
    replicated, sharded = dist.shard(normal(4, 4)), dist.shard(normal(4, 4), rows)
    by_input = tessera.compile(graph.module(lambda x: x @ sharded), (own,))
    by_weight = tessera.compile(graph.module(lambda x: (x @ own).sum()), (sharded,))
    for run in (
        lambda: op.all_reduce(own @ replicated),
        lambda: dist.from_local(own, None) @ sharded,
        lambda: by_input(own),
        lambda: by_weight(dist.local(sharded).numpy()),
    ):
        with pytest.raises(TesseraError, match=r"E_DESYNC.*must be the same on every rank"):
            run()
    close(by_input(normal(4, 4)), normal(4, 4) @ normal(4, 4))

    one_apart = np.zeros((4, 4096), np.float32)
    one_apart[1, 2] = RANK
    by_copy = tessera.compile(graph.module(lambda x: x @ sharded), (replicated,))
    for run in (
        lambda: (sharded @ one_apart).sum(),
        lambda: by_copy(own),
        lambda: dist.tensor((4, 4), fill=RANK) * 2,
        lambda: dist.tensor((4, 4), fill=lambda spans: own[spans]) * 2,
        lambda: dist.shard(dist.tensor((4, 4), fill=lambda spans: own[spans]), rows) * 2,
    ):
        with pytest.raises(TesseraError, match=r"E_DESYNC.*differs between rank 0 and rank 1"):
            run()
    close(dist.tensor((4, 4), fill=lambda spans: normal(4, 4)[spans]) * 2, 2 * normal(4, 4))

    alone = tessera.compile(graph.module(lambda x: sharded * x), (np.float32(2),))
    with tempfile.NamedTemporaryFile() as file:
        alone.save(file.name)
        loaded = tessera.load(file.name)
    close(loaded(np.float32(2)), 2 * dist.local(sharded).numpy())
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TesseraError, match="E_TOPOLOGY"):
        patch.setenv("RANK", str(1 - RANK))
        loaded(np.float32(2))


def half_sums():
    """Each rank's partial sum is too large for fp16, and they cancel."""
    dist.Mesh(["tp"])
    signs = np.float16([[300, 300, -300, -299], [1, 2, 3, 4]])
    x, w = dist.shard(signs, ShardSpec(1, "tp")), np.full((4, 2), 300, np.float16)
    close(x @ w, [[300, 300], [3000, 3000]])
    close(
        graph.module(lambda: dist.shard((x @ w).T - x @ w, ShardSpec(0, "tp")))(),
        [[0, 2700], [-2700, 0]],
    )
    v, rows = (
        tensor.parameter(np.zeros((2, 1), np.float16)),
        dist.shard(signs.T, ShardSpec(0, "tp")),
    )
    close(graph.module(lambda: graph.backward((rows @ v * 300).sum(), v))(), [[300], [3000]])


def partial_copies():
    mesh = dist.Mesh(["tp", "dp"])
    rows = ShardSpec(0, "dp")
    parts = [normal(2, 4, seed=n) for n in range(mesh.size("dp"))]
    close(dist.from_local(parts[mesh.index("dp")], rows) * 2, 2 * np.concatenate(parts))
    with pytest.raises(TesseraError, match=r"E_DESYNC.*should hold copies"):
        dist.from_local(normal(2, 4, seed=RANK), rows) * 2
    with pytest.raises(TesseraError, match=r"E_DESYNC.*should hold copies"):
        dist.tensor((4, 4), rows, fill=lambda _: normal(2, 4, seed=RANK)) * 2


def imported():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, parallel

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm = nn.Embedding(11, 16), nn.LayerNorm(16)
            self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
            self.up, self.down = nn.Linear(16, 24), nn.Linear(24, 16)
            self.head = nn.Linear(16, 7)

        def forward(self, ids):
            x = self.table(ids)
            heads = [f(x).unflatten(-1, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v)]
            x = self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
            x += 1
            return self.head(self.down(F.gelu(self.up(self.norm(x)))))

    torch.manual_seed(0)
    model, x = Block().eval(), torch.arange(16).view(2, 8) % 11
    expected = model(x)
    torch.distributed.init_process_group("gloo")
    styles = {name: parallel.ColwiseParallel() for name in "qkv"} | {
        "table": parallel.RowwiseParallel(input_layouts=Replicate()),
        "out": parallel.RowwiseParallel(output_layouts=Shard(1)),
        "norm": parallel.SequenceParallel(),
        "up": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "down": parallel.RowwiseParallel(),
        "head": parallel.ColwiseParallel(use_local_output=False),
    }
    parallel.parallelize_module(model, init_device_mesh("cpu", (COUNT,)), styles)
    compiled = tessera.compile(model, (x,))
    close(compiled(x).numpy(), expected)
    report = graph.explain(compiled, show=False)
    assert all(x in report for x in ("reduce_scatter", "all_gather", "all_reduce", "programs.py"))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:]:
        globals()[name]()
        os.write(1, f"{name} passed on rank {RANK}\n".encode())
