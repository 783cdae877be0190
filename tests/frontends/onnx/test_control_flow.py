"""Branches, loops, sequences and functions."""

import numpy as np
import onnx
import pytest

import tessera_tvm as tessera
from tests.frontends.onnx.kit import check, compare, f32, i64, model_of, noise

TRUE, FALSE = np.array(True), np.array(False)


def test_branches_differ_in_size_and_only_the_taken_one_is_checked():
    check(
        """y = If(c) <then_branch = a () => (p) { p = Gather(x, far) },
                    else_branch = b () => (q) { q = Concat<axis=0>(x, x) }>""",
        {"c": TRUE, "x": noise(9)},
        {"c": FALSE, "x": noise(2)},
        far=i64([7]),
    )


def test_a_branch_on_a_static_size_may_change_the_rank():
    check(
        """n = Size(x)  c = Equal(n, one)
        y = If(c) <then_branch = a () => (p) { p = Squeeze(x) }, else_branch = b ()
            => (q) { q = Neg(x) }>""",
        {"x": noise(1)},
        one=i64(1),
    )


COUNTING = """total, trace = Loop(n, go, x) <body = b (int64 i, bool c, float[2] v)
        => (bool more, float[2] w, float[2] seen) {
    w = Add(v, one)  seen = Neg(v)  high = ReduceMax<keepdims=0>(w)  more = Less(high, limit) }>"""


def test_loops_stop_at_their_count_or_condition():
    trips = [(5, TRUE, 99), (50, TRUE, 2.5), (0, TRUE, 9), (3, FALSE, 9), (100_000, TRUE, 1e9)]
    feeds = [
        {"n": i64(n), "go": go, "x": f32([0, -1]), "limit": f32(limit)} for n, go, limit in trips
    ]
    check(COUNTING, *feeds, one=f32(1))


def test_a_short_loop_that_may_stop_early():
    feeds = [{"x": f32([0, -1]), "limit": f32(limit)} for limit in (0, 2.5, 99)]
    check(COUNTING, *feeds, one=f32(1), n=i64(4), go=TRUE)


def test_a_state_that_grows_and_outputs_sized_in_the_body():
    check(
        """all, windows = Loop(n, "", x) <body = b (int64 i, bool c, float[N] v)
            => (bool d, float[M] w, float[K] s) {
            d = Identity(c)  start = Unsqueeze(i, zero)  end = Add(start, two)
            s = Slice(v, start, end)  w = Concat<axis=0>(v, s) }>""",
        {"n": i64(4), "x": noise(3)},
        {"n": i64(1), "x": noise(2)},
        zero=i64([0]),
        two=i64([2]),
    )


def test_scan_with_axes_and_directions():
    check(
        """last, sums = Scan(first, x, x) <num_scan_inputs=2, scan_input_axes=[1,-1],
            scan_input_directions=[0,1],
            scan_output_axes=[1], scan_output_directions=[1],
            body = b (float[2] s, float[2] p, float[2] q)
                => (float[2] t, float[2] o) { t = Add(s, p)  o = Mul(t, q) }>""",
        {"x": noise(2, 5)},
        {"x": noise(2, 1)},
        first=noise(2),
    )


def test_sequences_of_static_length():
    check(
        """s = SplitToSequence<axis=1>(x, two)  t = SequenceInsert(s, x, two)
        u = SequenceErase(t, minus)
        n = SequenceLength(u)  y = SequenceAt(u, i)
        v = SequenceMap(u) <body = b (float[2,N] e) => (float[2,N] f) { f = Neg(e) }>
        z = ConcatFromSequence<axis=-1>(v)""",
        {"x": noise(2, 5), "i": i64(0)},
        {"x": noise(2, 5), "i": i64(-1)},
        two=i64(2),
        minus=i64(-1),
    )


def test_sequences_of_run_time_length():
    check(
        """none = SequenceEmpty()
        s = Loop(n, "", none) <body = b (int64 k, bool c, seq(float[2,N]) a)
            => (bool d, seq(float[2,N]) longer) {
            d = Identity(c)  end = Add(k, one)  part = Slice(x, zero, end, one)
            longer = SequenceInsert(a, part) }>
        t = SequenceInsert(s, x, i)  u = SequenceErase(t)  y = ConcatFromSequence<axis=1>(u)
        e = SequenceAt(t, i)
        columns = SplitToSequence<axis=1, keepdims=0>(x)  count = SequenceLength(columns)
        doubled = SequenceMap(columns) <body = m (float[2] p) => (float[2] q) { q = Add(p, p) }>
        z = ConcatFromSequence<axis=0, new_axis=1>(doubled)""",
        {"x": noise(2, 5), "n": i64(3), "i": i64(1)},
        {"x": noise(2, 2), "n": i64(1), "i": i64(-1)},
        zero=i64([0]),
        one=i64([1]),
    )


def test_each_iteration_draws_other_random_numbers():
    feed = {"n": i64(3)}
    model = model_of(
        """y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float[4] r) {
            d = Identity(c)  r = RandomUniform<shape=[4]>() }>""",
        feed,
    )
    assert np.unique(tessera.compile(model)(**feed)).size == 12


def test_nodes_out_of_order():
    check(
        """y = If(c) <then_branch = a () => (p) { p = Abs(late) },
            else_branch = b () => (q) { q = Neg(x) }>
        z = Add(y, late)  late = Neg(later)  later = Exp(x)""",
        {"c": TRUE, "x": noise(3)},
    )


FUNCTIONS = """<ir_version: 10, opset_import: ["": 21, "local": 1]>
main (float[N] x) => (float[N] y) { y = local.Outer<slope=0.5>(x) }
<domain: "local", opset_import: ["": 21, "local": 1]>
Outer <slope> (a) => (c) { b = local.Inner<alpha: float = @slope>(a)  c = local.Inner(b) }
<domain: "local", opset_import: ["": 21, "local": 1]>
Inner <alpha: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }"""


def test_local_functions_pass_attributes_on():
    compare(onnx.parser.parse_model(FUNCTIONS), {"x": f32([-8, 8])})


def test_a_function_that_calls_itself_is_refused():
    model = onnx.parser.parse_model(FUNCTIONS.replace("b = LeakyRelu", "b = local.Inner"))
    with pytest.raises(tessera.errors.ExportError, match="calls itself"):
        tessera.compile(model)
