"""A trace's key changes with all that the import reads, and with nothing else."""

import collections
import dataclasses
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

from tessera_tvm.frontends.torch.cache_key import is_self_contained, trace_key, with_live_classes
from tessera_tvm.frontends.torch.export import export
from tessera_tvm.frontends.torch.importer.program import import_program
from tessera_tvm.frontends.torch.settings import changed_settings
from tessera_tvm.runtime.structure import ClassName

X = torch.arange(6.0).view(2, 3)


@torch.library.custom_op("test_cache_key::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


class Net(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, value in members.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def key(function, x=X, shapes=None, **members):
    return trace_key(export(Net(function, **members).eval(), (x,), shapes))


def changed(first, second):
    return {name for name in first if first[name] != second[name]}


def scale(net, x):
    return x * net.a


def count(net, x):
    net.a += 1
    return x * net.a


def branch(net, x):
    return x.sin() if x.shape[0] > net.a else x.cos()


def body(net, x):
    return torch.cond(x.sum() > 0, lambda x: x * net.a, lambda x: x.cos(), (x,))


def last_set(value):
    return torch.cat([torch.ones(2), torch.tensor([value])])


@pytest.mark.parametrize(
    ("function", "first", "second", "part"),
    [
        (scale, 0.0, -0.0, "graph"),
        (scale, 1, 1.0, "graph"),
        (scale, 1, True, "graph"),
        (scale, 0.1, 0.1 + 2e-17, "graph"),
        (scale, last_set(0.0), last_set(-0.0), "weights"),
        (scale, nn.Parameter(last_set(1.0)), nn.Parameter(last_set(2.0)), "weights"),
        (scale, torch.ones(3), torch.ones(1, 3), "graph"),
        (count, 1, 2, "graph"),
        (count, last_set(1.0), last_set(2.0), "weights"),
        (lambda net, x: {net.a: x}, "a", "b", "graph"),
        (lambda net, x: (x, net.a), 1, 2, "graph"),
        pytest.param(body, 2.0, 3.0, "graph", marks=pytest.mark.extended),
    ],
)
def test_a_member_changes_the_key(function, first, second, part):
    before = key(function, a=first)
    assert before == key(function, a=first)
    assert part in changed(before, key(function, a=second))


def test_tying_changes_the_key():
    def both(net, x):
        return x * net.a + net.b

    a = torch.ones(3)
    assert key(both, a=a, b=a.view(3)) != key(both, a=a, b=a.clone())


@pytest.mark.parametrize("x", [X.double(), X[:1], X.T.contiguous().T])
def test_an_input_changes_the_key(x):
    assert "inputs" in changed(key(scale, a=2), key(scale, x, a=2))


def test_sizes_and_their_conditions_change_the_key():
    def dynamic(limit=4, name="n", high=9):
        return key(branch, shapes=({0: Dim(name, min=2, max=high)},), a=limit)

    keys = [dynamic(), dynamic(limit=5), dynamic(name="m"), dynamic(high=10)]
    assert keys[0] == dynamic() and len(set(map(str, keys))) == len(keys)


def test_a_moved_line_changes_the_key():
    here = key(lambda _, x: x.sin())
    assert changed(here, key(lambda _, x: x.sin())) == {"source lines"}


def test_a_setting_changes_the_key():
    before = key(scale, a=2)
    assert not changed_settings()
    with torch.backends.mkldnn.flags(False, allow_tf32=None):
        assert changed(before, key(scale, a=2)) == {"PyTorch"}
        with torch.autocast("cpu"):
            assert changed_settings().keys() == {"mkldnn", "cpu autocast"}


def test_the_users_operators_and_decompositions_have_no_key(monkeypatch):
    assert key(lambda _, x: double(x)) is None
    monkeypatch.setitem(torch._decomp.decomposition_table, torch.ops.aten.erfc.default, scale)
    assert key(scale, a=2) is None


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_the_users_composite_kernel_counts_as_a_decomposition():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("arctanh", lambda x: x, "CompositeImplicitAutograd")
        assert key(scale, a=2) is None and "user decompositions" in changed_settings()


@pytest.mark.filterwarnings("ignore:the model was exported in training mode")
def test_which_programs_are_self_contained():
    def check(function):
        return is_self_contained(export(torch.export.export(Net(function), (X,)), None, None))

    pair = collections.namedtuple("Pair", "a b")
    assert check(lambda _, x: {"a": [x.sin()], "b": x.max(0)})
    assert not check(lambda _, x: double(x))
    assert not check(lambda _, x: pair(x, x))
    assert not check(lambda _, x: torch.dropout(x, 0.5, True))


def test_a_cached_signature_gets_the_classes_of_this_trace():
    def traced():
        result = dataclasses.make_dataclass("Result", ["y"])
        return export(lambda x: [result(x.sin())], (X,), None), result

    (first, _), (second, result) = traced(), traced()
    stored = import_program(first).signature
    live = with_live_classes(stored, second)
    name = live.result.children[0].value
    assert live == stored and isinstance(name, ClassName) and name.cls is result


SCRIPT = """
import sys, torch
from tessera_tvm.frontends.torch.cache_key import trace_key
from tessera_tvm.frontends.torch.export import export

def model(x, y):
    return x.relu_() + y if x.shape[0] > x.shape[1] else x[x > 0].sum() + y

sizes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
key = trace_key(export(model, (torch.ones(3, 4), torch.ones(3, 4)), (sizes, sizes)))
assert key and "tvm" not in sys.modules
print(key)
"""


@pytest.mark.extended
def test_new_processes_get_the_same_key_without_tvm(monkeypatch):
    keys = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        keys.add(subprocess.check_output([sys.executable, "-c", SCRIPT]))
    assert len(keys) == 1
