"""Finding the C compiler, and linking with the native runtime."""

import platform
import shutil

import pytest

from tessera_tvm.codegen.link import find_compiler, link
from tessera_tvm.errors import CompileError

TRIPLE = f"{platform.machine()}-linux-gnu"


@pytest.mark.parametrize(
    ("variables", "triple", "message"),
    [
        ({"PATH": "", "CC": ""}, TRIPLE, "apt install gcc`"),
        ({"CC": "no-such-cc -O2"}, TRIPLE, "CC names, no-such-cc, was not found"),
        ({"PATH": ""}, "riscv64-linux-gnu", "apt install gcc-riscv64-linux-gnu"),
    ],
)
def test_a_missing_compiler_says_what_to_install(monkeypatch, variables, triple, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(CompileError, match=message) as caught:
        find_compiler(triple)
    assert caught.value.code == "E_TOOLCHAIN"


def test_a_broken_compiler_is_reported(monkeypatch, kernels, tmp_path):
    (tmp_path / "my cc").symlink_to(shutil.which("false"))
    monkeypatch.setenv("CC", str(tmp_path / "my cc"))
    with pytest.raises(CompileError, match="my cc' could not build"):
        link([kernels], TRIPLE)


def test_a_missing_function_fails_the_link():
    with pytest.raises(CompileError, match="tessera_main"):
        link([], TRIPLE)
