"""Helpers that the GPU toolchains share: a translation unit's source, its binary, and errors."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tessera_tvm.base import config
from tessera_tvm.base.errors import CompileError
from tessera_tvm.codegen.gpu.kernel_printer import DeviceKernel
from tessera_tvm.codegen.link import toolchain_error


@dataclass(frozen=True)
class Resources:
    registers: int
    spilled_bytes: int
    stack_bytes: int  # a thread's arrays that are not in registers, including spills


@dataclass(frozen=True)
class DeviceUnit:
    """A batch of kernels that were compiled together."""

    kernels: Sequence[DeviceKernel]
    binary: bytes  # a cubin, an hsaco, or an object file of the emulator
    assembly: str = ""  # PTX or AMDGCN
    resources: dict[str, Resources] = field(default_factory=dict)


@cache
def header(name: str) -> str:
    return (Path(__file__).parent / "headers" / name).read_text()


def source_of(platform: str, kernels: Sequence[DeviceKernel]) -> str:
    """Returns a self-contained translation unit: the platform's headers, then the kernels."""
    math = {name: count for kernel in kernels for name, count in kernel.math.items()}
    checks = config.is_set("TESSERA_KERNEL_ASSERT") and platform != "emulator"
    parts = [
        "#define CHECK_BOUNDS\n" * checks,
        *map(header, ("types.h", f"{platform}.h", "kernels.h")),
        *(f"MATH_{count}({name})" for name, count in sorted(math.items())),
        *(kernel.text for kernel in kernels),
    ]
    return "\n".join(parts)


def rejection_error(tool: str, log: str) -> CompileError:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    detail = next((line for line in lines if "error" in line.lower()), lines[-1] if lines else "")
    return CompileError(
        f"{tool} refused a kernel: {detail[:400]}",
        code="E_TARGET_CODEGEN",
        hints='tessera.bisect finds a way around; program.lower("tile") shows the kernel',
    )


def run_tool(command: Sequence[str], inputs: Mapping[str, bytes], output: str, *libs: str) -> bytes:
    """Runs a compiler on the files `inputs`, in a temporary folder, and returns its `output`."""
    with tempfile.TemporaryDirectory(prefix="tessera-") as folder:
        for name, contents in inputs.items():
            Path(folder, name).write_bytes(contents)
        line = [*command, *inputs, *libs, "-o", output]
        try:
            run = subprocess.run(line, cwd=folder, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise toolchain_error(f"cannot run {command[0]}: {error}", "reinstall it") from error
        if run.returncode:
            raise rejection_error(Path(command[0]).name, run.stderr or f"status {run.returncode}")
        return Path(folder, output).read_bytes()
