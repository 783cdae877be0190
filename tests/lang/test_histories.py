"""State that a tensor, a module or a loss scaler keeps must never change a later result."""

import copy
import dataclasses
import types

import numpy as np
import pytest

import tessera_tvm as tessera
from tessera_tvm import graph, numerics, op, tensor
from tessera_tvm.errors import TesseraError

XS = np.linspace(0, 1, 5, dtype=np.float32)
SHARED = tensor.parameter(XS)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def updated():
    w = tensor.from_numpy(XS)
    return w - 0.1 * graph.backward((w**2).sum(), w)


def test_an_activation_of_an_updated_tensor_is_not_taken_for_a_parameter():
    w = updated()
    h = w * 2
    loss = (h * h).sum()
    close(graph.backward(loss, [w, h])[0], 6.4 * XS)
    close(graph.backward(loss, h), 3.2 * XS)
    close(graph.backward(loss, w), 6.4 * XS)
    _, slope = graph.forward(lambda p: graph.backward((p**3).sum(), p), (updated(),), (XS * 0 + 1,))
    close(slope, 4.8 * XS)


def test_a_gradient_that_an_update_cut_off_is_refused():
    w, other = updated(), tensor.from_numpy(XS)
    h = w * 2
    loss = (h * other).sum()
    graph.backward(loss, h)
    with pytest.raises(TesseraError, match="needs the history"):
        graph.backward(loss, [w, other])
    other += 1
    with pytest.raises(TesseraError, match="overwritten after"):
        graph.backward(loss, [h, other])


def test_a_coordinate_stays_a_coordinate():
    x = tensor.coordinate(XS, "x")
    slope = graph.module(lambda x: op.grad(x**2, "x"))
    close(tessera.compile(slope, (x,))(XS), 2 * XS)
    close(op.grad(graph.backward((x**3).sum(), x) * x, "x"), 9 * XS**2)
    close(op.grad(graph.checkpoint(lambda v: tensor.coordinate(v, "x") ** 2)(XS), "x"), 2 * XS)
    with pytest.raises(TesseraError, match="no longer has that history"):
        op.grad(graph.training_step(lambda x: x**2)(x), "x")
    close(slope(x.assign(2 * XS)), 4 * XS)


def test_a_method_may_call_the_one_that_it_overrides():
    class Base:
        @graph.module
        def run(self, x):
            return x + 1

    class Derived(Base):
        @graph.module
        def run(self, x):
            return super().run(x) * 2

    model = Derived()
    for each in (model, model, copy.deepcopy(model)):
        close(each.run(XS), 2 * (XS + 1))


def test_parameters_are_found_in_classes_helpers_and_slots():
    @dataclasses.dataclass(slots=True)
    class Part:
        weight: object

    class Model:
        scale, unused = tensor.parameter(XS), tensor.parameter(XS)

        def __init__(self):
            self.part = Part(tensor.parameter(XS))

        def helper(self, x):
            return x * SHARED

        @graph.module
        def run(self, x):
            return self.helper(x) * self.scale * self.part.weight

    model = Model()
    assert set(model.run.parameters()) == {model.part.weight, Model.scale, SHARED}


def test_a_layer_within_a_module_takes_each_calls_activation():
    run = graph.module(lambda name: op.mlp(5, [4], 2, name, seed=0)(XS))
    for name in ("relu", "tanh"):
        close(run(name), op.mlp(5, [4], 2, name, seed=0)(XS))


def test_a_gradient_that_was_once_zero_is_still_rescued():
    w, scaler = tensor.parameter(np.ones(4, np.float16)), numerics.LossScaler()
    for factor in (0.0, 0.0, 1e-13):
        found = scaler.backward((w.astype("fp32") * factor).sum(), w)
        np.testing.assert_allclose(found, np.full(4, factor), rtol=1e-2)


def test_a_branch_on_a_symbolic_size_is_refused():
    branching = graph.module(lambda x: x * 2 if x.shape[0] != 1 else x)
    with pytest.raises(TesseraError, match="whether B equals 1"):
        tessera.compile(branching, (op.tensor(("B",)),))


def test_tracing_leaves_a_replaced_attribute_as_it_was():
    class Counter:
        def __init__(self):
            self.total = tensor.zeros(5)

        @graph.module
        def add(self, x):
            self.total = self.total + x
            return self.total

    counter = Counter()
    counter.add(XS)
    with pytest.raises(TesseraError, match="also replaces"):
        tessera.compile(counter.add)
    close(counter.add(XS), 2 * XS)


def _in_a_tuple(state, x):
    state.pair = (state.pair[0] + x, None)
    return state.pair[0]


def _from_none(state, x):
    state.last = x if state.last is None else state.last + x
    return state.last


def _in_a_list(state, x):
    state.seen.append(x)
    return sum(state.seen)


def _without_an_input(state, x):
    state.scale = state.scale * 2
    return x * state.scale


def _as_a_counter(state, x):
    state.steps += 1
    return x * (state.steps > 100)


def _in_a_generator(state, x):
    return x + state.random.random(5, np.float32)


@pytest.mark.parametrize(
    "step", [_in_a_tuple, _from_none, _in_a_list, _without_an_input, _as_a_counter, _in_a_generator]
)
def test_state_that_compiled_code_would_lose_is_refused(step):
    state = types.SimpleNamespace(pair=(tensor.zeros(5), None), last=None, seen=[], steps=0)
    state.scale, state.random = tensor.ones(5), np.random.default_rng(0)
    before = dict(vars(state))
    with pytest.raises(TesseraError, match=r"E_EXPORT_FAILED.*compiled code cannot"):
        tessera.compile(graph.module(lambda x: step(state, x)), (XS,))
    assert all(vars(state)[name] is held for name, held in before.items())
    assert not state.seen


def test_what_a_first_call_makes_or_notes_does_not_stop_compiling():
    notes = {"seen": []}

    @graph.training_step
    def step(x):
        if "table" not in notes:
            notes["table"] = op.abs(tensor.from_numpy(-XS))
        w = tensor.parameter(XS)
        w += x * notes["table"]
        notes["seen"].append(w)
        notes["last"] = w * x
        return w

    compiled = tessera.compile(step, (XS,))
    assert "last" not in notes
    close([compiled(XS), compiled(XS)], [XS + XS**2, XS + 2 * XS**2])
    close(step(XS), XS + XS**2)


def test_a_large_batch_keeps_its_history_and_a_loss_is_computed_with_its_gradients():
    w = tensor.parameter(np.zeros((512, 1), np.float32))
    loss = (np.ones((9000, 512), np.float32) @ w).sum()
    close(graph.backward(loss, w), np.full((512, 1), 9000))
    assert loss._node.value() is not None


def test_graph_queries_take_a_layer_and_a_batch_that_is_a_dict():
    model = op.mlp(5, [4], 2)
    assert "matmul" in str(model.inspect("graph"))
    close(tessera.compile(model)(XS[None]), model(XS[None]))
    step = graph.training_step(lambda batch: model(batch["input"]).sum())
    assert "matmul" in graph.trace(step, {"input": XS[None]})


def test_numbers_adapt_as_numpys_do():
    grid = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    one = np.array(1)
    for key in (one, (slice(None), one), (0, ..., one), (0, (0, 1)), (one, slice(None), [0, 2])):
        np.testing.assert_array_equal(tensor.from_numpy(grid)[key].numpy(), grid[key], strict=True)
    assert (tensor.from_numpy(np.float16([0.1])) == 0.1).all()
    close(tensor.from_numpy([2]) ** -9, [2.0**-9])
