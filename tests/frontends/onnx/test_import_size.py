"""What the importer leaves out: repeated nodes, and checks that cannot fail."""

from collections import Counter

import numpy as np
import pytest

import tessera_tvm as tessera
from tessera_tvm.errors import TesseraError
from tessera_tvm.frontends.onnx import converters, registry
from tessera_tvm.frontends.onnx.importer import import_onnx
from tessera_tvm.ir.graph import all_values, op_name
from tests.frontends.onnx.kit import compare, f32, i64, model_of, noise

CONSTANTS = {"zero": i64(0), "one": i64(1), "first": i64([0]), "second": i64([1])}
ROWS = [{"x": noise(rows, 4)} for rows in (1, 3)]


def operators(model):
    return Counter(map(op_name, all_values(import_onnx(model).module)))


def test_arithmetic_on_shapes_is_converted_once_for_all_layers(monkeypatch):
    layer = """
        s{n} = Shape(x{n})  i{n} = Constant<value_ints=[0]>()  rows{n} = Gather(s{n}, i{n})
        c{n} = Constant<value_ints=[4]>()  t{n} = Concat<axis=0>(rows{n}, c{n})
        r{n} = Reshape(x{n}, t{n})  x{m} = Tanh(r{n})
    """
    nodes = "x0 = Neg(x)" + "".join(layer.format(n=n, m=n + 1) for n in range(5))
    converted, convert = Counter(), registry.Converter.__call__

    def counting(self, node, *arguments):
        converted[node.operator] += 1
        return convert(self, node, *arguments)

    monkeypatch.setattr(registry.Converter, "__call__", counting)
    import_onnx(model_of(nodes, *ROWS))
    assert [converted[name] for name in ("Constant", "Gather", "Concat", "Tanh")] == [2, 1, 1, 5]


def test_equal_random_nodes_draw_different_numbers():
    model = model_of("a = RandomUniformLike(x)  b = RandomUniformLike(x)", ROWS[1])
    a, b = tessera.compile(model)(**ROWS[1])
    assert (a != b).all()


def test_a_users_converter_sees_every_node(monkeypatch):
    monkeypatch.setitem(registry._CONVERTERS, ("", "Relu"), [])
    seen = []

    @tessera.converts("Relu")
    def relu(x, *, node):
        seen.extend(node.outputs)
        return x

    import_onnx(model_of("a = Relu(x)  b = Relu(x)", *ROWS))
    assert seen == ["a", "b"]


def test_a_check_spares_those_that_follow_from_it():
    nodes = """
        a = Conv(x, w)  b = Conv<pads=[1, 1]>(a, w)
        s = Shape<start=2>(b)  last = Sub(s, second)  y = Slice(b, last, s, third)
    """
    feeds = [{"x": noise(1, 2, length)} for length in (3, 6)]
    model = model_of(nodes, *feeds, w=noise(2, 2, 3), third=i64([2]), **CONSTANTS)
    assert operators(model)["tessera.check"] == 1
    with pytest.raises(TesseraError, match="smaller than the kernel"):
        compare(model, *feeds)(x=noise(1, 2, 2))


def test_a_check_in_a_branch_holds_only_there():
    nodes = """
        a = If(flag) <
            then_branch = yes () => (p) { c = Conv(x, w)  p = ReduceSum(c) },
            else_branch = no () => (q) { q = ReduceSum(x) }>
        b = Conv(x, w)
    """
    feeds = [{"x": noise(1, 2, length), "flag": np.array(False)} for length in (3, 6)]
    model = model_of(nodes, *feeds, w=noise(2, 2, 3))
    assert operators(model)["tessera.check"] == 2


def test_sizes_that_are_equal_as_polynomials_need_no_check():
    nodes = """
        n = Shape<end=1>(x)  m = Add(n, second)  t = Concat<axis=0>(n, m)  a = Expand(one, t)
        square = Mul(n, n)  total = Add(square, n)  y = Reshape(a, total)
    """
    assert not operators(model_of(nodes, *ROWS, **CONSTANTS))["tessera.check"]


def test_indices_that_cannot_be_out_of_range_are_not_checked():
    nodes = """
        s = Shape(x)  n = Gather(s, zero)  steps = Range(zero, n, one)  a = Gather(x, steps)
        end = Unsqueeze(n, first)  some = Slice(order, first, end)  b = Gather<axis=1>(x, some)
        mask = Greater(x, half)  found = NonZero(mask)  places = Transpose(found)
        picked = GatherND(x, places)  negated = Neg(picked)
        again = NonZero(mask)  same = Transpose(again)  c = ScatterND(x, same, negated)
    """
    model = model_of(nodes, *ROWS, order=i64([3, 0, 2]), half=f32(0.5), **CONSTANTS)
    counts = operators(model)
    assert (counts["tessera.check"], counts["tessera.set_bits"]) == (0, 1)
    compare(model, *ROWS)


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Shape(x)  n = Gather(s, zero)  i = Range(zero, n, one)  y = Gather<axis=1>(x, i)",
        "end = Shape<end=1>(x)  i = Slice(order, first, end)  y = Gather<axis=1>(x, i)",
        "t = Transpose(x)  found = NonZero(x)  i = Transpose(found)  y = GatherND(t, i)",
    ],
)
def test_indices_that_may_be_out_of_range_are_checked(nodes):
    model = model_of(nodes, *ROWS, order=i64([3, 0, 2, 1, 4]), **CONSTANTS)
    with pytest.raises(TesseraError, match="index 4 is out of range"):
        tessera.compile(model)(x=noise(5, 4))


def test_the_largest_constant_index_is_checked():
    model = model_of("y = Gather(x, far)", *ROWS, far=i64([2**63 - 1]))
    assert operators(model)["tessera.check"] == 1


def assignment(rows, feeds):
    """Builds `x[rows, k] = u`, as PyTorch's exporter writes it."""
    nodes = f"""
        s = Shape(x)  n = Gather(s, zero)  {rows}  column = Unsqueeze(rows, second)
        both = Add(column, k)  grid = Shape(both)  i = Expand(column, grid)  j = Expand(k, grid)
        p = Unsqueeze(i, last)  q = Unsqueeze(j, last)  places = Concat<axis=-1>(p, q)
        y = ScatterND(x, places, u)
    """
    return model_of(nodes, *feeds, last=i64([-1]), back=i64(-1), **CONSTANTS)


ASSIGNED = [
    {"x": noise(rows, 4, 2), "k": i64([k]), "u": noise(rows, 1, 2)}
    for rows, k in ((3, 1), (1, -1), (0, 9))
]


def test_an_assignment_to_a_slice_is_no_scatter():
    model = assignment("rows = Range(zero, n, one)", ASSIGNED)
    assert not operators(model)["tessera.scatter"]
    with pytest.raises(TesseraError, match="index 4 is out of range"):
        compare(model, *ASSIGNED)(**ASSIGNED[0] | {"k": i64([4])})
    assert not operators(assignment("rows = Range(zero, n, one)", ASSIGNED[:1]))["tessera.scatter"]


def test_an_assignment_in_another_order_stays_a_scatter():
    backwards = "top = Sub(n, one)  rows = Range(top, back, back)"
    for feeds in (ASSIGNED, ASSIGNED[:1]):
        assert operators(assignment(backwards, feeds))["tessera.scatter"]


def test_each_operator_has_its_converters_in_one_file():
    converters.import_all()
    assert all(len({x.module for x in each}) == 1 for each in registry._BUILT_IN.values())
