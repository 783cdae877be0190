"""A `PassContext` chooses passes as it does in TVM, and changes nothing else."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax, te
from tvm.ir.transform import PassContext, Sequential
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.errors import OptionError
from tests.relax_kit import module_of, noise

X = noise(4, 64)


def layer():
    return module_of(lambda x: R.nn.relu(R.negative(x)), X)


def recorder(ran, name, level):
    def run(module, context):
        ran.append((name, context.opt_level))
        return module

    return tvm.transform.module_pass(run, opt_level=level, name=name)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("context", "options", "expected", "seen"),
    [
        ({}, {}, "02", 2),
        ({"opt_level": 0}, {}, "0", 0),
        ({"opt_level": 3}, {}, "023", 3),
        ({"opt_level": 0}, {"opt_level": 2}, "02", 2),
        ({"opt_level": 3}, {"opt_level": 1}, "0", 1),
        ({"opt_level": 0, "required_pass": ["P3"]}, {}, "03", 0),
        ({"disabled_pass": ["P0"], "required_pass": ["P0"]}, {}, "2", 2),
        ({}, {"disabled_passes": ["P2"]}, "0", 2),
    ],
)
def test_a_users_pass_runs_when_tvm_would_run_it(context, options, expected, seen, nested):
    ran = []
    passes = [recorder(ran, f"P{level}", level) for level in (0, 2, 3)]
    extra = [Sequential([Sequential(passes)])] if nested else passes
    with PassContext(**context):
        model = tessera.compile(layer(), extra_passes=extra, **options)
    assert ran == [(f"P{level}", seen) for level in expected]
    np.testing.assert_array_equal(model(X), np.maximum(-X, 0))


def test_tvms_pipeline_selects_a_users_passes_too():
    ran = []
    extra = [recorder(ran, name, 1) for name in ("Off", "Low", "Required")]
    with PassContext(0, ["Required"], ["Off", "tirx.Vectorize"]):
        pipeline = relax.get_pipeline("tessera", extra_passes=extra)
        built = tvm.compile(layer(), "llvm", relax_pipeline=pipeline)
    result = relax.VirtualMachine(built, tvm.cpu())["main"](tvm.runtime.tensor(X))
    np.testing.assert_array_equal(result.numpy(), np.maximum(-X, 0))
    assert ran == [("Required", 0)]


def test_a_pass_of_ours_cannot_be_required_below_its_level():
    with (
        PassContext(1, required_pass=["fuse"]),
        pytest.raises(OptionError, match="needs opt level"),
    ):
        tessera.compile(layer())


def test_a_context_does_not_reach_the_passes_of_tvm_that_build_kernels():
    @tvm.instrument.pass_instrument
    class OnlyOurs:
        def should_run(self, module, info):
            seen.append(str(info.name))
            return seen[-1].startswith("tessera.")

    blocks, x, seen = relax.BlockBuilder(), relax.Var("x", relax.TensorType([4, 64], "float32")), []
    with blocks.function("main", [x]):
        kernel = blocks.emit_te(lambda a: te.compute(a.shape, lambda *i: te.exp(a[i])), x)
        blocks.emit_func_output(kernel)
    config = {"tirx.disable_vectorize": True, "tirx.disable_assert": True}
    with PassContext(opt_level=0, instruments=[OnlyOurs()], config=config):
        model = tessera.compile(blocks.get(), opt_level=2)
    np.testing.assert_allclose(model(X), np.exp(X), rtol=1e-6)
    assert "tessera.fuse" in seen and all(name.startswith("tessera.") for name in seen)
    assert model.inspect("target").text == tessera.compile(blocks.get()).inspect("target").text


def test_disabling_direct_convolutions_covers_transposed_ones():
    torch.manual_seed(0)
    net, x = torch.nn.ConvTranspose2d(16, 32, 3, 2).eval(), torch.randn(1, 16, 6, 6)
    program = tessera.import_model(net, (x,))
    assert "dense" in program.lower("schedule").text
    model = tessera.compile(program, disabled_passes=["direct_convolutions"])
    assert "dense" not in model.inspect("schedule").text
    torch.testing.assert_close(model(x), net(x).detach())
