"""Modules, training loops, and the language's use with the rest of Tessera."""

import copy
import gc
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import tessera_tvm as tessera
from tessera_tvm import graph, op, schedule, tensor
from tessera_tvm.errors import TesseraError
from tessera_tvm.lang import nodes, programs
from tests.lang.kit import next_line, normal


@pytest.fixture
def compiles(monkeypatch):
    made, compile = [], programs.compile
    monkeypatch.setattr(programs, "compile", lambda *a, **k: made.append(1) or compile(*a, **k))
    return made


def test_a_program_serves_other_lines_and_other_numbers(compiles):
    x = tensor.from_numpy(normal(3, 11))
    first = (op.relu(x) * 2).numpy()
    np.testing.assert_array_equal((op.relu(x) * 4).numpy(), 2 * first)
    assert len(compiles) == 1


def test_a_parameter_that_an_earlier_release_pickled_still_loads():
    x = pickle.loads(Path(__file__).with_name("parameter.pickle").read_bytes())
    total = graph.module(lambda: (x * 2).sum())
    assert [id(p) for p in total.parameters()] == [id(x)] and float(total()) == 20


def test_a_tensor_owns_its_values():
    array = np.ones(3, np.float32)
    x = tensor.from_numpy(array)
    later, same = x + 1, x.astype("fp32")
    array[0] = x.numpy()[1] = torch.from_dlpack(x)[2] = 9
    same += 1
    assert (
        later.numpy().tolist()
        == same.numpy().tolist()
        == copy.deepcopy(x + 1).numpy().tolist()
        == [2, 2, 2]
    )
    assert np.from_dlpack(tensor.from_dlpack(torch.arange(3))).tolist() == [0, 1, 2]
    assert x.dtype == np.float32 and x.dtype == "fp32" and x.dtype != "fp16"


def test_a_module_sees_what_it_captures_change():
    bias = 1.0
    shifted = graph.module("shifted")(lambda x: x + bias)
    assert float(shifted(np.float32(1))) == 2
    bias = tensor.from_numpy(5.0)
    assert float(shifted(np.float32(1))) == 6
    assert "in shifted" in shifted.inspect("graph") and "ok" in graph.check(shifted)


def test_parameters_are_found_and_layers_are_made_once():
    outer, scale, constant = op.mlp(3, [4], 3), tensor.parameter([2.0]), tensor.ones(3)

    @graph.module
    def model(x):
        return op.mlp(3, [], 2)(outer(x) * scale + constant)

    assert len(model.parameters()) == 5
    first = model(normal(2, 3)).numpy()
    assert len(model.parameters()) == 7
    np.testing.assert_array_equal(model(normal(2, 3)).numpy(), first)


def _live_nodes():
    gc.collect()
    return sum(type(x) is nodes.Node for x in gc.get_objects())


@pytest.mark.parametrize("style", ["rebinding", "in place", "step"])
@pytest.mark.extended
def test_a_training_loop_is_flat_and_compiles_only_at_first(style, compiles):
    x, truth = normal(64, 4), normal(4, 1)
    weights, velocity = [tensor.zeros((4, 1))], tensor.zeros((4, 1))

    def gradient(x):
        loss = ((x @ weights[0] - x @ truth) ** 2).mean()
        return loss, graph.backward(loss, wrt=weights)

    step, counts = graph.training_step(gradient) if style == "step" else gradient, []
    for number in range(101):
        loss, (found,) = step(tensor.from_numpy(x))
        velocity = 0.5 * velocity + found
        if style == "rebinding":
            weights = [weights[0] - (0.1 + number / 1e4) * velocity]
        else:
            weights[0] -= (0.1 + number / 1e4) * velocity
        if number % 5 == 0:
            float(loss)
        if number in (20, 100):
            counts.append((_live_nodes(), len(compiles)))
    np.testing.assert_allclose(weights[0].numpy(), truth, atol=1e-4)
    assert counts[1][0] <= counts[0][0] + 100  # the numbers that are cached
    assert counts[1][1] == counts[0][1]


def test_a_long_loop_without_gradients_drops_its_history():
    total, before = tensor.zeros(1 << 18), _live_nodes()
    for _ in range(400):
        total = total + np.ones(1 << 18, np.float32)
        total.numpy()
    assert _live_nodes() - before < 300
    assert total.numpy()[0] == 400


def test_a_step_that_fails_changes_no_parameter():
    w = tensor.parameter([1.0])

    @graph.training_step
    def step(rows):
        w.assign(w + op.gather(w, rows + 0))

    with pytest.raises(TesseraError, match="E_ILLEGAL_ADDRESS"):
        step(np.array([5]))
    step(np.array([0]))
    assert float(w) == 2


def test_symbolic_sizes_compile_once_and_save(tmp_path):
    layer, B, T = op.mlp(8, [16], 8), tensor.dim("B"), tensor.dim("T")

    @graph.module("block")
    def block(x):
        batch, length, width = x.shape
        flat = op.reshape(layer(op.flash_attention(x, x, x)), (batch, length * width))
        return {"half": op.slice(flat, (0, 0), (batch // 2, width)), "mean": op.fft(x.mean(1))}

    stand_in = op.tensor(("B", T, 8))
    assert block(stand_in)["half"].shape == (B // 2, 8)
    tessera.compile(block, (stand_in,)).save(tmp_path / "block.tessera")
    for shape in ((1, 1, 8), (5, 7, 8)):
        found, expected = (
            tessera.load(tmp_path / "block.tessera")(normal(*shape)),
            block(normal(*shape)),
        )
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value.numpy(), atol=1e-5)
    with pytest.raises(TesseraError, match="no value"):
        (stand_in + 1).numpy()


def test_a_compiled_step_keeps_its_parameters_as_state():
    w = tensor.parameter([4.0])

    @graph.training_step
    def step(rate):
        loss = op.check_numerics((w * w).sum() / rate * rate)
        w.assign(w - rate * graph.backward(loss, w))
        return loss

    compiled = tessera.compile(step, (np.float32(0),))
    assert [float(compiled(np.float32(0.25))) for _ in range(3)] == [16, 4, 1]
    assert float(w) == 4
    with pytest.raises(
        tessera.errors.NumericsError, match=r"E_NAN_INF.*reduce_sum|E_NAN_INF.*multiply"
    ):
        compiled(np.float32(0))


def test_a_module_works_with_triage_the_explorer_and_the_profiler(tmp_path, capsys):
    model, x = graph.module("net")(op.mlp(4, [8], 2)), tensor.from_numpy(normal(3, 4))
    assert tessera.triage(model, (x,)).ok
    assert tessera.explore(model, (x,)).error is None
    assert "test_modules.py" in graph.explain(model, x, show=False)
    graph.trace(model, x).print()
    with tessera.profile.session() as session:
        y = op.matmul(x, x.T)
        assert "matmul" in session.report()
    assert "matmul" in op.inspect("schedule") and y.shape == (3, 3)
    lookup = graph.module(lambda rows: op.gather(x, rows))
    assert (
        tessera.triage(lookup, (np.array([7]),), dump=tmp_path / "dump").code == "E_ILLEGAL_ADDRESS"
    )
    assert tessera.triage(tmp_path / "dump").code == "E_ILLEGAL_ADDRESS"


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_hints_decide_tiles_and_fusion(target):
    def plans(function):
        program = tessera.import_model(graph.module(function), (op.tensor((512, 256)),))
        return [
            x for x in str(program.lower("schedule", target=target)).splitlines() if "# plan" in x
        ]

    small, large = (
        plans(lambda x, t=t: op.matmul(x, x.T, tile_shape=t))
        for t in ((32, 64, 32), (128, 128, 64))
    )
    assert small != large
    assert target == "cpu" or "columns=128, depth=64" in large[-1]
    assert plans(schedule.hint(tile_shape=(32, 64, 32))(lambda x: x @ x.T)) == small
    for part in (lambda x: x[:4] @ x.T, lambda x: x @ x[:4].T, lambda x: x[:, :1] @ x[:1]):
        hinted = plans(schedule.hint(tile_shape=(32, 64, 32))(part))
        assert any("# plan: matmul(" in x for x in hinted)
    assert len(plans(lambda x: op.exp(x) + x)) == 1
    assert len(plans(schedule.hint(fuse=False)(lambda x: op.exp(x) + x))) == 2
    assert len(plans(lambda x: op.align(op.exp(x), 32) + x)) > 1


def test_a_tile_that_a_gpu_lacks_is_refused_at_its_line():
    x = tensor.from_numpy(normal(96, 96, dtype=np.float64)).to("cuda:sm_90", emulate=True)
    line = next_line()
    product = op.matmul(x, x, tile_shape=(48, 48, 48))
    with pytest.raises(TesseraError, match="E_TILE_LOWERING") as caught:
        product.numpy()
    assert caught.value.location.line == line


def test_layout_and_alignment_reach_memory():
    x = op.align(op.layout_cast(normal(5, 3), "col_major"), 64)
    view = torch.from_dlpack(x.__dlpack__(copy=False))
    assert (x.layout, view.stride(), view.data_ptr() % 64) == ("col_major", (1, 5), 0)
    np.testing.assert_array_equal((x + 0).numpy(), normal(5, 3))


def test_a_tensor_on_an_emulated_gpu_computes_there():
    layer, x = op.mlp(8, [16], 4), normal(5, 8)
    expected = layer(x).numpy()
    result = layer.to("cuda:sm_90", emulate=True)(x)
    assert result.device == "emulated cuda:sm_90" and ".entry" in op.inspect(
        result, "target", show=False
    )
    np.testing.assert_allclose(result.to("cpu").numpy(), expected, atol=1e-5)


def test_streams_run_in_order_and_refuse_cycles():
    load, x = graph.stream("load"), tensor.ones(3)
    compute = graph.stream("compute", deps=[load])
    with compute:
        late = x * 2
    with load:
        early = x + 1
    late.numpy()
    assert early._node.value() is not None
    with pytest.raises(
        TesseraError, match=r"E_LAUNCH_STREAM_BUSY.*load waits for compute, which waits for load"
    ):
        load.wait(compute)
    with pytest.raises(TesseraError, match="load reads a result of compute"), load:
        late + 1
