"""The emulator and the kernels could share a misreading, so the vendors' sources are the judge."""

import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from tvm.relax import op as R

import tessera_tvm as tessera
from tessera_tvm.codegen.gpu.toolchain import header, source_of
from tests.gpu.spy import NATIVE
from tests.relax_kit import module_of, noise
from tests.system_tools import require


def test_the_emulators_layouts_are_the_vendors(tmp_path):
    require("c++")
    cuda = metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    cute = metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    files = NATIVE / "graph_nodes.h", Path(__file__).with_name("layouts.cc")
    parts = source_of("emulator", ()), header("emulator.cc"), *map(Path.read_text, files)
    (tmp_path / "all.cc").write_text("\n".join(parts))
    flags = "-std=c++17", "-w", f"-I{cuda}", f"-I{cuda}/cccl", f"-I{cute}"
    subprocess.run(["c++", *flags, "all.cc", "-o", "check"], cwd=tmp_path, check=True)
    lines = subprocess.check_output([tmp_path / "check"], text=True).splitlines()
    assert len(lines) == 9
    assert [name for name, wrong in map(str.split, lines) if int(wrong)] == ["mismatched"]


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942"])
def test_tf32_operands_are_rounded_to_the_nearest(target):
    x, identity = noise(32, 32), np.eye(32, dtype="f")
    x[5] = np.array(0x7F800001, "u4").view("f")  # a NaN that truncation would make infinite
    module = module_of(R.matmul, x, identity)
    model = tessera.compile(module, target=target, emulate=True, precision="tf32")
    rounded = ((x.view("u4") + 0x1000) & ~np.uint32(0x1FFF)).view("f")
    rounded[5] = np.nan
    np.testing.assert_array_equal(model(x, identity), rounded)
    x[5] = rounded[5] = 0
    np.testing.assert_array_equal(model(identity, x), rounded)
