"""Through torch.compile, weights are folded, and yet never stale."""

import copy
import ctypes
import gc
import io
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tessera_tvm import errors
from tessera_tvm.integrations.dynamo import weight_hashes
from tests.marks import with_slow

X = torch.linspace(-1, 1, 160).reshape(2, 80)

pytestmark = pytest.mark.usefixtures("compiles")


def layer():
    return nn.Linear(80, 80)


def compiled(model):
    return torch.compile(model, backend="tessera", options={"opt_level": 1})


def check(fast, model, x=X):
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))


def inputs_of(model):
    return len(model.signature.inputs)


def step(model):
    model.weight.grad = torch.ones_like(model.weight)
    torch.optim.Adam([model.weight], lr=0.1, fused=True).step()


def through_numpy(model):
    model.weight.detach().numpy()[3, 5] += 1


CHANGES = {
    "in place": lambda m: m.weight.detach().mul_(2),
    "optimizer": step,
    "load_state_dict": lambda m: m.load_state_dict(layer().state_dict()),
    "data assigned": lambda m: setattr(m.weight, "data", torch.randn(80, 80)),
    "data transposed": lambda m: setattr(m.weight, "data", m.weight.data.t()),
    "data in place": lambda m: m.weight.data[7].mul_(2),
    "numpy": through_numpy,
    "replaced": lambda m: setattr(m, "weight", nn.Parameter(torch.randn(80, 80) / 9)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen(change, compiles):
    model = layer()
    fast = compiled(model)
    check(fast, model)
    change(model)
    check(fast, model)
    assert [inputs_of(x) for x in compiles] == [1, 1]


def test_reading_weights_compiles_nothing(compiles):
    model = layer()
    state, history = model.state_dict(), model(X)
    address, fast = model.weight.data_ptr(), compiled(model)
    check(fast, model)
    torch.save(state, io.BytesIO())
    assert model.weight.detach().numpy().any() and history.grad_fn
    check(fast, model)
    check(compiled(twin := copy.deepcopy(model)), twin)
    assert [inputs_of(x) for x in compiles] == [1]
    assert model.weight.data_ptr() == address


def test_a_write_through_an_earlier_pointer_or_before_a_lazy_clone():
    model = layer()
    pointer, fast = model.weight.data_ptr(), compiled(model)
    check(fast, model)
    ctypes.memset(pointer + 400, 0, 40)
    check(fast, model)
    model.weight.data.add_(1)
    torch._lazy_clone(model.weight.detach())
    check(fast, model)


def test_every_part_of_a_large_or_strided_tensor_is_hashed():
    whole = torch.zeros(1200, 1000)
    tensors = {0: whole.t()[1:], 1: whole[0, :9]}
    seen = {tuple(weight_hashes.of(tensors, threads).items()) for threads in (1, 3)}
    assert len(seen) == 1
    for place in ((0, 1), (600, 500), (-1, -1)):
        whole[place] = 1
        seen.add(tuple(weight_hashes.of(tensors, 3).items()))
    assert len(seen) == 4


def test_frozen_weights_are_read_only_after_a_tracked_change(compiles, monkeypatch):
    models, options = [layer(), layer()], {"opt_level": 1, "freezing": True}
    fast = [torch.compile(x, backend="tessera", options=options) for x in models]
    for pair in zip(fast, models, strict=True):
        check(*pair)
    with monkeypatch.context() as patch:
        patch.delattr(weight_hashes, "of")
        check(fast[0], models[0])
    models[0].load_state_dict(models[1].state_dict())
    check(fast[0], models[0])
    assert [inputs_of(x) for x in compiles] == [1, 1]


def test_every_instance_is_quantized(compiles):
    for model in [layer() for _ in range(3)]:
        fast = torch.compile(model, backend="tessera", options={"precision": "int8-weights"})
        assert 1e-5 < (fast(X) - model(X)).abs().max() < 0.02
    assert [inputs_of(x) for x in compiles] == [1, 1, 1]


def test_weights_that_dynamo_keeps_in_its_graph(compiles):
    model = layer()
    with torch._dynamo.config.patch(install_free_tensors=True):
        check(fast := compiled(model), model)
        model.weight.data.mul_(2)
        check(fast, model)
    assert [inputs_of(x) for x in compiles] == [1, 1]


def test_a_tensor_with_a_static_address_is_read_and_written():
    total = torch.zeros(2, 80)
    torch._dynamo.mark_static_address(total, guard=True)
    fast = compiled(lambda x: total.add_(x) * 2)
    torch.testing.assert_close(fast(X), X * 2)
    total.data.mul_(3)
    torch.testing.assert_close(fast(X), X * 8)
    torch.testing.assert_close(total, X * 4)
    total.data = torch.zeros(80, 2).t()
    with pytest.raises(errors.LaunchError, match="another shape, layout"):
        fast(X)


def test_a_tensor_that_is_hidden_from_dynamo():
    hidden = torch.randn(80, 80) / 9
    read = torch._dynamo.nonstrict_trace(lambda x: x @ hidden)
    fast = compiled(lambda x: read(x) + 1)
    for change in (torch.clone, torch.neg_, torch.t):
        hidden.data = change(hidden.data)
        torch.testing.assert_close(fast(X), X @ hidden + 1)
    write = torch._dynamo.nonstrict_trace(lambda x: hidden.add_(x[0]) + 1)
    with pytest.raises(errors.TesseraError):
        compiled(lambda x: write(x) + 1)(X)


def test_a_weight_whose_memory_was_freed_is_refused():
    model = layer()
    check(fast := compiled(model), model)
    model.weight.untyped_storage().resize_(0)
    with torch.no_grad(), pytest.raises(errors.LaunchError, match="has been freed"):
        fast(X)


def test_an_embedding_is_an_input(compiles):
    model, ids = nn.Sequential(nn.Embedding(9, 80), layer()), torch.tensor([2, 7])
    check(fast := compiled(model), model, ids)
    model[0].weight.data.neg_()
    check(fast, model, ids)
    assert [inputs_of(x) for x in compiles] == [2]


@pytest.mark.parametrize("lend", [torch.Tensor.numpy, np.from_dlpack])
@pytest.mark.parametrize("early", with_slow([True, False], False))
def test_an_array_that_outlives_a_call(lend, early):
    model = layer()
    fast = compiled(model)
    if not early:
        check(fast, model)
    arrays = [lend(x.detach()) for x in model.parameters()]
    for array in arrays:
        check(fast, model)
        array += 0.25
    check(fast, model)


def test_weights_stay_in_the_users_memmap(tmp_path):
    np.ones((80, 80), np.float32).tofile(tmp_path / "weights")
    model, array = layer(), np.memmap(tmp_path / "weights", np.float32, "c", shape=(80, 80))
    model.weight.data = torch.from_numpy(array)
    check(fast := compiled(model), model)
    array[2] = 3
    assert model.weight[2, 0] == 3
    check(fast, model)


def test_weights_mapped_from_a_file_are_folded(tmp_path, compiles):
    model = layer()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    state = torch.load(tmp_path / "weights.pt", mmap=True)
    model.load_state_dict(state, assign=True)
    check(fast := compiled(model), model)
    state["weight"].mul_(2)
    assert torch.equal(model.weight, state["weight"])
    check(fast, model)
    assert [inputs_of(x) for x in compiles] == [1, 1]


def test_instances_take_turns(compiles):
    models = [layer() for _ in range(4)]
    for model in models * 2:
        check(compiled(model), model)
    assert [inputs_of(x) for x in compiles] == [1, 1, 3]


def test_one_graph_does_not_hide_a_change_from_another():
    class Twice(nn.Linear):
        def forward(self, x):
            x = x @ self.weight
            torch._dynamo.graph_break()
            return x @ self.weight.T

    model = Twice(80, 80)
    fast = compiled(model)
    for _ in range(2):
        check(fast, model)
    model.weight.data.mul_(0.5)
    check(fast, model)


def test_changing_weights_become_inputs_until_they_stop_changing(compiles):
    model = layer()
    fast = compiled(model)
    for _ in range(150):
        model.weight.data.mul_(-0.99)
        check(fast, model)
    assert [inputs_of(x) for x in compiles] == [1, 1, 2]  # the bias stays folded
    for _ in range(400):
        check(fast, model)
    assert [inputs_of(x) for x in compiles] == [1, 1, 2, 1]
    model.weight.data.add_(0.1)
    check(fast, model)
    assert len(compiles) == 4


def test_buffers_that_the_model_writes(compiles):
    model = nn.Sequential(layer(), nn.BatchNorm1d(80))
    eager, fast = copy.deepcopy(model), compiled(model)
    for _ in range(3):
        x = torch.randn(16, 80)
        torch.testing.assert_close(fast(x), eager(x))
        torch.testing.assert_close(model.state_dict(), eager.state_dict())
        for each in model, eager:
            each[1].running_mean.data += 1
    assert [inputs_of(x) for x in compiles] == [4]


def test_compiled_weights_go_with_the_model(compiles):
    model = layer()
    check(compiled(model), model)
    code = weakref.ref(compiles.pop())
    del model
    gc.collect()
    assert code() is None
