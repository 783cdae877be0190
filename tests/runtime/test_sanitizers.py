"""The native runtime and the GPU emulator under sanitizers, built with strict warnings."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tessera_tvm import runtime
from tests.runtime.cpp_kit import SANITIZE
from tests.system_tools import require

HERE = Path(__file__).parent
NATIVE = sorted((Path(runtime.__file__).parent / "native").glob("*.c"))


@pytest.mark.parametrize(
    ("compiler", "flag", "launcher"),
    [
        # ThreadSanitizer cannot cope with the address randomisation of recent kernels.
        ("gcc", "-fsanitize=thread", ["setarch", "-R"]),
        ("gcc", " ".join(SANITIZE), ["env"]),
        ("aarch64-linux-gnu-gcc", "-static", ["qemu-aarch64"]),
    ],
)
def test_callers_and_workers_do_not_race(tmp_path, compiler, flag, launcher):
    require(*(["sanitizers"] if compiler == "gcc" else ["aarch64", "qemu"]))
    if launcher[0] == "setarch" and subprocess.run([*launcher, "true"]).returncode:
        pytest.skip("this system does not allow turning off address randomisation")
    program = tmp_path / "stress"
    flags = ["-O1", "-Wall", "-Wextra", "-Werror", "-Wno-tsan", "-pthread", *flag.split()]
    sources = [HERE / "stress.c", HERE / "kernels.c", *NATIVE]
    subprocess.run([compiler, *flags, *sources, "-o", program], check=True)
    result = subprocess.run([*launcher, program], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_heap_the_device_allocator_and_collectives_at_their_edges(tmp_path):
    require("sanitizers")
    flags = [*SANITIZE, "-std=gnu2x", "-pthread", "-Wl,--wrap=mmap,--wrap=munmap"]
    sources = ["-I", NATIVE[0].parent, HERE / "edges.c", HERE / "kernels.c", *NATIVE]
    subprocess.run(["gcc", *flags, *sources, "-o", tmp_path / "edges"], check=True)
    result = subprocess.run([tmp_path / "edges"], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")


COMPILE = """
import numpy, torch, tessera_tvm
def function(x, w):
    y = (x @ w).float().softmax(-1)
    return y, y[y > 0.02]
x, w = torch.randn(40, 64).half() / 8, torch.randn(64, 64).half()
shapes = ({0: torch.export.Dim("m")}, None)
for vendor in ("cuda", "rocm"):
    options = {"target": vendor, "emulate": True, "dynamic_shapes": shapes}
    tessera_tvm.compile(function, (x, w), **options).save(vendor)
numpy.savez("values", x=x, w=w, y=function(x, w)[0])
"""
RUN = """
import numpy, tessera_tvm
values = numpy.load("values.npz")
for model in map(tessera_tvm.load, ("cuda", "rocm")):
    assert all(b"__asan" in x for x in (model._artifact.library, *model._artifact.device.binaries))
    for m in (40, 3, 40, 40):
        y, _ = model(values["x"][:m], values["w"])
        numpy.testing.assert_allclose(y, values["y"][:m], atol=2e-3)
"""


@pytest.mark.slow
def test_emulated_models_run_clean(bare_python, tmp_path):
    """The kernels, the emulator, its driver and the native runtime are all sanitized."""
    require("c++", "sanitizers")
    flags = " ".join(SANITIZE)
    (tmp_path / "c++").write_text(f'#!/bin/sh\nexec {shutil.which("g++")} {flags} "$@"\n')
    (tmp_path / "c++").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CC": f"gcc {flags}"}
    variables["TESSERA_CACHE_DIR"] = str(tmp_path / "cache")
    compile_command = [sys.executable, "-c", COMPILE]
    subprocess.run(compile_command, cwd=tmp_path, env=os.environ | variables, check=True)
    asan = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    settings = [f"LD_PRELOAD={asan}", "ASAN_OPTIONS=detect_leaks=0"]  # Python itself leaks
    subprocess.run(
        [*bare_python[:2], *settings, *bare_python[2:], "-c", RUN], cwd=tmp_path, check=True
    )
