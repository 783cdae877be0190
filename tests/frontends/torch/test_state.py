"""What a model keeps between calls, wherever it keeps it, and what compiling leaves behind."""

import collections
import copy
import functools
import itertools
import math
import random
import threading
import types
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import tessera_tvm as tessera
from tessera_tvm.errors import ExportError, LaunchError
from tests.frontends.torch.kit import check, contents, noise

ROWS = ({0: Dim("rows")},)


class Net(nn.Module):
    """A module with these attributes, whose forward is `step(self, x)`."""

    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            (self.register_buffer if name in buffers else self.__setattr__)(name, value)
        self.eval()

    def forward(self, x):
        return self.step(self, x)


def over_calls(net, rows=(2,) * 6, shapes=None):
    before = contents(net)
    model = check(net, *[(noise(n, 3) + i,) for i, n in enumerate(rows)], dynamic_shapes=shapes)
    assert contents(net) == before
    return model


def everywhere(self, x):
    self.pair = (self.pair[1], self.pair[0] + x)
    self.items[0] = self.items[0] * 0.5 + x
    self.items[1].add_(1)
    self.table["total"] += x.sum()
    self.helper.last, last = x * 2, self.helper.last
    self.calls += 1
    self.decay *= 0.9
    self.average.data = self.average.data * 0.9 + x[0]
    held = self.pair[0] + self.items[0] + self.items[1] + self.table["total"] + last
    return held * self.decay + self.calls + self.average


def test_tensors_and_numbers_last_wherever_they_are():
    net = Net(
        everywhere,
        pair=(noise(2, 3), torch.ones(2, 3)),
        items=[torch.zeros(2, 3), torch.zeros(3)],
        table={"total": torch.zeros(())},
        helper=types.SimpleNamespace(last=torch.zeros(2, 3)),
        average=nn.Parameter(torch.ones(3)),
        calls=-2,
        decay=1.0,
    )
    model = over_calls(net)
    assert "model.stage" not in [model.signature.inputs[n].name for n, _ in model.signature.state]


def test_closures_defaults_and_modules_behind_a_lambda():
    def make():
        total, net = 0, Net(lambda self, x: self.sum.add_(x) * 1, ["sum"], sum=torch.zeros(3))

        def step(x, scale, seen=torch.zeros(3)):  # noqa: B008
            nonlocal total
            total = total + x
            return net(x) + total + seen.add_(1) * scale.mul_(2)

        return functools.partial(step, scale=torch.ones(3)), net

    (ours, net), (eager, _), x = make(), make(), noise(3)
    model = tessera.compile(lambda x: ours(x), (x,))
    for _ in range(4):
        torch.testing.assert_close(model(x), eager(x))
    assert net.sum.tolist() == [0, 0, 0]
    torch.testing.assert_close(ours(x), make()[0](x))


def previous(self, x):
    change, self.last = x if self.last is None else x - self.last, x * 1
    return change


def window(self, x):
    self.recent.append(x * 2)
    return torch.stack(list(self.recent)).mean(0)


def every_third(self, x):
    self.calls += 1
    if self.calls % 3 == 0:
        self.kept = x + 1
    return x * self.kept


def in_turn(self, x):
    self.turn = (self.turn + 1) % 3
    return self.layers[self.turn](x)


@pytest.mark.parametrize(
    "net",
    [
        Net(previous, last=None),
        Net(window, recent=collections.deque(maxlen=3)),
        Net(every_third, calls=0, kept=torch.ones(2, 3)),
        Net(in_turn, turn=0, layers=nn.ModuleList([nn.ReLU(), nn.Tanh(), nn.Linear(3, 3)])),
    ],
    ids=lambda net: net.step.__name__,
)
def test_state_that_decides_what_the_next_call_does(net):
    over_calls(net, (2,) * 8)


def growing(self, x):
    self.past = torch.cat([self.past, x])[-7:]
    self.position += x.shape[0]
    return self.past.sum(0) + x * self.position


def test_state_that_changes_its_shape_is_saved_and_copied(tmp_path):
    net = Net(growing, ["past"], past=torch.zeros(0, 3), position=0)
    over_calls(net, (2, 1, 3, 1, 4, 2), ROWS).save(tmp_path / "model.tessera")
    model = tessera.load(tmp_path / "model.tessera")
    for rows in (1, 4, 5):
        model = copy.deepcopy(model)
        torch.testing.assert_close(model(noise(rows, 3)), net(noise(rows, 3)))


def rotary(self, x):
    if x.shape[0] > self.length:
        self.length = x.shape[0]
        self.register_buffer("table", torch.arange(self.length)[:, None] / self.length)
    return x * self.table[: x.shape[0]]


def test_a_table_that_is_made_again_for_a_longer_input():
    net = Net(rotary, ["table"], table=torch.ones(4, 1), length=4)
    over_calls(net, (3, 6, 2, 1, 9, 7), ROWS)
    assert not over_calls(net, (6, 6)).signature.state


def only_writes(self, x):
    if self.table is None:
        self.table = torch.arange(3.0).cos()
    self.calls += 1
    self.last = x
    self.history.append(x.mean())
    if len(self.history) > 100:
        self.history.pop(0)
    self.label = f"call {self.calls}"
    return x if random.random() < 0.1 and self.training else x * self.table


def test_caches_and_logs_are_not_state():
    net = Net(only_writes, table=None, calls=0, last=None, history=[], label="")
    drawn = random.getstate()
    assert not tessera.import_model(net, (noise(2, 3),)).signature.state
    assert random.getstate() == drawn
    assert not over_calls(net, (2, 1, 3), ROWS).signature.state


def test_a_tensor_with_two_names_is_one():
    def step(self, x):
        self.first.add_(x[0])
        return x * self.second + self.listed[0]

    total = torch.zeros(3)
    over_calls(Net(step, ["first", "second"], first=total, second=total, listed=[total]))


def test_an_exported_buffer_with_two_names_is_one():
    layer, x = (
        Net(lambda self, x: self.total.add_(x) * 2, ["total"], total=torch.zeros(3)),
        noise(3),
    )
    model = tessera.compile(torch.export.export(nn.Sequential(layer, layer), (x,)))
    for _ in range(3):
        torch.testing.assert_close(model(x), layer(layer(x)))


def test_counters_act_as_python_numbers_do():
    def step(self, x):
        self.calls += 1
        self.count += 1
        self.turn = 1 - self.turn
        print(f"call {self.calls:3d} with {x.shape}")
        scale = math.sqrt(self.calls) if isinstance(self.calls, int) else 0
        return x * scale + self.count.item() + {"turn 1": 5}.get(f"turn {self.turn}", 0)

    over_calls(Net(step, calls=0, count=torch.tensor(0), turn=0))


def test_a_thread_local_a_tensors_attribute_and_a_class_counter():
    def make():
        class Counted(Net):
            calls = 0

        def step(self, x):
            Counted.calls += 1
            self.local.total, self.scale.last = self.local.total + x, self.scale.last - x
            return self.local.total * Counted.calls + self.scale.last * len(self.scale.data)

        net = Counted(step, local=threading.local(), scale=torch.ones(3))
        net.local.total, net.scale.last = torch.zeros(3), torch.ones(3)
        return net

    net, eager, x = make(), make(), noise(3)
    model = tessera.compile(net, (x,))
    torch.testing.assert_close([model(x) for _ in range(3)], [eager(x) for _ in range(3)])
    torch.testing.assert_close(net(x), make()(x))


def test_a_counter_is_refused_before_it_wraps_round():
    def step(self, x):
        self.seed = (self.seed * 2**50 + 1) % 1000003
        return x * (self.seed % 7)

    model = over_calls(Net(step, seed=1), (2,))
    with pytest.raises(tessera.errors.RuntimeError, match="computing seed passes"):
        model(noise(2, 3))


def test_a_dict_must_keep_its_order_only_if_the_model_goes_through_it():
    table = {"a": torch.ones(1), "b": torch.zeros(1)}
    turned = dict(reversed(table.items()))
    check(lambda x: x["a"] - x["b"], (table,), (turned,))
    with pytest.raises(LaunchError, match="in that order"):
        check(lambda x: torch.cat(list(x.values())), (table,), (turned,))


def reads_its_log(self, x):
    self.log.append(x)
    return x * 2 if len(self.log) > 100 else x


def writes_to_its_input(self, x):
    self.total = x if self.total is None else self.total.add_(x)
    return self.total * 1


def counts_in_numpy(self, x):
    self.count[0] += 1
    return x * float(self.count[0])


def seeds(self, x):
    torch.manual_seed(1)
    return x + torch.rand(3)


WHOLE = torch.zeros(4, 3)


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (Net(reads_its_log, log=[]), "changes log at every call"),
        (Net(counts_in_numpy, count=np.zeros(1)), "changes count at every call"),
        (Net(writes_to_its_input, total=None), "total, which shares memory"),
        (Net(lambda self, x: self.a.add_(1)[0] + self.b, a=WHOLE, b=WHOLE[1]), "shares memory"),
        (Net(lambda self, x: x * next(self.steps), steps=itertools.count()), "iterator steps"),
        (Net(lambda self, x: x * random.random()), "random number"),
        (Net(lambda self, x: x * self.draw(0, 1), draw=random.gauss), "random number"),
        (Net(lambda self, x: x if random.random() < 0.01 else -x), "random number"),
        (Net(seeds), "seeds PyTorch's generator"),
    ],
)
def test_state_that_cannot_be_kept_is_refused_and_left_alone(net, message):
    before, generator = contents(net), torch.get_rng_state()
    with pytest.raises(ExportError, match=message):
        tessera.import_model(net, (noise(2, 3),))
    assert contents(net) == before and torch.equal(torch.get_rng_state(), generator)


@dataclass
class Memory:
    total: torch.Tensor
    last: torch.Tensor | None = None


def test_a_failed_compile_leaves_the_objects_and_pytorch_as_they_were():
    def step(self, memory):
        self.total.add_(1)
        self.listed.append(memory.total * 2)
        self.inner.weight = nn.Parameter(memory.total * 1)
        self.inner.bias.requires_grad_(False)
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        torch.set_float32_matmul_precision("medium")
        return memory.total if memory.total.sum() > 0 else -memory.total

    net = Net(step, ["total"], total=torch.zeros(3), listed=[], inner=nn.Linear(3, 3))
    before = contents(net)
    with pytest.raises(ExportError, match="data-dependent"):
        tessera.import_model(lambda memory: net(memory), (Memory(noise(3)),))
    assert contents(net) == before and net.inner.bias.requires_grad
    assert torch.get_default_dtype() == torch.float32 and torch.is_grad_enabled()
    assert torch.get_float32_matmul_precision() == "highest"
    assert Memory not in pytree.SUPPORTED_NODES


def test_containers_among_the_arguments_are_updated(tmp_path):
    def step(x, table, memory):
        table["recent"].append(table["recent"].pop(0) + x)
        table["total"] = table["total"] + table["recent"][0]
        memory.total, memory.last = memory.total * 2 + x, memory.total
        return table["total"]

    def arguments():
        table = {"recent": [noise(3), torch.ones(3)], "total": torch.zeros(3)}
        return table, Memory(torch.ones(3), torch.zeros(3))

    x, ours, theirs = noise(3), arguments(), arguments()
    tessera.compile(step, (x, *ours)).save(tmp_path / "model.tessera")
    model, recent, second = tessera.load(tmp_path / "model.tessera"), *(ours[0]["recent"],) * 2
    for _ in range(3):
        second = recent[1]
        torch.testing.assert_close(model(x, *ours), step(x, *theirs))
        torch.testing.assert_close((ours[0], vars(ours[1])), (theirs[0], vars(theirs[1])))
        assert ours[0]["recent"] is recent and recent[0] is second
    with pytest.raises(LaunchError, match="tuple, which cannot be changed"):
        model(x, ours[0] | {"recent": tuple(recent)}, ours[1])
