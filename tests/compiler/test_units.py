"""How kernels and the host function are handed to LLVM."""

import numpy as np
import pytest
import torch
from tvm import tirx
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.codegen.cpu import units
from tessera_tvm.codegen.llvm_unit import LlvmUnit
from tessera_tvm.ir.tir_nodes import nodes_in
from tests.relax_kit import module_of, noise

INPUTS = [noise(n) for n in (3, 5, 9, 20)]


def several_kernels(*xs):
    return tuple(x * x - R.exp(x) * x for x in xs)


@pytest.fixture
def compiled(monkeypatch):
    """Lists the units that LLVM compiles."""
    seen, original = [], LlvmUnit._compile
    monkeypatch.setattr(LlvmUnit, "_compile", lambda unit: seen.append(unit) or original(unit))
    return seen


def host_of(compiled):
    (host,) = (x for x in compiled if x.lower()[0].attrs["global_symbol"] == "tessera_main")
    return host


def test_small_kernels_share_a_unit_and_keep_their_bits(compiled, monkeypatch):
    monkeypatch.setattr(units, "_MAX_BATCH", 10**7)
    together = tessera.compile(module_of(several_kernels, *INPUTS))(*INPUTS)
    assert sorted(len(unit.lower()) for unit in compiled) == [2, 4]  # the host has two functions
    monkeypatch.setattr(units, "_MAX_BATCH", 0)
    apart = tessera.compile(module_of(several_kernels, *INPUTS))(*INPUTS)
    assert len(compiled) == 2 + 4
    for x, first, second in zip(INPUTS, together, apart, strict=True):
        np.testing.assert_allclose(first, x * x - np.exp(x) * x, rtol=1e-5, atol=1e-6)
        assert first.tobytes() == second.tobytes()


def test_a_failed_unit_names_the_kernel_at_fault(monkeypatch):
    lowered, original = [], units.lower_kernel

    def lower_all_but_the_third(name, *rest):
        lowered.append(name.name_hint)
        if lowered[2:3] == [name.name_hint]:
            raise ValueError("refused")
        return original(name, *rest)

    monkeypatch.setattr(units, "lower_kernel", lower_all_but_the_third)
    with pytest.raises(tessera.errors.CompileError) as caught:
        tessera.compile(module_of(several_kernels, *INPUTS))
    assert caught.value.code == "E_TARGET_CODEGEN" and lowered[2] in str(caught.value)


def test_checks_that_share_their_code_keep_their_messages():
    def model(x, i, j):
        torch._assert_async((i > 0).all(), "i is low")
        torch._assert_async((j > 0).all(), "j is low")
        return x + 1

    x, good, bad = torch.ones(2), torch.ones(3), torch.zeros(3)
    checked = tessera.compile(model, (x, good, good.clone()))
    for name, arguments in (("i", (bad, good)), ("j", (good, bad))):
        with pytest.raises(tessera.errors.RuntimeError, match=f"{name} is low"):
            checked(x, *arguments)


def test_the_host_computes_a_size_once_and_is_not_optimized(compiled):
    def chain(x):
        for _ in range(6):
            x = R.nn.softmax(x)
        return x

    model = tessera.compile(module_of(chain, (("n", 8), "float32")))
    np.testing.assert_allclose(model(noise(5, 8)).sum(-1), 1, rtol=1e-5)
    host = host_of(compiled)
    assert host.llvm.attrs["opt-level"] == 0
    assert len(nodes_in(host.lower()[0].body, tirx.Select)) == 1  # for five blocks of one size


def test_a_size_from_one_branch_is_computed_again_in_the_other_and_after_them():
    def model(x):
        def twice(y):
            return y.softmax(0).softmax(1)

        return twice(torch.cond(x.sum() > 0, lambda: twice(x), lambda: twice(-x) * 2))

    rows = {0: torch.export.Dim("rows")}
    branching = tessera.compile(model, (torch.ones(3, 4),), dynamic_shapes=(rows,))
    for x in (torch.rand(2, 4), -torch.rand(900, 4), torch.rand(5000, 4)):
        torch.testing.assert_close(branching(x), model(x))


def test_a_host_that_divides_by_a_size_is_optimized(compiled):
    def model(x, y):
        rows, parts = x.ty.shape.values[0], y.ty.shape.values[0]
        return R.ones((rows // parts,), "float32")

    ones = tessera.compile(module_of(model, (("n",), "float32"), (("m",), "float32")))
    assert ones(noise(7), noise(2)).tolist() == [1, 1, 1]
    assert "opt-level" not in host_of(compiled).llvm.attrs
