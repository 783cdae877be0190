import numpy as np
import pytest
from tvm.relax import op as R
from tvm.script import ir as I
from tvm.script import relax as script

import tessera_tvm as tessera
from tessera_tvm.frontends.ops import indexing, shapes, sorting
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir import control
from tessera_tvm.ir.builder import constant
from tests.relax_kit import fired, noise, program_of

FLAG, COUNT = ((), "bool"), ((), "int64")


def counted(limit, state, step):
    """Apply `step(i, *state) -> (state, outputs)` `limit` times."""

    def body(values):
        after, outputs = step(*values)
        following = P.add(values[0], 1)
        return P.lt(following, limit), [following, *after], outputs

    (_, *last), stacked = control.loop(P.gt(limit, 0), [P.cast(0, "int64"), *state], body)
    return [*last, *stacked]


@pytest.mark.parametrize("opt_level", [0, 2])
def test_branches_may_differ_in_size(opt_level):
    def model(flag, x):
        same, sized = control.cond(
            flag, lambda: [x, sorting.true_positions(P.gt(x, 0))], lambda: [x * x, shapes.iota(2)]
        )
        return same, P.add(sized, 1)

    compiled = tessera.compile(program_of(model, FLAG, (("n",), "float32")), opt_level=opt_level)
    for x in map(noise, (9, 0, 40)):
        np.testing.assert_equal(compiled(True, x), (x, np.flatnonzero(x > 0) + 1))
        np.testing.assert_equal(compiled(False, x), (x * x, np.array([1, 2])))


def test_only_the_branch_taken_is_checked():
    def model(flag, x, index):
        return control.cond(flag, lambda: [indexing.take(x, index, 0)], lambda: [R.sum(x)])

    x = np.float32([1, 2, 4])
    compiled = tessera.compile(program_of(model, FLAG, x, COUNT))
    assert compiled(False, x, 9) == (7,)
    with pytest.raises(tessera.errors.RuntimeError, match="index 9 is out of range"):
        compiled(True, x, 9)
    assert compiled(True, x, 1) == (2,)


def test_a_loop_grows_its_state_and_stacks_its_outputs():
    def model(limit, x):
        def step(i, rows, total):
            return [shapes.concat([rows, x], 0), P.add(total, R.sum(rows))], [total, P.mul(x, i)]

        return counted(limit, [x, P.cast(0, "float32")], step)

    compiled = tessera.compile(program_of(model, COUNT, (("n", 2), "float32")))
    for limit, x in [(5, np.ones((3, 2), "f4")), (0, np.ones((1, 2), "f4"))]:
        totals = np.cumsum(np.arange(limit + 1) * x.size)
        scaled = np.arange(limit)[:, None, None] * x
        expected = np.tile(x, (limit + 1, 1)), totals[-1], totals[:-1], scaled
        np.testing.assert_equal(compiled(limit, x), expected)


def test_nested_bodies_pack_the_weights_that_they_read():
    w, x = noise(24, 24) / 5, noise(3, 24)

    def model(limit, x):
        weight = R.permute_dims(constant(w))

        def step(i, h):
            odd = P.eq(P.floor_mod(i, 2), 1)
            return control.cond(odd, lambda: [R.tanh(R.matmul(h, weight))], lambda: [h + x]), []

        return counted(limit, [x], step)

    program, expected = program_of(model, COUNT, x), x
    for _ in range(3):
        expected = np.tanh((expected + x) @ w.T)
    np.testing.assert_allclose(tessera.compile(program)(6, x)[0], expected, atol=1e-5)
    assert fired(program)["pack_matmul"] == 1
    assert "tessera.pack(" not in program.lower("schedule")


def test_a_million_iterations_run_in_flat_memory():
    x = np.zeros(4096, "int64")  # 32 GB, were each state kept
    program = program_of(lambda n, x: counted(n, [x], lambda i, y: ([P.add(y, i)], [])), COUNT, x)
    np.testing.assert_array_equal(tessera.compile(program)(10**6, x)[0], sum(range(10**6)))


def test_branches_of_different_rank_are_refused():
    with pytest.raises(tessera.errors.ModelImportError, match=r"rank 1.*rank 0"):
        program_of(lambda f, x: control.cond(f, lambda: [x], lambda: [R.sum(x)]), FLAG, noise(3))


def test_a_relax_if():
    @I.ir_module
    class Module:
        @script.function
        def main(flag: script.Tensor((), "bool"), x: script.Tensor((4,), "float32")):
            if flag:  # noqa: SIM108
                y = script.add(x, x)
            else:
                y = script.multiply(x, x)
            return y

    compiled, x = tessera.compile(Module), noise(4)
    np.testing.assert_equal((compiled(True, x), compiled(False, x)), (x + x, x * x))
