import re

import numpy as np
import tvm
from tvm import relax
from tvm.relax import const
from tvm.relax import op as R

import tessera_tvm as tessera
from tests.relax_kit import module_of, noise

SIZES = [(256, 192), (192, 320), (320, 256)]
WEIGHTS = [noise(*size) / 16 for size in SIZES]
X = noise(24, 256)


def layers(x):
    for weight in WEIGHTS:
        x = R.cos(R.matmul(x, const(weight)))
    return x


def assert_correct(result):
    x = X
    for weight in WEIGHTS:
        x = np.cos(x @ weight)
    np.testing.assert_allclose(result, x, atol=1e-4)


def routines(listing):
    return re.findall(r"def (gemm_tile_\w+)\(", str(listing))


def test_gemms_of_different_sizes_call_the_same_routines():
    model = tessera.compile(module_of(layers, (("m", 256), "float32")))
    assert_correct(model(X))
    tile = str(model.inspect("tile"))
    calls = re.findall(r'call_extern\("void", "(gemm_tile_\w+)"', tile)
    assert set(calls) == set(routines(tile)) and len(set(calls)) < len(calls)


def test_the_bounds_of_a_routines_arrays_are_checked(monkeypatch):
    monkeypatch.setenv("TESSERA_KERNEL_ASSERT", "1")
    model = tessera.compile(module_of(layers, X))
    assert_correct(model(X))
    bodies = re.findall(r"define [^\n]*@gemm_tile_.*?\n}", str(model.inspect("target")), re.S)
    assert bodies and all("tessera_bound" in body for body in bodies)


def test_strict_numerics_reach_the_routines():
    with tessera.numerics.profile("strict"):
        code = tessera.import_model(module_of(layers, X)).lower("target", target="cpu:x86-64-v3")
    assert re.search(r"^gemm_tile_\w+:", str(code), re.M) and "vfmadd" not in code


def test_tvms_pipeline_emits_routines_in_place():
    executable = tvm.compile(module_of(layers, X), target="llvm", relax_pipeline="tessera")
    machine = relax.VirtualMachine(executable, tvm.cpu())
    assert_correct(machine["main"](tvm.runtime.tensor(X)).numpy())
