"""Converters and passes emit kernels of their own through `relax.BlockBuilder.current()`."""

import numpy as np
import onnx
import pytest
import torch
from tvm import relax, te, topi
from tvm.script import tirx as T

import tessera_tvm as tessera
from tessera_tvm.errors import TesseraError
from tests.relax_kit import module_of, noise

X = noise(5, 4)
EMULATED_GPU = {"target": "cuda", "emulate": True}
ROWS = ({0: torch.export.Dim("rows")},)


def double(a):
    return te.compute(a.shape, lambda *i: a[i] * 2)


@torch.library.custom_op("kernels::split", mutates_args=())
def split(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.exp() * 2, x.exp().sum(0)


split.register_fake(lambda x: (torch.empty_like(x), x.new_empty(x.shape[1:])))


@T.prim_func(s_tir=True)
def add_one(a: T.Buffer((5, 4), "float32"), b: T.Buffer((5, 4), "float32")):
    for i, j in T.grid(5, 4):
        b[i, j] = a[i, j] + T.float32(1)


@torch.library.custom_op("kernels::add_one", mutates_args=())
def increment(x: torch.Tensor) -> torch.Tensor:
    return x + 1


increment.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def converters():
    """Registers the converters for one test, since a converter changes how models are cached."""

    @tessera.converts(split, "kernels.test::Split")
    def _(x):
        blocks = relax.BlockBuilder.current()
        return blocks.emit_te(lambda a: [double(a), topi.sum(a, 0)], relax.op.exp(x))

    @tessera.converts(increment, "kernels.test::AddOne")
    def _(x):
        blocks = relax.BlockBuilder.current()
        return blocks.emit(relax.call_tir(blocks.add_func(add_one, "add_one"), [x], x.ty))

    @tessera.converts("kernels.test::Twice")
    def _(x):
        rows = x.ty.shape[0]  # the caller's symbol, which the kernel captures

        def twice(a):
            return te.compute((a.shape[0] * 2, 4), lambda i, j: a[i % rows, j])

        return relax.BlockBuilder.current().call_te(twice, x)


def onnx_model(graph):
    return onnx.parser.parse_model(
        f'<ir_version:9, opset_import:["":18, "kernels.test":1]> {graph}'
    )


@pytest.mark.parametrize("options", [{"opt_level": 0}, {"opt_level": 1}, {}, EMULATED_GPU])
def test_a_te_kernel_with_two_results_and_a_symbolic_size(options, tmp_path):
    x = torch.from_numpy(X)
    tessera.compile(lambda x: split(x), (x,), dynamic_shapes=ROWS, **options).save(tmp_path / "m")
    model = tessera.load(tmp_path / "m")
    for given in (x, x[:3]):
        torch.testing.assert_close(model(given), split(given))
    assert relax.BlockBuilder.current() is None


def test_a_kernel_in_a_branch_keeps_its_line():
    def branching(x):
        return torch.cond(x.sum() > 0, lambda x: increment(x), lambda x: split(x)[0], (x,))

    x = torch.from_numpy(X).abs()
    model = tessera.compile(branching, (x,))
    torch.testing.assert_close(model(x), x + 1)
    torch.testing.assert_close(model(-x), (-x).exp() * 2)
    lines = model.inspect("schedule").text.splitlines()
    assert any("add_one" in line and "test_converter_kernels.py" in line for line in lines)


def test_a_kernel_of_the_wrong_size_is_placed_in_the_model():
    with pytest.raises(TesseraError, match=r"add_one declares a as float32\[5, 4\]") as caught:
        tessera.compile(lambda x: increment(x), (torch.zeros(50, 4),))
    assert "test_converter_kernels.py" in str(caught.value.where)


def test_onnx_converters_emit_kernels():
    graph = """g(float[N,4] x) => (float[M,4] y, float[4] z) {
        t = kernels.test.Twice(x)
        y, z = kernels.test.Split(t) }"""
    y, z = tessera.compile(onnx_model(graph))(X)
    np.testing.assert_allclose(y, np.exp(np.tile(X, (2, 1))) * 2, rtol=1e-6)
    np.testing.assert_allclose(z, np.exp(X).sum(0) * 2, rtol=1e-6)


def test_a_kernel_in_a_loop():
    graph = """g(int64 n, float[5,4] x) => (float[5,4] y) {
        y = Loop(n, , x) <body = b(int64 i, bool c, float[5,4] v) => (bool d, float[5,4] w) {
            d = Identity(c)
            w = kernels.test.AddOne(v) }> }"""
    model = tessera.compile(onnx_model(graph))
    np.testing.assert_allclose(model(np.array(3), X), X + 3, rtol=1e-6)


def replacing_negative(make):
    @relax.expr_functor.mutator
    class Replace(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            return make(self, call.args[0]) if call.op.name == "relax.negative" else call

    def run(function, module, context):
        return Replace(module).visit_expr(function)

    return relax.transform.function_pass(run, opt_level=0, name="Replace")


def test_a_pass_emits_kernels_and_they_are_checked():
    def make(_, x):
        blocks = relax.BlockBuilder.current()
        doubled = blocks.emit_te(double, blocks.emit_te(double, relax.op.abs(x)))
        return relax.call_tir(blocks.add_func(add_one, "add_one"), [doubled], x.ty)

    extra = [replacing_negative(make)]
    model = tessera.compile(module_of(relax.op.negative, X), extra_passes=extra)
    np.testing.assert_allclose(model(X), abs(X) * 4 + 1)
    lines = model.inspect("schedule").text.splitlines()
    assert any("double" in line and "test_converter_kernels.py" in line for line in lines)
    with pytest.raises(TesseraError, match="add_one declares a") as caught:
        tessera.compile(module_of(relax.op.negative, X[:2]), extra_passes=extra)
    assert caught.value.pass_name == "Replace"


def test_a_pass_that_loses_its_kernel_is_told_so():
    extra = replacing_negative(lambda mutator, x: mutator.builder_.call_te(double, x))
    with pytest.raises(TesseraError, match="not a TIR function of the module"):
        tessera.compile(module_of(relax.op.negative, X), extra_passes=[extra])
