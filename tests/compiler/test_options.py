import re
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
from tvm import relax
from tvm.ir.transform import PassContext
from tvm.relax import const
from tvm.relax import op as R
from tvm.target import Target

import tessera_tvm as tessera
from tessera_tvm.base import config
from tessera_tvm.compiler.options import check_options
from tests.relax_kit import module_of, noise

X, W = noise(5, 24), noise(24, 40)
EXPECTED = np.maximum(X @ W + 1, 0)


def layer():
    return module_of(lambda x: R.nn.relu(R.matmul(x, const(W)) + const(1.0)), X)


def kernels(model):
    np.testing.assert_allclose(model(X), EXPECTED, atol=1e-5)
    return len(model._artifact.sites)


def test_only_level_two_fuses():
    assert [kernels(tessera.compile(layer(), opt_level=n)) for n in range(3)] == [3, 3, 1]


def test_passes_and_single_rules_can_be_disabled():
    assert kernels(tessera.compile(layer(), disabled_passes=["fuse"])) == 3
    unpacked = tessera.compile(layer(), disabled_passes="pack_matmul")
    assert kernels(unpacked) == 1 and "packed" not in unpacked.inspect("schedule")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"disabled_passes": ["fuze"]}, "did you mean 'fuse'"),
        ({"disabled_passes": ["legalize"]}, "is required"),
        ({"disabled_passes": ["bool_order"]}, "is required"),
        ({"extra_passes": [print]}, "not a TVM pass"),
        ({"opt_level": 7}, "no opt level 7"),
        ({"target": "tpu"}, "no back end"),
        ({"target": "cpu:z80"}, "no CPU called 'z80'"),
        ({"threads": 0}, "threads must be"),
        ({"guards": "false"}, "guards cannot be 'false'"),
        ({"guards": None}, "guards cannot be None"),
        ({"emulate": "no", "target": "cuda"}, "emulate cannot be"),
        ({"threads": 2, "target": "cuda"}, "threads=2 would change nothing"),
        ({"precision": "tf32"}, "a CPU has no TF32"),
        ({"precision": "tf32", "target": "cuda:sm_75"}, "sm_75 has no TF32"),
        ({"precision": "tf32", "target": "rocm:gfx90a"}, "gfx90a has no TF32"),
        ({"keep_float32": ["head"]}, "no effect with precision=None"),
        ({"keep_float32": "head", "precision": "tf32", "target": "cuda"}, "no effect with"),
        ({"target": Target({"kind": "llvm", "fast-math": True})}, "attribute 'fast-math'"),
        ({"target": Target({"kind": "cuda", "arch": "sm_90", "libs": ["cublas"]})}, "'libs'"),
        ({"target": Target({"kind": "cuda", "arch": "sm_90"}, host="c")}, "the host 'c'"),
        ({"target": Target({"kind": "llvm", "mcpu": "z80"})}, "no CPU called 'z80'"),
        ({"target": Target("c")}, "no back end"),
    ],
)
def test_a_bad_option_is_named(options, text):
    with pytest.raises(tessera.errors.OptionError, match=text):
        tessera.compile(layer(), **options)


def test_tuning_is_refused_where_its_plans_would_not_be_used():
    with tessera.numerics.profile("deterministic"):
        with pytest.raises(tessera.errors.OptionError, match="deterministic profile uses none"):
            tessera.compile(layer(), opt_level=3)
        with pytest.raises(tessera.errors.OptionError, match="uses no tuned plans"):
            tessera.tune(layer())


def test_a_tvm_target_gives_its_cores_and_its_host():
    many = Target({"kind": "llvm", "num-cores": 48})
    assert check_options(many).target.cores == 48
    assert check_options(many, threads=3).target.cores == 3
    board = Target("raspberry-pi/4b-aarch64")
    assert check_options(board).target.cpu == "cortex-a72"
    gpu = check_options(Target("nvidia/nvidia-a100", host=board)).target
    assert (gpu.arch, gpu.triple) == ("sm_80", "aarch64-linux-gnu")


def test_a_pass_context_gives_its_level_and_its_disabled_passes(monkeypatch):
    # Other tests give LegalizeOps as a pass of their own, after which a context may name it.
    monkeypatch.setattr("tessera_tvm.compiler.pass_context._USERS_NAMES", set())
    program = tessera.import_model(layer())
    plain, unfused, usual = (
        program.lower("schedule", **options).text
        for options in ({"opt_level": 0}, {"disabled_passes": ["fuse"]}, {})
    )
    with PassContext(opt_level=0):
        assert program.lower("schedule").text == plain != usual
        assert program.lower("schedule", opt_level=2).text == usual
    with PassContext(opt_level=3, disabled_pass=["tessera.fuse"]):
        assert check_options().opt_level == 2
        assert program.lower("schedule").text == unfused != usual
    refused = pytest.raises(tessera.errors.OptionError, match="or rule called 'LegalizeOps'")
    with PassContext(disabled_pass=["LegalizeOps"]), refused:
        program.lower()
    with PassContext(disabled_pass=["FuseOps"]):
        assert program.lower("schedule").text == unfused
        assert not check_options(extra_passes=[relax.transform.FuseOps()]).extra_passes


def test_tvms_pipeline_follows_a_pass_context():
    def functions(**context):
        with PassContext(**context), Target("llvm"):
            return len(relax.get_pipeline("tessera")(layer()).functions)

    assert functions(disabled_pass=["fuse", "tirx.Vectorize"]) == functions() + 2


def test_a_misspelt_variable_is_noticed(monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/errors.md").read_text()
    for name in {*re.findall(r"(TESSERA_\w+)=", manual), "TESSERA_TEST_GRAPHS", "TESSERA_HOME"}:
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("TESSERA_DISABLE_CACHES", "1")
    assert config.misspelt_variables() == {"TESSERA_DISABLE_CACHES": "TESSERA_DISABLE_CACHE"}


@pytest.mark.parametrize("name", ["example_inputs", "dynamic_shapes", "speed"])
def test_a_generator_refuses_what_it_does_not_take(name):
    with pytest.raises(tessera.errors.OptionError, match=f"no option '{name}'"):
        tessera.compile_generator(torch.nn.Identity(), **{name: ()})


def test_a_users_pass_changes_the_model():
    @relax.expr_functor.mutator
    class ReluToAbs(relax.PyExprMutator):
        def visit_call_(self, call):
            call = self.visit_expr_post_order(call)
            return R.abs(call.args[0]) if call.op.name == "relax.nn.relu" else call

    @relax.transform.function_pass(opt_level=0)
    def replace(function, module, _):
        return ReluToAbs(module).visit_expr(function)

    passes = [relax.transform.DeadCodeElimination(), replace, relax.transform.LegalizeOps()]
    model = tessera.compile(layer(), extra_passes=passes)
    np.testing.assert_allclose(model(X), np.abs(X @ W + 1), atol=1e-5)


def test_a_failing_pass_is_named():
    @tvm.transform.module_pass(opt_level=0, name="Broken")
    def broken(module, _):
        raise KeyError("lost")

    with pytest.raises(tessera.errors.CompileError, match=r"the pass Broken failed.*lost"):
        tessera.compile(layer(), extra_passes=[broken])


def test_every_level_prints_and_a_program_can_be_lowered_again():
    def scaled(x):
        return torch.tanh(x @ torch.tensor(W))

    program = tessera.import_model(scaled, (torch.tensor(X),))
    line = f"test_options.py:{scaled.__code__.co_firstlineno + 1}"
    assert line in program.lower("graph") and line in program.lower("schedule")
    assert "# plan: matmul(" in program.lower("schedule") and "T.Buffer" in program.lower("tile")
    assert "; Assembly" in program.lower("target")
    assert str(tessera.compile(program).inspect("schedule")) == str(program.lower("schedule"))


def test_weights_are_copied_when_the_model_is_compiled():
    linear = torch.nn.Linear(24, 3).eval().requires_grad_(False)
    x = torch.tensor(X)
    expected, model = linear(x), tessera.compile(linear, (x,), opt_level=0)
    linear.weight.zero_(), linear.bias.zero_()
    torch.testing.assert_close(model(x), expected)


def test_tvm_can_use_the_pipeline():
    executable = tvm.compile(layer(), target="llvm", relax_pipeline="tessera")
    result = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(X))
    np.testing.assert_allclose(result.numpy(), EXPECTED, atol=1e-5)


def test_tvms_pipeline_takes_kernels_of_one_operand_and_int64_constants():
    module = module_of(lambda x: R.sort(R.reshape(R.nn.relu(x), (24, 5))), X)
    executable = tvm.compile(module, target="llvm", relax_pipeline="tessera")
    result = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(X))
    expected = np.sort(np.maximum(X, 0).reshape(24, 5))
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-5)


def test_the_pinned_ffi_can_serialise_a_module():
    module = layer()
    tvm.ir.assert_structural_equal(tvm.ir.load_json(tvm.ir.save_json(module)), module)


def test_a_pass_may_change_a_results_type_but_not_an_inputs():
    def swapped(module):
        return tvm.transform.module_pass(lambda *_: module, opt_level=0, name="Swap")

    wider = module_of(lambda x: R.astype(R.reshape(x, (-1,)), "float64"), X)
    result = tessera.compile(layer(), extra_passes=[swapped(wider)])(X)
    np.testing.assert_array_equal(result, X.ravel().astype("f8"), strict=True)
    with pytest.raises(tessera.errors.CompileError, match=r"types of main's parameters.*pass Swap"):
        tessera.compile(layer(), extra_passes=[swapped(module_of(R.exp, W))])
