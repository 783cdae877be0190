"""Compiles CUDA C++ to a cubin with NVRTC, which needs no driver, device or toolkit."""

import re
from collections.abc import Sequence
from types import ModuleType

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.codegen.gpu.kernel_printer import DeviceKernel
from tessera_tvm.codegen.gpu.toolchain import DeviceUnit, Resources, rejection_error, source_of
from tessera_tvm.codegen.link import toolchain_error

SOURCE, ASSEMBLY, BINARY = "cu", "ptx", "cubin"
_HINT = 'install Tessera\'s "cuda" extra: in a clone, pip install ".[cuda]"'


def _nvrtc() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:  # the loader's own are RuntimeErrors
        reason = str(error).strip().partition("\n")[0][:200]
        message = f"compiling for CUDA needs NVRTC, which is missing: {reason}"
        raise toolchain_error(message, _HINT) from error
    return nvrtc


def check(target: GpuTarget) -> str:
    """Returns a description of the toolchain, or raises if it cannot build for the target."""
    nvrtc = _nvrtc()
    version = "NVRTC {1}.{2}".format(*nvrtc.nvrtcVersion())
    if int(target.arch.removeprefix("sm_")) not in nvrtc.nvrtcGetSupportedArchs()[1]:
        raise toolchain_error(f"{version} cannot compile for {target.arch}", _HINT)
    return version


def build(kernels: Sequence[DeviceKernel], target: GpuTarget) -> DeviceUnit:
    nvrtc = _nvrtc()
    source = source_of("cuda", kernels).encode()
    _, program = nvrtc.nvrtcCreateProgram(source, b"kernels.cu", 0, [], [])

    def fetch(what: str) -> bytes:
        data = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return bytes(data)

    # Kernels use fused multiply-add only explicitly, so that results match the emulator's.
    options = [f"-arch={target.arch}", "-std=c++17", "--fmad=false", "--ptxas-options=-v", "-w"]
    options.append("--no-cache")  # a cached build reports no resources
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        log = fetch("ProgramLog").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise rejection_error("NVRTC", log)
        ptx = fetch("PTX").decode().rstrip("\0")
        return DeviceUnit(kernels, fetch("CUBIN"), ptx, _resources(log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _resources(log: str) -> dict[str, Resources]:
    found = re.findall(
        r"Compiling entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
        r".*?Used (\d+) registers",
        log,
        re.DOTALL,
    )
    return {
        name: Resources(int(used), int(spills), int(stack)) for name, stack, spills, used in found
    }
