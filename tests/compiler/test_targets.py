import re

import numpy as np
import pytest
from tvm.relax import const
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.runtime import host
from tessera_tvm.runtime.host import architecture, is_native
from tests.relax_kit import module_of, noise, run

X = noise(48, 64)


def layer():
    return module_of(lambda x: R.nn.gelu(R.matmul(x, const(noise(64, 192)))), X)


@pytest.mark.parametrize(
    ("target", "multiply_add", "accumulators"),
    [
        ("cpu:x86-64-v4", r"vfmadd231ps\s.*(%zmm\d+)$", 24),
        ("cpu:x86-64-v3", r"vfmadd231ps\s.*(%ymm\d+)$", 12),
        ("cpu:aarch64", r"fmla\s+(v\d+)\.4s", 24),
    ],
)
def test_the_tile_fills_the_targets_registers(target, multiply_add, accumulators):
    text = str(tessera.import_model(layer()).lower("target", target=target))
    assert len(set(re.findall(multiply_add, text, re.MULTILINE))) >= accumulators


def test_a_model_for_another_architecture_is_saved_and_refuses_to_run(tmp_path):
    other = "cpu:x86-64-v3" if is_native("aarch64-linux-gnu") else "cpu:aarch64"
    tessera.compile(layer(), target=other).save(tmp_path / "other.tessera")
    model = tessera.load(tmp_path / "other.tessera")
    with pytest.raises(
        tessera.errors.ArtifactError, match=architecture(model._artifact.machine.triple)
    ):
        model(X)


def test_several_cpus_are_one_model_that_uses_the_best(tmp_path, monkeypatch):
    names = ["cpu:x86-64-v3", "cpu:x86-64", "cpu:bdver2", "cpu:avx2"]
    model = tessera.compile(layer(), target=names, disabled_passes=iter(["fuse"]))
    assert sorted(model.targets) == sorted(names[:3])  # the last is another name for the first
    variants = {x.machine.name: x for x in (model._artifact, *model._artifact.others)}
    assert all(len(x.sites) > 1 for x in variants.values())
    assert "fma4" in variants["bdver2"].machine.features
    model.save(tmp_path / "m")
    expected = run(lambda x: R.nn.gelu(R.matmul(x, const(noise(64, 192)))), X, opt_level=0)
    here = host._cpu_flags()
    for hidden, best in [({"fma4"}, "cpu:x86-64-v3"), ({"fma4", "bmi2"}, "cpu:x86-64")]:
        monkeypatch.setattr(host, "_cpu_flags", lambda hidden=hidden: here - hidden)
        loaded = tessera.load(tmp_path / "m")
        assert loaded.targets[0] == best
        np.testing.assert_allclose(loaded(X), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("target", "message"),
    [([], "empty"), (["cpu", "cuda:sm_90"], "is a GPU"), (["cpu", "cpu:z80"], "z80")],
)
def test_a_wrong_list_of_targets_is_refused(target, message):
    with pytest.raises(tessera.errors.OptionError, match=message):
        tessera.compile(layer(), target=target)


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cpu:x86-64-v4"])
@pytest.mark.parametrize(("m", "k", "n"), [(48, 64, 192), (50, 24, 100), (96, 400, 64)])
def test_an_epilogue_evicts_no_accumulator(target, m, k, n):
    module = module_of(lambda x: R.nn.gelu(R.matmul(x, const(noise(k, n)))), noise(m, k))
    text = str(tessera.import_model(module).lower("target", target=target))
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1$", text, re.MULTILINE)
    along_k = [body for _, body in loops if body.count("vfmadd231ps") >= 32 and "vbroad" in body]
    assert along_k
    assert not any(re.search(r"%[yz]mm\d+, -?\d*\(%r[sb]p\)", body) for body in along_k)
