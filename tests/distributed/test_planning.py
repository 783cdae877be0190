"""Planning, reports and errors for a mesh, which one plain process can check."""

import itertools
import random

import numpy as np
import pytest
from torch.distributed.tensor import Replicate, Shard

import tessera_tvm as tessera
from benchmarks import memory
from tessera_tvm import dist, graph, op, tensor
from tessera_tvm.dist import ShardSpec
from tessera_tvm.distributed import resharding
from tessera_tvm.distributed.sharding import from_layout
from tessera_tvm.errors import TesseraError
from tessera_tvm.lang.operators import Spec
from tests.lang.kit import next_line, normal


def test_two_terabytes_are_planned_and_refused_without_allocating():
    mesh = dist.Mesh(axes=["tp", "pp", "dp"], devices=range(72))
    layout = ShardSpec(partition=("row", "col"), mesh_axes=("tp", "pp"), block=(128, 128))
    before = memory.reset_peak()
    w = dist.tensor(shape=(1_000_000, 1_000_000), layout=layout, mesh=mesh, dtype="bf16")
    assert mesh.shape == {"tp": 6, "pp": 4, "dp": 3}
    assert "[833920:1000000, 750336:1000000]" in dist.inspect(w, show=False)
    assert "83.4 GB" in graph.explain(w, show=False)
    apply = graph.module(lambda x: op.relu(x @ w))
    x = dist.tensor((8, 1_000_000), dtype="bf16")
    report = str(graph.explain(apply, (x,), show=False))
    assert "ranks 69-71" in report and "relu needs a sum that is partial along tp" in report
    for run in (lambda: apply(x), w.numpy):
        with pytest.raises(TesseraError, match=r"E_OOM.* TB"):
            run()
    assert memory.status("VmHWM") - before < 300e6


def test_the_schedule_and_the_report_give_each_collective_its_bytes_and_reason():
    dist.Mesh({"tp": 4})
    up = dist.shard(normal(8, 32), [Shard(1)])
    down = dist.shard(normal(32, 8), ShardSpec("row", "tp"))
    block = graph.module(lambda x: op.tanh(op.relu(x @ up) @ down))
    x = normal(16, 8)
    expected = np.tanh(np.maximum(x @ normal(8, 32), 0) @ normal(32, 8))
    np.testing.assert_allclose(block(x), expected, atol=1e-5)
    (line,) = (x for x in str(block.inspect("schedule")).splitlines() if "tessera.all_" in x)
    assert all(x in line for x in ("all_reduce", "512 bytes", "tanh needs a sum", "test_planning"))
    rows = [x.split() for x in str(graph.explain(block, show=False)).splitlines()]
    assert next(x for x in rows if x[:2] == ["ranks", "0-3"])[-3:] == ["768", "B", "1"]
    with dist.deterministic():
        assert "in rank order" in str(block.inspect("schedule"))


def test_micro_batches_share_one_reduction_of_each_gradient():
    dist.Mesh({"pp": 2, "dp": 2})
    model = dist.pipeline([op.mlp(4, [], 4), op.mlp(4, [], 4)], micro_batches=3)

    @graph.module
    def gradients(x):
        return graph.backward((model(x) ** 2).sum(), model.parameters())

    x = dist.tensor((12, 4), [Replicate(), Shard(0)])
    schedule = str(graph.dump_ir(gradients, (x,), "schedule", show=False))
    assert (schedule.count("tessera.broadcast"), schedule.count("tessera.all_reduce")) == (6, 2)
    assert "Collectives of other ranks" in graph.explain(gradients, (x,), show=False)


def test_shards_tile_the_tensor_and_resharding_reaches_its_target():
    chance, mesh = random.Random(0), dist.Mesh({"a": 3, "b": 2, "c": 2})
    spec = Spec("float32", (7, 5))

    def any_sharding():
        axes = chance.sample(mesh.axes, chance.randrange(4))
        layout = ShardSpec([chance.randrange(2) for _ in axes], axes, chance.choice([1, 2]))
        return from_layout(layout, mesh, spec)

    for _ in range(200):
        have, want, covered = any_sharding(), any_sharding(), np.zeros(spec.shape, int)
        for point in itertools.product(*map(range, mesh.shape.values())):
            covered[tuple(have.spans(spec.shape, point))] += 1
        copies = np.prod([n for axis, n in enumerate(mesh.shape.values()) if axis not in have.used])
        assert (covered == copies).all()
        assert [have, *(x.after for x in resharding.transfers(have, want))][-1] == want


@pytest.mark.parametrize(
    ("code", "mistake"),
    [
        ("E_TOPOLOGY", lambda: dist.Mesh({"a": 2, "b": 2}, range(6))),
        ("E_INVALID_OPTION", lambda: dist.Mesh(["a", "a"])),
        ("E_INVALID_OPTION", lambda: dist.Mesh(["a"], [0, 0])),
        ("E_INVALID_OPTION", lambda: ShardSpec((0, 1), ("a",))),
        ("E_INVALID_OPTION", lambda: dist.tensor((4, 4), ShardSpec((0, 1), ("a", "a")))),
        ("E_INVALID_OPTION", lambda: dist.tensor((4,), ShardSpec(0, "z"))),
        ("E_INVALID_OPTION", lambda: dist.tensor((4,), "row")),
        ("E_SHAPE_MISMATCH", lambda: dist.tensor((4,), ShardSpec("head", "a"))),
        ("E_SHAPE_MISMATCH", lambda: dist.tensor(("B",), ShardSpec(0, "a"))),
        ("E_INVALID_OPTION", lambda: op.all_reduce([1.0], op="median")),
        ("E_INVALID_OPTION", lambda: op.all_reduce([1.0], axis="z")),
        ("E_INVALID_OPTION", lambda: dist.tensor_like(tensor.zeros(2))),
        ("E_INVALID_OPTION", lambda: dist.init(timeout=0)),
        ("E_SHAPE_MISMATCH", lambda: dist.pipeline([op.reduce_sum], axis="a")(normal(4, 2))),
        ("E_LAUNCH_DEVICE_MISMATCH", lambda: dist.tensor(2) + dist.tensor(2, mesh=dist.Mesh("b"))),
    ],
)
def test_a_mistake_is_refused_at_its_line(code, mistake):
    with dist.Mesh({"a": 2}), pytest.raises(TesseraError) as found:
        mistake()
    assert (found.value.code, found.value.location.line) == (code, mistake.__code__.co_firstlineno)


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "2", "WORLD_SIZE": "2"},
        {"RANK": "1"},
        {"RANK": "0", "WORLD_SIZE": "two"},
        {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "4"},
        {"RANK": "0", "WORLD_SIZE": "2"},
    ],
)
def test_a_broken_environment_is_named(variables, monkeypatch):
    for name, value in ({"MASTER_PORT": ""} | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TesseraError, match=r"E_COMM_INIT: rank \d") as found:
        line = next_line()
        dist.barrier()
    assert found.value.location.line == line


@pytest.mark.parametrize("size", [4, 1_000_000])
def test_explaining_a_step_leaves_its_weights_alone(size):
    dist.Mesh({"tp": 2})
    w = tensor.parameter(dist.shard(op.random_normal((size, size), 1), ShardSpec("col", "tp")))

    @graph.training_step
    def step(x):
        w.assign(w - graph.backward(loss := (x @ w).sum(), w))
        return loss

    assert "all_reduce" in graph.explain(step, (op.tensor((2, size)),), show=False)
    if size == 4:
        np.testing.assert_array_equal(w.numpy(), op.random_normal((4, 4), 1).numpy())


@pytest.mark.parametrize("batch", [8, 7])
def test_dropout_in_micro_batches_matches_the_whole_batch(batch):
    def stage(x, absent):
        return op.dropout(op.dropout(x.reshape(-1, 3), 0.5, 1).reshape(*x.shape), 0.25, 2), absent

    mesh, x = dist.Mesh({"pp": 2}), normal(batch, 6)
    found, absent = dist.pipeline([stage, stage], mesh, micro_batches=4)(x, None)
    assert absent is None
    np.testing.assert_array_equal(
        found.numpy(), stage(*stage(tensor.from_numpy(x), None))[0].numpy()
    )
    with pytest.raises(TesseraError, match="would draw the same numbers"):
        dist.pipeline([lambda x: x + op.random_normal(x.shape, 1)], mesh, micro_batches=4)(x)


def test_a_weight_is_resharded_and_a_gradient_passes_a_sharding_constraint():
    dist.Mesh({"tp": 2})
    w = tensor.parameter(normal(4, 4))
    loss = dist.shard(np.ones((2, 4), np.float32) @ w, ShardSpec("batch", "tp")).sum()
    assert (graph.backward(loss, w).numpy() == 2).all()
    for axis, part in (("row", "[2:4, 0:4]"), ("col", "[0:4, 2:4]")):
        w.assign(dist.shard(w, ShardSpec(axis, "tp")))
        assert part in dist.inspect(w, show=False)


def test_a_running_total_frees_its_batches():
    total, batch, before = 0, normal(1024, 1024), memory.reset_peak()
    for _ in range(100):
        total = total + tensor.from_numpy(batch).mean()
    assert total.item() == pytest.approx(100 * batch.mean(), rel=1e-3)
    assert memory.status("VmHWM") - before < 200 << 20


@pytest.mark.parametrize("micro_batches", [2, 4])
def test_a_stage_that_combines_examples_is_refused(micro_batches):
    dist.Mesh(["pp"])
    x = op.tensor((4, 3, 6))

    def trace(stage):
        layer = dist.pipeline([op.relu, stage], micro_batches=micro_batches)
        return tessera.import_model(graph.module(lambda x: layer(x)), (x,))

    trace(lambda x: op.layernorm(x.reshape(-1, 6)).reshape(x.shape) + x - x.mean(1, keepdims=True))
    trace(lambda x: op.flash_attention(x, x, x, causal=True)[:, 0])
    for stage in (lambda x: x - x.mean(0), lambda x: op.softmax(x, 0), lambda x: x - x[0]):
        with pytest.raises(TesseraError, match="combines the examples"):
            trace(stage)
    trace(lambda x: op.dropout(x, 0.5, 1) @ op.random_normal((6, 6), 1))

    def noisy(x):
        return (x[:, 0].T + op.random_normal((6, x.shape[0]), 1) * 0.1).T

    with pytest.raises(TesseraError, match="would draw the same numbers"):
        trace(noisy)


def test_options_that_would_be_ignored_are_refused():
    with pytest.raises(TesseraError, match="given twice"):
        dist.Mesh({"tp": 2}, shape=(4,))
    dist.Mesh({"tp": 2})
    x = dist.tensor((4, 4), ShardSpec(1, "tp"))
    for call in (lambda: op.all_gather(x, dim=0), lambda: op.all_to_all(x, concat_dim=0)):
        with pytest.raises(TesseraError, match="cannot be joined along 0"):
            call()
    with pytest.raises(TesseraError, match="no mesh axis"):
        dist.barrier("dp")
