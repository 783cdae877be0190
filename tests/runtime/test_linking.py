"""Finding the C compiler, and linking with the native runtime."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from tessera_tvm.base.isolation import Limits, isolated
from tessera_tvm.codegen.link import find_compiler, link, prepare_runtime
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
    prepare_runtime()
    with pytest.raises(CompileError, match="my cc' could not build"):
        link([kernels], TRIPLE)


def test_a_missing_function_fails_the_link():
    with pytest.raises(CompileError, match="tessera_main"):
        link([], TRIPLE)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Makes `tmp_path/cc` the compiler, and returns a count of the runtimes that it has built."""
    log, script = tmp_path / "log", tmp_path / "cc"
    script.write_text(f'#!/bin/sh\necho "$@" >> {log}\nexec {find_compiler(TRIPLE)[0]} "$@" -O0\n')
    script.chmod(0o700)
    monkeypatch.setenv("CC", str(script))
    return lambda: log.read_text().count("pool.c")


def test_the_runtime_is_kept_until_the_compiler_changes(compilations, tmp_path):
    program = (
        "import sys; from tessera_tvm.codegen import link; link.prepare_runtime();"
        "assert 'tvm_ffi' not in sys.modules"
    )

    def count():
        subprocess.run([sys.executable, "-c", program], check=True)
        return compilations()

    assert [count(), count()] == [1, 1]
    os.utime(tmp_path / "cc", (0, 0))
    assert count() == 2


def test_a_link_waits_for_the_runtime_but_a_forked_child_does_not(compilations, kernels):
    prepare_runtime()
    child = isolated(lambda: link([kernels], TRIPLE), Limits(60, None))
    assert child.value == link([kernels], TRIPLE)
    assert compilations() <= 2  # one in each process
