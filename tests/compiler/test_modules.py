"""Each level is a TVM module with weights, which can be transformed and compiled."""

import pickle
import re
import sys

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from torch import nn
from tvm import relax, s_tir, te, tirx
from tvm.relax import transform

import tessera_tvm as tessera
from tessera_tvm.errors import CompileError, ModelImportError, OptionError
from tests.marks import with_slow
from tests.relax_kit import module_of, noise

X = torch.from_numpy(noise(5, 16))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 8))
        self.requires_grad_(False)

    def forward(self, x, shift):
        return {"y": self.layers(x + shift)}


NET, INPUTS = Net(), (X, X.flip(0))


@pytest.fixture(scope="module")
def program():
    rows = {0: torch.export.Dim("rows")}
    return tessera.import_model(NET, INPUTS, dynamic_shapes=(rows, rows))


def check(program, expected=NET, **options):
    model = tessera.compile(program, **options)
    torch.testing.assert_close(model(X[:3], shift=X[2:]), expected(X[:3], X[2:]))
    return model


@relax.expr_functor.mutator
class ReluToTanhOfAbs(relax.PyExprMutator):
    def visit_call_(self, call):
        call = self.visit_expr_post_order(call)
        if call.op != tvm.ir.Op.get("relax.nn.relu"):
            return call
        return relax.op.tanh(self.builder_.emit(relax.op.abs(call.args[0])))


def with_main(module, params=None, twice=False):
    """Builds a new `main`, which has none of the old one's attributes."""
    main = module["main"]
    body = relax.SeqExpr(main.body.blocks, relax.Tuple([main.body.body] * 2))
    ty = tvm.ir.TupleType([main.ret_ty] * 2) if twice else main.ret_ty
    module["main"] = relax.Function(params or main.params, body if twice else main.body, ty)
    return transform.Normalize()(module) if twice else module


def test_weights_are_read_only_copies_and_the_module_is_a_copy(program):
    names = [x.name for x in program.module["main"].params[2:]]
    assert list(program.weights) == names and len(names) == 4
    weight = program.weights["layers_0_weight"]
    np.testing.assert_array_equal(weight, NET.layers[0].weight)
    assert not np.shares_memory(weight, NET.layers[0].weight.numpy())
    with pytest.raises(ValueError, match="read-only"):
        weight[0] = 0
    module = program.module
    module["main"] = module_of(relax.op.exp, noise(2))["main"]
    assert len(program.module["main"].params) == 6


@pytest.mark.parametrize("level", ["imported", "graph"])
def test_a_mutated_module_keeps_weights_signature_and_locations(program, level):
    source = program if level == "imported" else program.lower(level)
    module = source.module
    module["main"] = ReluToTanhOfAbs(module).visit_expr(module["main"])
    changed = program.with_module(module) if level == "imported" else source.edit(module)
    first, _, last = NET.layers
    model = check(changed, lambda x, shift: {"y": last(first(x + shift).abs().tanh())})
    lines = [x for x in model.inspect().text.splitlines() if "tanh(" in x or "abs(" in x]
    assert len(lines) == 2 and all("test_modules.py" in x and "layers.1" in x for x in lines)


@pytest.mark.extended
def test_tvms_own_passes_can_lower_and_fuse_it(program):
    steps = ("LegalizeOps", "AnnotateTIROpPattern", "FuseOps", "FuseTIR")
    fuse = tvm.transform.Sequential([getattr(transform, x)() for x in steps])
    schedule = check(program.with_module(fuse(program.module))).inspect("schedule")
    assert "def fused_" in schedule and "in layers.2" in schedule


def test_tvmscript_is_read_back():
    net = NET.layers
    program = tessera.import_model(net, (X,))
    module = tvm.script.from_source(program.module.script().replace("R.nn.relu", "R.abs"))
    model = tessera.compile(program.with_module(module))
    torch.testing.assert_close(model(X), net[2](net[0](X).abs()))
    before, after = (
        re.search(rf"{name}\(.*(#.*)", x.text)[1]
        for name, x in [("relu", program.lower()), ("abs", model.inspect())]
    )
    assert before == after


def test_weights_can_be_bound_or_replaced(program):
    check(program.with_module(transform.BindParams("main", program.weights)(program.module)))
    bias = torch.ones(8)
    changed = program.with_module(program.module, {"layers_2_bias": bias})
    bias.zero_()
    check(changed, lambda *x: {"y": NET(*x)["y"] - NET.layers[2].bias + 1})
    with pytest.raises(OptionError, match="did you mean layers_2_bias"):
        program.with_module(program.module, {"layers.2.bias": bias})
    with pytest.raises(ModelImportError, match=r"is float64\[8\], and its parameter is float32"):
        program.with_module(program.module, {"layers_2_bias": np.ones(8)})


@pytest.mark.extended
def test_stock_tvm_runs_the_module_with_constants(program):
    machine = relax.VirtualMachine(tvm.compile(program.with_constants(), "llvm"), tvm.cpu())
    (y,) = machine["main"](*(tvm.runtime.tensor(x.numpy()) for x in INPUTS))
    np.testing.assert_allclose(y.numpy(), NET(*INPUTS)["y"], atol=1e-5)


@pytest.mark.extended
def test_branches_keep_their_weights_and_sizes():
    def model(x):
        y = torch.cond(x.sum() > 0, lambda x: NET.layers(x), lambda x: x[:, :8].exp(), (x,))
        return y[y > 0]

    program = tessera.import_model(model, (X,))
    again = program.with_module(transform.EliminateCommonSubexpr()(program.module))
    torch.testing.assert_close(tessera.compile(again)(X.abs()), model(X.abs()))
    bound = program.with_constants()
    assert all(len(f.params) == int(f.attrs["num_input"]) for f in bound.functions.values())


def test_a_module_without_its_weights_is_not_compiled(program):
    for module in (program.module, with_main(program.module), program.lower().module):
        with pytest.raises(ModelImportError, match="does not hold the values of its weights"):
            tessera.compile(module)
    with pytest.raises(ModelImportError, match="lowered already"):
        tessera.compile(program.lower("schedule").module)
    module = program.module
    module["main"] = module["main"].with_attr("num_input", 6)
    (y,) = tessera.compile(module)(*(x.numpy() for x in INPUTS), *program.weights.values())
    np.testing.assert_allclose(y, NET(*INPUTS)["y"], atol=1e-5)


def test_a_broken_module_is_refused(program):
    x, shift, *weights = program.module["main"].params
    extra = relax.Var("extra", x.ty)
    cases = [
        (with_main(program.module, [x, shift, *weights[1:]]), "not well formed.*layers_0_weight"),
        (with_main(program.module, [shift, x, *weights]), "shift in the place of x"),
        (with_main(program.module, [x, shift, *weights, extra]), "extra has no value"),
        (with_main(program.module, twice=True), "returns 2 results"),
        (module_of(relax.op.add, noise(5, 16), noise(5, 16)), r"x was float32\[.*now float32\[5"),
        (module_of(relax.op.exp, noise(5, 16)), "has 1 inputs"),
        (transform.BundleModelParams()(program.module), "model_params has no value"),
        (program.lower().module, "its listing's edit"),
        (tvm.IRModule(), "no Relax function called main"),
    ]
    for module, words in cases:
        with pytest.raises(ModelImportError, match=f"(?s){words}"):
            program.with_module(module)
    with pytest.raises(OptionError, match="not a module"):
        program.with_module(program.module["main"])
    with pytest.raises(OptionError, match=r'lower\("tile"\).edit'):
        program.with_module(program.lower("tile").module)


@pytest.mark.extended
def test_a_compiled_model_gives_its_levels(program, tmp_path, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)  # or else TVM shows HTML
    model = tessera.compile(program)
    for level in ("graph", "schedule", "tile"):
        listing = model.inspect(level)
        assert "def main(" in listing.script() and listing.module["main"].params[0].name == "x"
    listing.show(black_format=False)
    model.inspect("target").show()
    assert "call_tir" in (shown := capsys.readouterr().out) and "define " in shown
    packed, expected = model.inspect("schedule").weights, program.lower("schedule").weights
    assert list(packed) == list(expected)
    assert all(np.array_equal(packed[name], expected[name]) for name in packed)
    model.save(tmp_path / "net.tessera")
    loaded = tessera.load(tmp_path / "net.tessera").inspect()
    assert loaded.script() == loaded.text == pickle.loads(pickle.dumps(model.inspect())).text
    for refused, words in [
        (lambda: model.inspect().weights, "as its kernels read them"),
        (lambda: model.inspect("target").module, "not a TVM module"),
        (lambda: loaded.module, "only its text"),
    ]:
        with pytest.raises(OptionError, match=words):
            refused()


@pytest.mark.extended
def test_a_cached_model_gives_its_levels():
    first, second = (tessera.compile(NET, INPUTS).inspect("tile") for _ in range(2))
    assert first.script() == second.script()
    np.testing.assert_array_equal(second.weights["layers_0_bias"], NET.layers[0].bias)


def _doubling(n=64):
    def double(x):
        return te.compute(x.shape, lambda i: x[i] * 2, name="double")

    module = module_of(lambda x: relax.BlockBuilder.current().emit_te(double, x), noise(n))
    return tessera.import_model(module)


def _kernel_name(module):
    return next(n for n, f in module.functions_items() if isinstance(f, tirx.PrimFunc)).name_hint


@pytest.mark.parametrize("target", with_slow(["cpu", "cuda:sm_90"], extended=["cuda:sm_90"]))
def test_a_tir_kernel_of_schedule_ir_can_be_scheduled(target):
    size, is_gpu = 1 << 15, target != "cpu"
    listing = _doubling(size).lower("schedule", target=target)
    schedule = s_tir.Schedule(listing.module)
    schedule.work_on(_kernel_name(schedule.mod))
    (loop,) = schedule.get_loops(schedule.get_sblock("double"))
    outer, middle, inner = schedule.split(loop, [None, 64, 4])
    if is_gpu:
        schedule.bind(outer, "blockIdx.x")
        schedule.bind(middle, "threadIdx.x")
    else:
        schedule.parallel(outer)
        schedule.vectorize(inner)
    model = tessera.compile(listing.edit(schedule.mod), target=target, emulate=is_gpu)
    assert "bound to threads" in model.inspect("tile") or "T.vectorized(4)" in model.inspect("tile")
    np.testing.assert_array_equal(model(noise(size)), 2 * noise(size))


@pytest.mark.parametrize("options", [{}, {"target": "cuda:sm_90", "emulate": True}])
@pytest.mark.extended
def test_a_kernel_of_tile_ir_can_be_transformed(options):
    def triple(number):
        return tirx.FloatImm("float32", 3) if number.value == 2 else number

    @tirx.transform.prim_func_pass(opt_level=0)
    def tripled(kernel, module, context):
        return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.FloatImm, triple)))

    listing = tessera.import_model(lambda x: x * 2, (X,)).lower("tile", **options)
    model = tessera.compile(listing.edit(tripled(listing.module)), **options)
    torch.testing.assert_close(model(X), X * 3)


@pytest.mark.parametrize("level", ["graph", "schedule"])
def test_a_kernel_that_reads_past_its_operand_is_refused(level):
    listing = _doubling().lower(level)
    x = te.placeholder([tirx.IntImm("int64", 64)], "float32")
    shifted = te.create_prim_func([x, te.compute(x.shape, lambda i: x[i + 1])])
    module = listing.module
    module[_kernel_name(module)] = shifted.without_attr("global_symbol")
    with pytest.raises(CompileError, match="64"):
        listing.edit(module).lower("schedule")


def test_only_the_kernels_of_a_lowered_module_can_change():
    listing = _doubling().lower("tile")
    module, other = listing.module, _doubling(32).lower("tile").module
    module[_kernel_name(module)] = other[_kernel_name(other)]
    with pytest.raises(ModelImportError, match="parameters of double"):
        listing.edit(module)
    with pytest.raises(ModelImportError, match="Relax function main has changed"):
        listing.edit(transform.ToNonDataflow()(listing.module))
    with pytest.raises(OptionError, match="text of Tile IR"):
        listing.edit(listing.text)
