"""HIP C++ to an hsaco, with Clang and LLD. That needs no ROCm install or device."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tessera_tvm.base import config
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.codegen.gpu.kernel_printer import DeviceKernel
from tessera_tvm.codegen.gpu.toolchain import Resources, Unit, missing, run_tool, source_of

SOURCE, ASSEMBLY, BINARY = "hip", "s", "hsaco"
_OLDEST = 18  # the first Clang that has gfx942 and these builtins
_HINT = (
    "install ROCm and set ROCM_PATH if it is not /opt/rocm; or, on Debian or Ubuntu, "
    "`apt install clang-19 lld-19 rocm-device-libs`"
)
# What the math library asks its surroundings: IEEE behaviour, and the wavefront's size.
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
        raise missing(
            f"compiling for ROCm needs Clang {_OLDEST} or later, and none was found", _HINT
        )
    for path in usable:
        if (Path(path).resolve().parent / "ld.lld").exists():
            return path
    raise missing(f"compiling for ROCm needs the ld.lld that belongs to {usable[0]}", _HINT)


def _libraries(clang: str, arch: str) -> list[Path]:
    home = Path(clang).resolve().parents[1]
    folders = [config.rocm_root() / "amdgcn/bitcode", home / "amdgcn/bitcode"]
    folders += [
        *home.glob("lib/clang/*/**/amdgcn/bitcode"),
        *Path("/usr/lib").glob("*/amdgcn/bitcode"),
    ]
    folder = next((folder for folder in folders if (folder / "ocml.bc").is_file()), None)
    if folder is None:
        raise missing("compiling for ROCm needs its math library, ocml.bc", _HINT)
    # An older library asks only whether the instruction set is at least gfx9.
    versions = (folder / f"oclc_isa_version_{name}.bc" for name in (arch[3:], "90a"))
    settings = (folder / f"oclc_{name}.bc" for name in _SETTINGS.split())
    return [
        folder / "ocml.bc",
        *filter(Path.exists, settings),
        *list(filter(Path.exists, versions))[:1],
    ]


def check(target: GpuTarget) -> str:
    """Describe the tool chain, or raise if it cannot build for the target."""
    clang = _clang()
    return f"{clang}, {_libraries(clang, target.arch)[0]}"


def build(kernels: Sequence[DeviceKernel], target: GpuTarget) -> Unit:
    clang = _clang()
    options = ["-x", "hip", "--cuda-device-only", f"--offload-arch={target.arch}", "-nogpuinc"]
    options += ["-nogpulib", "-std=c++17", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-w"]
    for library in _libraries(clang, target.arch) if any(x.math for x in kernels) else ():
        options += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(library)]
    with tempfile.TemporaryDirectory(prefix="tessera-") as folder:
        Path(folder, "kernels.hip").write_text(source_of("rocm", kernels))
        run_tool([clang, *options, "-S", "kernels.hip", "-o", "kernels.s"], folder)
        device = ["--target=amdgcn-amd-amdhsa", f"-mcpu={target.arch}", "-nogpulib"]
        run_tool([clang, *device, "kernels.s", "-o", "kernels.hsaco"], folder)
        assembly = Path(folder, "kernels.s").read_text()
        return Unit(
            kernels, Path(folder, "kernels.hsaco").read_bytes(), assembly, _resources(assembly)
        )


def _resources(assembly: str) -> dict[str, Resources]:
    """From the kernels' metadata. A scalar register that moves to a vector one is no spill."""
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
