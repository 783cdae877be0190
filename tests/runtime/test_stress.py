"""The native runtime by itself, built with strict warnings, under load from stress.c."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tessera_tvm import runtime

HERE = Path(__file__).parent
NATIVE = sorted((Path(runtime.__file__).parent / "native").glob("*.c"))


@pytest.mark.parametrize(
    ("compiler", "flag", "launcher"),
    [
        # ThreadSanitizer cannot cope with the address randomisation of recent kernels.
        ("gcc", "-fsanitize=thread", ["setarch", "-R"]),
        ("aarch64-linux-gnu-gcc", "-static", ["qemu-aarch64"]),
    ],
)
def test_callers_and_workers_do_not_race(tmp_path, compiler, flag, launcher):
    if not (shutil.which(compiler) and shutil.which(launcher[0])):
        pytest.skip(f"needs {compiler} and {launcher[0]}")
    if launcher[0] == "setarch" and subprocess.run([*launcher, "true"]).returncode:
        pytest.skip("this system does not allow turning off address randomisation")
    program = tmp_path / "stress"
    flags = ["-O1", "-Wall", "-Wextra", "-Werror", "-Wno-tsan", "-pthread", flag]
    sources = [HERE / "stress.c", HERE / "kernels.c", *NATIVE]
    subprocess.run([compiler, *flags, *sources, "-o", program], check=True)
    result = subprocess.run([*launcher, program], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
