"""A family that is defined here, and has two results, works with no other change."""

import dataclasses

import numpy as np
import pytest
from tvm import ir, relax
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.base.target import resolve
from tessera_tvm.ir import builder
from tessera_tvm.ir.loops import custom_kernel, load
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import as_expr, numel, tensor_type, type_shape
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.index import Index
from tessera_tvm.schedules.cpu.loops import with_loop_plan
from tessera_tvm.schedules.dispatch import family_of
from tessera_tvm.schedules.families import FAMILIES
from tessera_tvm.schedules.families.attention import fused_attention
from tessera_tvm.schedules.family import Family
from tessera_tvm.schedules.gpu.threads import with_thread_plan
from tessera_tvm.tuning.api import make_tuner
from tests.family_kit import assert_plans_match_reference
from tests.marks import with_slow
from tests.relax_kit import module_of, noise

X = noise(37, 19)
GPU = {"target": "cuda:sm_90", "emulate": True}


def _types(call):
    rows, _ = type_shape(call.args[0].ty)
    return ir.TupleType([tensor_type([rows], "float32"), tensor_type([rows], "int64")])


top1 = Operator("test_top1", _types)  # the largest element of each row, and its position


def _reference(call):
    rows, length = builder.shape(call.args[0])

    def write(loops, x, values, positions):
        with loops.range(rows, parallel=True) as row:
            loops.store(positions, as_expr(0), row)
            with (
                loops.range(length) as n,
                loops.when(load(x, row, n) > load(x, row, load(positions, row))),
            ):
                loops.store(positions, n, row)
            loops.store(values, load(x, row, load(positions, row)), row)

    return custom_kernel("top1", call.args, [([rows], "float32"), ([rows], "int64")], write)


def _emit_row(kernel, row):
    e, (x,) = kernel.e, kernel.call.args
    best, position = e.register(vec.number(-np.inf, "float32")), e.register(as_expr(0))
    with e.range(type_shape(x.ty)[1]) as n:
        value = kernel.read(x, (row, n))
        position.set(vec.select(value > best.get(), n, position.get()))
        best.set(vec.larger(value, best.get()))
    for result, register in enumerate((best, position)):
        kernel.write(Index(kernel.shapes[result], [row]), register.get(), result)


def _emit_cpu(kernel, plan):
    with kernel.e.tasks(kernel.shape[0], 1, plan.grain) as row:
        _emit_row(kernel, row)


def _emit_gpu(kernel, plan):
    with kernel.e.for_each(kernel.shape[0], plan.threads) as row:
        _emit_row(kernel, row)


TOP1 = Family(
    "top1",
    [top1.name],
    cpu=with_loop_plan(_emit_cpu),
    gpu=with_thread_plan(_emit_gpu),
    accepts=lambda call, target: type_shape(call.args[0].ty)[1] != 3,
    reference=_reference,
    parse=top1,
    flops=lambda call, shape_of: 3 * numel(shape_of(call.args[0].ty)),
)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, "top1", TOP1)


def both(x):
    results = top1(R.abs(x))
    return R.negative(results[0]), results[1]


def _check(model, x, uses_kernel):
    assert ("# plan: top1(" in model.inspect("schedule")) == uses_kernel
    values, positions = model(x)
    np.testing.assert_array_equal(values, -abs(x).max(1))
    np.testing.assert_array_equal(positions, abs(x).argmax(1))


@pytest.mark.parametrize("options", [{}, GPU], ids=["cpu", "gpu"])
def test_two_results_of_symbolic_size(options):
    model = tessera.compile(module_of(both, (("rows", "length"), "float32")), **options)
    _check(model, X, True)
    _check(model, noise(300, 2), True)


def test_the_producer_is_fused_and_the_costs_count_both_results():
    model = tessera.compile(module_of(both, X))
    _check(model, X, True)
    assert "tuple[float32[37], int64[37]] = tessera.test_top1(v0)" in model.inspect("schedule")
    kernel = model._artifact.kernels[0]
    assert (kernel.operators, int(kernel.flops)) == (("abs", "test_top1"), 4 * X.size)
    assert int(kernel.bytes) == X.nbytes + 37 * (4 + 8)


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_is_unused(used):
    model = tessera.compile(module_of(lambda x: R.add(top1(x)[used], top1(x)[used]), X))
    np.testing.assert_array_equal(model(X), 2 * (X.argmax(1) if used else X.max(1)))


def test_the_reference_runs_at_opt_level_0_and_for_a_declined_call():
    _check(tessera.compile(module_of(both, X), opt_level=0), X, False)
    _check(tessera.compile(module_of(both, noise(5, 3))), noise(5, 3), False)


def test_the_reference_runs_on_a_device_without_an_implementation(monkeypatch):
    monkeypatch.setitem(FAMILIES, "top1", dataclasses.replace(TOP1, gpu=None))
    _check(tessera.compile(module_of(both, X), **GPU), X, False)


def test_a_reference_gets_the_sanitizers_repairs(monkeypatch):
    """TVM's own argmax skips a NaN, and its `take` would read past the end."""

    def reference(call):
        (x,) = call.args
        positions = R.argmax(x, 1)
        return R.take(R.max(x, 1), positions), positions

    monkeypatch.setitem(FAMILIES, "top1", dataclasses.replace(TOP1, reference=reference))
    x = np.float32([[1, np.nan, 2], [5, 4, 3]])
    model = tessera.compile(module_of(both, x), opt_level=0)
    np.testing.assert_array_equal(model(x)[1], [1, 0])
    with pytest.raises(tessera.errors.TesseraError, match="E_ILLEGAL_ADDRESS"):
        model(np.float32([[1, 2, 3], [5, 4, 3]]))


def test_an_operator_whose_family_is_not_registered_says_so(monkeypatch):
    monkeypatch.delitem(FAMILIES, "top1")
    with pytest.raises(tessera.errors.CompileError, match="import its Family"):
        tessera.compile(module_of(both, X))


def test_tuning_builds_a_kernel_with_two_results():
    task = make_tuner(module_of(top1, X), None, None, None, False).tasks[0]
    assert task.key.op.startswith("test_top1#")
    assert len(task.build({"lanes": 1, "grain": 256}).signature.outputs) == 2


def test_edited_graph_ir_can_call_the_operator():
    listing = tessera.import_model(module_of(both, X)).lower("graph")
    edited = str(listing).replace("test_top1(v0)", "test_top1(x0, unused=1)")
    np.testing.assert_array_equal(tessera.compile(listing.edit(edited))(X)[1], X.argmax(1))


@pytest.mark.parametrize("target", with_slow(["cpu", "cuda:sm_90"], "cuda:sm_90"))
@pytest.mark.parametrize("name", with_slow(["top1", "rows", "attention"], "rows", "attention"))
def test_plans_match_the_reference(name, target):
    q = noise(1, 20, 2, 16)
    function, x = {
        "top1": (both, X),
        "rows": (R.nn.softmax, X),
        "attention": (lambda q: fused_attention(q, q, q, scale=0.25, causal=True), q),
    }[name]
    assert_plans_match_reference(name, module_of(function, x), x, target=target)


def test_a_relax_operator_is_not_taken_for_the_custom_kernel_of_the_same_name():
    assert (
        family_of(R.argsort(relax.Var("x", tensor_type([4], "float32"))), resolve("cuda:sm_90", 1))
        is None
    )
