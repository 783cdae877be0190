"""Checks the installation and the tool chains. It works however broken they are."""

from __future__ import annotations

import fnmatch
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from tessera_tvm import config
from tessera_tvm.compiler.link import find_compiler, prepare_runtime
from tessera_tvm.errors import Severity, TesseraError

_SECONDS = 300
_SMOKE_TEST = """
import torch, tessera_tvm
report = tessera_tvm.triage(torch.nn.Linear(8, 8).eval(), (torch.ones(2, 8),))
print(report.message)
raise SystemExit(None if report.ok else report.message)
"""
_TARGET = """
from tessera_tvm.target import resolve
cpu = resolve("cpu", 1)
print(f"{cpu.cpu}, {8 * cpu.vector_bytes}-bit vectors")
"""

_GPU_TARGETS = {
    "CUDA tools": '"cuda"',
    "ROCm tools": '"rocm"',
    "GPU emulator": '"cuda", emulate=True',
}
_GPU_TOOLS = """
from tessera_tvm.compiler.options import check_options
from tessera_tvm.errors import TesseraError
from tessera_tvm.passes.target.gpu.code import check_tools
try:
    print(check_tools(check_options({}).target))
except TesseraError as error:
    raise SystemExit(": ".join([error.message, *error.hints]))
"""


@dataclass(frozen=True)
class Check:
    name: str
    severity: Severity  # INFO if all is well
    message: str
    hint: str = ""


def examine() -> list[Check]:
    machine = platform.machine()
    other = "aarch64" if machine == "x86_64" else "x86_64"
    reinstall = "reinstall Tessera with pip, which brings the versions that it needs"
    variables = " ".join(f"{name}={value}" for name, value in config.tessera_variables().items())
    return [
        Check("python", Severity.INFO, f"{platform.python_version()} on {platform.platform()}"),
        *_packages(reinstall),
        _toolchain("C compiler", machine, Severity.ERROR),
        _toolchain("cross compiler", other, Severity.WARNING),
        Check(
            "resources",
            Severity.INFO,
            f"{config.usable_cores()} cores, {config.free_memory() >> 20:,} MB free",
        ),
        Check("variables", Severity.INFO, variables or "none are set"),
        _script("TVM's LLVM", _TARGET, reinstall),
        *(
            _script(name, _GPU_TOOLS.format(options), "see docs/gpu.md", Severity.WARNING)
            for name, options in _GPU_TARGETS.items()
        ),
        _script("a small model", _SMOKE_TEST, "fix the errors above first"),
    ]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _packages(hint: str) -> Iterator[Check]:
    for requirement in metadata.requires("tessera-tvm") or ():
        if not (match := re.fullmatch(r"([\w.-]+)(?:==([\w.*]+))?", requirement)):
            continue  # it belongs to an extra
        name, pin, version = match[1], match[2] or "*", _version(match[1])
        if version and fnmatch.fnmatch(version.partition("+")[0], pin):
            yield Check(name, Severity.INFO, version)
        else:
            message = f"{version or 'missing'}, and Tessera needs {requirement}"
            yield Check(name, Severity.ERROR, message, hint)
    if version := _version("onnxruntime"):
        yield Check("onnxruntime", Severity.INFO, version)
    else:
        yield Check("onnxruntime", Severity.WARNING, "missing", "ONNX models verify faster with it")


def _toolchain(name: str, architecture: str, severity: Severity) -> Check:
    triple = f"{architecture}-linux-gnu"
    try:
        prepare_runtime(triple)
    except TesseraError as error:
        return Check(name, severity, error.message, "; ".join(error.hints))
    return Check(name, Severity.INFO, " ".join(find_compiler(triple)))


def _script(name: str, text: str, hint: str, severity: Severity = Severity.ERROR) -> Check:
    """In a new interpreter, since importing a broken library may crash it."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", text], capture_output=True, text=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Check(name, severity, f"no answer in {_SECONDS} s", hint)
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        return Check(name, severity, last or f"it ended with status {done.returncode}", hint)
    return Check(name, Severity.INFO, done.stdout.strip().rpartition("\n")[2])
