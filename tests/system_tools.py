"""The programs and headers that some tests need, and that pip cannot install.

A test that needs a missing tool is skipped, with the packages to install. With `--require-tools`,
pytest refuses to start instead. Call `require` for a tool that the test runs itself. A compiler
that Tessera runs needs no declaration, since `skip_if_caused_by_missing_tool` knows its error.
"""

import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import pytest

from tessera_tvm.errors import TesseraError


@dataclass(frozen=True)
class Tool:
    packages: str  # Debian's
    is_present: Callable[[], object]
    error: str | None = None  # part of the message with which Tessera asks for it


def _programs(*names):
    return lambda: all(map(shutil.which, names))


def _can_build_cpp_library():
    headers = "#include <zlib.h>\n#include <nlohmann/json.hpp>\n"
    command = ["c++", "-E", "-xc++", "-"]
    return _programs("c++", "cmake", "make")() and not (
        subprocess.run(command, input=headers, text=True, capture_output=True).returncode
    )


def _has_sanitizers():
    questions = (["gcc", f"-print-file-name=lib{name}san.so"] for name in ("a", "t", "ub"))
    # For a library that it cannot find, GCC prints the bare name.
    return shutil.which("gcc") and all(b"/" in subprocess.check_output(x) for x in questions)


def _can_build_for_rocm():
    from tessera_tvm.base.target import resolve
    from tessera_tvm.codegen.gpu import rocm

    try:
        return rocm.check(resolve("rocm:gfx942", 1))
    except TesseraError:
        return False


TOOLS = {
    "c++": Tool("g++", _programs("c++"), "needs a C++ compiler"),
    "sanitizers": Tool("gcc", _has_sanitizers),
    "cmake and headers": Tool(
        "g++ cmake make zlib1g-dev nlohmann-json3-dev", _can_build_cpp_library
    ),
    "aarch64": Tool(
        "gcc-aarch64-linux-gnu libc6-dev-arm64-cross",
        _programs("aarch64-linux-gnu-gcc"),
        "aarch64-linux-gnu",
    ),
    "qemu": Tool("qemu-user", _programs("qemu-aarch64", "qemu-x86_64")),
    "rocm": Tool("clang-19 lld-19 rocm-device-libs", _can_build_for_rocm, "compiling for ROCm"),
    "chromium": Tool("chromium", _programs("chromium")),
}


@cache
def why_missing(name):
    tool = TOOLS[name]
    return None if tool.is_present() else f"needs {name}: apt install {tool.packages}"


def require(*names):
    for reason in filter(None, map(why_missing, names)):
        pytest.skip(reason)


def skip_if_caused_by_missing_tool(error):
    if error.code == "E_TOOLCHAIN":
        require(*(name for name, x in TOOLS.items() if x.error and x.error in error.message))
