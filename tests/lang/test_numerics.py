"""The numerics profiles, the search for NaN, and loss scaling."""

import threading

import numpy as np
import pytest
import torch

import tessera_tvm as tessera
from tessera_tvm import graph, numerics, op, tensor
from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.errors import NumericsError
from tessera_tvm.frontends.ops.special import libm
from tests.lang.kit import EDGES, assert_all_close, next_line, normal, together
from tests.system_tools import require

BACKENDS = ("avx2", "avx512", "cuda:sm_90", "rocm:gfx942")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = torch.nn.Sequential(
            torch.nn.Conv2d(16, 32, 3, padding=1),
            torch.nn.BatchNorm2d(32),
            torch.nn.SiLU(),
            torch.nn.Conv2d(32, 32, 3, groups=32),
            torch.nn.AvgPool2d(2),
        )
        self.block = torch.nn.TransformerEncoderLayer(
            32, 2, 70, activation="gelu", batch_first=True
        )

    def forward(self, x):
        tokens = self.block(self.convolutions(x).flatten(2).mT)
        return tokens.log_softmax(-1), tokens.cumsum(1), tokens.var(), tokens.mean(1) @ tokens[0, 0]


def _assert_same_everywhere(model, inputs):
    require("c++")
    found = numerics.validate_cross_hardware(model, inputs, backends=BACKENDS)
    for backend, outcome in found.results.items():
        assert outcome.identical or (backend == "avx512" and outcome.status == "compiled"), found
    assert found.results["avx2"].status == "run"


@pytest.mark.slow
def test_strict_gives_an_imported_model_the_same_bits_everywhere():
    torch.manual_seed(0)
    net, x = Net().eval(), torch.randn(1, 16, 12, 12)
    _assert_same_everywhere(net, (x,))
    with numerics.profile("strict"):
        torch.testing.assert_close(tessera.compile(net, (x,))(x), net(x), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_strict_gives_a_gradient_the_same_bits_everywhere():
    @graph.module
    def step(x, w, ids):
        hidden = op.layernorm(op.gather(x, ids) @ w.astype("bf16"))
        mixed = op.flash_attention(hidden, op.sin(hidden), op.tanh(hidden), causal=True)
        loss = (
            op.cross_entropy(mixed + op.random_normal(mixed.shape, 1), ids)
            + op.abs(op.fft(x)).mean()
        )
        return loss, graph.backward(loss, [x, w])

    _assert_same_everywhere(step, (normal(9, 80), normal(80, 24), np.arange(40) % 9))


def test_the_default_profile_does_differ_and_says_how_it_ran():
    require("c++", "rocm")
    model, x = graph.module(lambda x: op.softmax(x).sum(0)), normal(50, 333)
    found = numerics.validate_cross_hardware(model, x, backends=["ptx"], profile="fast")
    (outcome,) = found.results.values()
    assert outcome.status == ("run" if torch.cuda.is_available() else "emulated")
    assert not found.ok and 0 < outcome.error < 1e-5
    (outcome,) = numerics.validate_cross_hardware(
        model, x, backends=["rocm"], emulate=False
    ).results.values()
    assert (outcome.status, outcome.identical) == ("compiled", None)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_portable_functions_are_accurate():
    x = np.concatenate(
        [
            EDGES,
            [5e-324, 1e-310, 1.7e308, 709.7, -745],
            normal(200) * 10.0 ** np.linspace(-6, 6, 200),
        ]
    )
    names, angles = ("exp", "expm1", "log", "log1p", "tanh"), x[~(np.abs(x) > 1e8)]

    def formulas(library, x, angles):
        found = {name: getattr(library, name)(x) for name in names}
        return found | {name: getattr(library, name)(angles) for name in ("sin", "cos", "tan")}

    with numerics.profile("strict"):
        found = together(
            lambda x, a: formulas(op, x, a) | {"power": x[:16, None] ** x[:16]}, x, angles
        )
    assert_all_close(found, formulas(np, x, angles), rtol=2e-15, atol=1e-323)
    assert_all_close(found, {"power": x[:16, None] ** x[:16]}, rtol=1e-12, atol=1e-320)


@torch.library.custom_op("numerics_tests::cube_root", mutates_args=())
def cube_root(x: torch.Tensor) -> torch.Tensor:
    return x ** (1 / 3)


cube_root.register_fake(torch.empty_like)
tessera.converts(torch.ops.numerics_tests.cube_root)(lambda x: libm("cbrt", x))


def test_what_cannot_be_reproduced_is_named():
    with numerics.profile("strict"), pytest.raises(NumericsError) as caught:
        line = next_line()
        tessera.compile(lambda x: cube_root(x), (torch.ones(3),))
    assert caught.match("E_NONDETERMINISTIC: cbrt")
    assert caught.value.location.line == line
    with numerics.profile("deterministic"), pytest.raises(NumericsError, match="randn_like draws"):
        tessera.compile(lambda x: torch.randn_like(x), (torch.ones(2),))
    fast = tessera.compile(torch.exp, (torch.ones(2),))
    with numerics.profile("strict"), pytest.raises(NumericsError, match="compiled as fast"):
        fast(torch.ones(2))


def test_deterministic_builds_do_not_depend_on_threads():
    net, x = Net().eval(), torch.randn(1, 16, 12, 12)
    with numerics.profile("deterministic"):
        one, three = (tessera.compile(net, (x,), threads=n) for n in (1, 3))
    assert one.inspect("schedule").text == three.inspect("schedule").text
    assert all(map(torch.equal, one(x), three(x)))


def test_a_call_sets_the_profile_for_every_thread_and_a_block_for_itself():
    def elsewhere():
        seen = []
        (thread := threading.Thread(target=lambda: seen.append(NUMERICS.get()))).start()
        thread.join()
        return seen[0]

    try:
        numerics.profile("deterministic")
        with numerics.profile("strict"):
            with numerics.profile("fast"):
                assert NUMERICS.get() == "fast"
            assert (NUMERICS.get(), elsewhere()) == ("strict", "deterministic")
        assert NUMERICS.get() == "deterministic"
    finally:
        numerics.profile("fast")


def test_a_nan_is_traced_to_its_operator():
    x = tensor.from_numpy([1.0, 0.0, -1.0])
    hidden = op.softmax(op.where(x > 0, x, -np.inf))
    assert op.check_numerics([hidden])[0] is hidden
    line = next_line()
    roots = op.sqrt(x)
    with pytest.raises(NumericsError, match="E_NAN_INF: sqrt gives NaN") as caught:
        op.check_numerics({"y": op.softmax(roots + hidden)})
    assert caught.value.location.line == line
    with pytest.raises(NumericsError, match="gradient of sqrt gives an infinity"):
        op.check_numerics(graph.backward(op.sqrt(x[:2]).sum(), x))


def _half_loss(w, factor):
    return (w.astype("fp16") * 2).astype("fp32").sum() * factor


@pytest.mark.parametrize(("factor", "direction"), [(100.0, "overflow"), (1e-13, "underflow")])
def test_a_loss_scale_follows_the_gradients(factor, direction):
    w, scaler = tensor.ones(4), numerics.LossScaler(2.0**15, growth_interval=1)
    with pytest.raises(NumericsError, match=f"E_LOSS_SCALING.*{direction}.*gradient of astype"):
        numerics.LossScaler(2.0**15, dynamic=False).backward(_half_loss(w, factor), w)
    found = scaler.backward(_half_loss(w, factor), w).numpy()
    np.testing.assert_allclose(found, 2 * factor, rtol=1e-3)
    assert (scaler.scale < 2.0**15) == (direction == "overflow")


def test_a_loss_that_is_not_finite_is_not_blamed_on_the_scale():
    w = tensor.zeros(2)
    with pytest.raises(NumericsError, match=r"E_NAN_INF.*log gives an infinity"):
        numerics.LossScaler().backward(op.log(w).sum(), w)
