"""Compiles HIP C++ to an hsaco with Clang and LLD, which need no ROCm installation or device."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tessera_tvm.base import config
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.codegen.gpu.kernel_printer import DeviceKernel
from tessera_tvm.codegen.gpu.toolchain import DeviceUnit, Resources, run_tool, source_of
from tessera_tvm.codegen.link import toolchain_error

SOURCE, ASSEMBLY, BINARY = "hip", "s", "hsaco"
_OLDEST = 18  # the first Clang that has gfx942 and these builtins
# Newer Clangs default to a code object that ROCm 6.0 cannot load.
_CODE_OBJECT = "-mcode-object-version=5"
_HINT = (
    "install ROCm and set ROCM_PATH if it is not /opt/rocm; or, on Debian or Ubuntu, "
    "`apt install clang-19 lld-19 rocm-device-libs`"
)
# The control libraries that configure the math library for IEEE behaviour and 64-wide wavefronts.
_SETTINGS = (
    "daz_opt_off finite_only_off unsafe_math_off correctly_rounded_sqrt_on wavefrontsize64_on"
)


@cache
def _version(clang: str) -> int:
    try:
        answer = subprocess.run([clang, "-dumpversion"], capture_output=True, text=True).stdout
    except OSError:
        return 0
    return int(found[0]) if (found := re.match(r"\d+", answer)) else 0


def _clang() -> str:
    names = [str(config.rocm_root() / "llvm/bin/clang"), "clang"]
    names += [f"clang-{version}" for version in range(_OLDEST + 12, _OLDEST - 1, -1)]
    usable = [path for path in map(shutil.which, names) if path and _version(path) >= _OLDEST]
    if not usable:
        raise toolchain_error(
            f"compiling for ROCm needs Clang {_OLDEST} or later, and none was found", _HINT
        )
    for path in usable:
        if (Path(path).resolve().parent / "ld.lld").exists():
            return path
    raise toolchain_error(f"compiling for ROCm needs the ld.lld that belongs to {usable[0]}", _HINT)


def _libraries(clang: str, arch: str) -> list[Path]:
    home = Path(clang).resolve().parents[1]
    folders = [config.rocm_root() / "amdgcn/bitcode", home / "amdgcn/bitcode"]
    folders += [
        *home.glob("lib/clang/*/**/amdgcn/bitcode"),
        *Path("/usr/lib").glob("*/amdgcn/bitcode"),
    ]
    folder = next((folder for folder in folders if (folder / "ocml.bc").is_file()), None)
    if folder is None:
        raise toolchain_error("compiling for ROCm needs its math library, ocml.bc", _HINT)
    # An older library lacks newer ISAs, but asks only whether the ISA is at least gfx9.
    versions = (folder / f"oclc_isa_version_{name}.bc" for name in (arch[3:], "90a"))
    settings = (folder / f"oclc_{name}.bc" for name in _SETTINGS.split())
    version = list(filter(Path.exists, versions))[:1]
    return [folder / "ocml.bc", *filter(Path.exists, settings), *version]


def check(target: GpuTarget) -> str:
    """Returns a description of the toolchain, or raises if it cannot build for the target."""
    clang = _clang()
    return f"{clang}, {_libraries(clang, target.arch)[0]}"


def build(kernels: Sequence[DeviceKernel], target: GpuTarget) -> DeviceUnit:
    clang = _clang()
    options = ["-x", "hip", "--cuda-device-only", f"--offload-arch={target.arch}", "-nogpuinc"]
    options += ["-nogpulib", "-std=c++17", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-w"]
    for library in _libraries(clang, target.arch) if any(x.math for x in kernels) else ():
        options += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(library)]
    source = source_of("rocm", kernels).encode()
    assembly = run_tool([clang, *options, _CODE_OBJECT, "-S"], {"kernels.hip": source}, "kernels.s")
    device = ["--target=amdgcn-amd-amdhsa", f"-mcpu={target.arch}", "-nogpulib", _CODE_OBJECT]
    binary = run_tool([clang, *device], {"kernels.s": assembly}, "kernels.hsaco")
    return DeviceUnit(kernels, binary, assembly.decode(), _resources(assembly.decode()))


def _resources(assembly: str) -> dict[str, Resources]:
    """Parses the kernels' metadata. Moving a scalar register to a vector one counts as no spill."""
    found = re.findall(
        r"\.private_segment_fixed_size: +(\d+).*?\.symbol: +(\w+)\.kd"
        r".*?\.vgpr_count: +(\d+).*?\.vgpr_spill_count: +(\d+)",
        assembly.partition("amdhsa.kernels:")[2],
        re.DOTALL,
    )
    return {
        name: Resources(int(used), 4 * int(spills), int(stack))
        for stack, name, used, spills in found
    }
